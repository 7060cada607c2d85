"""Counts a node's arithmetic from the shapes that the step hook or the profiler gives.

Those leave out an input that is absent, and a weight that its kernel has packed, without keeping
its place. The hook can usually put such a weight back. A formula must also do without it.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Final

from otel_infer._model import flops
from otel_infer._model.flops import Formula, Lengths, parse_tensors

_Shapes = Sequence[Lengths]
_MASK_TYPES: Final = ("int32", "int64", "bool")


def _convolution(
    inputs: _Shapes, outputs: _Shapes, position: int = 1, is_transposed: bool = False
) -> int | None:
    """Count a convolution in any layout. Those of NCHWc count the channels that pad a block."""
    tensor, weights = (inputs if is_transposed else outputs)[0], inputs[position]
    # What is in the place of packed weights is a bias, a scale, or a sum that is fused in.
    if len(weights) != len(tensor) or weights == outputs[0]:
        return None
    is_weights = weights[0] in (tensor[1], tensor[-1])
    return flops.dot_products(tensor, prod(weights[1:])) if is_weights else None


def _multi_head_attention(inputs: _Shapes, outputs: _Shapes) -> int | None:
    """Count attention that is given its keys. Its second output has those and the cached ones."""
    query, key = inputs[:2]
    keys = outputs[1] if len(outputs) > 2 else key
    is_unpacked = len(query) in (3, 4) and len(keys) in (3, 4)
    return flops.attention(query, outputs[0], keys[-2]) if is_unpacked else None


def _group_query_attention(inputs: _Shapes, outputs: _Shapes) -> int | None:
    """Count it unless the cache is a buffer that it fills, whose length in use is no shape."""
    keys = outputs[1]
    return None if keys in inputs else flops.attention(outputs[0], outputs[0], keys[2])


def _attention(inputs: _Shapes, outputs: _Shapes) -> int | None:
    """Count ONNX's Attention, or ONNX Runtime's own, which also projects its input."""
    tokens, second, output = inputs[0], inputs[1], outputs[0]
    if len(second) == len(tokens):
        return _multi_head_attention(inputs, outputs)
    if len(second) > 2:
        return None
    width = second[-1]  # of the weights or the bias: those of a query, a key and a value together
    query = (*tokens[:-1], (width - output[-1]) // 2)
    keys = outputs[1][-2] if len(outputs) > 1 else tokens[1]
    return flops.dot_products(tokens, width) + flops.attention(query, output, keys)


_ATTENTION: Final[Mapping[str, Formula]] = {
    "Attention": _attention,
    "QAttention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _group_query_attention,
}
_INTEGER_PRODUCTS: Final = (
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
    "QLinearMatMul",
)
FORMULAS: Final[Mapping[str, Formula]] = {
    **dict.fromkeys(("MatMul", "MatMulNBits", "MatMulBnb4", *_INTEGER_PRODUCTS), flops.matmul),
    **dict.fromkeys(("FusedMatMul", "Gemm", "FusedGemm", "QGemm"), flops.transposable_matmul),
    **dict.fromkeys(("Conv", "FusedConv", "NhwcFusedConv", "ConvInteger"), _convolution),
    "QLinearConv": partial(_convolution, position=3),
    "ConvTranspose": partial(_convolution, is_transposed=True),
    **_ATTENTION,
}


@lru_cache(maxsize=1024)  # A model's layers repeat them.
def count_node(op_type: str, inputs: str, outputs: str, declared: str) -> tuple[int | None, str]:
    """Return the arithmetic of a node whose type is in `FORMULAS`, and its packed weights.

    `declared` is what the graph says of its inputs, as the hook's `node` gives it.
    """
    taken, packed, expected = parse_tensors(inputs), [], declared.split(";")[:-1]
    for position, text in enumerate(expected):
        for weights in parse_tensors(text) if position and len(taken) < len(expected) else ():
            if taken[position : position + 1] != [weights]:
                taken.insert(position, weights)
                packed.append(text)
    if op_type in _ATTENTION:
        taken = [tensor for tensor in taken if tensor.type not in _MASK_TYPES]
    shapes = [[tensor.shape for tensor in side] for side in (taken, parse_tensors(outputs))]
    return flops.count(FORMULAS[op_type], *shapes), ", ".join(packed)
