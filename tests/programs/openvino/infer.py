"""Runs each of the files that it is given, with no otel-infer."""

import sys

import openvino

for file in sys.argv[1:]:
    model = openvino.compile_model(file, config={"INFERENCE_PRECISION_HINT": "f32"})
    model.create_infer_request().get_compiled_model()()
