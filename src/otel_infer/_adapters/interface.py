"""The `Adapter` protocol, and what an adapter is given: a host, options, and names for models."""

import itertools
import os
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, Final, Protocol

from otel_infer._delivery.route import FindRoute
from otel_infer._model.symptoms import SymptomsByModel
from otel_infer._util.log import warn
from otel_infer._util.text import encodable

_MAX_MODELS: Final = 1024


def _hub_id(path: str) -> str | None:
    """Return the model's id on the hub, if the path leads into Hugging Face's cache."""
    match = re.search(r"models--([^/\\]+)[/\\]snapshots", path)
    return match[1].replace("--", "/") if match else None


def model_id(name_or_path: str) -> str:
    """Return a Hugging Face model's id on the hub, or else the name of its folder."""
    name = name_or_path
    if PurePath(name).is_absolute() or name.startswith("."):
        name = PurePath(os.path.abspath(name)).name  # noqa: PTH100
    return _hub_id(name_or_path) or name.rstrip("/")


class ModelNames:
    """Gives different models different names. It needs no lock, as `setdefault` is atomic."""

    def __init__(self) -> None:
        self._identities: dict[str, Hashable] = {}  # by name

    def distinct(self, identity: Hashable, preferred: str, *fallbacks: str | None) -> str:
        """Return the first name that no other model has, or else the preferred one, numbered."""
        preferred = encodable(preferred)
        numbered = (f"{preferred} #{number}" for number in itertools.count(2))
        for name in itertools.chain([preferred], map(encodable, filter(None, fallbacks)), numbered):
            if len(self._identities) >= _MAX_MODELS and name not in self._identities:
                break
            if self._identities.setdefault(name, identity) == identity:
                return name
        warn("over %d models have been seen, so further ones share names", _MAX_MODELS)
        return f"{preferred} #more"

    def of_file(self, path: str | os.PathLike[str], preferred: str, device: str = "") -> str:
        """Name a model by its file. Most are called `model`, so a second gets its folder too."""
        file = Path(path).absolute()
        folders = ["/".join(file.parent.parts[-depth:]) for depth in (1, 2, 3)]
        fallbacks = [f"{prefix}/{preferred}" for prefix in (_hub_id(str(file)), *folders) if prefix]
        return self.distinct((file.resolve(), device), preferred, *fallbacks)


@dataclass(frozen=True, slots=True, eq=False)
class Host:
    """One `Telemetry`, as an adapter sees it."""

    route: FindRoute
    native_hooks: bool  # whether a hook into the runtime's private layout may be used
    operators: bool  # the default of that option
    names: ModelNames = field(default_factory=ModelNames)
    memory: bool = False  # whether runs record the resident memory
    attributes: Mapping[str, Any] = field(default_factory=dict)  # that every run gets
    symptoms: SymptomsByModel = field(default_factory=SymptomsByModel)
    device_time: bool = False  # the default of that option


@dataclass(frozen=True, slots=True)
class Options:
    """The arguments of `Telemetry.instrument`. An adapter raises TypeError for one it lacks."""

    name: str | None = None
    depth: int | None = None
    synchronize: bool = False
    operators: bool | None = None
    automatic: bool = False  # whether zero-code mode asks, which yields to the program
    version: str | None = None
    device_time: bool | None = None

    def reject_torch_options(self, what: str) -> None:
        """Raise TypeError if an option is set that only PyTorch has."""
        if self.depth is not None or self.synchronize:
            raise TypeError(f"depth and synchronize are for PyTorch modules, not {what}")
        if self.device_time:
            raise TypeError(f"device_time is for PyTorch modules, not {what}")


class Adapter(Protocol):
    """The functions of an adapter's module, which is imported only once its runtime has been."""

    def accepts(self, target: object) -> bool: ...

    def instrument(self, host: Host, target: Any, options: Options) -> None:
        """Trace the target, in place of any earlier instrumenting."""

    def uninstrument(self, target: Any) -> None:
        """Undo `instrument`, if it was done."""

    def instrument_all(self, host: Host) -> Callable[[], None]:
        """Instrument each model that the program uses, and return a function that stops this."""
