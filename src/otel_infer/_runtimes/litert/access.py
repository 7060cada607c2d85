"""Says whether the delegate can be used, and why not."""

import functools
from pathlib import Path
from typing import Any, Final, NamedTuple

import ai_edge_litert

from otel_infer._adapters import c_table
from otel_infer._runtimes.trials import hook_module, prove_hook
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import logger
from otel_infer._util.text import one_line

_TRIAL: Final = Path(__file__).with_name("trial.py")
_HOOK_MODULE: Final = "otel_infer._runtimes.litert._delegate"


class Access(NamedTuple):
    probe: Any  # the class of our delegate, or None
    problem: str = ""


@functools.cache
def find_access(native_hooks: bool) -> Access:
    """No interpreter gets the delegate until a trial process has come through it."""
    try:
        module = hook_module(_HOOK_MODULE, native_hooks)
        prove_hook(_TRIAL, ai_edge_litert, module)
        if not module.connect(c_table()):
            raise RuntimeError("the hook was built for another version of otel-infer")
    except RuntimeError as error:
        pass_on_interruption()
        return Access(None, one_line(error))
    return Access(module.Probe)


def describe(native_hooks: bool) -> str:
    """For `doctor`, and for the warning."""
    access, version = find_access(native_hooks), ai_edge_litert.__version__
    if access.probe is not None:
        return f"{version}, the delegate that times nodes works"
    return f"{version} cannot have its nodes timed ({access.problem}), so runs have no job spans"


@functools.cache
def access_or_warn(native_hooks: bool) -> Access:
    if (access := find_access(native_hooks)).probe is None:
        logger.warning("LiteRT %s", describe(native_hooks))
    return access
