"""The one list of adapters, which `instrument`, `otel-infer run` and `doctor` all read."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Final, NamedTuple, cast

from otel_infer._adapters.interface import Adapter, Host, Options
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import logger, warn
from otel_infer._util.text import one_line

_FUNCTIONS = ("accepts", "instrument", "uninstrument", "instrument_all")


class Plugin:
    """An adapter that stands in for the one which an entry point names."""

    def __init__(self, entry: EntryPoint) -> None:
        self._entry = entry
        self._adapter: Any = None
        self._problem: str | None = None
        self._warned: set[str] = set()

    def accepts(self, target: object) -> bool:
        with self._guard("check an object"):
            return self._is_loaded() and bool(self._adapter.accepts(target))
        return False

    def instrument(self, host: Host, target: Any, options: Options) -> None:
        options.refuse_those_for_modules(f"objects of {self._entry.name}")
        with self._guard("instrument an object"):
            self._adapter.instrument(host, target, options)

    def uninstrument(self, target: Any) -> None:
        with self._guard("uninstrument an object"):
            self._adapter.uninstrument(target)

    def instrument_all(self, host: Host) -> Callable[[], None]:
        with self._guard("instrument its runtime"):
            if self._is_loaded():
                undo: Callable[[], None] = self._adapter.instrument_all(host)
                return self._guard("undo its work")(undo)
        return lambda: None

    def describe(self) -> str:
        """For `doctor`."""
        state = "" if self._is_loaded() else f", which is broken: {self._problem}"
        package = self._entry.dist
        source = f"{package.name} {package.version}" if package else self._entry.value
        return f"has an adapter from {source}{state}"

    def _is_loaded(self) -> bool:
        if self._adapter is None and self._problem is None:
            with self._guard("be loaded"):
                adapter = self._entry.load()
                if lacking := [name for name in _FUNCTIONS if not hasattr(adapter, name)]:
                    raise TypeError(f"it lacks {', '.join(lacking)}")
                self._adapter = adapter
        return self._adapter is not None

    @contextmanager
    def _guard(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            pass_on_interruption()
            self._problem = one_line(error)
            if doing not in self._warned:
                self._warned.add(doing)
                said = "the adapter %s could not %s: %s"
                logger.warning(said, self._entry.value, doing, self._problem, exc_info=True)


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
