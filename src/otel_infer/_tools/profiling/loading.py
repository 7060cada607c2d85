"""What `otel-infer profile` needs of a runtime."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Final, NamedTuple

from opentelemetry import context as context_api

from otel_infer._adapters import Host, Options
from otel_infer._adapters.registry import adapter_for
from otel_infer._tools.telemetry import CommandTelemetry
from otel_infer._util.errors import ConfigurationError
from otel_infer._util.otel_compat import suppress_instrumentation

_RUNS_A_BATCH: Final = 50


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


class LoadOptions(NamedTuple):
    """What the command line asks for. A runtime refuses what it cannot do."""

    path: Path  # or, if nothing is there, a model's id on Hugging Face
    threads: int | None
    providers: Sequence[str]  # or devices
    native_hooks: bool
    libraries: Sequence[Path] = ()  # of custom operators
    trusted: bool = False  # whether code that comes with the model may run
    signature: str | None = None  # the one to measure, of a LiteRT model's


class Runtime(NamedTuple):
    title: str
    extra: str
    suffixes: tuple[str, ...]
    takes_libraries: bool = False  # of custom operators
    module: str | None = None  # its loader, if it is not named after the runtime


# A file goes to the first that takes its suffix, and one with an unknown suffix to the first.
RUNTIMES: Final = {
    "onnxruntime": Runtime("ONNX Runtime", "onnx", (".onnx", ".ort"), takes_libraries=True),
    "openvino": Runtime("OpenVINO", "openvino", (".xml",)),
    "litert": Runtime("LiteRT", "litert", (".tflite",)),
    "onert": Runtime("onert", "onert", (".circle",)),
    "pytorch": Runtime(
        "PyTorch", "torch", (".pt2",), takes_libraries=True, module="pytorch.loader"
    ),
}


def runtime_for(path: Path) -> str:
    if (path / "metadata" / "MANIFEST").is_file():
        return "onert"
    if not path.exists() or (path / "config.json").is_file():  # Hugging Face's id or folder
        return "pytorch"
    if path.is_dir():
        raise ConfigurationError(f"{path} is a folder: name the model's file")
    takers = (name for name, one in RUNTIMES.items() if path.suffix.lower() in one.suffixes)
    return next(takers, "onnxruntime")


@dataclass(frozen=True, slots=True)
class Task:
    """The runs to make at one size of the inputs."""

    telemetry: CommandTelemetry
    name: str  # of the model, in these runs
    attributes: dict[str, Any]  # of its loads and runs
    warmup: int
    runs: int
    on_run: Callable[[], None]

    @property
    def host(self) -> Host:
        return self.telemetry.host(self.attributes)

    def warm_up(self, call: Callable[[], object]) -> int:
        """Return how many runs were begun. A failure is left for a measured run to show."""
        token, begun = suppress_instrumentation(), 0
        try:
            with suppress(Exception):
                while begun < self.warmup:
                    begun += 1
                    call()
        finally:
            context_api.detach(token)
        if begun:
            self.telemetry.note_warm_up(self.name)
        return begun

    def measure(self, call: Callable[[], object]) -> None:
        for done in range(0, self.runs, _RUNS_A_BATCH):
            with self.telemetry.held():
                for _ in range(min(_RUNS_A_BATCH, self.runs - done)):
                    call()
                    self.on_run()


class Loaded(NamedTuple):
    """What `load(options)` returns, in each runtime's module. It raises ModelError if it cannot.

    `check(options)` comes first, and is not timed. It runs any trial, raises ConfigurationError for
    an option that the runtime lacks, and may return attributes for the loads and runs.
    """

    target: Any  # for `Telemetry.instrument`
    inputs: Iterable[Declared]  # read once, after the load has been timed
    # Takes an array for each input, and returns what runs the model once on those.
    bind: Callable[[Mapping[str, Any]], Callable[[], object]]
    notes: Sequence[str] = ()  # sentences about what a run is, for the user
    options: Mapping[str, Any] = MappingProxyType({})  # for `Telemetry.instrument`
    # Makes the runs itself, where the runtime's adapter would give them no jobs.
    own_measure: Callable[[Mapping[str, Any], Task], None] | None = None

    def measure(self, feeds: Mapping[str, Any], task: Task) -> None:
        if self.own_measure is not None:
            self.own_measure(feeds, task)
            return
        tracing = Options(task.name, **self.options)
        adapter_for(self.target).instrument(task.host, self.target, tracing)
        task.warm_up(call := self.bind(feeds))
        task.measure(call)


class OwnCodeError(ConfigurationError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"this model could run code of its own: {reason}. "
            "If you trust whoever made it, pass --trust-model-code"
        )
