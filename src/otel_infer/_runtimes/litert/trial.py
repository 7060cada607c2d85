"""Checks the delegate on a known model. trial_host.py runs this in a process of its own."""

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

_ListedNode = tuple[str, list[Any], list[Any]]  # its type, its inputs and its outputs


def _feed(interpreter: Any, length: int, row: int) -> None:
    import numpy as np

    x, rows = (details["index"] for details in interpreter.get_input_details())
    interpreter.resize_tensor_input(x, [length, 2])
    interpreter.allocate_tensors()
    interpreter.set_tensor(x, np.arange(2 * length, dtype=np.float32).reshape(length, 2))
    interpreter.set_tensor(rows, np.array([row], np.int32))


def _listed_nodes(interpreter: Any) -> list[_ListedNode]:
    """Return LiteRT's own list of the main graph's nodes, partitions included."""
    tensors = {
        details["index"]: (
            details["name"],
            int(details["shape"].prod()) * details["dtype"]().itemsize,
            details["shape"].tolist(),
            -1 in details["shape_signature"],
            bool(details["quantization"][0]),
        )
        for details in interpreter.get_tensor_details()
    }
    return [
        (
            node["op_name"],
            [tensors[index] for index in node["inputs"]],
            [tensors[index] for index in node["outputs"]],
        )
        for node in interpreter._get_ops_details()
    ]


def _as_listed(node: Any) -> tuple[int, _ListedNode]:
    """Return the index of a node that the probe describes, and the node as LiteRT would list it."""
    from ai_edge_litert.schema_py_generated import BuiltinOperator

    def listed(tensors: Any) -> list[Any]:
        return [
            (name, size, shape, -1 in signature, quantized)
            for _, name, size, shape, signature, quantized, *_ in tensors
        ]

    index, code, _, inputs, outputs = node
    (op_type,) = (name for name, value in vars(BuiltinOperator).items() if value == code)
    return index, (op_type, listed(inputs), listed(outputs))


def _check_nodes(core: Any, probe: Any, timed: Any, plain: Any, length: int) -> None:
    """Raise unless the probe changes nothing, and records the nodes that LiteRT lists."""
    for interpreter in (timed, plain):
        _feed(interpreter, length, length - 1)
    buffer = core.Buffer()
    probe.record(buffer.handle(), timed.invoke)
    plain.invoke()
    y, expected = plain.get_output_details()[0]["index"], _listed_nodes(plain)
    if _listed_nodes(timed) != expected or (timed.get_tensor(y) != plain.get_tensor(y)).any():
        raise RuntimeError("the delegate changes what LiteRT does")

    ids, _, _, _, outcomes, _ = buffer.read(0, 0)
    main_nodes: list[tuple[int, _ListedNode]] = []
    weights, nested_outputs = [], []
    for id in memoryview(ids).cast("I"):
        subgraph, node, parts, *_ = probe.describe(id)
        if subgraph:
            *_, outputs = node
            nested_outputs += [name for _, name, *_ in outputs]
            continue
        main_nodes += map(_as_listed, (node, *parts))
        for *_, inputs, _ in parts or [node]:
            weights += [name for _, name, *_, is_constant, _ in inputs if is_constant]
    if (
        sorted(main_nodes) != list(enumerate(expected))
        or nested_outputs != ["inner"]
        or weights != ["w", "flag"]
        or any(outcomes)
    ):
        raise RuntimeError("the delegate and LiteRT's own list do not show the same nodes")


def _check_failure(core: Any, probe: Any, timed: Any) -> None:
    """Raise unless a wrong row is recorded as a failure of the GATHER and of the IF around it."""
    _feed(timed, 1, 7)
    buffer = core.Buffer()
    try:
        probe.record(buffer.handle(), timed.invoke)
    except RuntimeError:
        _, _, _, _, outcomes, _ = buffer.read(0, 0)
        if outcomes.endswith(b"\0\1\1"):
            return
    raise RuntimeError("the delegate does not see a node fail")


def main(_: Any, core: Any, hook: Any) -> None:
    from ai_edge_litert.interpreter import Interpreter

    hook.connect(core.API)
    probe = hook.Probe()
    timed = Interpreter(model_content=MODEL, experimental_delegates=[probe])
    probe.set_owner(timed._interpreter)
    plain = Interpreter(model_content=MODEL)
    for length in (1, 3):
        _check_nodes(core, probe, timed, plain, length)
    _check_failure(core, probe, timed)


def load_file(_: Any, path: str, resolver: str, signature: str | None) -> None:
    """Load a user's model for `otel-infer profile`, since a damaged one can crash LiteRT."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    content = Path(path).read_bytes()
    if content[4:8] != b"TFL3":
        raise ValueError("it is not a .tflite file")
    # LiteRT checks the structure only of a model that it is given in memory.
    resolver_type = OpResolverType[resolver]
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver_type)
    interpreter.allocate_tensors()
    if signature in interpreter.get_signature_list():
        wrapper = interpreter._interpreter
        wrapper.AllocateTensors(wrapper.GetSubgraphIndexFromSignature(signature))
