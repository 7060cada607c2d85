"""Finds the safe ways into ONNX Runtime, and says why any is shut."""

import functools
import re
from pathlib import Path
from typing import Any, Final, NamedTuple, Protocol

import onnxruntime

from otel_infer._adapters import native
from otel_infer._runtimes.onnxruntime import private_api
from otel_infer._runtimes.onnxruntime.private_api import CApi, StepHook
from otel_infer._runtimes.trials import hook_module, try_modules
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import logger
from otel_infer._util.text import one_line

_TRIAL: Final = Path(__file__).with_name("trial.py")
_HOOK_MODULE: Final = "otel_infer._runtimes.onnxruntime._step_hook"


class Switch(Protocol):
    """Turns the profiler on for single runs."""

    def is_on(self, options: Any) -> bool: ...
    def enable(self, options: Any, prefix: str) -> None: ...
    def disable(self, options: Any) -> None: ...


class AttributeSwitch:
    """For a version whose Python package has the attributes that SessionOptions has."""

    def __init__(self) -> None:
        self._prefixes: dict[int, str] = {}

    def is_on(self, options: Any) -> bool:
        return bool(options.enable_profiling)

    def enable(self, options: Any, prefix: str) -> None:
        self._prefixes[id(options)] = options.profile_file_prefix
        options.profile_file_prefix, options.enable_profiling = prefix, True

    def disable(self, options: Any) -> None:
        options.enable_profiling = False
        options.profile_file_prefix = self._prefixes.pop(id(options), options.profile_file_prefix)


class Access(NamedTuple):
    """There is never a hook without a switch. `problem` says why there is no hook."""

    switch: Switch | None
    hook: StepHook | None
    problem: str = ""


@functools.cache
def find_access(native_hooks: bool) -> Access:
    """Nothing private is touched here until a trial process has come through it."""
    module, no_hook = None, ""
    try:
        module = hook_module(_HOOK_MODULE, native_hooks)
    except RuntimeError as error:
        pass_on_interruption()
        no_hook = str(error)
    modules = [private_api, native, module] if module else [private_api]
    printed, stopped = try_modules(_TRIAL, onnxruntime, modules, ORT_DISABLE_TELEMETRY="1")
    switch: Switch | None = None
    if all(hasattr(onnxruntime.RunOptions, a) for a in ("enable_profiling", "profile_file_prefix")):
        switch = AttributeSwitch()
    try:
        if "proven profiler" not in printed:
            raise RuntimeError(stopped)
        api = CApi(onnxruntime)
        switch = switch or api
        if not (proven := re.search(r"proven hook (\d+)", printed)):
            raise RuntimeError(no_hook or stopped)
        return Access(switch, StepHook(api, native, module, int(proven[1])))
    except (RuntimeError, OSError) as error:
        pass_on_interruption()
        return Access(switch, None, one_line(error))


def describe(native_hooks: bool) -> str:
    """For `doctor`, and for the warning."""
    access, version = find_access(native_hooks), onnxruntime.__version__
    if access.hook is not None:
        return f"{version}, the step hook and per-run profiling work"
    if access.switch is not None:
        return (
            f"{version} has no step hook ({access.problem}), but per-run profiling works: it slows"
            " each detailed run, and a slow or failed run gets no job spans of its own"
        )
    return f"{version} cannot profile one run ({access.problem}), so runs have no job spans"


@functools.cache
def access_or_warn(native_hooks: bool) -> Access:
    if (access := find_access(native_hooks)).hook is None:
        logger.warning("ONNX Runtime %s", describe(native_hooks))
    return access
