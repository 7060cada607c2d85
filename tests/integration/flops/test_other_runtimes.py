"""The arithmetic of OpenVINO's, LiteRT's and onert's jobs."""

import sys

import pytest

from support import litert_models, openvino_models
from support.flops import flops_by_name, total_flops, traced_spans
from support.litert_interpreters import interpreter_of
from support.needs import need_module

pytestmark = pytest.mark.usefixtures("native")


def mobilenet_flops(side):
    """Count the model of `litert_models.mobilenet` at a quarter of its width, layer by layer."""
    side, had = side // 2, 8
    total = side**2 * had * 27
    for channels, stride in litert_models._BLOCKS:
        side = -(-side // stride)
        total += side**2 * had * (9 + channels // 4)
        had = channels // 4
    return 2 * (total + had * 1000)


@pytest.mark.parametrize(("shape", "expected"), [((2, 8), [("dense", 128)]), ((-1, 8), [])])
def test_an_openvino_node_has_flops_if_its_shapes_are_static(shape, expected):
    openvino_models.need_collector()
    model = openvino_models.compiled(openvino_models.dense(shape))
    spans = traced_spans(model, lambda: model(openvino_models.ones()))
    assert flops_by_name(spans) == expected


def test_openvinos_grouped_and_transposed_convolutions():
    ov, ones = openvino_models.need_collector(), openvino_models.ones
    op, x = ov.opset13, ov.opset13.parameter([1, 8, 6, 6], ov.Type.f32)
    steps = {"strides": [1, 1], "pads_begin": [0, 0], "pads_end": [0, 0], "dilations": [1, 1]}
    grouped = op.group_convolution(x, ones(2, 3, 4, 3, 3), **steps)
    transposed = op.convolution_backprop_data(x, op.constant(ones(8, 5, 2, 2)), **steps)
    model = openvino_models.compiled(ov.Model([grouped, transposed], [x]))
    spans = traced_spans(model, lambda: model(ones(1, 8, 6, 6)))
    assert sorted(flops for _, flops in flops_by_name(spans)) == [2 * 96 * 36, 2 * 288 * 20]


@pytest.mark.parametrize("resolver", ["AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"])
def test_litert_counts_nodes_and_partitions_alike(resolver):
    litert = need_module("ai_edge_litert.interpreter", "LiteRT")
    need_module("otel_infer._runtimes.litert._delegate", "Linux and a C++ compiler")
    settings = {"experimental_op_resolver_type": getattr(litert.OpResolverType, resolver)}
    interpreter = interpreter_of(litert_models.mobilenet(32, 0.25), **settings)
    interpreter.allocate_tensors()
    assert total_flops(traced_spans(interpreter, lambda: interpreter.invoke())) == mobilenet_flops(
        32
    )


def test_onert_counts_its_convolutions(tmp_path):
    if sys.version_info[:2] != (3, 11):
        pytest.skip("onert has wheels for Python 3.11 only")
    onert, np = need_module("onert", "onert"), need_module("numpy", "NumPy")
    need_module("otel_infer._runtimes.onert._observer_hook", "a C++ compiler")
    (path := tmp_path / "m.tflite").write_bytes(litert_models.mobilenet(32, 0.25))
    session = onert.infer.session(str(path), "cpu")
    spans = traced_spans(session, lambda: session.infer([np.ones((1, 32, 32, 3), "float32")]))
    assert total_flops(spans) == mobilenet_flops(32)
