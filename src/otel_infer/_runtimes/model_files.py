"""What `otel-infer profile` needs of a runtime."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple


class Extent(NamedTuple):
    """What a model says of one named dimension."""

    usual: int | None  # None if the user must give it
    least: int = 1
    most: int | None = None

    @property
    def limits(self) -> str:
        return f"{self.least} or more" if self.most is None else f"{self.least} to {self.most}"


class Declared(NamedTuple):
    """One input of a model."""

    name: str
    type: str  # NumPy's name for its elements' type, or "str", or "" if the model does not say
    shape: Sequence[int | str | None] | None  # A dimension is fixed, named, or free and unnamed.
    usual: Sequence[int] | None = None  # the shape that the file suggests, if it does
    optional: bool = False
    extents: Mapping[str, Extent] = MappingProxyType({})  # by the names in its shape
    # Makes its values from a shape and NumPy's generator, where the usual ones would not do.
    make: Callable[[Sequence[int], Any], Any] | None = None


class Wishes(NamedTuple):
    """What the command line asks for. A runtime refuses what it cannot do."""

    path: Path  # or, if nothing is there, a model's id on Hugging Face
    threads: int | None
    providers: Sequence[str]  # or devices
    native_hooks: bool
    libraries: Sequence[Path] = ()  # of custom operators
    trusted: bool = False  # whether code that comes with the model may run
    signature: str | None = None  # the one to measure, of a LiteRT model's


class Loaded(NamedTuple):
    """The result of `load(wishes)` in a runtime's module `model_file`.

    That raises ModelError for a file that it cannot load. `check(wishes)` comes first, and is not
    timed: it runs any trial process, and raises ConfigurationError for a wish.
    """

    target: Any  # for `Telemetry.instrument`
    inputs: Sequence[Declared]
    # Takes an array for each input, and returns what runs the model once on those.
    bind: Callable[[Mapping[str, Any]], Callable[[], object]]
    notes: Sequence[str] = ()  # sentences about what a run is, for the user
    options: Mapping[str, Any] = MappingProxyType({})  # for `Telemetry.instrument`
