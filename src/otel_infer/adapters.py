"""For connecting a runtime of your own, so that `instrument` and `otel-infer run` know it."""

from otel_infer._adapters import Adapter, Host, NativeCall, Options, TracedModel, c_table

__all__ = ["Adapter", "Host", "NativeCall", "Options", "TracedModel", "c_table"]
