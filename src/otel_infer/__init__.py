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
    "Finding",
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
    """Return the folder of `otel_infer.h`, for the compiler's search path."""
    from pathlib import Path

    return str(Path(__file__).with_name("include"))


if TYPE_CHECKING:
    from otel_infer._delivery.channel import Stats
    from otel_infer._delivery.detail import Detail
    from otel_infer._executors import (
        CallableJob,
        DataflowExecutor,
        LinearExecutor,
        ParallelExecutor,
    )
    from otel_infer._exporters.chrome.span_exporter import ChromeTraceExporter
    from otel_infer._exporters.exec_time import ExecTimeTable
    from otel_infer._model.jobs import Job, Operation
    from otel_infer._model.records import Outcome
    from otel_infer._run.backends import Backend, Timer
    from otel_infer._run.batch import Ticket
    from otel_infer._run.events import (
        Event,
        EventListener,
        EventStatistics,
        EventSummary,
        event_name,
        register_event,
    )
    from otel_infer._run.run import ExecutionObserver, Run
    from otel_infer._setup.telemetry import Telemetry, configure
    from otel_infer._util.errors import (
        ConfigurationError,
        ExecTimeError,
        OtelInferError,
        ProfileError,
    )
    from otel_infer._verdict.findings import Finding
else:
    # Each is loaded when first used, so a process that traces nothing pays for nothing.
    _NAMES_BY_MODULE = {
        "_delivery.channel": "Stats",
        "_delivery.detail": "Detail",
        "_executors": "CallableJob DataflowExecutor LinearExecutor ParallelExecutor",
        "_exporters.chrome.span_exporter": "ChromeTraceExporter",
        "_exporters.exec_time": "ExecTimeTable",
        "_model.jobs": "Job Operation",
        "_model.records": "Outcome",
        "_run.backends": "Backend Timer",
        "_run.batch": "Ticket",
        "_run.events": "Event EventListener EventStatistics EventSummary event_name register_event",
        "_run.run": "ExecutionObserver Run",
        "_setup.telemetry": "Telemetry configure",
        "_util.errors": "ConfigurationError ExecTimeError OtelInferError ProfileError",
        "_verdict.findings": "Finding",
    }

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                globals()[name] = getattr(import_module(f"otel_infer.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
