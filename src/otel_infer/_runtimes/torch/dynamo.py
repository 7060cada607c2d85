"""Keeps our frames from `torch.compile`, without the seconds that importing it takes.

Dynamo meets our code in two ways. It may inline it into a frame that it is compiling, and then
`is_inlining()` is true. Or it may be offered each frame that starts while a compiled callable is
running: `never_compiled` exempts a function's own frame, and `swap_callback(None)` its callees.
"""

import sys
import time
from collections.abc import Callable
from typing import Any, Final, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_frames: Final = torch._C._dynamo.eval_frame

is_inlining: Final[Callable[[], bool]] = torch.compiler.is_dynamo_compiling
# Sets this thread's frame callback, and returns the one before. None means eager execution.
swap_callback: Final[Callable[[object], object]] = _frames.set_eval_frame


def never_compiled(function: Function) -> Function:
    """Unlike `torch.compiler.disable`, this breaks no graph and leaves callees to be compiled."""
    if hasattr(_frames, "skip_code"):  # older releases
        _frames.skip_code(function.__code__)
    else:
        action = _frames._FrameAction
        strategy = _frames._FrameExecStrategy(action.SKIP, action.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


@never_compiled
def _callback_by_swapping() -> object:
    found: list[object] = []
    try:
        # One step in C, so that no signal's exception can lose what the swap returns.
        found.extend(map(swap_callback, (None,)))
        return found[0]
    finally:
        if found and found[0] is not None:
            swap_callback(found[0])


# Older releases cannot read the callback without setting it.
current_callback: Final[Callable[[], object]] = getattr(
    _frames, "get_eval_frame_callback", _callback_by_swapping
)


def is_capturing() -> bool:
    """Whether a call only builds a graph, as under `torch.export` or `torch.jit.trace`."""
    return bool(torch.compiler.is_compiling() or torch.jit.is_tracing())


def compile_ns(start_ns: int, end_ns: int) -> int:
    """How long Dynamo, on any thread, spent on compilations between these monotonic times."""
    read = getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", list)
    offset, spans = time.time_ns() - time.monotonic_ns(), []
    for one in read():
        began = (getattr(one, "start_time", None) or 0) * 1e9 - offset
        spans.append((began, began + (getattr(one, "entire_frame_compile_time_s", 0) or 0) * 1e9))
    return round(sum(max(0, min(end, end_ns) - max(began, start_ns)) for began, end in spans))
