"""Each kind of node's arithmetic, from the step hook and from ONNX Runtime's profile."""

from pathlib import Path

import pytest

from otel_infer._tools.importers import onnxruntime_events
from support.flops import FLOPS, traced_spans
from support.models import need_onnx
from support.needs import need_module

F, U8, I8, I32 = "float32", "uint8", "int8", "int32"
SCALE, ZERO, SIGNED_ZERO = (F, ()), (U8, ()), (I8, ())
OWN = {"domain": "com.microsoft"}
HEADS = {"num_heads": 2, **OWN}
ATTENTION = 2 * (2 * 5 * 8) * 24 + 2 * 2 * (2 * 5 * 8) * 5

# A node's type and settings, its inputs, its weights, and its flops. None is an absent input.
NODES = {
    "packed": ("MatMul", {}, [(F, (2, 5, 8))], [(F, (8, 3))], 2 * 30 * 8),
    "broadcast": ("MatMul", {}, [(F, (5, 8)), (F, (4, 8, 3))], [], 2 * 60 * 8),
    "by a vector": ("MatMul", {}, [(F, (5, 8)), (F, (8,))], [], 2 * 5 * 8),
    "transposed": ("Gemm", {"transA": 1}, [(F, (8, 5))], [(F, (8, 3)), (F, (3,))], 2 * 15 * 8),
    "fused": ("FusedMatMul", {"transA": 1, **OWN}, [(F, (1, 8, 5)), (F, (4, 8, 3))], [], 960),
    "batch moved": (
        "FusedMatMul",
        {"transBatchA": 1, **OWN},
        [(F, (5, 4, 8)), (F, (4, 8, 3))],
        [],
        960,
    ),
    "integer": ("MatMulInteger", {}, [(U8, (5, 8))], [(I8, (8, 3))], 2 * 15 * 8),
    "four bits": (
        "MatMulNBits",
        {"K": 32, "N": 4, "bits": 4, "block_size": 32, **OWN},
        [(F, (5, 32))],
        [(U8, (4, 1, 16)), (F, (4,))],
        2 * 20 * 32,
    ),
    "strided": ("Conv", {"strides": [2, 2]}, [(F, (1, 16, 9, 9))], [(F, (32, 16, 3, 3))], 147456),
    "depthwise": ("Conv", {"group": 16}, [(F, (1, 16, 6, 6))], [(F, (16, 1, 3, 3))], 2 * 256 * 9),
    "upsampling": ("ConvTranspose", {}, [(F, (1, 4, 5, 5))], [(F, (4, 6, 2, 2))], 2 * 100 * 24),
    "quantised": (
        "QLinearConv",
        {},
        [(U8, (1, 4, 6, 6))],
        [SCALE, ZERO, (I8, (8, 4, 3, 3)), SCALE, SIGNED_ZERO, SCALE, ZERO],
        2 * 128 * 36,
    ),
    "attention": (
        "Attention",
        HEADS,
        [(F, (2, 5, 8))],
        [(F, (8, 24)), (F, (24,)), (I32, (2, 5))],
        ATTENTION,
    ),
    "quantised attention": (
        "QAttention",
        HEADS,
        [(U8, (2, 5, 8))],
        [(I8, (8, 24)), (F, (24,)), SCALE, SCALE, None, ZERO, SIGNED_ZERO],
        ATTENTION,
    ),
    "cross attention": (
        "MultiHeadAttention",
        HEADS,
        [(F, (2, 5, 8)), (F, (2, 7, 8)), (F, (2, 7, 8))],
        [],
        2 * 2 * 80 * 7,
    ),
    "no product": ("Relu", {}, [(F, (5, 8))], [], None),
}
# The profile does not say what shape their packed kernels had.
MAY_BE_UNKNOWN_IN_A_PROFILE = ("strided", "depthwise", "upsampling", "quantised")


def session_of(path, op_type, settings, inputs, weights, **options):
    onnx, np = need_onnx(), need_module("numpy", "NumPy")
    from support.sessions import open_session

    helper = onnx.helper
    feeds = {f"x{n}": np.ones(shape, kind) for n, (kind, shape) in enumerate(inputs)}
    stored = {f"w{n}": np.ones(w[1], w[0]) for n, w in enumerate(weights) if w}
    taken = [*feeds, *(f"w{n}" if w else "" for n, w in enumerate(weights))]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(op_type, taken, ["y"], "node", **settings)],
        "g",
        declared,
        [helper.make_empty_tensor_value_info("y")],
        [onnx.numpy_helper.from_array(w, name) for name, w in stored.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return open_session(path, 1, **options), feeds


def counted_attributes(tmp_path, *node):
    session, feeds = session_of(tmp_path / "m.onnx", *node)
    spans = traced_spans(session, lambda: session.run(None, feeds))
    return [span.attributes for span in spans if FLOPS in span.attributes]


@pytest.mark.parametrize("name", NODES)
def test_a_node_has_its_flops(step_hook, tmp_path, name):
    *node, expected = NODES[name]
    found = [attributes[FLOPS] for attributes in counted_attributes(tmp_path, *node)]
    assert found == ([] if expected is None else [expected])


def test_a_weight_is_among_the_inputs_or_the_packed_ones_but_never_both(step_hook, tmp_path):
    (attributes,) = counted_attributes(tmp_path, *NODES["packed"][:-1])
    shapes = [attributes["infer.input.shapes"], attributes.get("infer.input.packed_shapes")]
    assert ", ".join(filter(None, shapes)) == "float[2,5,8], float[8,3]"


@pytest.mark.parametrize("name", NODES)
def test_a_profile_gives_the_same_flops_or_none(tmp_path, name):
    *node, expected = NODES[name]
    options = {"enable_profiling": True, "profile_file_prefix": str(tmp_path / "profile")}
    session, feeds = session_of(tmp_path / "m.onnx", *node, **options)
    session.run(None, feeds)
    events = onnxruntime_events.decode(Path(session.end_profiling()).read_bytes())
    (run,) = onnxruntime_events.ProfileReader().runs(events)
    found = [job.flops for *_, job, _ in run.nodes if job.flops is not None]
    if found or name not in MAY_BE_UNKNOWN_IN_A_PROFILE:
        assert found == ([] if expected is None else [expected])
