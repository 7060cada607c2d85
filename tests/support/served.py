"""For each runtime, a program that makes a small real `model`, and a way to `infer` with it."""

from support import litert_models, onert_models
from support.models import reshape_model

PROGRAMS = {
    "onnxruntime": """
import numpy, onnxruntime
model = onnxruntime.InferenceSession("tiny.onnx")
infer = lambda: model.run(None, {"x": numpy.ones(2, "f"), "shape": numpy.array([2])})
""",
    "openvino": """
import numpy, openvino
model = openvino.Core().compile_model("tiny.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
infer = lambda: model({"x": numpy.ones(2, "f"), "shape": numpy.array([2])})
""",
    "ai_edge_litert": """
from ai_edge_litert.interpreter import Interpreter
model = Interpreter("mobilenet.tflite")
model.allocate_tensors()
infer = lambda: model.invoke()
""",
    "onert": """
import numpy, onert
model = onert.infer.session("dense.tflite")
infer = lambda: model.infer([numpy.ones((1, 16), "f")])
""",
    "torch": """
import torch
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()).eval()
infer = lambda: model(torch.ones(2))
""",
}
# A job that the runtime's program has when its hook works.
JOBS = {
    "onnxruntime": "boom",
    "openvino": "ok",
    "ai_edge_litert": "xnnpack to scores",
    "onert": "@0 FullyConnected",
    "torch": "aten::linear",
}


def instrumented(runtime):
    """The program as it is written for a `telemetry` of its own."""
    program = PROGRAMS[runtime].replace("ai_edge_litert.interpreter", "otel_infer.litert")
    return f"{program}telemetry.instrument(model)\n"


def write_model(runtime, folder):
    if runtime in ("onnxruntime", "openvino"):
        reshape_model(folder / "tiny.onnx")
    elif runtime == "ai_edge_litert":
        (folder / "mobilenet.tflite").write_bytes(litert_models.mobilenet(32, 0.25))
    elif runtime == "onert":
        onert_models.write(folder / "dense.tflite", onert_models.dense())
