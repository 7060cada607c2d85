"""One inference of one request, as a run."""

import functools
from typing import Any, Final

from otel_infer._adapters import Host, TracedModel
from otel_infer._runtimes.hooks import HookStatus
from otel_infer._runtimes.openvino.hook import HOOK
from otel_infer._runtimes.openvino.inputs import Inputs
from otel_infer._runtimes.openvino.nodes import Nodes
from otel_infer._runtimes.openvino.origins import Origin
from otel_infer._util.log import warn

_NO_HANDLE: Final = "its request has no CPU request of its own, so no node can be tied to it"
_NOT_SEEN: Final = "its request's own CPU request did not run it, so no node can be tied to it"
_NOT_BEGUN: Final = "it failed before any of its nodes was seen"
_BUSY: Final = "Infer Request is busy"  # OpenVINO's words
_CONTESTED: Final = "its request was used by two calls at once"
_NO_ROOM: Final = "too many runs were being recorded at once"


class Tracer:
    """What the requests of one instrumented model share. It does not hold the model."""

    def __init__(
        self, host: Host, name: str, model: Any, origin: Origin, status: HookStatus
    ) -> None:
        self.traced = TracedModel(host, name, "openvino")
        self.inputs = Inputs(model)
        self.collector = status.module
        self.why_no_jobs = HOOK.why_no_jobs(status)
        self.nodes: Nodes | None = None
        if self.collector is not None:
            try:
                self.why_no_jobs = _why_not_on_cpu(model)
                if not self.why_no_jobs:
                    self.nodes = Nodes(self.collector, model, origin.texts)
            except Exception:
                warn("the nodes of %r could not be read", name, traceback=True)
                self.why_no_jobs = "OpenVINO's runtime model could not be read"


def _why_not_on_cpu(model: Any) -> str:
    devices = model.get_property("EXECUTION_DEVICES")
    devices = devices if isinstance(devices, str) else ", ".join(devices)
    return "" if devices == "CPU" else f"it runs on {devices}, and only the CPU reports its nodes"


class Call:
    """First `aim` it. Then enter or begin `native`, and `claim`. Before that ends, `release`."""

    is_contested = False  # whether it may have run on another request than the one it claimed
    is_started = False  # whether OpenVINO has accepted it
    _claim: Any = None
    _ended_ns = 0  # when its inference ended, if that is known

    def aim(self, tracer: Tracer, handle: int, request: Any, inputs: Any) -> None:
        self._collector, self._handle = tracer.collector, handle
        shapes = functools.partial(tracer.inputs.shapes, inputs, request)
        if tracer.nodes is None or not handle:
            self._handle, why = 0, tracer.why_no_jobs or _NO_HANDLE
            self.native = tracer.traced.native_call(shapes, why_no_jobs=why)
        else:
            self.native = tracer.traced.native_call(shapes, jobs=tracer.nodes)

    def claim(self) -> None:
        """Even with no buffer, so that another call cannot take this inference for its own."""
        if self._handle:
            self._claim = self._collector.claim(self._handle, self.native.buffer)
            if self._claim is None:
                self.native.discard_jobs(_NO_ROOM)

    @property
    def has_ended(self) -> bool | None:
        """Whether its inference has. None if the collector cannot tell."""
        if (claim := self._claim) is None:
            return None
        inferences, ended_ns = self._collector.outcome(claim)
        return bool(ended_ns) if inferences == 1 else None

    def release(self, error: BaseException | None) -> None:
        """The claim goes last, so that another thread that ends the call cannot skip the check."""
        if (claim := self._claim) is None:
            return
        inferences, ended_ns = self._collector.outcome(claim)
        is_shared = self.is_contested or (isinstance(error, RuntimeError) and _BUSY in str(error))
        if inferences == 1 and ended_ns and not is_shared:
            self._ended_ns = ended_ns
        elif inferences or is_shared:
            self.native.discard_jobs(_CONTESTED)
        else:  # Another call's inference could still write to the buffer.
            self.native.discard_jobs(_NOT_SEEN if error is None else _NOT_BEGUN)
        self._claim = None

    def end(self, error: BaseException | None = None) -> None:
        """For a call that does not block. Only the first time counts."""
        try:
            self.release(error)
            self.native.end(error, self._ended_ns)
        except Exception:
            warn("a run of %r could not be ended", self.native.run.model, traceback=True)
