"""`configure`, and the `Telemetry` that ties observers, pipeline and exporters together."""

import dataclasses
import importlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Final, Self, TypeVar

from opentelemetry import context as context_api
from opentelemetry import trace

from otel_infer import _attributes as names
from otel_infer._adapters import adapter_for
from otel_infer._backends import Backend
from otel_infer._destinations import LONGEST_WAIT_SECONDS, Destinations
from otel_infer._environment import Sources
from otel_infer._errors import ConfigurationError
from otel_infer._jobs import checked_count, checked_name
from otel_infer._limits import NO_LIMITS
from otel_infer._log import warn
from otel_infer._observers.protocol import ExecutionObserver
from otel_infer._observers.route import RunRequest
from otel_infer._observers.spans import current
from otel_infer._observers.subject import Subject
from otel_infer._pipeline import process
from otel_infer._pipeline.channel import Stats
from otel_infer._pipeline.detail import Detail
from otel_infer._plain_run import PlainRun
from otel_infer._records import Annotations
from otel_infer._routing import Router, global_provider
from otel_infer._run import Run
from otel_infer._settings import Settings, read_settings

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

Model = TypeVar("Model")

_FLUSH_SECONDS: Final = 10.0
_EXIT_SECONDS: Final = 5.0


def configure(
    *,
    service_name: str | None = None,
    otlp_endpoint: str | None = None,
    otlp_protocol: str | None = None,
    otlp_headers: Mapping[str, str] | None = None,
    chrome_trace: str | os.PathLike[str] | None = None,
    chrome_trace_max_bytes: int | None = None,
    chrome_trace_max_files: int | None = None,
    exec_time: str | os.PathLike[str] | None = None,
    summary: str | os.PathLike[str] | None = None,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: "MeterProvider | None" = None,
    detail: Detail | None = None,
    max_spans_per_run: int | None = None,
    max_spans_per_trace: int | None = None,
    error_messages: bool | None = None,
) -> "Telemetry":
    """Set up tracing. Arguments beat environment variables, which beat defaults.

    Raises `ConfigurationError` for a setting that cannot be used, and `ExecTimeError` for an
    exec-time file that cannot be read or written.
    """
    arguments = dict(locals())
    if isinstance(tracer_provider, trace.ProxyTracerProvider):
        tracer_provider = None  # It stands for the global provider, which is not set yet.
    for name, method in (("tracer_provider", "get_tracer"), ("meter_provider", "get_meter")):
        if arguments[name] is not None and not hasattr(arguments[name], method):
            expected, given = name.title().replace("_", ""), type(arguments[name]).__name__
            raise ConfigurationError(f"{name}: expected a {expected}, not {given}")
    provider = tracer_provider or global_provider()
    settings = read_settings(arguments, provider is not None, Sources())
    return Telemetry(settings, provider, meter_provider)


def _deadline(timeout: float | None) -> float:
    longest = LONGEST_WAIT_SECONDS
    return time.monotonic() + (longest if timeout is None else min(timeout, longest))


