"""A ResNet's and MiniLM's arithmetic on each runtime is within 5% of what PyTorch counts."""

import warnings

import pytest

from otel_infer._util.otel_compat import suppress_instrumentation
from support.flops import counted_by_torch, total_flops, traced_spans
from support.models import need_onnx
from support.needs import need_download, need_module
from support.openvino_models import compiled, need_collector
from support.pretrained import MINILM, pretrained

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("native")]


@pytest.fixture(scope="module")
def torch():
    return need_module("torch", "PyTorch")


@pytest.fixture(scope="module")
def minilm(torch):
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"))
    inputs = {name: torch.ones(2, 48, dtype=torch.int64) for name in inputs}
    path = need_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return pretrained("AutoModel", MINILM), inputs, path


@pytest.fixture(scope="module")
def resnet(torch, tmp_path_factory):
    """A ResNet with bottlenecks, as ResNet-50 has, but only one in each stage."""
    need_onnx()
    transformers = need_module("transformers", "transformers")
    config = transformers.ResNetConfig(depths=[1] * 4, hidden_sizes=[128, 128, 256, 256])
    model = transformers.ResNetForImageClassification(config).eval()
    image, path = torch.ones(1, 3, 96, 96), tmp_path_factory.mktemp("resnet") / "resnet.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (image,), path, input_names=["pixel_values"], dynamo=False)
    return model, {"pixel_values": image}, path


def on_modules(model, inputs, path):
    return traced_spans(model, lambda: model(**inputs))


def on_operators(model, inputs, path):
    from opentelemetry import context

    from otel_infer._runtimes.torch.operator_shapes import learning_operators

    def warm_up_and_run():
        call, token = learning_operators(model, lambda: model(**inputs)), suppress_instrumentation()
        call()
        context.detach(token)
        call()

    spans = traced_spans(model, warm_up_and_run, operators=True)
    assert total_flops(span for span in spans if not span.name.startswith("aten::")) == 0
    return spans


def on_onnxruntime(model, inputs, path):
    need_onnx()
    from support.sessions import open_session

    session, feeds = open_session(path), {name: x.numpy() for name, x in inputs.items()}
    return traced_spans(session, lambda: session.run(None, feeds))


def on_openvino(model, inputs, path):
    source = need_collector().Core().read_model(path)
    source.reshape({name: list(x.shape) for name, x in inputs.items()})
    runnable = compiled(source)
    return traced_spans(runnable, lambda: runnable({name: x.numpy() for name, x in inputs.items()}))


@pytest.mark.parametrize("trace", [on_modules, on_operators, on_onnxruntime, on_openvino])
@pytest.mark.parametrize("name", ["resnet", "minilm"])
def test_a_models_flops_are_those_that_pytorch_counts(request, torch, name, trace):
    model, inputs, path = request.getfixturevalue(name)
    expected = counted_by_torch(lambda: model(**inputs))
    with torch.inference_mode():
        spans = trace(model, inputs, path)
    assert total_flops(spans) == pytest.approx(expected, rel=0.05)


def test_quantising_a_model_changes_none_of_its_flops(minilm):
    model, inputs, path = minilm
    quantized = need_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    totals = [total_flops(on_onnxruntime(model, inputs, file)) for file in (path, quantized)]
    assert totals[0] == totals[1] > 0
