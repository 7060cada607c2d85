"""The one list of adapters, which `instrument`, `otel-infer run` and `doctor` all read."""

import importlib
import sys
from typing import Final, NamedTuple, cast

from otel_infer._adapters.interface import Adapter
from otel_infer._util.interrupts import pass_on_interruption


class Registration(NamedTuple):
    runtime: str  # the package that a program imports
    takes: str  # what it accepts, in words
    module: str  # named, not imported, since importing it imports the runtime
    # For an adapter with a native hook, the module whose `describe` says if it works here.
    hook_check: str | None = None
    hook_is_for_operators: bool = False  # and so is of no use without that setting

    def load(self) -> Adapter:
        return cast(Adapter, importlib.import_module(self.module))


# The first that accepts a target gets it.
REGISTRY: Final = (
    Registration(
        "transformers",
        "Hugging Face pipelines, SentenceTransformer, CrossEncoder, Optimum's ORTModel",
        "otel_infer._runtimes.huggingface.adapter",
    ),
    Registration(
        "onnxruntime",
        "onnxruntime.InferenceSession",
        "otel_infer._runtimes.onnxruntime.adapter",
        "otel_infer._runtimes.onnxruntime.access",
    ),
    Registration(
        "openvino",
        "OpenVINO's CompiledModel and its requests",
        "otel_infer._runtimes.openvino.adapter",
        "otel_infer._runtimes.openvino.access",
    ),
    Registration(
        "ai_edge_litert",
        "LiteRT's Interpreter",
        "otel_infer._runtimes.litert.adapter",
        "otel_infer._runtimes.litert.access",
    ),
    Registration(
        "onert",
        "onert's sessions",
        "otel_infer._runtimes.onert.adapter",
        "otel_infer._runtimes.onert.access",
    ),
    Registration(
        "torch",
        "torch.nn.Module",
        "otel_infer._runtimes.torch.adapter",
        "otel_infer._runtimes.torch.operators.access",
        hook_is_for_operators=True,
    ),
)


def adapter_for(target: object) -> Adapter:
    """Imports no runtime that the program has not. One that is broken does not hide another."""
    broken: Exception | None = None
    for entry in REGISTRY:
        try:
            if sys.modules.get(entry.runtime) and (adapter := entry.load()).accepts(target):
                return adapter
        except Exception as error:
            pass_on_interruption()
            broken = error
    *some, last = (entry.takes for entry in REGISTRY)
    supported = f"{', '.join(some)} and {last}"
    raise TypeError(
        f"cannot instrument a {type(target).__qualname__}: supported are {supported}"
    ) from broken
