"""Prints what `doctor` would say of ONNX Runtime, without the wait for the other runtimes."""

from otel_infer._runtimes.onnxruntime.adapter import HOOK

print(HOOK.describe(True))
