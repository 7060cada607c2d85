"""The small real models that `programs/project/serve.py` runs, one for each runtime."""

from support import litert_models, onert_models
from support.models import reshape_model

# A job that each runtime's model has when its hook works.
JOBS = {
    "onnxruntime": "boom",
    "openvino": "ok",
    "ai_edge_litert": "xnnpack to scores",
    "onert": "@0 FullyConnected",
    "torch": "aten::linear",
}


def write_model(runtime, folder):
    if runtime in ("onnxruntime", "openvino"):
        reshape_model(folder / "tiny.onnx")
    elif runtime == "ai_edge_litert":
        (folder / "mobilenet.tflite").write_bytes(litert_models.mobilenet(32, 0.25))
    elif runtime == "onert":
        onert_models.write(folder / "dense.tflite", onert_models.dense())
