"""The private names of PyTorch that the adapter uses, each with a fallback for its absence.

Dynamo meets our code in two ways. It may inline it into a frame that it is compiling, and then
`is_inlining()` is true. Or it may be offered each frame that starts while a compiled callable is
running: `never_compiled` exempts a function's own frame, and `swap_callback(None)` its callees.
Neither imports Dynamo, which takes seconds.
"""

import functools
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
_HAS_SLOT: Final = {SLOT, "_call_impl"} <= set(MODULE_CALL.co_names)
CAN_INTERCEPT: Final = _HAS_SLOT and {"_parameters", "_modules"} <= vars(torch.nn.Module()).keys()
# A module's own `__dict__`. A wrapper can answer `module.__dict__` with that of what it wraps.
instance_dict: Final[Callable[[Any], dict[str, Any]]] = vars(torch.nn.Module)["__dict__"].__get__

# Within it, neither a tensor's subclass nor a mode sees that we read its attributes.
disable_torch_function: Final[Callable[[], AbstractContextManager[object]]] = getattr(
    torch._C, "DisableTorchFunction", nullcontext
)
may_have_mode: Final[Callable[[], bool]] = getattr(
    torch._C, "_is_torch_function_mode_enabled", lambda: True
)
operator_names: Final[Callable[[], list[str]]] = getattr(
    torch._C, "_dispatch_get_all_op_names", list
)

_eval_frame: Final[Any] = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)

is_inlining: Final[Callable[[], bool]] = torch.compiler.is_dynamo_compiling
# Sets this thread's frame callback, and returns the one before. None means eager execution.
swap_callback: Final[Callable[[object], object]] = getattr(
    _eval_frame, "set_eval_frame", lambda _: None
)


def never_compiled(function: Function) -> Function:
    """Have Dynamo skip a function's own frame.

    Unlike `torch.compiler.disable`, this breaks no graph and leaves callees to be compiled.
    """
    with suppress(AttributeError, TypeError):
        if hasattr(_eval_frame, "skip_code"):  # as in PyTorch 2.5
            _eval_frame.skip_code(function.__code__)
        else:
            action = _eval_frame._FrameAction
            strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
            _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


@never_compiled
def _callback_by_swapping() -> object:
    previous: list[object] = []
    try:
        # One step in C, so that no signal's exception can lose what the swap returns.
        previous.extend(map(swap_callback, (None,)))
        return previous[0]
    finally:
        if previous and previous[0] is not None:
            swap_callback(previous[0])


# Older releases cannot read the callback without setting it.
current_callback: Final[Callable[[], object]] = getattr(
    _eval_frame, "get_eval_frame_callback", _callback_by_swapping
)


_is_jit_tracing: Final[Callable[[], bool]] = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)
_fx: Final = getattr(torch.fx, "_symbolic_trace", None)
_is_fx_tracing: Final[Callable[[], bool]] = getattr(
    _fx, "_get_is_fx_tracing", lambda: getattr(_fx, "_is_fx_tracing_flag", False)
)
_backward_pass_id: Final[Callable[[], int]] = getattr(
    torch._C, "_current_graph_task_id", lambda: -1
)


def is_inference() -> bool:
    """Return False for a call that only builds a graph, or that a backward pass makes again."""
    is_capturing = torch.compiler.is_compiling() or _is_jit_tracing() or _is_fx_tracing()
    return not is_capturing and _backward_pass_id() == -1


def is_control_flow(error: BaseException) -> bool:
    """Say whether this is how activation checkpointing stops once it has recomputed enough."""
    return type(error).__name__ == "_StopRecomputationError"


_accelerator: Final[Callable[[], object]] = getattr(torch._C, "_get_accelerator", object)


@functools.lru_cache(maxsize=1)
def _has_other_accelerator(modules_imported: int) -> bool:
    """Look for a device other than CUDA's. Only an import brings one, so the answer is cached."""
    return str(_accelerator()) not in ("cpu", "cuda") or "torch_xla" in sys.modules


def may_use_accelerator() -> bool:
    """Return False if no tensor of this process can be on a device that computes."""
    return _has_other_accelerator(len(sys.modules)) or bool(torch.cuda.is_initialized())


def compile_ns(start_ns: int, end_ns: int) -> int:
    """Return how long Dynamo, on any thread, spent compiling between two monotonic times."""
    read = getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", list)
    wall_offset, total = time.time_ns() - time.monotonic_ns(), 0.0
    for metrics in read():
        began = (getattr(metrics, "start_time", None) or 0) * 1e9 - wall_offset
        ended = began + (getattr(metrics, "entire_frame_compile_time_s", 0) or 0) * 1e9
        total += max(0, min(ended, end_ns) - max(began, start_ns))
    return round(total)


def watching_operators(note: Callable[[str, Any, Any], None]) -> AbstractContextManager[object]:
    """Return a block in which `note` gets each outermost operator's name, arguments and output."""
    try:
        from torch.utils._python_dispatch import TorchDispatchMode
    except ImportError:
        return nullcontext()

    def dispatch(_: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operator(*args, **(kwargs or {}))
        note(operator.name().partition(".")[0], args, output)
        return output

    members = {"__torch_dispatch__": dispatch, "supports_higher_order_operators": True}
    mode: AbstractContextManager[object] = type("Watcher", (TorchDispatchMode,), members)()
    return mode


def backend_finder() -> Any:
    """Return PyTorch's function from a backend's name to its compiler. A pickle may refer to it."""
    from torch._dynamo import lookup_backend

    return lookup_backend


def inductor_with(mode: object, options: object) -> Callable[..., Any] | None:
    """Return `torch.compile`'s own wrapper of Inductor, which alone understands these settings."""
    wrapper = getattr(torch, "_TorchCompileInductorWrapper", None)
    return wrapper and wrapper(mode, options, None)


def function_being_compiled() -> str:
    try:
        translator = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
        return str(translator.f_code.co_name)
    except AttributeError:  # No frame may be being compiled.
        return "compiled"
