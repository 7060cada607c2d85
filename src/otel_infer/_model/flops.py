"""Counts the arithmetic of matrix multiplications, convolutions and attention, from their shapes.

A multiply-add counts as two. Biases, activations and softmax are not counted, and a mask or a
convolution's padding takes nothing off, all as in `torch.utils.flop_counter`. Each runtime has a
table from its operators' types to formulas, which it reads with `count`.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import Final, NamedTuple

Lengths = Sequence[int]
# Takes the shapes of an operator's inputs and outputs. It gives None if they leave any doubt.
Formula = Callable[[Sequence[Lengths], Sequence[Lengths]], int | None]

_MAX_FLOPS: Final = 2**63 - 1  # OTLP's integers
_TENSOR: Final = re.compile(r"([^\[, ][^\[,]{0,40})?\[([-\d,]{0,400})\]")
_LENGTH: Final = re.compile(r"-?\d+")

# Each precision's bits, the narrowest first, and what the runtimes and their profilers call it.
PRECISIONS: Final = {
    "int8": (8, ("int8", "uint8", "i8", "u8")),
    "bfloat16": (16, ("bfloat16", "bf16")),
    "float16": (16, ("float16", "f16", "half", "mlfloat16")),
    "float32": (32, ("float32", "float", "f32")),
    "float64": (64, ("float64", "double", "f64")),
}
_BY_SPELLING: Final = {one: name for name, (_, known) in PRECISIONS.items() for one in known}


def precision_of(type: str) -> str | None:
    """Return our name for a runtime's type of element, if it is among `PRECISIONS`."""
    return _BY_SPELLING.get(type.lower())


class Tensor(NamedTuple):
    type: str  # of its elements, in the runtime's own words
    shape: Lengths


def format_tensors(tensors: Iterable[tuple[str, Lengths]]) -> str:
    """Write tensors as a job's attributes have them: `float[1,16,384], int64[2]`."""
    return ", ".join(f"{type}[{','.join(map(str, shape))}]" for type, shape in tensors)


def parse_tensors(text: str) -> list[Tensor]:
    """Read what `format_tensors` writes."""
    return [
        Tensor(type, tuple(map(int, _LENGTH.findall(lengths))))
        for type, lengths in _TENSOR.findall(text)
    ]


def count(
    formula: Formula | None, inputs: Sequence[Lengths], outputs: Sequence[Lengths]
) -> int | None:
    """Apply a formula. Return None if there is none, or if the shapes are not what it takes."""
    if formula is None or any(min(shape, default=0) < 0 for shape in (*inputs, *outputs)):
        return None
    try:
        flops = formula(inputs, outputs)
    except (IndexError, ValueError, ZeroDivisionError):
        return None
    return flops if flops is not None and 0 <= flops <= _MAX_FLOPS else None


def dot_products(output: Lengths, length: int) -> int:
    """Count an output whose every element is a dot product of this length."""
    return 2 * prod(output) * length


def matmul(inputs: Sequence[Lengths], outputs: Sequence[Lengths]) -> int:
    """Count a product, or a dense layer, whose first input is not transposed."""
    return dot_products(outputs[0], inputs[0][-1])


def transposable_matmul(inputs: Sequence[Lengths], outputs: Sequence[Lengths]) -> int | None:
    """Count a product whose first input may be transposed, with its batch's axes or without."""
    left, output = inputs[0], outputs[0]
    if len(left) == 1:
        return matmul(inputs, outputs)
    if len(left) > len(output):  # The second input is a vector.
        return 2 * prod(left)
    batches = zip(reversed(left[:-2]), reversed(output[:-2]), strict=False)
    if output[-2] in left[-2:] and all(own in (1, whole) for own, whole in batches):
        return dot_products(output, prod(left[-2:]) // output[-2])
    length, rest = divmod(prod(left), prod(output[:-1]))
    return None if rest else dot_products(output, length)


def convolution(tensor: Lengths, weights: Lengths, channels_axis: int) -> int | None:
    """Count a convolution from its output, or a transposed one from its input.

    Each weight is used once at each position of that tensor, however they are grouped or laid out.
    """
    length, rest = divmod(prod(weights), tensor[channels_axis])
    return None if rest or len(weights) < 3 else dot_products(tensor, length)


def attention(query: Lengths, output: Lengths, keys: int) -> int:
    """Count the scores of each query against this many keys, and the values that they weigh."""
    return dot_products(query, keys) + dot_products(output, keys)


def attention_by_heads(inputs: Sequence[Lengths], _: object) -> int:
    """Count attention whose query, key and value end with their length and their head's size."""
    query, key, value = inputs[:3]
    return attention(query, (*query[:-1], value[-1]), key[-2])


def _channels_last(inputs: Sequence[Lengths], outputs: Sequence[Lengths]) -> int | None:
    return convolution(outputs[0], inputs[1], -1)


# LiteRT and onert share these operators. onert spells them in camel case.
_LITE_FORMULAS: Final[Mapping[str, Formula]] = {
    "FULLYCONNECTED": lambda inputs, outputs: dot_products(outputs[0], inputs[1][-1]),
    "BATCHMATMUL": transposable_matmul,
    "CONV2D": _channels_last,
    "CONV3D": _channels_last,
    "DEPTHWISECONV2D": _channels_last,
    "TRANSPOSECONV": lambda inputs, _: convolution(inputs[2], inputs[1], -1),
    "CONV3DTRANSPOSE": lambda inputs, _: convolution(inputs[2], inputs[1], -1),
}


def lite_formula(op_type: str) -> Formula | None:
    """Return the formula for an operator of a .tflite or a .circle file, if it has one."""
    return _LITE_FORMULAS.get(op_type.upper().replace("_", ""))
