"""All that our own adapters may use of the layers below. `otel_infer.adapters` is the public part.

An adapter connects one runtime: it makes the runs, and has the runtime write their jobs.
"""

from otel_infer._adapters.calls import NativeCall, TracedModel
from otel_infer._adapters.interface import Adapter, Host, Options
from otel_infer._adapters.registered_jobs import c_table, registered_jobs
from otel_infer._core import core, native
from otel_infer._model.request import RunRequest
from otel_infer._run.failures import error_message
from otel_infer._run.generation import Generation
from otel_infer._run.recording import TimedJobs
from otel_infer._run.run import Run, current_run
from otel_infer._run.stage import Stage

__all__ = [
    "Adapter",
    "Generation",
    "Host",
    "NativeCall",
    "Options",
    "Run",
    "RunRequest",
    "Stage",
    "TimedJobs",
    "TracedModel",
    "c_table",
    "current_run",
    "error_message",
    "insisting",
    "native",
    "registered_jobs",
]

insisting = core.insisting
