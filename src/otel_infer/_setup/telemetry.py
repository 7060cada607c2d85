"""`configure`, and the `Telemetry` that ties observers, pipeline and exporters together."""

import importlib
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Final, Self, TypeVar

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

from otel_infer._adapters import Host, Options
from otel_infer._adapters.registry import adapter_for, prepare_runtimes
from otel_infer._core import core
from otel_infer._delivery.caps import SpanCaps
from otel_infer._delivery.channel import Stats
from otel_infer._delivery.detail import Detail
from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._model.jobs import checked_count, checked_name
from otel_infer._model.limits import NO_LIMITS, Limits
from otel_infer._model.records import Annotations, RunSpec
from otel_infer._model.shapes import checked_shapes
from otel_infer._run.backends import Backend
from otel_infer._run.batch import Batch, Ticket, new_ticket
from otel_infer._run.run import ExecutionObserver, Run
from otel_infer._setup import termination
from otel_infer._setup.destinations import MAX_WAIT_SECONDS, STATS_SECONDS, Destinations
from otel_infer._setup.routing import global_meters, global_provider, route_through
from otel_infer._setup.settings import Settings, read_settings
from otel_infer._util import forks, otel_compat, process
from otel_infer._util.environment import Sources
from otel_infer._util.errors import ConfigurationError
from otel_infer._util.interrupts import new_lock
from otel_infer._util.log import logger
from otel_infer._util.text import one_line
from otel_infer._verdict.findings import Finding
from otel_infer._verdict.judge import Judge

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

    from otel_infer._exporters.metrics import MetricsExporter, SpanTotals
    from otel_infer._exporters.otlp.metrics import MetricsSender

Model = TypeVar("Model")

_FLUSH_SECONDS: Final = 10.0
_EXIT_SECONDS: Final = 5.0
_MAX_SPECS: Final = 1024


