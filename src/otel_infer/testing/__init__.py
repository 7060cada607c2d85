"""For tests of instrumented code, and of adapters."""

from otel_infer.testing._capture import Capture, capture, span_tree
from otel_infer.testing._conformance import AdapterConformance

__all__ = ["AdapterConformance", "Capture", "capture", "span_tree"]
