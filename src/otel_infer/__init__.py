"""Operators of a neural network as spans in the request's OpenTelemetry trace."""

from importlib import import_module
from typing import TYPE_CHECKING

from otel_infer._version import __version__

__all__ = [
    "Backend",
    "CallableJob",
    "ChromeTraceExporter",
    "ConfigurationError",
    "DataflowExecutor",
    "Detail",
    "Event",
    "EventListener",
    "EventStatistics",
    "EventSummary",
    "ExecTimeError",
    "ExecTimeTable",
    "ExecutionObserver",
    "Job",
    "LinearExecutor",
    "Operation",
    "OtelInferError",
    "Outcome",
    "ParallelExecutor",
    "ProfileError",
    "Run",
    "Stats",
    "Telemetry",
    "Ticket",
    "Timer",
    "__version__",
    "configure",
    "event_name",
    "get_include",
    "register_event",
]


def get_include() -> str:
    """The folder of `otel_infer.h`, for the compiler's search path."""
    from pathlib import Path

    return str(Path(__file__).with_name("include"))


if TYPE_CHECKING:
    from otel_infer._delivery.channel import Stats
    from otel_infer._delivery.detail import Detail
    from otel_infer._executors.executors import DataflowExecutor, LinearExecutor, ParallelExecutor
    from otel_infer._executors.graph import CallableJob
    from otel_infer._exporters.chrome.span_exporter import ChromeTraceExporter
    from otel_infer._exporters.exec_time.table import ExecTimeTable
    from otel_infer._model.jobs import Job, Operation
    from otel_infer._run.backends import Backend, Timer
    from otel_infer._run.batch import Ticket
    from otel_infer._run.events.event import Event, event_name, register_event
    from otel_infer._run.events.listener import EventListener
    from otel_infer._run.events.statistics import EventStatistics, EventSummary
    from otel_infer._run.observer import ExecutionObserver
    from otel_infer._run.outcome import Outcome
    from otel_infer._run.run import Run
    from otel_infer._setup.telemetry import Telemetry, configure
    from otel_infer._util.errors import (
        ConfigurationError,
        ExecTimeError,
        OtelInferError,
        ProfileError,
    )
else:
    # Each is loaded when first used, so a process that traces nothing pays for nothing.
    _HOMES = {
        "_run.backends": "Backend Timer",
        "_run.batch": "Ticket",
        "_util.errors": "ConfigurationError ExecTimeError OtelInferError ProfileError",
        "_run.events.event": "Event event_name register_event",
        "_run.events.listener": "EventListener",
        "_run.events.statistics": "EventStatistics EventSummary",
        "_exporters.exec_time.table": "ExecTimeTable",
        "_executors.executors": "DataflowExecutor LinearExecutor ParallelExecutor",
        "_executors.graph": "CallableJob",
        "_model.jobs": "Job Operation",
        "_run.observer": "ExecutionObserver",
        "_run.outcome": "Outcome",
        "_delivery.channel": "Stats",
        "_delivery.detail": "Detail",
        "_run.run": "Run",
        "_setup.telemetry": "Telemetry configure",
        "_exporters.chrome.span_exporter": "ChromeTraceExporter",
    }

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(import_module(f"otel_infer.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
