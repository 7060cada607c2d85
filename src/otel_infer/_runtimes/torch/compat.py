"""Every private name of PyTorch's that we rely on. Each has a way to go on without it.

Dynamo meets our code in two ways. It may inline it into a frame that it is compiling, and then
`is_inlining()` is true. Or it may be offered each frame that starts while a compiled callable is
running: `never_compiled` exempts a function's own frame, and `swap_callback(None)` its callees.
Neither imports Dynamo, which takes seconds.
"""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Final, TypeVar

import torch
import torch.fx

Function = TypeVar("Function", bound=Callable[..., Any])

SLOT: Final = "_compiled_call_impl"  # where `module.compile()` stores what it makes
# The code of `Module.__call__`, which prefers what is in that slot to `_call_impl`.
MODULE_CALL: Final = torch.nn.Module.__call__.__code__
CAN_INTERCEPT: Final = {SLOT, "_call_impl"} <= set(MODULE_CALL.co_names) and {
    "_parameters",
    "_modules",
} <= vars(torch.nn.Module()).keys()

# Within it, a tensor's subclass or a mode does not see our questions.
plain_tensors: Final[Callable[[], AbstractContextManager[object]]] = getattr(
    torch._C, "DisableTorchFunction", nullcontext
)
may_have_mode: Final[Callable[[], bool]] = getattr(
    torch._C, "_is_torch_function_mode_enabled", lambda: True
)
operator_names: Final[Callable[[], list[str]]] = getattr(
    torch._C, "_dispatch_get_all_op_names", list
)

_frames: Final[Any] = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)

is_inlining: Final[Callable[[], bool]] = torch.compiler.is_dynamo_compiling
# Sets this thread's frame callback, and returns the one before. None means eager execution.
swap_callback: Final[Callable[[object], object]] = getattr(
    _frames, "set_eval_frame", lambda _: None
)


def never_compiled(function: Function) -> Function:
    """Unlike `torch.compiler.disable`, this breaks no graph and leaves callees to be compiled."""
    with suppress(AttributeError, TypeError):
        if hasattr(_frames, "skip_code"):  # as in PyTorch 2.5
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


_fx: Final = getattr(torch.fx, "_symbolic_trace", None)
_is_fx_tracing: Final[Callable[[], bool]] = getattr(
    _fx, "_get_is_fx_tracing", lambda: getattr(_fx, "_is_fx_tracing_flag", False)
)
_backward_pass: Final[Callable[[], int]] = getattr(torch._C, "_current_graph_task_id", lambda: -1)


def is_inference() -> bool:
    """Return False for a call that only builds a graph, or that a backward pass makes again."""
    is_capturing = torch.compiler.is_compiling() or torch.jit.is_tracing() or _is_fx_tracing()
    return not is_capturing and _backward_pass() == -1


def is_control_flow(error: BaseException) -> bool:
    """Say whether this is how activation checkpointing stops once it has recomputed enough."""
    return type(error).__name__ == "_StopRecomputationError"


_accelerator: Final[Callable[[], object]] = getattr(torch._C, "_get_accelerator", object)


def may_use_accelerator() -> bool:
    """Return False if no tensor of this process can be on a device that computes."""
    has_other = str(_accelerator()) not in ("cpu", "cuda") or "torch_xla" in sys.modules
    return bool(has_other or torch.cuda.is_initialized())


def compile_ns(start_ns: int, end_ns: int) -> int:
    """How long Dynamo, on any thread, spent on compilations between these monotonic times."""
    read = getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", list)
    offset, spans = time.time_ns() - time.monotonic_ns(), []
    for one in read():
        began = (getattr(one, "start_time", None) or 0) * 1e9 - offset
        spans.append((began, began + (getattr(one, "entire_frame_compile_time_s", 0) or 0) * 1e9))
    return round(sum(max(0, min(end, end_ns) - max(began, start_ns)) for began, end in spans))


def backend_finder() -> Any:
    """Return PyTorch's function from a backend's name to its compiler. A pickle may refer to it."""
    from torch._dynamo import lookup_backend

    return lookup_backend


def inductor_with(mode: object, options: object) -> Callable[..., Any] | None:
    """Return the wrapper that `torch.compile` itself uses, which alone understands these."""
    wrapper = getattr(torch, "_TorchCompileInductorWrapper", None)
    return wrapper and wrapper(mode, options, None)


def function_being_compiled() -> str:
    try:
        translator = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
        return str(translator.f_code.co_name)
    except AttributeError:  # No frame may be being compiled.
        return "compiled"
