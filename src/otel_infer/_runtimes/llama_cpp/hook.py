"""The node hook, which times the nodes of a context's graphs through its two callbacks."""

from pathlib import Path
from typing import Any, Final

import llama_cpp

from otel_infer._adapters import c_table, native
from otel_infer._runtimes.hooks import NativeHook, run_trial

TRIAL: Final = Path(__file__).with_name("trial.py")


def _install(module: Any) -> Any:
    layout = run_trial(TRIAL, llama_cpp, [native, module])
    module.install(c_table(), llama_cpp.llama_cpp._lib._handle, layout)
    return layout


HOOK: Final = NativeHook(
    "llama-cpp-python", "node hook", llama_cpp.__version__, f"{__package__}._node_hook", _install
)