class Telemetry:
    """Starts runs and exports them. Made by `configure`; leaving its `with` block shuts it down."""

    def __init__(
        self,
        settings: Settings,
        provider: trace.TracerProvider | None,
        meter_provider: "MeterProvider | None" = None,
        open_files: bool = True,
    ) -> None:
        from otel_infer._providers import limits_of

        self._settings = settings
        self._lock = threading.RLock()
        self._subject = Subject()
        self._backends: dict[str, Backend] = {}
        self._destinations = Destinations(settings, limits_of(provider))
        if open_files:
            self._destinations.open_files(settings)
        self._router = Router(
            settings, provider, meter_provider, self._destinations, self._exit_first
        )
        process.watch_forks(self)
        self._exit_first()

    def run(
        self,
        model: str,
        *,
        runtime: str | None = None,
        attributes: Mapping[str, Any] | None = None,
        memory: bool = False,
    ) -> Run:
        """A context manager for one execution of a model. `memory` records resident memory."""
        request = self._request(model, runtime, attributes, is_load=False, memory=memory)
        return Run(request, self._router.current, self._subject, self._backends)

    def load(
        self, model: str, *, runtime: str | None = None, attributes: Mapping[str, Any] | None = None
    ) -> Run:
        """A context manager for loading a model: a span, with resident memory before and after."""
        request = self._request(model, runtime, attributes, is_load=True, memory=True)
        return Run(request, self._router.current, Subject(), self._backends)

    def instrument(
        self,
        target: Model,
        *,
        name: str | None = None,
        depth: int | None = None,
        synchronize: bool = False,
    ) -> Model:
        """Trace an ONNX Runtime session or a PyTorch module. Returns the object to call.

        For a module, `depth` limits how far down submodules become jobs, and `synchronize` waits
        for the GPU around each job of a detailed run. Instrumenting again replaces the settings.
        """
        name = None if name is None else checked_name(name, "a model's name")
        depth = None if depth is None else checked_count(depth, "depth", 2**31)
        adapter = adapter_for(target)
        if not self._settings.disabled:
            adapter.instrument(self, target, name, depth, synchronize)
        return target

    def uninstrument(self, target: Model) -> Model:
        """Restore what `instrument` changed, if anything."""
        adapter_for(target).uninstrument(target)
        return target

    def _request(
        self,
        model: str,
        runtime: str | None,
        attributes: Mapping[str, Any] | None,
        is_load: bool,
        memory: bool,
    ) -> RunRequest:
        model = checked_name(model, "a model's name")
        described = Annotations()
        if attributes:
            NO_LIMITS.add_attributes(described, attributes)
        described.attributes[names.MODEL_NAME] = model
        if runtime is not None:
            described.attributes[names.RUNTIME_NAME] = str(runtime)
        return RunRequest(model, described, is_load, memory)

    def _adapter_run(self, request: RunRequest) -> Run:
        context = context_api.get_current()
        if context:
            if context.get(context_api._SUPPRESS_INSTRUMENTATION_KEY):
                return Run(request, lambda: self._router.nowhere, Subject(), {})
        elif not (self._subject.observers or self._backends or current.get()):
            try:
                route = self._router.current()
                if channel := route.plain_channel():
                    if not (request.has_jobs and route.policy.picks(request.model)):
                        return PlainRun(route, request, context, channel)  # type: ignore[return-value]
                    request = dataclasses.replace(request, picked=True)
            except Exception:
                warn("a run of %r could not be traced", request.model, traceback=True)
        return Run(request, self._router.current, self._subject, self._backends)

    def compile_backend(self, backend: Any = "inductor") -> Callable[..., Any]:
        """A backend for `torch.compile` that makes a job of each subgraph `backend` compiles."""
        compiling = importlib.import_module("otel_infer._runtimes.torch.compiling")
        wrapped: Callable[..., Any] = compiling.make_backend(self, backend)
        return wrapped

    def add_backend(self, backend: Backend) -> None:
        """Say how to time the jobs of an asynchronous device, in runs made from now on."""
        if not isinstance(backend, Backend):
            raise TypeError(f"expected a Backend, not {backend!r}")
        with self._lock:
            self._backends = {**self._backends, backend.name: backend}

    def add_observer(self, observer: ExecutionObserver) -> None:
        """Tell an observer of every run that is made from now on."""
        if not isinstance(observer, ExecutionObserver):
            raise TypeError(f"expected an instance of ExecutionObserver, not {observer!r}")
        with self._lock:
            self._subject = self._subject.with_observer(observer)

    def remove_observer(self, observer: ExecutionObserver) -> None:
        """It still hears the end of runs that are under way."""
        with self._lock:
            self._subject = self._subject.without_observer(observer)

    def stats(self) -> dict[str, Stats]:
        """Spans by destination. Under `"recorder"`, `dropped` counts calls that made no span."""
        return self._router.stats()

    def flush(self, timeout: float | None = _FLUSH_SECONDS) -> bool:
        """Deliver the finished runs and write exec time, within `timeout` seconds.

        True only if everything was delivered, and nothing was dropped since the last flush.
        """
        deadline = _deadline(timeout)
        return self._destinations.flush(deadline)

    def shutdown(self, timeout: float | None = _FLUSH_SECONDS) -> bool:
        """Flush, then stop. What is not delivered by then, or comes later, counts as dropped."""
        deadline = _deadline(timeout)
        delivered = self._destinations.flush(deadline)
        return self._close(deadline) and delivered

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _exit_first(self) -> None:
        """Our exit handler must run before that of any provider that we feed."""
        if not self._destinations.closed:
            process.call_first_at_exit(self._at_exit)

    def _close(self, deadline: float) -> bool:
        process.cancel_at_exit(self._at_exit)
        return self._destinations.close(deadline)

    def _at_exit(self) -> None:
        deadline = _deadline(_EXIT_SECONDS)
        if self._settings.flush_at_exit:
            self._destinations.flush(deadline)
        else:
            self._destinations.drain(deadline)
        self._close(deadline)
        self._destinations.warn_of_unwritten()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._router.after_fork()
        self._destinations.after_fork()
