"""For connecting a runtime of your own, so that `instrument` and `otel-infer run` know it."""

from otel_infer._adapters import (
    Adapter,
    Host,
    JobSource,
    NativeCall,
    Options,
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
    "TracedModel",
    "c_table",
    "open_run",
]
