"""Different models never share a name, and so a baseline, unless they are given one."""

import pytest

from support import litert_models, onert_models, openvino_models
from support.models import reshape_model
from support.needs import need_module


def onnxruntime(telemetry, folder):
    path = reshape_model(folder / "model.onnx")
    from support.sessions import feeds, open_session

    telemetry.instrument(open_session(path)).run(None, feeds())


def openvino(telemetry, folder):
    openvino_models.need_openvino().save_model(openvino_models.dense(), folder / "model.xml")
    telemetry.instrument(openvino_models.compiled(folder / "model.xml"))()


def litert(telemetry, folder):
    make = need_module("otel_infer.litert", "LiteRT").Interpreter
    (folder / "model.tflite").write_bytes(litert_models.lookup())
    litert_models.outputs(telemetry.instrument(make(str(folder / "model.tflite"))), rows=[0, 0])


def onert(telemetry, folder):
    make, np = need_module("onert", "onert").infer.session, need_module("numpy", "NumPy")
    path = onert_models.write(folder / "model.tflite", onert_models.dense())
    telemetry.instrument(make(path)).infer([np.ones((1, 16), "f")])


def names(captured):
    return [span.attributes["infer.model.name"] for span in captured.spans if not span.parent]


@pytest.mark.parametrize("serve", [onnxruntime, openvino, litert, onert])
def test_files_of_one_name(native, captured, tmp_path, serve):
    for folder in ("small", "large", "small"):
        (tmp_path / folder).mkdir(exist_ok=True)
        serve(captured.telemetry, tmp_path / folder)
    assert names(captured) == ["model", "large/model", "model"]


def test_modules_of_one_class(captured):
    torch = need_module("torch", "PyTorch")
    for width in (1, 9, 1):
        captured.telemetry.instrument(torch.nn.Linear(1, width))(torch.ones(1))
    assert names(captured) == ["Linear", "Linear #2", "Linear"]
