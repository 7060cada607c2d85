"""Checks the node hook on a known model. trial_host.py runs this in a process of its own."""

import contextlib
import ctypes
import io
import os
import re
import struct
from math import prod
from typing import Any, Final

_WIDTH: Final = 64
_VOCABULARY: Final = 96
_SETTINGS: Final = {
    "general.architecture": "llama",
    "tokenizer.ggml.model": "no_vocab",
    "llama.vocab_size": _VOCABULARY,
    "llama.context_length": 256,
    "llama.embedding_length": _WIDTH,
    "llama.feed_forward_length": _WIDTH,
    "llama.block_count": 1,
    "llama.attention.head_count": 1,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}
_MATRICES: Final = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_WEIGHTS: Final[dict[str, tuple[int, ...]]] = {
    "token_embd": (_WIDTH, _VOCABULARY),
    **dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (_WIDTH,)),
    **{f"blk.0.{name}": (_WIDTH, _WIDTH) for name in _MATRICES},
}
_VIEWS: Final = (b"NONE", b"VIEW", b"RESHAPE", b"PERMUTE", b"TRANSPOSE")
_FLAGS_OFFSET: Final = 148  # in a ggml_tensor
_COMPUTE_FLAG: Final = 16


def _gguf() -> bytes:
    """Return a model of one layer. Each tensor's size is a multiple of GGUF's alignment, 32."""

    def text(value: str) -> bytes:
        return struct.pack("<Q", len(value)) + value.encode()

    header = b"GGUF" + struct.pack("<IQQ", 3, len(_WEIGHTS), len(_SETTINGS))
    for key, value in _SETTINGS.items():
        if isinstance(value, str):
            header += text(key) + struct.pack("<I", 8) + text(value)
        else:
            form, kind = ("<II", 4) if isinstance(value, int) else ("<If", 6)
            header += text(key) + struct.pack(form, kind, value)
    count = 0
    for name, shape in _WEIGHTS.items():
        header += text(f"{name}.weight")
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, 4 * count)
        count += prod(shape)
    values = struct.pack(f"<{count}f", *(index % 7 / 10 for index in range(count)))
    return header + bytes(-len(header) % 32) + values


def _function(library: Any, name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


def _offset_of(callback: Any, context: int) -> int:
    size = _function(ctypes.CDLL(None), "malloc_usable_size", ctypes.c_size_t, ctypes.c_void_p)
    offset = ctypes.string_at(context, size(context)).find(bytes(callback) + bytes(8))
    if offset < 0:
        raise RuntimeError("its contexts have an unknown layout")
    return offset


class _KnownModel:
    def __init__(self, api: Any) -> None:
        self._api = api
        api.llama_backend_init()
        file = ctypes.CDLL(None).memfd_create(b"model", 0)  # conda's `os` lacks it.
        os.write(file, _gguf())
        settings, no_devices = api.llama_model_default_params(), ctypes.c_void_p()
        settings.devices, settings.use_extra_bufts = ctypes.addressof(no_devices), False
        self._model = api.llama_model_load_from_file(b"/proc/self/fd/%d" % file, settings)
        if not self._model:
            raise RuntimeError("it cannot load the trial's model")

    def new_context(self, on_eval: Any = None) -> int:
        settings = self._api.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = 256, 1, 1
        if on_eval is not None:
            settings.cb_eval = on_eval
        return int(self._api.llama_init_from_model(self._model, settings))

    def decode(self, context: int) -> list[float]:
        api, tokens = self._api, (ctypes.c_int32 * 1)(5)
        api.llama_memory_clear(api.llama_get_memory(context), True)
        if api.llama_decode(context, api.llama_batch_get_one(tokens, 1)):
            raise RuntimeError("it cannot run the trial's model")
        return list(api.llama_get_logits(context)[:_VOCABULARY])


def _observe(api: Any, model: _KnownModel) -> tuple[list[Any], list[tuple[bytes, bytes]]]:
    """Run the model with callbacks of our own. Return the layout, and the jobs to expect."""
    name_of, type_of = (
        _function(api._lib, name, ctypes.c_char_p, ctypes.c_void_p)
        for name in ("ggml_get_name", "ggml_op_desc")
    )
    nodes: list[tuple[bytes, bytes]] = []
    stops, flags = 0, []

    def list_node(node: int, ask: bool, data: object) -> bool:
        nodes.append((name_of(node), type_of(node)))
        flags.append(ctypes.c_int32.from_address(node + _FLAGS_OFFSET).value & _COMPUTE_FLAG)
        return False

    def count_stop(data: object) -> bool:
        nonlocal stops
        stops += 1
        return False

    on_eval = api.ggml_backend_sched_eval_callback(list_node)
    on_abort = api.ggml_abort_callback(count_stop)
    context = model.new_context(on_eval)
    set_abort = _function(api._lib, "llama_set_abort_callback", None, *[ctypes.c_void_p] * 3)
    set_abort(context, on_abort, None)
    model.decode(context)
    offsets = [_offset_of(callback, context) for callback in (on_eval, on_abort)]
    for views_are_run in (True, False):
        for fuses in (False, True):  # Each MUL of this model follows a norm.
            run = [node for node in nodes if not (fuses and node[1] == b"MUL")]
            work = [node for node in run if node[1] not in _VIEWS]
            if stops == len(run if views_are_run else work):
                return [*offsets, views_are_run, fuses, min(flags)], work
    raise RuntimeError("it runs a graph's nodes in an unknown way")


def main(llama_cpp: Any, core: Any, hook: Any) -> list[Any]:
    api = llama_cpp.llama_cpp
    model = _KnownModel(api)
    layout, expected = _observe(api, model)
    hook.install(core.API, api._lib._handle, layout)
    context, buffer = model.new_context(), core.Buffer()
    problems: list[str] = []
    logits = model.decode(context)  # So the hook meets a graph that is reused.
    recording = hook.new_timer(), context, buffer.handle(), True, problems.append
    if (
        hook.call(*recording, model.decode, (context,), {}) != logits
        or model.decode(context) != logits
    ):
        raise RuntimeError("the hook changes its results")
    ids, notes, *_ = buffer.read(0, 0)
    jobs = [core.describe_job(id).split(b"\0") for id in memoryview(ids).cast("I")]
    if problems or [(job[0], job[2]) for job in jobs if job[0] != b"layer 0"] != expected:
        raise RuntimeError("the hook does not see the jobs that its model has")
    shapes = [tensor[1][2:] for tensor in hook.read_note(notes[-1])[1]]
    if shapes != [(1, _VOCABULARY), (_VOCABULARY, _WIDTH), (1, _WIDTH)]:
        raise RuntimeError("its tensors have an unknown layout")
    return layout


def load_file(llama_cpp: Any, path: str) -> None:
    """Load a user's file. If that fails, raise with the cause, which llama.cpp only prints."""
    try:
        with contextlib.redirect_stderr(printed := io.StringIO()):
            llama_cpp.Llama(path, n_ctx=32).close()
    except ValueError as error:
        cause = re.search(r": ((error loading|failed to|invalid) .*)", printed.getvalue())
        raise RuntimeError(cause[1] if cause else error) from None
