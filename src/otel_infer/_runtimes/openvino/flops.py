"""The formulas for the arithmetic of the nodes that OpenVINO's CPU device executes."""

from collections.abc import Mapping, Sequence
from typing import Final

from otel_infer._model import flops
from otel_infer._model.flops import Formula, Lengths


def _convolution(inputs: Sequence[Lengths], outputs: Sequence[Lengths]) -> int | None:
    """Count a convolution, unless a depthwise one is fused in, which hides its output."""
    if any(len(shape) > len(outputs[0]) for shape in inputs[2:]):
        return None
    return flops.convolution(outputs[0], inputs[1], 1)


def _fused_attention(inputs: Sequence[Lengths], outputs: Sequence[Lengths]) -> int | None:
    """Count a Subgraph that is attention, which only its shapes show. Most are elementwise.

    Its keys must be transposed already. Otherwise their number cannot be told from the heads'.
    """
    query, key, *_, value = inputs
    batch, heads, size, keys = key
    is_attention = (
        size != keys
        and len(query) == len(value) == 4
        and (query[0], query[3]) == (batch, size)
        and heads in query[1:3]
        and sorted(value[1:3]) == sorted((heads, keys))
        and sorted(outputs[0]) == sorted((*query[:3], value[3]))
    )
    # Tensors that can be broadcast together may be all that an elementwise one takes.
    is_elementwise = all(len({*lengths, 1}) <= 2 for lengths in zip(query, key, strict=False))
    return flops.attention(query, outputs[0], keys) if is_attention and not is_elementwise else None


FORMULAS: Final[Mapping[str, Formula]] = {
    "FullyConnected": flops.matmul,
    "MatMul": flops.transposable_matmul,
    "Convolution": _convolution,
    "Deconvolution": lambda inputs, _: flops.convolution(inputs[0], inputs[1], 1),
    "ScaledDotProductAttention": flops.attention_by_heads,
    "Subgraph": _fused_attention,
}
