"""Every private name of ONNX Runtime's Python package that we rely on, and where its members lie.

native/layout.h has the structures that do not move. The trial loads this file by its path, so it
must import nothing of ours.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple

NATIVE_SESSION: Final = "_sess"  # the member of an InferenceSession
_KERNELS: Final = 224
_WORD: Final = 8


class Offsets(NamedTuple):
    """The first five are as in native/layout.h."""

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
    """Return that of the C++ object in one that pybind11 binds. It follows the object's header."""
    return ctypes.c_size_t.from_address(id(bound) + object.__basicsize__).value


def install(hook: Any, table: int, onnxruntime: Any, offsets: Offsets) -> None:
    native_type = onnxruntime.capi.onnxruntime_pybind11_state.InferenceSession
    hook.install(table, native_type, NATIVE_SESSION, offsets[:5])


class _Memory:
    """Reads through a pipe, so that a wrong address gives nothing and does not crash."""

    def __init__(self) -> None:
        self._out, self._in = os.pipe()
        self._write = ctypes.CDLL("libc.so.6").write  # by name, as a sanitizer wraps the global one
        self._write.argtypes = ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t

    def read(self, address: int, size: int) -> bytes:
        written = self._write(self._in, address % 2**64, size)
        return os.read(self._out, written) if written > 0 else b""

    def follow(self, address: int, *offsets: int) -> int:
        """Return where a chain of pointers leads, each at an offset from the last, or 0."""
        for offset in offsets:
            address = int.from_bytes(self.read(address + offset, _WORD), "little")
        return address

    def holds(self, string: int, text: bytes) -> bool:
        return self.follow(string, _WORD) == len(text) and (
            self.read(self.follow(string, 0), len(text)) == text
        )

    def length(self, vector: int) -> int:
        return self.follow(vector, _WORD) - self.follow(vector, 0)


def _first(what: str, within: int, fits: Callable[[int], bool]) -> int:
    found: Iterator[int] = filter(fits, range(0, within, _WORD))
    if (offset := next(found, None)) is None:
        raise RuntimeError(f"{what} cannot be found")
    return offset


def find_offsets(session: Any, options: Any, name: bytes) -> Offsets:
    """Search a session on the CPU, whose first node has this name, two inputs and one output."""
    memory, bound = _Memory(), address_of(getattr(session, NATIVE_SESSION))

    def is_session(offset: int) -> bool:
        type_name = b"N11onnxruntime16InferenceSessionE\0"
        found = memory.follow(bound, offset, 0, -_WORD, _WORD)
        return memory.read(found, len(type_name)) == type_name

    def first_node(state: int) -> int:
        return memory.follow(bound, inner, state, _KERNELS, 0, _WORD, _WORD)

    def is_definitions(offset: int) -> bool:
        lengths = [memory.length(node + offset + 3 * _WORD * at) for at in range(4)]
        return lengths == [2 * _WORD, 2 * 4, _WORD, 0]

    inner = _first("its native session", 4096, is_session)
    state = _first("its graph", 8192, lambda at: memory.holds(first_node(at) + _WORD, name))
    node = first_node(state)
    definitions = _first("a node's inputs", 1024, is_definitions)
    provider = _first(
        "a provider", 1024, lambda at: memory.holds(node + at, b"CPUExecutionProvider")
    )

    before = memory.read(address_of(options), 64)
    options.terminate = True
    after = memory.read(address_of(options), 64)
    (terminate,) = [at for at in range(64) if before[at] != after[at]]
    return Offsets(inner, state, _KERNELS, definitions, provider, terminate)
