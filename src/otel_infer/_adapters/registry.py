"""Lists the built-in adapters and other packages', for `instrument`, `run` and `doctor`."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Final, NamedTuple, cast

from otel_infer._adapters.interface import Adapter, Host, Options
from otel_infer._util.interrupts import reraise_signal_exception
from otel_infer._util.log import logger, warn
from otel_infer._util.text import one_line

_FUNCTIONS = ("accepts", "instrument", "uninstrument", "instrument_all")


class Plugin:
    """Wraps another package's adapter, to load it on first use and log its errors as warnings."""

    def __init__(self, entry: EntryPoint) -> None:
        self._entry = entry
        self._adapter: Any = None
        self._problem: str | None = None
        self._warned: set[str] = set()

    def accepts(self, target: object) -> bool:
        with self._guard("check an object"):
            return self._try_load() and bool(self._adapter.accepts(target))
        return False

    def instrument(self, host: Host, target: Any, options: Options) -> None:
        options.reject_torch_options(f"objects of {self._entry.name}")
        with self._guard("instrument an object"):
            self._adapter.instrument(host, target, options)

    def uninstrument(self, target: Any) -> None:
        with self._guard("uninstrument an object"):
            self._adapter.uninstrument(target)

    def instrument_all(self, host: Host) -> Callable[[], None]:
        with self._guard("instrument its runtime"):
            if self._try_load():
                undo: Callable[[], None] = self._adapter.instrument_all(host)
                return self._guard("undo its work")(undo)
        return lambda: None

    def describe(self) -> str:
        """Return the adapter's package and state, as `doctor` prints them."""
        state = "" if self._try_load() else f", which is broken: {self._problem}"
        package = self._entry.dist
        source = f"{package.name} {package.version}" if package else self._entry.value
        return f"has an adapter from {source}{state}"

    def _try_load(self) -> bool:
        """Import the adapter unless that has been tried, and say whether it is usable."""
        if self._adapter is None and self._problem is None:
            with self._guard("be loaded"):
                adapter = self._entry.load()
                if missing := [name for name in _FUNCTIONS if not hasattr(adapter, name)]:
                    raise TypeError(f"it lacks {', '.join(missing)}")
                self._adapter = adapter
        return self._adapter is not None

    @contextmanager
    def _guard(self, action: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            reraise_signal_exception()
            self._problem = one_line(error)
            if action not in self._warned:
                self._warned.add(action)
                message = "the adapter %s could not %s: %s"
                logger.warning(message, self._entry.value, action, self._problem, exc_info=True)


class Registration(NamedTuple):
    """What is known of an adapter before it is imported."""

    runtime: str  # the package that a program imports
    targets: str  # what it accepts, in words
    module: str  # named, not imported, since importing it imports the runtime
    has_hook: bool = False  # whether that module has a `HOOK`
    hook_is_for_operators: bool = False  # and so is of no use without that setting
    # A module whose `prepare` must come before the runtime loads a model. It imports no runtime.
    early_module: str | None = None
    plugin: Plugin | None = None

    def load(self) -> Adapter:
        return self.plugin or cast(Adapter, importlib.import_module(self.module))


_BUILT_IN: Final = (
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
        early_module="otel_infer._runtimes.openvino.early",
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
        "llama_cpp",
        "llama_cpp.Llama",
        "otel_infer._runtimes.llama_cpp.adapter",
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
    """Return every adapter, in the order of asking. An entry point is named after its runtime."""
    try:
        plugins = [
            Registration(entry.name, f"objects of {entry.name}", entry.value, plugin=Plugin(entry))
            for entry in entry_points(group="otel_infer.adapters")
        ]
    except Exception:
        warn("other packages' adapters cannot be listed", traceback=True)
        return _BUILT_IN
    return (*_BUILT_IN, *plugins)


def prepare_runtimes(native_hooks: bool) -> None:
    """Do what some runtimes need done before they load any model."""
    for entry in _BUILT_IN:
        if entry.early_module is not None:
            importlib.import_module(entry.early_module).prepare(native_hooks)


def adapter_for(target: object) -> Adapter:
    """Return the first adapter that accepts the target, or raise TypeError.

    It imports no runtime that the program has not, and a broken runtime does not hide another.
    """
    failure: Exception | None = None
    for entry in registry():
        try:
            if sys.modules.get(entry.runtime) and (adapter := entry.load()).accepts(target):
                return adapter
        except Exception as error:
            reraise_signal_exception()
            failure = error
    *others, last = (entry.targets for entry in registry())
    supported = f"{', '.join(others)} and {last}"
    raise TypeError(
        f"cannot instrument a {type(target).__qualname__}: supported are {supported}"
    ) from failure
