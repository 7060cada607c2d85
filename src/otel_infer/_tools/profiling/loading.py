"""The interface between `otel-infer profile` and each runtime's loader.

A loader is the module of this package that is named as in `RUNTIMES`. It has two functions:

- `check(options)` comes first, and is not timed. It runs any trial, raises ConfigurationError for
  an option that the runtime lacks, and may return attributes for the loads and runs.
- `load(options)` is timed. It returns a `LoadedModel`, or raises ModelError.

For `--tune`, all but PyTorch's and llama.cpp's have `describe(target, options)`, which returns the
`LoadedModel` for a model that a program of `tuning/variants.py` has loaded.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Final, NamedTuple

from opentelemetry import context as context_api

from otel_infer._adapters import Options
from otel_infer._adapters.registry import adapter_for
from otel_infer._runtimes import versions
from otel_infer._tools.telemetry import CommandTelemetry
from otel_infer._util.errors import ConfigurationError, ModelError, OtelInferError
from otel_infer._util.otel_compat import suppress_instrumentation
from otel_infer._util.text import one_line

_RUNS_PER_BATCH: Final = 50


class DimensionRange(NamedTuple):
    """The sizes that a model takes for one named dimension."""

    default: int | None  # None if the user must give it
    minimum: int = 1
    maximum: int | None = None

    def describe(self) -> str:
        return f"{self.minimum} " + ("or more" if self.maximum is None else f"to {self.maximum}")


class InputSpec(NamedTuple):
    """What a model says about one of its inputs."""

    name: str
    type: str  # NumPy's name for its elements' type, or "str", or "" if the model does not say
    shape: Sequence[int | str | None] | None  # A dimension is fixed, named, or free and unnamed.
    default_shape: Sequence[int] | None = None  # if the file suggests one
    optional: bool = False
    ranges: Mapping[str, DimensionRange] = MappingProxyType({})  # by the names in its shape
    # Makes its values from a shape and NumPy's generator, where the usual ones would not do.
    generate: Callable[[Sequence[int], Any], Any] | None = None


class LoadOptions(NamedTuple):
    """What the command line asks for. A runtime refuses what it cannot do."""

    path: Path  # or, if nothing is there, a model's id on Hugging Face
    threads: int | None
    providers: Sequence[str]  # or devices
    native_hooks: bool
    libraries: Sequence[Path] = ()  # of custom operators
    trusted: bool = False  # whether code that comes with the model may run
    signature: str | None = None  # the one to measure, of a LiteRT model's


class RuntimeInfo(NamedTuple):
    title: str
    extra: str  # of otel-infer, which installs it
    suffixes: tuple[str, ...]
    takes_libraries: bool = False  # of custom operators
    is_tunable: bool = True


# A file whose suffix is not here goes to ONNX Runtime.
RUNTIMES: Final = {
    "onnxruntime": RuntimeInfo("ONNX Runtime", "onnx", (".onnx", ".ort"), takes_libraries=True),
    "openvino": RuntimeInfo("OpenVINO", "openvino", (".xml",)),
    "litert": RuntimeInfo("LiteRT", "litert", (".tflite",)),
    "onert": RuntimeInfo("onert", "onert", (".circle",)),
    "llama_cpp": RuntimeInfo("llama-cpp-python", "llama-cpp", (".gguf",), is_tunable=False),
    "pytorch": RuntimeInfo("PyTorch", "torch", (".pt2",), takes_libraries=True),
}


def runtime_for(path: Path) -> str:
    if (path / "metadata" / "MANIFEST").is_file():
        return "onert"
    if not path.exists() or (path / "config.json").is_file():  # Hugging Face's id or folder
        return "pytorch"
    if path.is_dir():
        raise ConfigurationError(f"{path} is a folder: name the model's file")
    matches = (name for name, info in RUNTIMES.items() if path.suffix.lower() in info.suffixes)
    return next(matches, "onnxruntime")


def version_of(path: Path) -> str | None:
    """Return the version that an adapter gives an ONNX or OpenVINO model in this file."""
    if path.suffix.lower() == ".xml":
        return versions.of_files(path, path.with_suffix(".bin"))
    return versions.of_files(path, f"{path}.data", f"{path}_data")


@dataclass(frozen=True, slots=True)
class ProfileTask:
    """The runs to make at one size of the inputs."""

    telemetry: CommandTelemetry
    name: str  # of the model, in these runs
    attributes: dict[str, Any]  # of its loads and runs
    warmup: int
    runs: int
    on_run: Callable[[], None]

    def warm_up(self, call: Callable[[], object]) -> int:
        """Make the untraced runs, and return how many began. A measured run will show a failure."""
        token, started = suppress_instrumentation(), 0
        try:
            with suppress(Exception):
                while started < self.warmup:
                    started += 1
                    call()
        finally:
            context_api.detach(token)
        if started:
            self.telemetry.note_warm_up(self.name)
        return started

    def measure(self, call: Callable[[], object]) -> None:
        """Make the measured runs, and export them only between batches."""
        for done in range(0, self.runs, _RUNS_PER_BATCH):
            with self.telemetry.exports_paused():
                for _ in range(min(_RUNS_PER_BATCH, self.runs - done)):
                    call()
                    self.on_run()


class LoadedModel(NamedTuple):
    """A model that is ready to be given inputs and measured."""

    target: Any  # for `Telemetry.instrument`
    inputs: Iterable[InputSpec]  # read once, after the load has been timed
    # Takes an array for each input, and returns what runs the model once on those.
    bind: Callable[[Mapping[str, Any]], Callable[[], object]]
    notes: Sequence[str] = ()  # sentences about what a run is, for the user
    options: Mapping[str, Any] = MappingProxyType({})  # for `Telemetry.instrument`
    # Makes the runs itself, where the runtime's adapter would give them no jobs.
    custom_measure: Callable[[Mapping[str, Any], ProfileTask], None] | None = None
    # Returns the latest run's outputs, given what that run returned.
    outputs: Callable[[Any], Any] = lambda result: result
    precision: str | None = None  # in which it computes, if its runtime chooses that

    def measure(self, feeds: Mapping[str, Any], task: ProfileTask) -> None:
        if self.custom_measure is not None:
            self.custom_measure(feeds, task)
            return
        host, tracing = task.telemetry.host(task.attributes), Options(task.name, **self.options)
        adapter_for(self.target).instrument(host, self.target, tracing)
        task.warm_up(call := self.bind(feeds))
        task.measure(call)


@contextmanager
def model_errors(prefix: str, caught: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    """Turn a runtime's exception in the block into a one-line ModelError. Ours pass as they are."""
    try:
        yield
    except OtelInferError:
        raise
    except caught as error:
        raise ModelError(f"{prefix}: {one_line(error)}") from error


class UntrustedCodeError(ConfigurationError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"this model could run code of its own: {reason}. "
            "If you trust whoever made it, pass --trust-model-code"
        )
