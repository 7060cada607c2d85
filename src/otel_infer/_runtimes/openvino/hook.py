"""Attaches the collector to OpenVINO's CPU plugin, or says why it cannot be."""

import os
from pathlib import Path
from typing import Any, Final

import openvino

from otel_infer._adapters import c_table, native
from otel_infer._runtimes.hooks import NativeHook, run_trial

_TRIAL: Final = Path(__file__).with_name("trial.py")
_PLUGIN: Final = "libopenvino_intel_cpu_plugin.so"
_THEIR_VARIABLES: Final = ("INTEL_LIBITTNOTIFY64", "OPENVINO_TRACE_DEPTH")
_TOO_LATE: Final = (
    "its CPU plugin was loaded before otel-infer's collector; call otel_infer.configure() before"
    " the first use of an openvino.Core"
)


def _install_hook(module: Any) -> None:
    for variable in _THEIR_VARIABLES:
        if variable in os.environ:
            raise RuntimeError(f"{variable} is set, so ITT is left to its owner")
    quiet = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    run_trial(_TRIAL, openvino, [native, module], [_unloaded_plugin()], quiet)
    # Another thread may have loaded the plugin meanwhile.
    module.attach(os.fsencode(_unloaded_plugin()), c_table())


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


_VERSION: Final = openvino.__version__.partition("-")[0]
HOOK: Final = NativeHook(
    "OpenVINO", "ITT collector", _VERSION, f"{__package__}._collector", _install_hook
)
