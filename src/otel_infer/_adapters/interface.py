"""What an adapter is, and what it is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from otel_infer._adapters.model_names import ModelNames
from otel_infer._delivery.route import Route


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
