"""A backend for `torch.compile` that times each subgraph that another backend compiles."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from otel_infer._adapters import Host, TracedModel, open_run
from otel_infer._runtimes.torch import calls, compat
from otel_infer._runtimes.torch.calls import Call, CallSite, OutermostCall, call_as_job, outermost
from otel_infer._runtimes.torch.devices import CPU, first_device, is_asynchronous
from otel_infer._runtimes.torch.shapes import shapes_of
from otel_infer._util.log import warn


def make_backend(host: Host, backend: Any) -> Call:
    """Wrap a backend, which is a name or a callable, as `torch.compile` takes."""
    return _TimingBackend(host, backend)


class _TimingBackend:
    def __init__(self, host: Host, backend: Any) -> None:
        self.__name__ = "otel_infer"
        self._host = host
        self._wrapped = backend
        self._is_inductor = backend == "inductor"
        self._compile = compat.backend_finder()(backend)
        self._numbers = itertools.count()

    def __call__(self, graph: Any, inputs: Sequence[Any], **settings: Any) -> Call:
        mode, options = settings.get("mode"), settings.get("options")
        if self._is_inductor and (inductor := compat.inductor_with(mode, options)):
            self._compile, settings = inductor, {}
        compiled: Call = self._compile(graph, inputs, **settings)
        try:
            # Guards fix the devices of a subgraph's inputs, so once is enough.
            devices = (first_device([value], CPU) for value in inputs)
            device = next((device for device in devices if device is not CPU), CPU)
            site = CallSite(f"subgraph {next(self._numbers)}", "CompiledSubgraph")
            traced = TracedModel(
                self._host,
                compat.function_being_compiled(),
                calls.RUNTIME,
                runtime_version=str(torch.__version__),
            )
            return _time_subgraph(traced, site, device, compiled)
        except Exception:
            warn("a compiled subgraph could not be traced", traceback=True)
            return compiled

    def __deepcopy__(self, memo: object) -> "_TimingBackend":
        return self

    def __reduce__(self) -> tuple[Any, tuple[Any]]:
        """Pickle as the wrapped backend, since telemetry belongs to one process."""
        return compat.backend_finder(), (self._wrapped,)

    def reset(self) -> None:
        """Reset the wrapped backend, as `torch.compiler.reset` asks."""
        if hasattr(self._compile, "reset"):
            self._compile.reset()


def _time_subgraph(traced: TracedModel, site: CallSite, device: Any, compiled: Call) -> Call:
    """Wrap a compiled subgraph as a job of the open run, or else of a run of its own."""

    # Dynamo switches itself off around this call.
    def subgraph(*args: Any) -> Any:
        run, outer = open_run(), outermost.get()
        if run is None:
            outer = OutermostCall(None)
            outer.run = outer.sink = traced.run(lambda: shapes_of(args, {}, ()))
            with outer.run:
                if is_asynchronous(device):
                    outer.run.mark_launched()
                return call_as_job(outer, site, device, compiled, args, {})
        if outer is None or outer.model is None or outer.run is not run:
            outer = OutermostCall(None)  # The run is the caller's own.
            outer.run = outer.sink = run
        return call_as_job(outer, site, device, compiled, args, {})

    return subgraph
