"""The names of an ONNX file's dimensions, which OpenVINO drops as it reads the file.

It walks the protobuf itself: a parser would copy all the weights, and `onnx` may not be installed.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Final

# The numbers of the fields in onnx.proto.
_INPUTS: Final = (7, 11)  # of a model: graph, input
_NAME: Final = (1,)
_DIMENSIONS: Final = (2, 1, 2, 1)  # of an input: type, tensor_type, shape, dim
_DIM_PARAM: Final = (2,)

_VARINT, _DELIMITED = 0, 2
_FIXED_LENGTHS: Final = {1: 8, 5: 4}


def dimension_names(path: Path) -> dict[str, list[str]]:
    """For each input, the name of each dimension or "". The file must be a valid one."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def text(message: slice, field: tuple[int]) -> str:
            return b"".join(data[at] for at in _find(data, message, field)).decode(errors="replace")

        return {
            text(one, _NAME): [text(dim, _DIM_PARAM) for dim in _find(data, one, _DIMENSIONS)]
            for one in _find(data, slice(0, len(data)), _INPUTS)
        }


def _find(data: mmap.mmap, message: slice, fields: tuple[int, ...]) -> Iterator[slice]:
    """Where each value lies that this chain of fields leads to."""
    if not fields:
        yield message
        return
    at = message.start
    while at < message.stop:
        tag, at = _varint(data, at)
        number, kind = divmod(tag, 8)
        if kind == _DELIMITED:
            length, at = _varint(data, at)
            if number == fields[0]:
                yield from _find(data, slice(at, at + length), fields[1:])
            at += length
        else:
            at = _varint(data, at)[1] if kind == _VARINT else at + _FIXED_LENGTHS[kind]


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1
