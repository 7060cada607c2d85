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
    """Where the members lie that move between versions. native/layout.h has the first five."""

    session: int
    state: int
    kernels: int
    definitions: int
    provider: int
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
    hook.install(table, native_type, NATIVE_SESSION, offsets[:5])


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


def find_offsets(session: Any, options: Any, node_name: bytes) -> Offsets:
    """Find the offsets by searching a session on the CPU, and a RunOptions.

    The session's first node must have this name, two inputs and one output.
    """
    memory, bound = _SafeMemory(), address_of(getattr(session, NATIVE_SESSION))

    def is_session(offset: int) -> bool:
        expected = b"N11onnxruntime16InferenceSessionE\0"
        type_name = memory.follow(bound, offset, 0, -_WORD, _WORD)  # by way of its vtable
        return memory.read(type_name, len(expected)) == expected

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

    before = memory.read(address_of(options), 64)
    options.terminate = True
    after = memory.read(address_of(options), 64)
    (terminate,) = [offset for offset in range(64) if before[offset] != after[offset]]
    return Offsets(inner, state, _KERNELS, definitions, provider, terminate)
