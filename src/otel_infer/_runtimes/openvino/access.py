"""Attaches the collector to OpenVINO's CPU plugin, or says why it cannot be."""

import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any, Final, NamedTuple

from otel_infer._adapters import c_table
from otel_infer._runtimes.trials import hook_module, prove_hook
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.locks import new_lock
from otel_infer._util.text import one_line

_TRIAL: Final = Path(__file__).with_name("trial.py")
_COLLECTOR_MODULE: Final = "otel_infer._runtimes.openvino._collector"
_PLUGIN: Final = "libopenvino_intel_cpu_plugin.so"
_THEIR_VARIABLES: Final = ("INTEL_LIBITTNOTIFY64", "OPENVINO_TRACE_DEPTH")
_TOO_LATE: Final = (
    "its CPU plugin was loaded before otel-infer's collector; call otel_infer.configure() before"
    " the first use of an openvino.Core"
)
_attaching: Final = new_lock()


class Access(NamedTuple):
    """`problem` says why there is no collector."""

    collector: Any
    problem: str = ""


def find_access(native_hooks: bool) -> Access:
    # Not at the top, because its import may call on `origins`, which imports this module.
    openvino = importlib.import_module("openvino")
    with _attaching:
        return _attach(native_hooks, openvino)


@functools.cache
def _attach(native_hooks: bool, openvino: Any) -> Access:
    """The plugin is not touched here until a trial process has come through it."""
    try:
        collector = hook_module(_COLLECTOR_MODULE, native_hooks)
        for variable in _THEIR_VARIABLES:
            if variable in os.environ:
                raise RuntimeError(f"{variable} is set, so ITT is left to its owner")
        prove_hook(_TRIAL, openvino, collector, _unloaded_plugin(), OPENVINO_TELEMETRY_OPTOUT="1")
        # Another thread may have loaded it meanwhile.
        collector.attach(os.fsencode(_unloaded_plugin()), c_table())
    except (RuntimeError, OSError) as error:
        pass_on_interruption()
        return Access(None, one_line(error))
    return Access(collector)


def _unloaded_plugin() -> str:
    """It lies beside the main library, or in a folder there that is named after the version."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    loaded = {Path(line.split(maxsplit=5)[-1]) for line in maps.splitlines() if "openvino" in line}
    if any(file.name == _PLUGIN for file in loaded):
        raise RuntimeError(_TOO_LATE)
    for library in loaded:
        if library.name.startswith("libopenvino.so"):
            for pattern in (_PLUGIN, f"openvino-*/{_PLUGIN}"):
                if found := next(library.parent.glob(pattern), None):
                    return str(found)
    raise RuntimeError("its CPU plugin was not found")


def describe(native_hooks: bool) -> str:
    """For `doctor`."""
    access = find_access(native_hooks)
    version = sys.modules["openvino"].__version__.partition("-")[0]
    if access.collector is not None:
        return f"{version}, the ITT collector works"
    return f"{version} has no ITT collector ({access.problem}), so runs have no job spans"
