"""A backend for `torch.compile` that times each subgraph that another backend compiles."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Final

from otel_infer._adapters import Host, TracedModel, open_run
from otel_infer._runtimes.torch import compat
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
        self._compile = compat.backend_finder()(backend)
        self._numbers = itertools.count()

    def __call__(self, graph: Any, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        mode, options = settings.get("mode"), settings.get("options")
        if self._is_inductor and (inductor := compat.inductor_with(mode, options)):
            self._compile, settings = inductor, {}
        compiled: Callable[..., Any] = self._compile(graph, inputs, **settings)
        try:
            # Guards fix the devices of a subgraph's inputs, so once is enough.
            found = (device_among([value], CPU) for value in inputs)
            device = next((each for each in found if each is not CPU), CPU)
            site = Site(f"subgraph {next(self._numbers)}", _OPERATION_TYPE)
            return _timed(self._host, compat.function_being_compiled(), site, device, compiled)
        except Exception:
            warn("a compiled subgraph could not be traced", traceback=True)
            return compiled

    def __deepcopy__(self, memo: object) -> "_Backend":
        return self

    def __reduce__(self) -> tuple[Any, tuple[Any]]:
        """Telemetry belongs to one process, so a pickle holds the plain backend."""
        return compat.backend_finder(), (self._wrapped,)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        if hasattr(self._compile, "reset"):
            self._compile.reset()


def _timed(
    host: Host, model: str, site: Site, device: Any, compiled: Callable[..., Any]
) -> Callable[..., Any]:
    traced = TracedModel(host, model, RUNTIME)

    # Dynamo switches itself off around this call.
    def subgraph(*args: Any) -> Any:
        run, outer = open_run(), outermost.get()
        if run is None:
            outer = Outermost(None)
            outer.run = outer.jobs = traced.run(lambda: shapes_of(args, {}, ()))
            with outer.run:
                return call_timed(outer, site, device, compiled, args, {})
        if outer is None or outer.model is None or outer.run is not run:
            outer = Outermost(None)  # The run is the caller's own.
            outer.run = outer.jobs = run
        return call_timed(outer, site, device, compiled, args, {})

    return subgraph
