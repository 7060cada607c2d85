"""Instruments each runtime when, and only if, the program imports it.

`opentelemetry-instrument` loads `Instrumentor`. `otel-infer run` goes through `sitecustomize`.
"""

import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final

import wrapt
from opentelemetry import trace

from otel_infer._adapters import Host
from otel_infer._adapters.registry import registry
from otel_infer._delivery.detail import BUDGETED, with_defaults
from otel_infer._delivery.worker import Worker
from otel_infer._setup.routing import global_meters, global_provider
from otel_infer._setup.settings import FILE_SETTINGS, Settings, read_settings, sdk_disabled
from otel_infer._setup.telemetry import Telemetry, start_telemetry
from otel_infer._util import environment as env
from otel_infer._util import forks, process
from otel_infer._util.environment import Sources
from otel_infer._util.errors import OtelInferError
from otel_infer._util.files import begin_command
from otel_infer._util.interrupts import new_lock, reraise_signal_exception
from otel_infer._util.log import logger

# A program may warm its model up before it sets its provider.
_GRACE_SECONDS: Final = 10.0


def _destination_warnings(settings: Settings) -> Iterator[str]:
    """Yield a warning for each of traces and metrics that would now be lost."""
    # The API's stand-in and its no-op provider have nothing to shut down.
    if hasattr(global_meters(), "shutdown"):
        return
    has_destination = settings.otlp or any(getattr(settings, name) for name in FILE_SETTINGS)
    if not has_destination and isinstance(global_provider(), trace.NoOpTracerProvider | None):
        yield (
            "otel-infer has nowhere to send this program's runs, as it has set no tracer"
            " provider: give `otel-infer run` --otlp-endpoint, --chrome-trace or --summary"
        )
    if (
        env.read("OTEL_METRICS_EXPORTER").lower() not in ("", "none")
        and not settings.metrics_seconds
    ):
        yield (
            "otel-infer records no metrics, though OTEL_METRICS_EXPORTER is set, as this program"
            " has set no meter provider: start it with `opentelemetry-instrument`, from"
            " otel-infer[auto], which sets one up"
        )


def _metrics_seconds(settings: Settings) -> float | None:
    """Return how often to send metrics to the endpoint of the spans, or None for never."""
    exporters = (env.read("OTEL_METRICS_EXPORTER") or "otlp").lower()
    if settings.otlp is None or settings.otlp.is_for_traces_alone or "otlp" not in exporters:
        return None
    if env.read("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"):
        return None  # They are meant for another place, and for a provider that is set up for it.
    variable = "OTEL_METRIC_EXPORT_INTERVAL"
    return (
        Sources().pick(variable, None, variable, parse=env.positive_integer, default=60_000) / 1e3
    )


class _DestinationCheck:
    """Warns once of missing destinations: when runs have gone on for a while, or else at exit."""

    def __init__(self, worker: Worker, settings: Settings) -> None:
        self._worker, self._settings = worker, settings
        self._due: float | None = None
        self._is_done = False
        process.call_first_at_exit(self._warn)

    def warn_if_due(self, is_urgent: bool) -> None:
        self._due = self._due or time.monotonic() + _GRACE_SECONDS
        if time.monotonic() >= self._due:
            self._warn()

    def _warn(self) -> None:
        # A process's first run starts the worker.
        if self._worker.has_started and not self._is_done:
            self._is_done = True
            for warning in _destination_warnings(self._settings):
                logger.warning(warning)


