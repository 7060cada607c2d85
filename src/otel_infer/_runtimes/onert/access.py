"""Puts the observer hook in place if that is safe, and otherwise says why it is not."""

import functools
import importlib.metadata
import tempfile
from pathlib import Path
from typing import Any, Final, NamedTuple

import onert

from otel_infer._adapters import c_table
from otel_infer._runtimes.trials import hook_module, prove_hook
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import logger
from otel_infer._util.text import one_line

_TRIAL: Final = Path(__file__).with_name("trial.py")
_HOOK_MODULE: Final = "otel_infer._runtimes.onert._observer_hook"


class Access(NamedTuple):
    hook: Any  # the native module, or None
    problem: str = ""  # why it is None


@functools.cache
def find_access(native_hooks: bool) -> Access:
    """Nothing private is touched here until a trial process has come through it."""
    try:
        hook = hook_module(_HOOK_MODULE, native_hooks)
        with tempfile.TemporaryDirectory(prefix="otel-infer-") as folder:
            prove_hook(_TRIAL, onert, hook, folder)
        hook.install(c_table())
    except (RuntimeError, OSError) as error:
        pass_on_interruption()
        return Access(None, one_line(error))
    return Access(hook)


def _version() -> str:
    try:
        return importlib.metadata.version("onert")
    except importlib.metadata.PackageNotFoundError:
        return "(of an unknown version)"


def describe(native_hooks: bool) -> str:
    """For `doctor`, and for the warning."""
    if (access := find_access(native_hooks)).hook is not None:
        return f"{_version()}, the observer hook works"
    return f"{_version()} has no observer hook ({access.problem}), so runs have no job spans"


@functools.cache
def access_or_warn(native_hooks: bool) -> Access:
    if (access := find_access(native_hooks)).hook is None:
        logger.warning("onert %s", describe(native_hooks))
    return access
