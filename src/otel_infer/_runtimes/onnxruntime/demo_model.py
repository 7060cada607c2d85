"""A small image classifier with random weights, so that the demo needs no download."""

from pathlib import Path
from typing import Final

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BOXES: Final = 12_000


def add_suppression(graph: onnx.GraphProto) -> None:
    """A detector's last step. Its time grows with the square of the new input `most`."""
    corners = np.arange(BOXES, dtype=np.float32)[None, :, None] * 2 + np.array([0, 0, 1, 1], "f")
    constants = {"boxes": corners, "scores": np.ones((1, 1, BOXES), np.float32)}
    graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in constants.items())
    graph.node.append(
        helper.make_node("NonMaxSuppression", [*constants, "most"], ["found"], "suppress")
    )
    graph.input.append(helper.make_tensor_value_info("most", TensorProto.INT64, [1]))
    graph.output.append(helper.make_tensor_value_info("found", TensorProto.INT64, [None, 3]))


def write_demo_model(path: Path, with_suppression: bool = False) -> None:
    generator = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[TensorProto] = []

    def weight(name: str, *shape: int) -> str:
        values = generator.normal(0, 0.05, shape).astype(np.float32)
        weights.append(numpy_helper.from_array(values, name))
        return name

    def node(kind: str, name: str, *inputs: str, **attributes: list[int]) -> str:
        nodes.append(helper.make_node(kind, inputs, [name], name, None, None, None, **attributes))
        return name

    tensor, channels = "image", 3
    for stage, width in enumerate((16, 32, 64), 1):
        kernel = weight(f"conv{stage}.weight", width, channels, 3, 3)
        tensor = node("Conv", f"conv{stage}", tensor, kernel, pads=[1, 1, 1, 1])
        tensor = node("Relu", f"relu{stage}", tensor)
        tensor = node("MaxPool", f"pool{stage}", tensor, kernel_shape=[2, 2], strides=[2, 2])
        channels = width
    tensor = node("Flatten", "flatten", tensor)
    tensor = node("Gemm", "hidden", tensor, weight("hidden.weight", channels * 12 * 12, 128))
    tensor = node("Tanh", "tanh", tensor)
    tensor = node("Gemm", "logits", tensor, weight("logits.weight", 128, 10))
    tensor = node("Softmax", "probabilities", tensor)

    graph = helper.make_graph(
        nodes,
        "demo",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 96, 96])],
        [helper.make_tensor_value_info(tensor, TensorProto.FLOAT, ["batch", 10])],
        weights,
    )
    if with_suppression:
        add_suppression(graph)
    # Pinned, since the onnx package can be newer than ONNX Runtime.
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path)
