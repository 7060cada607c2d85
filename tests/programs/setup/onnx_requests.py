"""Serves 30 requests with an ONNX model. It knows of OpenTelemetry's API, but not of us."""

import sys

import numpy
import onnxruntime
from opentelemetry import trace

session = onnxruntime.InferenceSession(sys.argv[1])
for _ in range(30):
    with trace.get_tracer("app").start_as_current_span("request"):
        session.run(None, {"x": numpy.ones(2, "f"), "shape": numpy.array([2])})
