"""The step hook, which stands in for the function through which ONNX Runtime launches a kernel."""

from pathlib import Path
from typing import Any, Final

import onnxruntime

from otel_infer._adapters import c_table, native
from otel_infer._runtimes.hooks import NativeHook, run_trial
from otel_infer._runtimes.onnxruntime import layout

TRIAL: Final = Path(__file__).with_name("trial.py")


def _install(module: Any) -> layout.Offsets:
    variables = {"ORT_DISABLE_TELEMETRY": "1"}
    result = run_trial(TRIAL, onnxruntime, [layout, native, module], variables=variables)
    offsets = layout.Offsets(*result)
    layout.install(module, c_table(), onnxruntime, offsets)
    return offsets


HOOK: Final = NativeHook(
    "ONNX Runtime", "step hook", onnxruntime.__version__, f"{__package__}._step_hook", _install
)
