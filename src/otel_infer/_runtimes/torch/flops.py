"""Counts the arithmetic of operators and layers. It imports no PyTorch, for the importer."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from math import prod
from typing import Any, Final

from otel_infer._model import flops
from otel_infer._model.flops import Formula, Lengths

_Shapes = Sequence[Lengths]


def _linear(inputs: _Shapes, _: _Shapes) -> int:
    return flops.dot_products(inputs[0], prod(inputs[1][:-1]))


def _matmul(inputs: _Shapes, _: _Shapes) -> int:
    left, right = inputs[:2]
    batches = zip_longest(reversed(left[:-2]), reversed(right[:-2]), fillvalue=1)
    columns = right[-1] if len(right) > 1 else 1
    lengths = (other if one == 1 else one for one, other in batches)
    return flops.dot_products((*lengths, *left[-2:-1], columns), left[-1])


def _convolution(inputs: _Shapes, outputs: _Shapes) -> int:
    return flops.dot_products(outputs[0], prod(inputs[1][1:]))


def _transposed_convolution(inputs: _Shapes, _: _Shapes) -> int:
    return _convolution(inputs, inputs)


def _multi_head_attention(query: Lengths, key: Lengths, value: Lengths, keys: int) -> int:
    """Count the attention, and the projections of its three inputs and of its output."""
    projections = sum(flops.dot_products(x, query[-1]) for x in (query, key, value, query))
    return projections + flops.attention(query, query, keys)


def _native_attention(inputs: _Shapes, _: _Shapes) -> int:
    query, key, value = inputs[:3]
    return _multi_head_attention(query, key, value, key[-2])


def _encoder_layer(inputs: _Shapes, _: _Shapes) -> int:
    tokens, hidden = inputs[0], inputs[9][0]  # from its first dense layer's weight
    feed_forward = 2 * flops.dot_products(tokens, hidden)
    return _multi_head_attention(tokens, tokens, tokens, tokens[-2]) + feed_forward


_OPERATORS: Final[Mapping[str, Formula]] = {
    "aten::linear": _linear,
    **dict.fromkeys(
        ("aten::matmul", "aten::mm", "aten::bmm", "aten::mv", "aten::_int_mm"), _matmul
    ),
    **dict.fromkeys(
        ("aten::addmm", "aten::baddbmm", "aten::addmv"),
        lambda inputs, outputs: _matmul(inputs[1:], outputs),
    ),
    **{f"aten::conv{rank}d": _convolution for rank in (1, 2, 3)},
    **{f"aten::conv_transpose{rank}d": _transposed_convolution for rank in (1, 2, 3)},
    "aten::scaled_dot_product_attention": flops.attention_by_heads,
    "aten::_scaled_dot_product_flash_attention_for_cpu": flops.attention_by_heads,
    "aten::_native_multi_head_attention": _native_attention,
    "aten::_transformer_encoder_layer_fwd": _encoder_layer,
}
_ANY_CONVOLUTION: Final = ("aten::convolution", "aten::_convolution")
COUNTED_OPERATORS: Final = frozenset((*_OPERATORS, *_ANY_CONVOLUTION))


def operator_flops(
    name: str, inputs: _Shapes, outputs: _Shapes, arguments: Sequence[Any]
) -> int | None:
    """Count an operator from the shapes of its tensors, and its arguments by their position.

    A profile has no `outputs`, so there only the general convolution can be counted.
    """

    def any_convolution(inputs: _Shapes, outputs: _Shapes) -> int:
        *settings, is_transposed = arguments[3:7]
        if is_transposed:
            return _transposed_convolution(inputs, outputs)
        return _convolution(inputs, outputs or [_convolved(inputs[0], inputs[1], settings)])

    formula = any_convolution if name in _ANY_CONVOLUTION else _OPERATORS.get(name)
    return flops.count(formula, inputs, outputs)


def _convolved(image: Lengths, weights: Lengths, settings: Sequence[Lengths]) -> Lengths:
    """Return the shape of a convolution's output, given its strides, padding and dilations."""
    each_axis = (list(values) * (len(image) - 2) for values in settings)  # One value serves all.
    lengths = (
        (length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        for length, kernel, stride, padding, dilation in zip(
            image[2:], weights[2:], *each_axis, strict=False
        )
    )
    return image[0], weights[0], *lengths


def layer_formula(module: Any) -> Formula | None:
    """Return the formula for a module that runs a known layer's `forward`, if it does."""
    forward = getattr(type(module), "forward", None)
    package = getattr(forward, "__module__", None) or ""
    layer = getattr(forward, "__qualname__", "").removesuffix(".forward")
    if not package.startswith(("torch.nn.", "torch.ao.nn.", "transformers.pytorch_utils")):
        return None
    if layer in ("Linear", "LinearReLU", "Conv1D"):  # The last is the dense layer of GPT-2.
        return flops.matmul
    if layer.startswith("Conv") and hasattr(module, "kernel_size"):
        channels = module.out_channels if module.transposed else module.in_channels
        length, side = channels // module.groups * prod(module.kernel_size), not module.transposed
        return lambda *sides: flops.dot_products(sides[side][0], length)
    if layer == "MultiheadAttention" and package.startswith("torch.nn."):
        axis = -2 if module.batch_first else 0
        extra_keys = (module.bias_k is not None) + bool(module.add_zero_attn)

        def attention(inputs: _Shapes, outputs: _Shapes) -> int | None:
            query, key, value = inputs[:3]
            # Keywords come in the caller's order, which matters only if their shapes differ.
            is_in_order = query == outputs[0] and key[:-1] == value[:-1]
            keys = key[axis] + extra_keys
            return _multi_head_attention(query, key, value, keys) if is_in_order else None

        return attention
    return None
