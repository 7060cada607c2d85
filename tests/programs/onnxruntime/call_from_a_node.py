"""Runs a model whose one node runs a traced session and an untraced one, and prints the spans.

It takes the outer model's file, the inner one's, and the name of an execution mode.
"""

import importlib
import sys

import numpy as np
import onnxruntime as ort

from otel_infer import testing

# It would import these if it could, which takes several seconds.
sys.modules.update(torch=None, transformers=None)
extensions = importlib.import_module("onnxruntime_extensions")

outer_path, inner_path, mode = sys.argv[1:]
untraced, traced = ort.InferenceSession(inner_path), ort.InferenceSession(inner_path)


@extensions.onnx_op(op_type="Calling")
def calling(x):
    for session in (untraced, traced, untraced):
        session.run(None, {"x": x, "shape": np.array([4])})
    return x


options = ort.SessionOptions()
options.execution_mode = getattr(ort.ExecutionMode, mode)
options.register_custom_ops_library(extensions.get_library_path())
outer = ort.InferenceSession(outer_path, options)
with testing.capture() as captured:
    for session in (outer, traced):
        captured.telemetry.instrument(session)
    for _ in range(3):
        captured.clear()
        outer.run(None, {"x": np.ones(4, np.float32)})
print(captured.tree())
