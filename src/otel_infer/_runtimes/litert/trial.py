"""Proves the delegate. trial_host.py runs this in a process of its own."""

import base64
import zlib
from pathlib import Path
from typing import Any, Final

# y = QUANTIZE(IF(GATHER((x + x) * w, rows))), from `trial` in tests/support/litert_models.py.
MODEL: Final = zlib.decompress(
    base64.b64decode(
        "eNp9VL8zQ0EQ3iQvPPIm3pgYKVIoUuooUpiRSqVUKiQRkkGYx0jMKBQqf4NCqfAnKBRqlUKpUChURoU4u7e7z+UF"
        "N/O923e3++2vu5sBgJWl5TmcoABFRAgByj4tgIf/EGMZceoBZIAHzfOIktUEeDXG0JyyGEEOD7+8x3zVKsBF9fTD"
        "mDTZpXjv/cuYgvCsItYQLQTZ1qNap9FizoLlyNuZosyhdd7KdkwHIj8hP+mnBRDHNLxGOawgZiXO274xvvBkEe1O"
        "pxmJjdq/fRoTMEVa9erRbnff8fMsOhRrUeywPEb913uDnJSXVt+XvLQmASqFiKLUa6fW7oDEe4M4lj5wHcZjjnGy"
        "lXXty6jMVNszjKfEeazO4Kcs9fDF3nfyUZuM5Kt8d4Z7h2MqlJgpn1afe+A5Nc8k8sw5eeLIqT3ZXfaHewhODm4P"
        "Kc5rFE4QC1KnB1y7QvQGzk0IE1af/VLuFaYZq9hacVdpX+9AKD5c/zgWaT5KnIvA1o0749pT3fbaja3melKfI1J/"
        "4U9eI9qzje3apnt+q+bvc0X7+0Mx6X1mH4Hs6dx1dM8d7lKCm3p+0G03mr/y5+Kc3XtB8cu1iOPX90VfBH1j/sup"
        "l/CZlbeoIme2IL7u0SZi0ugR5UOWD19QnmR50gPP6gYStcZd5v3yN85jdnY="
    )
)


def _feed(interpreter: Any, length: int, row: int) -> None:
    import numpy as np

    x, rows = (details["index"] for details in interpreter.get_input_details())
    interpreter.resize_tensor_input(x, [length, 2])
    interpreter.allocate_tensors()
    interpreter.set_tensor(x, np.arange(2 * length, dtype=np.float32).reshape(length, 2))
    interpreter.set_tensor(rows, np.array([row], np.int32))


def _account(interpreter: Any) -> list[tuple[str, list[Any], list[Any]]]:
    """LiteRT's own list of the main graph's nodes, partitions included, with their tensors."""
    tensors = {
        one["index"]: (
            one["name"],
            int(one["shape"].prod()) * one["dtype"]().itemsize,
            one["shape"].tolist(),
            -1 in one["shape_signature"],
            bool(one["quantization"][0]),
        )
        for one in interpreter.get_tensor_details()
    }
    return [
        (
            node["op_name"],
            [tensors[i] for i in node["inputs"]],
            [tensors[i] for i in node["outputs"]],
        )
        for node in interpreter._get_ops_details()
    ]


def _as_in_account(node: Any) -> tuple[int, tuple[str, list[Any], list[Any]]]:
    from ai_edge_litert.schema_py_generated import BuiltinOperator

    index, code, _, *sides = node
    (kind,) = (name for name, value in vars(BuiltinOperator).items() if value == code)
    inputs, outputs = ([(*one[1:4], -1 in one[4], one[5]) for one in side] for side in sides)
    return index, (kind, inputs, outputs)


def _compare(core: Any, probe: Any, timed: Any, plain: Any, length: int) -> None:
    for interpreter in (timed, plain):
        _feed(interpreter, length, length - 1)
    buffer = core.Buffer()
    probe.record(buffer.handle(), timed.invoke)
    plain.invoke()
    y, account = plain.get_output_details()[0]["index"], _account(plain)
    if _account(timed) != account or (timed.get_tensor(y) != plain.get_tensor(y)).any():
        raise RuntimeError("the delegate changes what LiteRT does")

    ids, _, _, _, outcomes, _ = buffer.read(0, 0)
    jobs = [probe.describe(id) for id in memoryview(ids).cast("I")]
    outer = [(node, parts) for subgraph, node, parts, *_ in jobs if subgraph == 0]
    listed = [_as_in_account(one) for node, parts in outer for one in (node, *parts)]
    weights = [
        one[1] for node, parts in outer for part in parts or [node] for one in part[3] if one[6]
    ]
    if not (
        sorted(listed) == list(enumerate(account))
        and [node[4][0][1] for subgraph, node, *_ in jobs if subgraph] == ["inner"]
        and weights == ["w", "flag"]
        and not any(outcomes)
    ):
        raise RuntimeError("the delegate and LiteRT's own list do not show the same nodes")


def _fail(core: Any, probe: Any, timed: Any) -> None:
    _feed(timed, 1, 7)
    buffer = core.Buffer()
    try:
        probe.record(buffer.handle(), timed.invoke)
    except RuntimeError:
        if buffer.read(0, 0)[4].endswith(b"\0\1\1"):
            return
    raise RuntimeError("the delegate does not see a node fail")


def main(_: Any, core: Any, hook: Any) -> None:
    from ai_edge_litert.interpreter import Interpreter

    hook.connect(core.API)
    probe = hook.Probe()
    timed = Interpreter(model_content=MODEL, experimental_delegates=[probe])
    probe.belong_to(timed._interpreter)
    plain = Interpreter(model_content=MODEL)
    for length in (1, 3):
        _compare(core, probe, timed, plain, length)
    _fail(core, probe, timed)


def load_file(_: Any, path: str, resolver: str, signature: str | None) -> None:
    """Load a user's model for `otel-infer profile`, since a damaged one can crash LiteRT."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    content = Path(path).read_bytes()
    if content[4:8] != b"TFL3":
        raise ValueError("it is not a .tflite file")
    # LiteRT checks the structure only of a model that it is given in memory.
    kind = OpResolverType[resolver]
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kind)
    interpreter.allocate_tensors()
    if signature in interpreter.get_signature_list():
        graphs = interpreter._interpreter
        graphs.AllocateTensors(graphs.GetSubgraphIndexFromSignature(signature))
