"""What an adapter is built from. `otel_infer.adapters` is the public part of it.

An adapter connects one runtime: it makes the runs, and has the runtime write their jobs. The
built-in ones may use the layers below only through the names that are imported here.
"""

from otel_infer._adapters.calls import NativeCall, TracedModel, c_table
from otel_infer._adapters.engine import Step, TracedEngine
from otel_infer._adapters.interface import Adapter, Host, Options
from otel_infer._core import native
from otel_infer._run.context import current_stage
from otel_infer._run.device import DeviceReading, DeviceRun
from otel_infer._run.failures import error_message
from otel_infer._run.generation import Generation
from otel_infer._run.job_sources import JobSource, RunTimes, TimedJobs
from otel_infer._run.run import Run, open_run
from otel_infer._run.stage import Stage, record_stage

__all__ = [
    "Adapter",
    "DeviceReading",
    "DeviceRun",
    "Generation",
    "Host",
    "JobSource",
    "NativeCall",
    "Options",
    "Run",
    "RunTimes",
    "Stage",
    "Step",
    "TimedJobs",
    "TracedEngine",
    "TracedModel",
    "c_table",
    "current_stage",
    "error_message",
    "native",
    "open_run",
    "record_stage",
]
