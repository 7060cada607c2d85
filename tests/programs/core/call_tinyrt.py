"""Calls the example runtime, with no tracing of its own."""

import sys

import tinyrt

outputs = tinyrt.Model()([0.5] * 256)
print(f"{len(outputs)} outputs, otel_infer loaded: {'otel_infer' in sys.modules}")
