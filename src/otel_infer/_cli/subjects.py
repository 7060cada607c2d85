"""The model that `profile` measures, on each runtime."""

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple, Protocol

from opentelemetry import context as context_api

from otel_infer._adapters import Host, Options, TracedModel
from otel_infer._adapters.registry import adapter_for
from otel_infer._cli.vendors import switch_off_vendors_telemetry
from otel_infer._model import attributes as names
from otel_infer._runtimes.model_files import Declared, Loaded, Wishes
from otel_infer._setup.telemetry import Telemetry
from otel_infer._util.errors import ConfigurationError, ModelError, OtelInferError
from otel_infer._util.log import logger
from otel_infer._util.otel_compat import suppress_instrumentation
from otel_infer._util.text import one_line

_RUNS_A_BATCH: Final = 50
# A session's profiler holds 2 KB an event, stops at a million, and cannot be started again.
_EVENTS_A_SESSION: Final = 200_000
_RUNS_IN_FIRST_SESSION: Final = 100


class Runtime(NamedTuple):
    title: str
    extra: str
    suffixes: tuple[str, ...]
    takes_libraries: bool = False  # of custom operators
    package: str | None = None  # ours, if it is not named after the runtime


# A file goes to the first that takes its suffix, and one with an unknown suffix to the first.
RUNTIMES: Final = {
    "onnxruntime": Runtime("ONNX Runtime", "onnx", (".onnx", ".ort"), takes_libraries=True),
    "openvino": Runtime("OpenVINO", "openvino", (".xml",)),
    "litert": Runtime("LiteRT", "litert", (".tflite",)),
    "onert": Runtime("onert", "onert", (".circle",)),
    "pytorch": Runtime("PyTorch", "torch", (".pt2",), takes_libraries=True, package="torch"),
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


@contextmanager
def needing(runtime: str) -> Iterator[None]:
    switch_off_vendors_telemetry()
    try:
        yield
    except ImportError as error:
        title, extra = RUNTIMES[runtime][:2]
        raise OtelInferError(
            f"{one_line(error)}: this command needs otel-infer's extra [{extra}], or {title}"
        ) from None


@dataclass(frozen=True, slots=True)
class Task:
    telemetry: Telemetry
    name: str  # of the model, in these runs
    warmup: int
    runs: int
    on_run: Callable[[], None]

    @property
    def host(self) -> Host:
        return replace(self.telemetry._host, memory=True)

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
        if begun and (judge := self.telemetry._route.judge):
            judge.baseline(self.name).is_cold = False  # Its first run was not measured.
        return begun

    def measure(self, call: Callable[[], object]) -> None:
        for done in range(0, self.runs, _RUNS_A_BATCH):
            with self.telemetry._destinations.held():
                for _ in range(min(_RUNS_A_BATCH, self.runs - done)):
                    call()
                    self.on_run()


class Subject(Protocol):
    described: dict[str, Any]  # the arguments of its loads and runs
    notes: Sequence[str]  # for the user, once it is loaded

    def load(self) -> None:
        """It is timed, so it does nothing that only we need."""

    def inputs(self) -> Sequence[Declared]: ...

    def measure(self, feeds: Mapping[str, Any], task: Task) -> None:
        """Raises ModelError at the first run that fails, having recorded it."""


def subject_for(runtime: str, name: str, wishes: Wishes, scratch: Path) -> Subject:
    with needing(runtime):
        if runtime == "onnxruntime":
            return _OnOnnxRuntime(name, wishes, scratch)
        return _Instrumented(runtime, name, wishes)


@contextmanager
def _failing_as(path: Path) -> Iterator[None]:
    try:
        yield
    except OtelInferError:
        raise
    except Exception as error:
        raise ModelError(f"{path} failed to run: {one_line(error)}") from error


class _OnOnnxRuntime:
    """Without the step hook, its jobs come from the session's own profiler."""

    notes: Sequence[str] = ()

    def __init__(self, name: str, wishes: Wishes, scratch: Path) -> None:
        from otel_infer._runtimes.onnxruntime import adapter, model_file

        providers = model_file.resolve_providers(wishes.providers)
        self._wishes, self._problem = wishes, adapter.HOOK.status(wishes.native_hooks).problem
        self._open = partial(model_file.open_session, wishes, scratch if self._problem else None)
        backend = {names.BACKEND: ", ".join(providers)}
        self.described: dict[str, Any] = {"model": name, "runtime": "onnxruntime"}
        self.described["attributes"] = backend

    def load(self) -> None:
        self._session = self._open()

    def inputs(self) -> Sequence[Declared]:
        from otel_infer._runtimes.onnxruntime.feeding import declared_inputs

        return declared_inputs(self._session, self._wishes.path)

    def measure(self, feeds: Mapping[str, Any], task: Task) -> None:
        from otel_infer._runtimes.onnxruntime import adapter, feeding

        host = replace(task.host, attributes=self.described["attributes"])
        with _failing_as(self._wishes.path):
            if self._problem:
                self._measure_profiled(feeds, task, TracedModel(host, task.name, "onnxruntime"))
            else:
                adapter.instrument(host, self._session, Options(task.name))
                task.warm_up(call := feeding.runner(self._session, feeds))
                task.measure(call)

    def _measure_profiled(self, feeds: Mapping[str, Any], task: Task, model: TracedModel) -> None:
        from otel_infer._runtimes.onnxruntime import feeding, profile, session_profile

        why = self._problem
        logger.warning(
            "these times include the profiler's work, for want of the step hook: %s", why
        )
        described: dict[str, Any] = {**self.described, "model": task.name}
        reader, left, batch = profile.ProfileReader(), task.runs, _RUNS_IN_FIRST_SESSION
        while batch := min(batch, left):
            if self._session is None:
                with task.telemetry.load(**described):
                    self.load()
            session, self._session, left = self._session, None, left - batch
            call = feeding.runner(session, feeds)
            runs = session_profile.SessionProfile(model, session, reader)
            unmeasured = task.warm_up(call)
            with task.telemetry._destinations.held():
                try:
                    for _ in range(batch):
                        runs.measure(call, lambda: {key: one.shape for key, one in feeds.items()})
                        task.on_run()
                finally:
                    events_a_run = runs.end(unmeasured, sys.exception())
            batch = max(1, _EVENTS_A_SESSION // events_a_run - task.warmup)


class _Instrumented:
    """Traced by its runtime's adapter."""

    notes: Sequence[str] = ()

    def __init__(self, runtime: str, name: str, wishes: Wishes) -> None:
        package = RUNTIMES[runtime].package or runtime
        self._module = importlib.import_module(f"otel_infer._runtimes.{package}.model_file")
        self._module.check(wishes)
        self._wishes = wishes
        self.described = {"model": name, "runtime": runtime}

    def load(self) -> None:
        loaded: Loaded = self._module.load(self._wishes)
        self._loaded, self.notes = loaded, loaded.notes

    def inputs(self) -> Sequence[Declared]:
        return self._loaded.inputs

    def measure(self, feeds: Mapping[str, Any], task: Task) -> None:
        target, options = self._loaded.target, Options(task.name, **self._loaded.options)
        adapter_for(target).instrument(task.host, target, options)
        with _failing_as(self._wishes.path):
            task.warm_up(call := self._loaded.bind(feeds))
            task.measure(call)
