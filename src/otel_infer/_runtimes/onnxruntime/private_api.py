"""What ONNX Runtime's Python package does not bind: per-run profiling, and the step hook's needs.

All of it rests on private layouts, and a wrong pointer crashes the process. So trial.py uses this
file first, in a process of its own, and it must import nothing of ours.
"""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

_API_VERSION: Final = 25
_GET_RUN_TAG, _ENABLE_PROFILING, _DISABLE_PROFILING = 45, 415, 416
_GET_NODE_NAME, _GET_OPERATOR_TYPE = 244, 393
_OPTIONS_BYTES: Final = 64  # Its flags lie within these.
_KERNELS_OFFSET: Final = 224  # of their vector in a SessionState


def address_of(options: object) -> int:
    """Of the C++ object in a RunOptions. It lies directly after the Python object's header."""
    return ctypes.c_size_t.from_address(id(options) + object.__basicsize__).value


def flag_offset(options: object, set_flag: Callable[[], object]) -> int:
    """Where in a RunOptions the flag lies that this function sets."""
    before = ctypes.string_at(address_of(options), _OPTIONS_BYTES)
    set_flag()
    after = ctypes.string_at(address_of(options), _OPTIONS_BYTES)
    (offset,) = [at for at in range(_OPTIONS_BYTES) if before[at] != after[at]]
    return offset


class CApi:
    """ONNX Runtime's C API, from the shared library in its package."""

    def __init__(self, onnxruntime: Any) -> None:
        folder = Path(onnxruntime.__file__).parent / "capi"
        found = [*folder.glob("libonnxruntime.so.*"), *folder.glob("libonnxruntime.*.dylib")]
        if not found:
            raise RuntimeError("its package has no shared library")
        library = ctypes.CDLL(str(found[0]))
        library.OrtGetApiBase.restype = ctypes.POINTER(ctypes.c_void_p)
        base = library.OrtGetApiBase()
        version = ctypes.CFUNCTYPE(ctypes.c_char_p)(base[1])().decode()
        if version != onnxruntime.__version__:
            raise RuntimeError(f"its shared library is of another version, {version}")
        self._slots = api = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_uint32)(
            base[0]
        )(_API_VERSION)
        if not api:
            raise RuntimeError("it is older than 1.25")
        # PYFUNCTYPE keeps the GIL: these take nanoseconds, and getting it back can take 5 ms.
        pointer, text = ctypes.c_void_p, ctypes.c_char_p
        self._get_tag = ctypes.PYFUNCTYPE(pointer, pointer, pointer)(api[_GET_RUN_TAG])
        self._enable = ctypes.PYFUNCTYPE(pointer, pointer, text)(api[_ENABLE_PROFILING])
        sample = onnxruntime.RunOptions()
        ctypes.PYFUNCTYPE(pointer, pointer)(api[_DISABLE_PROFILING])(address_of(sample))
        self._profiling_offset = flag_offset(sample, lambda: self.enable(sample, ""))

    def tag(self, options: object) -> str:
        tag = ctypes.c_char_p()
        self._get_tag(address_of(options), ctypes.byref(tag))
        return (tag.value or b"").decode()

    def is_on(self, options: object) -> bool:
        """Python gives a caller no way to have switched profiling on."""
        return False

    def enable(self, options: object, prefix: str) -> None:
        self._enable(address_of(options), os.fsencode(prefix))

    def disable(self, options: object) -> None:
        """The API's own call also empties the prefix. A run that shares the options, and has just
        read the flag, would then write its profile into the program's folder.
        """
        ctypes.c_bool.from_address(address_of(options) + self._profiling_offset).value = False


class StepHook:
    """Making one puts the hook in place. It records only the runs that claim it."""

    def __init__(self, api: CApi, core: Any, module: Any, terminate_offset: int) -> None:
        getters = api._slots[_GET_NODE_NAME], api._slots[_GET_OPERATOR_TYPE]
        module.install(core.API, _KERNELS_OFFSET, *getters)
        self.new_buffer = core.Buffer
        self.new_graphs = module.new_graphs
        self._module = module
        self._terminate_offset = terminate_offset

    def claim(self, graphs: object, buffer: Any, options: object | None, blocking: bool) -> object:
        """Record the run that is given these options, until the result is freed.

        For a `blocking` run, call this on the thread that will wait for it. Without options,
        it is whatever run that thread makes.
        """
        terminate = 0 if options is None else address_of(options) + self._terminate_offset
        return self._module.claim(graphs, buffer.handle(), terminate, blocking)

    def graph_of(self, graphs: object, node_id: int) -> int:
        """The first id of the node's graph."""
        return node_id - int(self._module.node(graphs, node_id)[2])

    def node(self, graphs: object, node_id: int) -> tuple[str, str]:
        """Its name and type. One without a name gets that which the profiler would give it."""
        raw_name, raw_kind, index = self._module.node(graphs, node_id)
        kind = raw_kind.decode(errors="replace") or "unknown"
        return raw_name.decode(errors="replace") or f"{kind}_{index}", kind
