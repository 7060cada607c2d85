"""A backend for `torch.compile` that times each subgraph that another backend compiles."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch._dynamo.backends.registry import lookup_backend

from otel_infer._adapters import Host, RunRequest, current_run
from otel_infer._runtimes.torch.calls import RUNTIME, Outermost, Site, call_timed, outermost
from otel_infer._runtimes.torch.devices import CPU, device_among
from otel_infer._runtimes.torch.shapes import shapes_of
from otel_infer._util.log import warn

_OPERATION_TYPE: Final = "CompiledSubgraph"


def make_backend(host: Host, backend: Any) -> Callable[..., Any]:
    """`backend` is a name or a callable, as `torch.compile` takes."""
    return _Backend(host, backend)


class _Backend:
    def __init__(self, host: Host, backend: Any) -> None:
        self.__name__ = "otel_infer"
        self._host = host
        self._wrapped = backend
        self._is_inductor = backend == "inductor"
        self._compile = lookup_backend(backend)
        self._numbers = itertools.count()

    def __call__(self, graph: Any, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        if self._is_inductor:
            # Only this wrapper, which `torch.compile` itself uses, understands modes and options.
            mode, options = settings.get("mode"), settings.get("options")
            self._compile, settings = torch._TorchCompileInductorWrapper(mode, options, None), {}
        compiled: Callable[..., Any] = self._compile(graph, inputs, **settings)
        try:
            # Guards fix the devices of a subgraph's inputs, so once is enough.
            found = (device_among([value], CPU) for value in inputs)
            device = next((each for each in found if each is not CPU), CPU)
            site = Site(f"subgraph {next(self._numbers)}", _OPERATION_TYPE)
            return _timed(self._host, _function_being_compiled(), site, device, compiled)
        except Exception:
            warn("a compiled subgraph could not be traced", traceback=True)
            return compiled

    def __deepcopy__(self, memo: object) -> "_Backend":
        return self

    def __reduce__(self) -> tuple[Any, tuple[Any]]:
        """Telemetry belongs to one process, so a pickle holds the plain backend."""
        return lookup_backend, (self._wrapped,)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        if hasattr(self._compile, "reset"):
            self._compile.reset()


def _function_being_compiled() -> str:
    try:
        translator = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
        return str(translator.f_code.co_name)
    except AttributeError:  # These names are private, and no frame may be being compiled.
        return "compiled"


def _timed(
    host: Host, model: str, site: Site, device: Any, compiled: Callable[..., Any]
) -> Callable[..., Any]:
    request = RunRequest.of_adapter(model, RUNTIME)

    # Dynamo switches itself off around this call.
    def subgraph(*args: Any) -> Any:
        run, outer = current_run(), outermost.get()
        if run is None:
            outer = Outermost(None)
            outer.run = outer.jobs = host.run(request)
            outer.run.shapes = shapes_of(args, {})
            with outer.run:
                return call_timed(outer, site, device, compiled, args, {})
        if outer is None or outer.model is None or outer.run is not run:
            outer = Outermost(None)  # The run is the caller's own.
            outer.run = outer.jobs = run
        return call_timed(outer, site, device, compiled, args, {})

    return subgraph
