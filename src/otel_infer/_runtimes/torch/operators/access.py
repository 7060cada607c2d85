"""Finds whether the operator hook is safe with this PyTorch, and says why if it is not."""

import functools
from pathlib import Path
from typing import Any, Final

import torch

from otel_infer._adapters import native
from otel_infer._runtimes.trials import hook_module, prove_hook
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import logger
from otel_infer._util.text import one_line

_TRIAL: Final = Path(__file__).with_name("trial.py")
_HOOK_MODULE: Final = "otel_infer._runtimes.torch.operators._operator_hook"


@functools.cache
def find_hook(native_hooks: bool) -> tuple[Any, str]:
    """The hook's module, or else None and the reason."""
    try:
        module = hook_module(_HOOK_MODULE, native_hooks)
        prove_hook(_TRIAL, torch, module, CUDA_VISIBLE_DEVICES="")
        module.install(native.API)
    except RuntimeError as error:
        pass_on_interruption()
        return None, one_line(error)
    return module, ""


def describe(native_hooks: bool) -> str:
    """For `doctor`, and for the warning."""
    hook, problem = find_hook(native_hooks)
    if hook is not None:
        return f"{torch.__version__}, the operator hook works"
    return f"{torch.__version__} has no operator hook ({problem}), so only modules become jobs"


@functools.cache
def hook_or_warn(native_hooks: bool) -> Any:
    if (hook := find_hook(native_hooks)[0]) is None:
        logger.warning("PyTorch %s", describe(native_hooks))
    return hook
