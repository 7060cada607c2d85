"""Finds whether the step hook is safe with this ONNX Runtime, and says why if it is not."""

import functools
from pathlib import Path
from typing import Any, Final, NamedTuple

import onnxruntime

from otel_infer._adapters import native
from otel_infer._runtimes.onnxruntime import layout
from otel_infer._runtimes.trials import hook_module, try_modules
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import logger
from otel_infer._util.text import one_line

_TRIAL: Final = Path(__file__).with_name("trial.py")
_HOOK_MODULE: Final = "otel_infer._runtimes.onnxruntime._step_hook"


class HookStatus(NamedTuple):
    hook: Any  # its module, or None
    problem: str = ""
    terminate_offset: int = 0


@functools.cache
def find_hook(native_hooks: bool) -> HookStatus:
    """Nothing private is touched here until a trial process has come through it."""
    try:
        hook = hook_module(_HOOK_MODULE, native_hooks)
        modules = [layout, native, hook]
        printed, stopped = try_modules(_TRIAL, onnxruntime, modules, ORT_DISABLE_TELEMETRY="1")
        if not (numbers := printed.partition("proven hook")[2].split()):
            raise RuntimeError(stopped or "checking it gave no answer")
        offsets = layout.Offsets(*map(int, numbers))
        layout.install(hook, native.API, onnxruntime, offsets)
    except RuntimeError as error:
        pass_on_interruption()
        return HookStatus(None, one_line(error))
    return HookStatus(hook, "", offsets.terminate)


def describe(native_hooks: bool) -> str:
    """For `doctor`, and for the warning."""
    status, version = find_hook(native_hooks), onnxruntime.__version__
    if status.hook is not None:
        return f"{version}, the step hook works"
    return f"{version} has no step hook ({status.problem}), so runs have no job spans"


@functools.cache
def hook_or_warn(native_hooks: bool) -> HookStatus:
    if (status := find_hook(native_hooks)).hook is None:
        logger.warning("ONNX Runtime %s", describe(native_hooks))
    return status
