"""What `otel-infer profile` needs of a runtime."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Declared(NamedTuple):
    """One input of a model."""

    name: str
    type: str  # NumPy's name for its elements' type, or "str"
    shape: Sequence[int | str | None] | None  # A dimension is fixed, named, or free and unnamed.
    usual: Sequence[int] | None = None  # the shape that the file suggests, if it does
    optional: bool = False


class Wishes(NamedTuple):
    """What the command line asks for. A runtime refuses what it cannot do."""

    path: Path
    threads: int | None
    providers: Sequence[str]  # or devices
    native_hooks: bool
    libraries: Sequence[Path] = ()  # of custom operators


class Loaded(NamedTuple):
    """The result of `load(wishes)` in a runtime's module `model_file`.

    That raises ModelError for a file that it cannot load. `check(wishes)` comes first, and is not
    timed: it runs any trial process, and raises ConfigurationError for a wish.
    """

    target: Any  # for `Telemetry.instrument`
    inputs: Sequence[Declared]
    # Takes an array for each input, and returns what runs the model once on those.
    bind: Callable[[Mapping[str, Any]], Callable[[], object]]
