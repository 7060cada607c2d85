"""Finds where a tensor keeps its sizes and its type, for native/tensors.c to read them there.

The places are those at which a real weight's memory holds all that PyTorch says of that weight.
Until they are found, and for any tensor of another kind, the C code asks PyTorch.
"""

import ctypes
import struct
from itertools import islice
from typing import Any, Final, NamedTuple

import torch

from otel_infer._runtimes.torch.compat import disable_torch_function
from otel_infer._runtimes.torch.inspection import storage_of
from otel_infer._util.interrupts import reraise_signal_exception

_INLINE_RANK: Final = 5
_SIZES: Final = struct.Struct(f"=q{_INLINE_RANK}q{_INLINE_RANK}qqqHb")  # as in native/tensors.h
_POINTER: Final = struct.Struct("P")
_MAX_SIZES_OFFSET: Final = 96
_WEIGHTS_TRIED: Final = 16
_CPU: Final = 0
# By the numbers of c10::ScalarType, which saved models rely on.
_DTYPES: Final = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64, None, torch.complex64, torch.complex128),
    *(torch.bool, None, None, None, torch.bfloat16),
)


class Layout(NamedTuple):
    pointer: int  # the offset, in a Python tensor, of the address of its c10::TensorImpl
    sizes: int  # the offset of the sizes in that
    vtable: int
    tensor_type: type = torch.Tensor
    parameter_type: type = torch.nn.Parameter
    dtypes: tuple[Any, ...] = _DTYPES


def find_layout(module: Any) -> Layout | None:
    """Return the layout that one of a module's first weights shows, if any does."""
    try:
        with disable_torch_function():
            weights = islice(module.parameters(), _WEIGHTS_TRIED)
            return next(filter(None, map(_layout_of, weights)), None)
    except Exception:
        reraise_signal_exception()
        return None


def _layout_of(weight: Any) -> Layout | None:
    # A zero, as of the first type or of an empty weight, could be met anywhere.
    is_telling = storage_of(weight) is not None and weight.dtype in _DTYPES[1:]
    if not (is_telling and 2 <= (rank := weight.dim()) <= _INLINE_RANK):
        return None
    address = weight._cdata
    pointer = ctypes.string_at(id(weight), torch.Tensor.__basicsize__).find(_POINTER.pack(address))
    expected = rank, weight.shape, weight.stride()
    rest = [weight.storage_offset(), weight.numel(), _DTYPES.index(weight.dtype), _CPU]
    for offset in range(0, _MAX_SIZES_OFFSET, _POINTER.size) if pointer > 0 else ():
        found, *words = _SIZES.unpack(ctypes.string_at(address + offset, _SIZES.size))
        lengths, strides = tuple(words[:rank]), tuple(words[_INLINE_RANK:][:rank])
        if (found, lengths, strides) == expected and words[2 * _INLINE_RANK :] == rest:
            return Layout(pointer, offset, ctypes.c_size_t.from_address(address).value)
    return None
