"""The one list of adapters, which `instrument`, `otel-infer run` and `doctor` all read."""

import functools
import importlib
import sys
from importlib.metadata import entry_points
from typing import Final, NamedTuple, cast

from otel_infer._adapters.interface import Adapter
from otel_infer._adapters.plugins import Plugin
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import warn


class Registration(NamedTuple):
    runtime: str  # the package that a program imports
    takes: str  # what it accepts, in words
    module: str  # named, not imported, since importing it imports the runtime
    has_hook: bool = False  # whether that module has a `HOOK`
    hook_is_for_operators: bool = False  # and so is of no use without that setting
    # A module whose `prepare` must come before the runtime loads a model. It imports no runtime.
    early: str | None = None
    plugin: Plugin | None = None

    def load(self) -> Adapter:
        return self.plugin or cast(Adapter, importlib.import_module(self.module))


_OWN: Final = (
    Registration(
        "transformers",
        "Hugging Face pipelines, SentenceTransformer, CrossEncoder, Optimum's ORTModel",
        "otel_infer._runtimes.huggingface.adapter",
    ),
    Registration(
        "onnxruntime",
        "onnxruntime.InferenceSession",
        "otel_infer._runtimes.onnxruntime.adapter",
        has_hook=True,
    ),
    Registration(
        "openvino",
        "OpenVINO's CompiledModel and its requests",
        "otel_infer._runtimes.openvino.adapter",
        has_hook=True,
        early="otel_infer._runtimes.openvino.early",
    ),
    Registration(
        "ai_edge_litert",
        "LiteRT's Interpreter",
        "otel_infer._runtimes.litert.adapter",
        has_hook=True,
    ),
    Registration(
        "onert",
        "onert's sessions",
        "otel_infer._runtimes.onert.adapter",
        has_hook=True,
    ),
    Registration(
        "torch",
        "torch.nn.Module",
        "otel_infer._runtimes.torch.adapter",
        has_hook=True,
        hook_is_for_operators=True,
    ),
)


@functools.cache
def registry() -> tuple[Registration, ...]:
    """The first that accepts a target gets it. An entry point is named after its runtime."""
    try:
        others = [
            Registration(entry.name, f"objects of {entry.name}", entry.value, plugin=Plugin(entry))
            for entry in entry_points(group="otel_infer.adapters")
        ]
    except Exception:
        warn("other packages' adapters cannot be listed", traceback=True)
        return _OWN
    return (*_OWN, *others)


def prepare_runtimes(native_hooks: bool) -> None:
    for module in filter(None, (entry.early for entry in _OWN)):
        importlib.import_module(module).prepare(native_hooks)


def adapter_for(target: object) -> Adapter:
    """Imports no runtime that the program has not. One that is broken does not hide another."""
    broken: Exception | None = None
    for entry in registry():
        try:
            if sys.modules.get(entry.runtime) and (adapter := entry.load()).accepts(target):
                return adapter
        except Exception as error:
            pass_on_interruption()
            broken = error
    *some, last = (entry.takes for entry in registry())
    supported = f"{', '.join(some)} and {last}"
    raise TypeError(
        f"cannot instrument a {type(target).__qualname__}: supported are {supported}"
    ) from broken
