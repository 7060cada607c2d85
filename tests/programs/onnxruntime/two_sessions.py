"""Runs two sessions of the model that it is given. Prints their outputs, and then their spans."""

import sys

import numpy as np
import onnxruntime as ort

from otel_infer import testing

with testing.capture() as captured:
    for _ in range(2):
        session = captured.telemetry.instrument(ort.InferenceSession(sys.argv[1]))
        print(session.run(None, {"x": np.ones(2, "f"), "shape": np.array([2])})[0])
print(captured.tree("infer.jobs.missing"))