def configure(
    *,
    service_name: str | None = None,
    otlp_endpoint: str | None = None,
    otlp_protocol: str | None = None,
    otlp_headers: Mapping[str, str] | None = None,
    otlp_max_request_bytes: int | None = None,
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
    short_names: bool | None = None,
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
            expected, actual = name.title().replace("_", ""), type(arguments[name]).__name__
            raise ConfigurationError(f"{name}: expected a {expected}, not {actual}")
    provider = tracer_provider or global_provider()
    settings = read_settings(arguments, provider is not None, Sources())
    return start_telemetry(settings, provider, meter_provider)


def start_telemetry(
    settings: Settings,
    provider: trace.TracerProvider | None,
    meter_provider: "MeterProvider | None" = None,
) -> "Telemetry":
    """Make a `Telemetry`, which is switched off if the process is out of threads or memory."""
    try:
        return Telemetry(settings, provider, meter_provider)
    except Exception as error:
        if not process.is_exhaustion(error):
            raise
        logger.warning("tracing is off, for lack of threads or memory: %s", one_line(error))
        return Telemetry(Settings(disabled=True, native_hooks=False), None)


def _resource_and_limits(settings: Settings, provider: object) -> tuple[Any, Limits]:
    if settings.disabled:
        return None, Limits()  # It must need no thread and no import.
    from otel_infer._setup.providers import default_resource, limits_of

    # Making a resource imports thread pools, and a provider that is older than that import
    # deadlocks in a forked child. So the application's own resource is used where it has one.
    resource = getattr(provider, "resource", None) or default_resource(settings.service_name)
    return resource, limits_of(provider)


def _with_attributes(run: Run, attributes: Mapping[str, Any]) -> Run:
    annotations = run._mutable_annotations()
    NO_LIMITS.add_attributes(annotations, attributes)
    annotations.attributes.update(run._initial_annotations.attributes)
    return run


def _flush_providers(providers: Mapping[str, Any], deadline: float) -> None:
    """Flush each provider on a thread of its own, since the SDK ignores the timeout."""

    def flush(name: str) -> None:
        try:
            providers[name].force_flush(int(max(0.0, deadline - time.monotonic()) * 1000))
        except Exception as error:
            logger.warning("the %s provider could not be flushed: %s", name, one_line(error))

    flushable = [name for name, provider in providers.items() if hasattr(provider, "force_flush")]
    threads = [process.start_worker("provider's flush", partial(flush, name)) for name in flushable]
    for name, thread in zip(flushable, threads, strict=True):
        if thread is not None:
            thread.join(max(0.0, deadline - time.monotonic()))
        if thread is None or thread.is_alive():
            logger.warning("the %s provider had not sent all that it held at the end", name)


def _deadline(timeout: float | None) -> float:
    seconds = MAX_WAIT_SECONDS if timeout is None else min(timeout, MAX_WAIT_SECONDS)
    return time.monotonic() + seconds


class Telemetry:
    """Starts runs and exports them. Made by `configure`; leaving its `with` block shuts it down."""

    def __init__(
        self,
        settings: Settings,
        provider: trace.TracerProvider | None,
        meter_provider: "MeterProvider | None" = None,
        open_files: bool = True,
    ) -> None:
        self._settings, self._provider, self._meter_provider = settings, provider, meter_provider
        self._lock = new_lock()
        self._cached_spec = lru_cache(_MAX_SPECS)(self._make_spec)
        self._span_totals: SpanTotals | None = None
        self._metrics_exporter: MetricsExporter | None = None
        self._metrics_sender: MetricsSender | None = None  # until the program sets a meter provider
        resource, limits = _resource_and_limits(settings, provider)
        self._destinations = destinations = Destinations(settings, limits)
        if open_files:
            destinations.open_files(settings)
        self._host = Host(
            self._adapter_route,
            settings.native_hooks,
            settings.operators,
            device_time=settings.device_time,
        )

        caps = SpanCaps(settings.max_spans_per_run, settings.max_spans_per_trace)
        self._suppressed_route, self._route = Route(resource, caps), Route(resource, caps)
        self._provider_guards: tuple[otel_compat.Guard, ...] = (otel_compat.NEVER_HOLDS,)
        if not settings.disabled:
            process.note_event_loop()
            judge = Judge()
            destinations.worker.round_callbacks.append(judge.maintain)
            destinations.worker.tick_callbacks.append(self._watch_for_sigterm)
            if settings.otlp and settings.metrics_seconds:
                from otel_infer._exporters.otlp import metrics

                sender = metrics.MetricsSender(settings.otlp, resource, settings.metrics_seconds)
                destinations.worker.tick_callbacks.append(sender.start)
                self._metrics_sender = sender
            channels: dict[str, Any] = {
                "local_channels": destinations.local_channels,
                "every_run_channels": destinations.every_run_channels,
            }
            self._change_route(judge=judge, worker=destinations.worker, **channels)
            self._reroute()
            prepare_runtimes(settings.native_hooks)
        forks.call_in_child(self._after_fork)
        self._register_exit_handlers()

    def run(
        self,
        model: str,
        *,
        runtime: str | None = None,
        version: str | None = None,
        attributes: Mapping[str, Any] | None = None,
        memory: bool = False,
        input_shapes: Mapping[str, Iterable[int]] | Iterable[Iterable[int]] | None = None,
    ) -> Run:
        """Return a context manager for one execution of a model. `memory` records resident memory.

        `input_shapes`, such as `{"tokens": (1, 16)}`, lets a long input be told from a slow run.
        """
        spec = self._spec(model, runtime, version, False, memory)
        run = Run(spec, None if input_shapes is None else checked_shapes(input_shapes))
        return _with_attributes(run, attributes) if attributes else run

    def load(
        self, model: str, *, runtime: str | None = None, attributes: Mapping[str, Any] | None = None
    ) -> Run:
        """Return a context manager for loading a model: a span, with memory before and after."""
        run = Run(self._spec(model, runtime, None, True, True))
        return _with_attributes(run, attributes) if attributes else run

    def ticket(self) -> Ticket:
        """Return a ticket for the current request, to put in a batcher's queue with its input."""
        return new_ticket()

    def batch(self, tickets: Iterable[Ticket]) -> AbstractContextManager[object]:
        """Return a context manager for the batcher to put around its call of the model.

        The batch is a trace of its own, and each ticket's request gets a span that links to it.
        """
        return Batch(tickets, self._adapter_route)

    def instrument(
        self,
        target: Model,
        *,
        name: str | None = None,
        version: str | None = None,
        depth: int | None = None,
        synchronize: bool = False,
        operators: bool | None = None,
        device_time: bool | None = None,
    ) -> Model:
        """Trace a model of a runtime that has an adapter, or a Hugging Face object with one.

        Returns the object to call. For a module, `depth` limits how far down submodules become
        jobs, `operators` adds PyTorch's operators beneath them, `device_time` times its work on a
        GPU with CUDA events, and `synchronize` waits for the GPU around each job of a detailed run.
        Instrumenting again replaces the settings. `version` goes on every run, in place of a hash
        of the model.
        """
        name = None if name is None else checked_name(name, "a model's name")
        depth = None if depth is None else checked_count(depth, "depth", 2**31)
        version = None if version is None else checked_name(version, "a model's version")
        options = Options(
            name, depth, synchronize, operators, version=version, device_time=device_time
        )
        try:
            adapter = adapter_for(target)
            if not self._settings.disabled:
                adapter.instrument(self._host, target, options)
        except Exception as error:
            if not process.is_exhaustion(error):
                raise
            message = "a model is not traced, for lack of threads or memory: %s"
            logger.warning(message, one_line(error))
        return target

    def uninstrument(self, target: Model) -> Model:
        """Restore what `instrument` changed, if anything."""
        adapter_for(target).uninstrument(target)
        return target

    def _spec(
        self, model: str, runtime: str | None, version: str | None, is_load: bool, memory: bool
    ) -> RunSpec:
        if type(model) is not str:  # The cache might not be able to hash it.
            model = checked_name(model, "a model's name")
        runtime = None if runtime is None else str(runtime)
        version = None if version is None else str(version)
        return self._cached_spec(model, runtime, version, is_load, bool(memory))

    def _make_spec(
        self, model: str, runtime: str | None, version: str | None, is_load: bool, memory: bool
    ) -> RunSpec:
        model = checked_name(model, "a model's name")
        described = {
            names.MODEL_NAME: model,
            names.RUNTIME_NAME: runtime,
            names.MODEL_VERSION: version,
        }
        known = Annotations({key: value for key, value in described.items() if value is not None})
        symptoms = self._host.symptoms.of(model)
        return RunSpec(model, known, self._current_route, is_load, memory, symptoms=symptoms)

    def _adapter_route(self, context: Context | None) -> Route:
        is_suppressed = context_api.get_value(otel_compat.SUPPRESS_KEY, context)
        return self._suppressed_route if is_suppressed else self._current_route()

    def _current_route(self, _: Context | None = None) -> Route:
        if not core.guards_hold(self._route.guards):
            self._reroute()
        return self._route

    def _change_route(self, **changes: Any) -> None:
        with self._lock:
            self._route.is_current = False
            self._route = replace(self._route, is_current=True, **changes)

    def _reroute(self) -> None:
        """Follow the application, which may set its global providers, or add a processor, late."""
        with self._lock:
            # Each guard is taken before its provider is read, which another thread may set.
            global_guards = [otel_compat.guard_global_provider("trace")]
            provider = self._provider or global_provider()
            if provider is not self._provider or not core.guards_hold(self._provider_guards):
                route = route_through(provider, self._settings, self._destinations, self._route)
                self._route.is_current, route.is_current = False, True
                self._provider, self._provider_guards = provider, route.guards
                # Until the last line sets the guards, other threads come here and wait.
                route.guards, self._route = (otel_compat.NEVER_HOLDS,), route
                self._register_exit_handlers()
            global_guards = global_guards if provider is None else []
            if self._route.meters is None or self._metrics_sender is not None:
                guard = otel_compat.guard_global_provider("metrics")
                meters = self._meter_provider or global_meters()
                # The API's stand-in and its no-op provider have nothing to shut down.
                if meters is not None and hasattr(meters, "shutdown"):
                    self._stop_sending_metrics()
                    self._adopt_meters(meters)
                elif self._meter_provider is None:
                    global_guards.append(guard)
                    if self._metrics_sender is not None and self._route.meters is None:
                        self._adopt_meters(self._metrics_sender.provider)
            self._change_route(guards=(*self._provider_guards, *global_guards))

    def _adopt_meters(self, provider: "MeterProvider") -> None:
        from otel_infer._exporters.metrics import MetricsExporter, instruments_of

        instruments = instruments_of(provider)
        self._span_totals = instruments.span_totals
        self._span_totals.follow(self._stats_for_collection)
        if self._route.judge is not None:
            instruments.judges.add(self._route.judge)
        if self._metrics_exporter is None:
            self._metrics_exporter = MetricsExporter(instruments)
            self._destinations.add_local("metrics", self._metrics_exporter)
        self._metrics_exporter.instruments = instruments
        self._change_route(meters=instruments)
        self._register_exit_handlers()

    def _stats_for_collection(self, seconds: float | None) -> dict[str, Stats]:
        """Bring our metrics up to date, since a meter provider asks for these as it collects."""
        if seconds is not None:
            self._destinations.catch_up("metrics", seconds)
        return self._stats()

    def _stop_sending_metrics(self) -> None:
        sender, self._metrics_sender = self._metrics_sender, None
        if sender is not None:
            sender.close()

    def _send_metrics(self, deadline: float) -> None:
        if (sender := self._metrics_sender) is not None:
            sender.flush(max(0.0, deadline - time.monotonic()))

    def compile_backend(self, backend: Any = "inductor") -> Callable[..., Any]:
        """Return a `torch.compile` backend that makes a job of each subgraph `backend` compiles."""
        importlib.import_module("torch")  # First, since under `run` that imports our adapter.
        compiling = importlib.import_module("otel_infer._runtimes.torch.compiling")
        wrapped: Callable[..., Any] = compiling.make_backend(self._host, backend)
        return wrapped

    def add_backend(self, backend: Backend) -> None:
        """Say how to time the jobs of an asynchronous device, in runs made from now on."""
        if not isinstance(backend, Backend):
            raise TypeError(f"expected a Backend, not {backend!r}")
        with self._lock:
            self._change_route(backends={**self._route.backends, backend.name: backend})

    def add_observer(self, observer: ExecutionObserver) -> None:
        """Tell an observer of every run that is made from now on."""
        if not isinstance(observer, ExecutionObserver):
            raise TypeError(f"expected an instance of ExecutionObserver, not {observer!r}")
        with self._lock:
            others = (other for other in self._route.observers if other is not observer)
            self._change_route(observers=(*others, observer))

    def remove_observer(self, observer: ExecutionObserver) -> None:
        """Stop telling an observer of runs. It still hears the end of those under way."""
        with self._lock:
            others = (other for other in self._route.observers if other is not observer)
            self._change_route(observers=tuple(others))

    def stats(self) -> dict[str, Stats]:
        """Count spans by destination. For `"recorder"`, `dropped` is calls that made no span."""
        self._destinations.worker.wait(time.monotonic() + STATS_SECONDS)
        return self._stats()

    def _stats(self) -> dict[str, Stats]:
        return {**self._destinations.stats(), "recorder": Stats(dropped=self._route.misuse.count)}

    def findings(self) -> list[Finding]:
        """Return the findings that hold, as of the last `flush` or of at most ten seconds ago."""
        return [] if self._route.judge is None else self._route.judge.findings()

    def flush(self, timeout: float | None = _FLUSH_SECONDS) -> bool:
        """Deliver the finished runs and write exec time, within `timeout` seconds.

        True only if everything was delivered, and nothing was dropped since the last flush.
        """
        return self._destinations.flush(_deadline(timeout))

    def shutdown(self, timeout: float | None = _FLUSH_SECONDS) -> bool:
        """Flush, then stop. What is not delivered by then, or comes later, counts as dropped."""
        deadline = _deadline(timeout)
        self._destinations.worker.end_open_requests()
        delivered = self._destinations.flush(deadline)
        return self._close(deadline) and delivered

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _register_exit_handlers(self) -> None:
        """Register them again, so that ours run before those of any provider that we feed."""
        if not self._destinations.closed:
            process.call_first_at_exit(self._at_exit)
            process.add_fallback_exit_handler(self._flush_before_death)

    def _close(self, deadline: float) -> bool:
        process.cancel_at_exit(self._at_exit, self._flush_before_death)
        emptied = self._destinations.close(deadline)
        self._send_metrics(deadline)
        self._stop_sending_metrics()
        termination.forget(self._flush_before_death)
        if self._provider is not None and (self._route.sampler or self._route.divert):
            self._provider_guards = (otel_compat.NEVER_HOLDS,)
            self._change_route(guards=self._provider_guards)
        if self._span_totals is not None:
            self._span_totals.read()  # We may be freed before the provider next asks.
        return emptied

    def _flush_at_exit(self, deadline: float) -> None:
        self._destinations.worker.end_open_requests()
        if self._settings.flush_at_exit:
            self._destinations.flush(deadline)
        else:
            self._destinations.drain(deadline)

    def _at_exit(self) -> None:
        self._flush_at_exit(deadline := _deadline(_EXIT_SECONDS))
        self._close(deadline)
        self._destinations.warn_of_unwritten()

    def _watch_for_sigterm(self) -> None:
        if not self._destinations.closed:
            termination.watch(self._flush_before_death)

    def _flush_before_death(self, deadline: float | None = None) -> None:
        """Flush in a process that will not run the provider's own exit handler."""
        deadline = deadline or _deadline(_EXIT_SECONDS)
        self._flush_at_exit(deadline)
        if lost := sum(channel.stats().pending for channel in self._destinations.channels):
            logger.warning("%d spans had not been delivered when the process ended", lost)
        if self._destinations.worker.has_started:
            self._send_metrics(deadline)
            meters = self._meter_provider or global_meters()
            _flush_providers({"tracer": self._provider, "meter": meters}, deadline)

    def _after_fork(self) -> None:
        self._lock = new_lock()
        self._change_route()
        if self._metrics_sender is not None:  # It has made a new provider.
            self._change_route(meters=None, guards=(otel_compat.NEVER_HOLDS,))