class AutoTracer:
    """Traces every model of the runtimes that it is told of. A process has one.

    Its telemetry is set up with the first runtime, so a process with no model opens no file.
    """

    def __init__(self, writes_tables: bool) -> None:
        self._writes_tables = writes_tables
        self._telemetry: Telemetry | None = None
        self._undos: list[tuple[str, Callable[[], object]]] = []  # each with its runtime
        self._instrumented: set[str] = set()
        self._stopped = sdk_disabled()
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = new_lock(held_while_waiting=True)

    def instrument(self, runtime: str) -> None:
        """Trace the models of a runtime that has just been imported."""
        with self._lock:
            if self._stopped or runtime in self._instrumented:
                return
            self._instrumented.add(runtime)
        for entry in (entry for entry in registry() if entry.runtime == runtime):
            try:
                if (host := self.host()) is not None:
                    # Without the lock, since this waits for the hook's trial.
                    self._undos.append((runtime, entry.load().instrument_all(host)))
            except Exception as error:
                reraise_signal_exception()
                is_ours = isinstance(error, OtelInferError)
                logger.warning(
                    "otel-infer cannot trace %s: %s", runtime, error, exc_info=not is_ours
                )

    def host(self) -> Host | None:
        """Return the host for an adapter, setting the telemetry up first, or None if it is off."""
        with self._lock:
            if self._stopped:
                return None
            self._telemetry = self._telemetry or self._configure()
            return self._telemetry._host

    def exclude(self, *runtimes: str) -> None:
        """Stop tracing these runtimes' models, and do not start when one of them is imported."""
        with self._lock:
            self._instrumented.update(runtimes)
            for item in [item for item in reversed(self._undos) if item[0] in runtimes]:
                self._undos.remove(item)
                item[1]()

    def flush(self, seconds: float) -> None:
        if self._telemetry is not None:
            self._telemetry.flush(seconds)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            while self._undos:
                self._undos.pop()[1]()
            if self._telemetry is not None:
                self._telemetry.shutdown()

    def _configure(self) -> Telemetry:
        provider = global_provider()
        settings = read_settings({}, provider is not None, Sources())
        detail = settings.detail
        is_chosen = with_defaults(detail, BUDGETED) is detail
        if detail and is_chosen and detail.ratio is None and detail.per_second is None:
            detail = dataclasses.replace(detail, per_second=BUDGETED.per_second)
        settings = dataclasses.replace(
            settings, detail=detail, default_detail=BUDGETED, flush_at_exit=self._writes_tables
        )
        if not self._writes_tables and (settings.exec_time or settings.summary):
            logger.warning("exec time and the summary are written only under `otel-infer run`")
            settings = dataclasses.replace(settings, exec_time=None, summary=None)
        if self._writes_tables:
            settings = dataclasses.replace(settings, metrics_seconds=_metrics_seconds(settings))
        telemetry = start_telemetry(settings, provider)
        if any(_destination_warnings(settings)):
            worker = telemetry._destinations.worker
            worker.round_callbacks.append(_DestinationCheck(worker, settings).warn_if_due)
        return telemetry


_active: Final[dict[str, AutoTracer]] = {}  # A dict, for its atomic `setdefault`.


def auto_tracer(writes_tables: bool) -> AutoTracer:
    """Return the process's tracer. Threads that import two runtimes at once get the same one."""
    return _active.get("tracer") or _active.setdefault("tracer", AutoTracer(writes_tables))


def running_tracer() -> AutoTracer | None:
    return _active.get("tracer")


def tracer_without_command() -> AutoTracer:
    """Return the process's tracer, for a program that `otel-infer run` has not started."""
    if os.environ.get("OTEL_INFER_CHROME_TRACE"):
        begin_command(afresh=False)
    return auto_tracer(writes_tables=False)


class Instrumentor:
    """The entry point that `opentelemetry-instrument` loads.

    It is no BaseInstrumentor, whose package pins the API's version and so stays optional.
    """

    def instrument(self, **options: object) -> None:
        tracer = tracer_without_command()

        def on_import(runtime: str, module: object) -> None:
            tracer.instrument(runtime)

        for entry in registry():
            wrapt.register_post_import_hook(partial(on_import, entry.runtime), entry.runtime)

    def uninstrument(self, **options: object) -> None:
        if tracer := _active.pop("tracer", None):
            tracer.stop()
