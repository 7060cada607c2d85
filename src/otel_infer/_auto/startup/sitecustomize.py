"""Starts tracing in each Python process under `otel-infer run`, once it imports a runtime.

Every child pays for this file, so it imports only what Python has loaded anyway.
"""
# ruff: noqa: PTH118, PTH120, PTH123, PTH208

import os
import sys
import time
from _thread import get_ident
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

OWN_RUNTIMES = (
    "transformers",
    "onnxruntime",
    "openvino",
    "ai_edge_litert",
    "onert",
    "llama_cpp",
    "torch",
)
_MAX_WAIT_SECONDS = 10

_instrumenting: list[int] = []  # the threads that are setting a runtime up


def _plugin_runtimes() -> set[str]:
    """List the names of adapters' entry points. `importlib.metadata` takes ten times as long."""
    runtimes: set[str] = set()
    for folder in sys.path:
        try:
            packages = [name for name in os.listdir(folder) if name.endswith("-info")]
        except OSError:
            continue
        for package in packages:
            try:
                with open(os.path.join(folder, package, "entry_points.txt"), "rb") as file:
                    entry_points = os.fsdecode(file.read())
            except OSError:
                continue
            section = entry_points.partition("[otel_infer.adapters]")[2].partition("\n[")[0]
            runtimes.update(line.partition("=")[0].strip() for line in section.split("\n"))
    return runtimes - {""}


def _instrument(runtime: str) -> None:
    try:
        from otel_infer._auto.instrumentor import auto_tracer
    # A ValueError is our ConfigurationError, and a RuntimeError a circle of imports among threads.
    except (ImportError, ValueError, MemoryError, RuntimeError) as error:
        print(f"otel-infer: {sys.executable} is not traced: {error}", file=sys.stderr)
    else:
        auto_tracer(writes_tables=True).instrument(runtime)


class _TracingLoader:
    """Wraps a runtime's loader, and instruments the runtime once its module has run."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        name, spec = module.__name__, module.__spec__
        if spec is not None and isinstance(spec.loader, _TracingLoader):
            module.__loader__ = spec.loader = self._loader
        self._loader.exec_module(module)
        _instrumenting.append(get_ident())
        try:
            _instrument(name)
        finally:
            # From here on, a forked child needs no lock to import it.
            vars(spec)["_initializing"] = False
            _instrumenting.remove(get_ident())


def _wait_before_fork() -> None:
    """Let other threads finish instrumenting, or a child would wait on their import locks."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while set(_instrumenting) - {get_ident()} and time.monotonic() < deadline:
        time.sleep(0.01)


class _RuntimeFinder:
    """A finder on `sys.meta_path` that gives each runtime's spec a `_TracingLoader`."""

    def __init__(self, runtimes: set[str]) -> None:
        self._runtimes = runtimes

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> ModuleSpec | None:
        if name not in self._runtimes:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _TracingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def _run_shadowed_sitecustomize() -> None:
    """Take this folder off the path, and run the `sitecustomize` that it hid, if any."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if os.path.normpath(entry) != here]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _runtimes = {*OWN_RUNTIMES, *_plugin_runtimes()}
    sys.meta_path.insert(0, _RuntimeFinder(_runtimes))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_wait_before_fork)
    for _imported in _runtimes & sys.modules.keys():
        _instrument(_imported)
    _run_shadowed_sitecustomize()
