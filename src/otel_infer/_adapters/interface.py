"""What an adapter is, and what it is given: the route, its options, and names for models."""

import itertools
import os
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, Final, Protocol

from otel_infer._delivery.route import Route
from otel_infer._util.log import warn
from otel_infer._util.text import encodable

_MOST_MODELS: Final = 1024


def hub_id(path: str) -> str | None:
    """The model's id, if the path leads into Hugging Face's cache."""
    found = re.search(r"models--([^/\\]+)[/\\]snapshots", path)
    return found[1].replace("--", "/") if found else None


def model_id(name_or_path: str) -> str:
    """What a model was loaded by: its id on the hub, or else the name of its folder."""
    is_folder = PurePath(name_or_path).is_absolute() or name_or_path.startswith(".")
    own = PurePath(os.path.abspath(name_or_path)).name if is_folder else name_or_path  # noqa: PTH100
    return encodable(hub_id(name_or_path) or own.rstrip("/"))


class ModelNames:
    """Gives different models different names. It needs no lock, as `setdefault` is one step."""

    def __init__(self) -> None:
        self._owners: dict[str, Hashable] = {}

    def distinct(self, identity: Hashable, usual: str, *others: str | None) -> str:
        """The first of the names that no other model has, or else the usual one with a number."""
        numbered = (f"{usual} #{number}" for number in itertools.count(2))
        for name in itertools.chain([usual], filter(None, others), numbered):
            if len(self._owners) >= _MOST_MODELS and name not in self._owners:
                break
            if self._owners.setdefault(name, identity) == identity:
                return name
        warn("over %d models have been seen, so further ones share names", _MOST_MODELS)
        return f"{usual} #more"

    def of_file(self, path: str | os.PathLike[str], usual: str, device: str = "") -> str:
        """Name a model by its file. Most are called `model`, so a second gets its folder too."""
        file = Path(path).absolute()
        by_id = (model := hub_id(str(file))) and encodable(f"{model}/{usual}")
        folders = (f"{'/'.join(file.parts[-1 - count : -1])}/{usual}" for count in (1, 2, 3))
        return self.distinct((file.resolve(), device), usual, by_id, *map(encodable, folders))


@dataclass(frozen=True, slots=True, eq=False)
class Host:
    """One `Telemetry`, as an adapter sees it."""

    route: Callable[[], Route]
    native_hooks: bool  # whether a hook into the runtime's private layout may be used
    operators: bool  # the default of that option
    names: ModelNames = field(default_factory=ModelNames)
    memory: bool = False  # whether runs record the resident memory
    attributes: Mapping[str, Any] = field(default_factory=dict)  # that every run gets


@dataclass(frozen=True, slots=True)
class Options:
    """The arguments of `Telemetry.instrument`. An adapter that lacks one raises TypeError."""

    name: str | None = None
    depth: int | None = None
    synchronize: bool = False
    operators: bool | None = None
    automatic: bool = False  # whether zero-code mode asks, which yields to the program

    def refuse_those_for_modules(self, what: str) -> None:
        if self.depth is not None or self.synchronize:
            raise TypeError(f"depth and synchronize are for PyTorch modules, not {what}")


class Adapter(Protocol):
    """A module with these functions. It is imported only once its runtime has been."""

    def accepts(self, target: object) -> bool: ...

    def instrument(self, host: Host, target: Any, options: Options) -> None:
        """Trace the target, in place of any earlier instrumenting."""

    def uninstrument(self, target: Any) -> None:
        """Undo `instrument`, if it was done."""

    def instrument_all(self, host: Host) -> Callable[[], None]:
        """Instrument each model that the program makes or calls. Returns the undo."""
