"""Every private name of ONNX Runtime's Python package that we rely on, and where its members lie.

native/layout.h has the structures that do not move. The trial loads this file by its path, so it
must import nothing of ours.
"""

import ctypes
import os
from collections.abc import Callable
from typing import Any, Final, NamedTuple

NATIVE_SESSION: Final = "_sess"  # the member of an InferenceSession
_KERNELS: Final = 224  # the offset of their vector, in a SessionState
_WORD: Final = 8


class Offsets(NamedTuple):
    """Where the members lie that move between versions. native/layout.h has all but the last."""

    session: int
    state: int
    kernels: int
    definitions: int
    provider: int
    declared: int  # It and the next two are 0 if declared shapes cannot be read.
    dimensions: int
    rank: int
    terminate: int  # in a RunOptions


def source_of(session: object) -> str | bytes | None:
    """Return the path or the bytes that a session was made from, if it still tells."""
    return getattr(session, "_model_path", None) or getattr(session, "_model_bytes", None)


def address_of(bound: object) -> int:
    """Return the address of the C++ object behind a pybind11 one. It follows the header."""
    return ctypes.c_size_t.from_address(id(bound) + object.__basicsize__).value


def install(hook: Any, table: int, onnxruntime: Any, offsets: Offsets) -> None:
    """Put the hook in place, and tell it how to reach a session's graph."""
    native_type = onnxruntime.capi.onnxruntime_pybind11_state.InferenceSession
    hook.install(table, native_type, NATIVE_SESSION, offsets[:-1])


class _SafeMemory:
    """Reads memory through a pipe, so that a wrong address gives nothing and does not crash."""

    def __init__(self) -> None:
        self._read_end, self._write_end = os.pipe()
        self._write = ctypes.CDLL("libc.so.6").write  # by name, as a sanitizer wraps the global one
        self._write.argtypes = ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t

    def read(self, address: int, size: int) -> bytes:
        written = self._write(self._write_end, address % 2**64, size)
        return os.read(self._read_end, written) if written > 0 else b""

    def follow(self, address: int, *offsets: int) -> int:
        """Return where a chain of pointers leads, each at an offset from the last, or 0."""
        for offset in offsets:
            address = int.from_bytes(self.read(address + offset, _WORD), "little")
        return address

    def integer(self, address: int) -> int:
        """Return the 32-bit integer at this address, or 0."""
        return int.from_bytes(self.read(address, 4), "little")

    def is_instance(self, address: int, mangled_type: bytes) -> bool:
        """Say whether the object at this address is of this type, by way of its vtable."""
        name = self.follow(address, 0, -_WORD, _WORD)
        return self.read(name, len(mangled_type) + 1) == mangled_type + b"\0"

    def string_equals(self, string: int, text: bytes) -> bool:
        """Say whether the `std::string` at this address holds the text."""
        if self.follow(string, _WORD) != len(text):
            return False
        return self.read(self.follow(string, 0), len(text)) == text

    def vector_bytes(self, vector: int) -> int:
        """Return the size in bytes of the items of the `std::vector` at this address."""
        return self.follow(vector, _WORD) - self.follow(vector, 0)


def _find_offset(description: str, limit: int, matches: Callable[[int], bool]) -> int:
    """Return the offset of the first word below the limit that matches."""
    for offset in range(0, limit, _WORD):
        if matches(offset):
            return offset
    raise RuntimeError(f"{description} cannot be found")


def _find_declared_shape(memory: _SafeMemory, argument: int) -> tuple[int, int, int]:
    """Find the way from a NodeArg of type `float[n,3]` to its shape, or return zeros.

    The fixed offsets are those of the protobuf messages in native/layout.h.
    """

    def is_type(offset: int) -> bool:
        return memory.is_instance(memory.follow(argument, offset), b"N4onnx9TypeProtoE")

    def is_dimensions(offset: int) -> bool:
        items = memory.follow(shape, offset) & ~1
        named, fixed = (memory.follow(items, _WORD * position) for position in (1, 2))
        found = memory.integer(named + 40), memory.integer(fixed + 40), memory.follow(fixed, 32)
        expected = b"N4onnx26TensorShapeProto_DimensionE"
        return memory.is_instance(fixed, expected) and found == (2, 1, 3)

    try:
        declared = _find_offset("a declared type", 256, is_type)
        type_proto = memory.follow(argument, declared)
        tensor, shape = memory.follow(type_proto, 32), memory.follow(type_proto, 32, 24)
        dimensions = _find_offset("its dimensions", 48, is_dimensions)
    except RuntimeError:
        return 0, 0, 0
    rank = dimensions + (_WORD if memory.follow(shape, dimensions) & 1 else -_WORD)
    found = tuple(map(memory.integer, (type_proto + 40, tensor + 32, shape + rank)))
    return (declared, dimensions, rank) if found == (1, 1, 2) else (0, 0, 0)


def find_offsets(session: Any, options: Any, node_name: bytes) -> Offsets:
    """Find the offsets by searching a session on the CPU, and a RunOptions.

    The session's first node must have this name, two inputs of type `float[n,3]` and one output.
    """
    memory, bound = _SafeMemory(), address_of(getattr(session, NATIVE_SESSION))

    def is_session(offset: int) -> bool:
        inner = memory.follow(bound, offset)
        return memory.is_instance(inner, b"N11onnxruntime16InferenceSessionE")

    def first_node(state: int) -> int:
        return memory.follow(bound, inner, state, _KERNELS, 0, _WORD, _WORD)

    def is_state(offset: int) -> bool:
        return memory.string_equals(first_node(offset) + _WORD, node_name)

    def is_definitions(offset: int) -> bool:
        # These are the four vectors of `Definitions` in native/layout.h.
        sizes = [memory.vector_bytes(node + offset + 3 * _WORD * index) for index in range(4)]
        return sizes == [2 * _WORD, 2 * 4, _WORD, 0]

    def is_provider(offset: int) -> bool:
        return memory.string_equals(node + offset, b"CPUExecutionProvider")

    inner = _find_offset("its native session", 4096, is_session)
    state = _find_offset("its graph", 8192, is_state)
    node = first_node(state)
    definitions = _find_offset("a node's inputs", 1024, is_definitions)
    provider = _find_offset("a provider", 1024, is_provider)

    declared = _find_declared_shape(memory, memory.follow(node, definitions, 0))

    before = memory.read(address_of(options), 64)
    options.terminate = True
    after = memory.read(address_of(options), 64)
    (terminate,) = [offset for offset in range(64) if before[offset] != after[offset]]
    return Offsets(inner, state, _KERNELS, definitions, provider, *declared, terminate)
