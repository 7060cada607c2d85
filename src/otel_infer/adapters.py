"""The interface for adapting a runtime of your own to `instrument` and `otel-infer run`."""

from otel_infer._adapters import (
    Adapter,
    Host,
    JobSource,
    NativeCall,
    Options,
    Step,
    TracedEngine,
    TracedModel,
    c_table,
    open_run,
)

__all__ = [
    "Adapter",
    "Host",
    "JobSource",
    "NativeCall",
    "Options",
    "Step",
    "TracedEngine",
    "TracedModel",
    "c_table",
    "open_run",
]
