"""The model that `profile` measures, on each runtime."""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final, NamedTuple, Protocol

from opentelemetry import context as context_api

from otel_infer._adapters import Options, Run, RunRequest
from otel_infer._adapters.registry import adapter_for
from otel_infer._cli.vendors import switch_off_vendors_telemetry
from otel_infer._runtimes.model_files import Declared, Loaded, Wishes
from otel_infer._setup.telemetry import Telemetry
from otel_infer._util.errors import ConfigurationError, ModelError, OtelInferError
from otel_infer._util.log import logger
from otel_infer._util.text import one_line

_RUNS_A_BATCH: Final = 50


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

    def before_a_run(self) -> None:
        if self.warmup and self.telemetry._route.judge:  # Its first run was not measured.
            self.telemetry._route.judge.baseline(self.name).is_cold = False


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


class _OnOnnxRuntime:
    """Not instrumented as a service is, since that would profile a measured run for its shapes."""

    notes: Sequence[str] = ()

    def __init__(self, name: str, wishes: Wishes, scratch: Path) -> None:
        from otel_infer._runtimes.onnxruntime.access import find_access
        from otel_infer._runtimes.onnxruntime.model_file import ModelFile, resolve_providers

        providers = resolve_providers(wishes.providers)
        self._access = find_access(wishes.native_hooks)
        folder = None if self._access.hook else scratch
        self._file = ModelFile(
            wishes.path, name, providers, wishes.threads, folder, wishes.libraries
        )
        self.described = self._file.described

    def load(self) -> None:
        self._session = self._file.load()

    def inputs(self) -> Sequence[Declared]:
        from otel_infer._runtimes.onnxruntime.feeding import declared_inputs

        return declared_inputs(self._session, self._file.path)

    def measure(self, feeds: Mapping[str, Any], task: Task) -> None:
        from otel_infer._runtimes.onnxruntime import measuring

        described = {**self.described, "model": task.name}

        def reload() -> object:
            with task.telemetry.load(**described):
                return self._file.load()

        def new_run() -> Run:
            task.before_a_run()
            return task.telemetry.run(**described, memory=True)

        plan = measuring.Plan(
            self._file,
            feeds,
            task.warmup,
            new_run,
            task.on_run,
            task.telemetry._destinations.wait_for_files,
        )
        switch, hook, problem = self._access
        session, self._session = self._session, None if hook is None else self._session
        if hook is not None and switch is not None:
            measuring.measure_hooked(plan, session, task.runs, hook, switch)
        else:
            logger.warning(
                "these times include the profiler's work, for want of the step hook: %s", problem
            )
            # A session's profiler cannot be started again, so it serves one measurement.
            measuring.measure_profiled(plan, session or reload(), task.runs, reload)


class _Instrumented:
    """Traced by its runtime's adapter. Runs are finished in batches, so that exporting one does
    not compete with measuring the next.
    """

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
        host, target, stopped = task.telemetry._host, self._loaded.target, list[Run]()

        def new_run(request: RunRequest) -> Run:
            task.before_a_run()
            run = host.run(replace(request, memory=True))
            vars(run)["finish"] = lambda: stopped.append(run)
            return run

        def finish() -> None:
            for run in dict.fromkeys(stopped):
                del vars(run)["finish"]
                run.finish()
            stopped.clear()
            task.telemetry._destinations.wait_for_files()

        options = Options(task.name, **self._loaded.options)
        adapter_for(target).instrument(replace(host, run=new_run), target, options)
        try:
            call = self._loaded.bind(feeds)
            _warm_up(call, task.warmup)
            for done in range(1, task.runs + 1):
                call()
                task.on_run()
                if done % _RUNS_A_BATCH == 0:
                    finish()
        except OtelInferError:
            raise
        except Exception as error:
            raise ModelError(f"{self._wishes.path} failed to run: {one_line(error)}") from error
        finally:
            finish()


def _warm_up(call: Callable[[], object], runs: int) -> None:
    token = context_api.attach(
        context_api.set_value(context_api._SUPPRESS_INSTRUMENTATION_KEY, True)
    )
    try:
        for _ in range(runs):
            call()
    except Exception:
        return  # A measured run will fail in the same way, and show where.
    finally:
        context_api.detach(token)
