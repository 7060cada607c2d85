"""One inference of one request, as a run."""

import functools
from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from otel_infer._adapters import Host, TracedModel
from otel_infer._runtimes.hooks import HookStatus
from otel_infer._runtimes.openvino.nodes import CompiledNodes
from otel_infer._runtimes.openvino.origins import HOOK, Origin
from otel_infer._util.log import warn

_NO_HANDLE: Final = "its request has no CPU request of its own, so no node can be tied to it"
_NOT_SEEN: Final = "its request's own CPU request did not run it, so no node can be tied to it"
_NOT_BEGUN: Final = "it failed before any of its nodes was seen"
_BUSY: Final = "Infer Request is busy"  # OpenVINO's words
_CONTESTED: Final = "its request was used by two calls at once"
_NO_ROOM: Final = "too many runs were being recorded at once"


class InputShapeReader:
    """Gives each input one name, whether a call picks it by a name, an index or a port."""

    def __init__(self, model: Any) -> None:
        ports = model.inputs
        self._names = [input_name(port) for port in ports]
        self._name_set = set(self._names)
        self._by_key: dict[object, str] = dict(enumerate(self._names))
        for port, name in zip(ports, self._names, strict=True):
            self._by_key |= dict.fromkeys(port.get_names(), name)

    def shapes(self, given: Any, request: Any) -> dict[str, Any]:
        """Return them as they are given. An input that is not keeps the request's tensor."""
        if type(given) is np.ndarray and len(self._names) == 1:
            return {self._names[0]: given.shape}
        if type(given) is dict and given.keys() == self._name_set:
            return {name: _shape_of(given[name]) for name in self._names}
        found: dict[str, Any] = {}
        for key, value in self._pairs(given):
            name = self._by_key[key] if isinstance(key, (str, int)) else input_name(key)
            found[name] = _shape_of(value)
        return {
            name: found[name] if name in found else request.get_input_tensor(index).shape
            for index, name in enumerate(self._names)
        }

    def _pairs(self, given: Any) -> Any:
        if given is None:
            return ()
        if isinstance(given, Mapping):
            return given.items()
        if not isinstance(given, (list, tuple)):
            return ((0, given),)
        # For a model with one input, OpenVINO takes a list of plain values as that input.
        is_one = isinstance(given, list) and len(self._names) == 1
        return ((0, given),) if is_one and not hasattr(given[0], "shape") else enumerate(given)


def _shape_of(value: Any) -> tuple[int, ...]:
    """It converts nothing, since a conversion may be costly or work only once."""
    if not isinstance(value, (list, tuple)):
        return () if isinstance(value, (int, float, str, bytes)) else tuple(value.shape)
    return (len(value), *_shape_of(value[0])) if value else (0,)


def input_name(port: Any) -> str:
    return str(port.get_any_name() if port.get_names() else port.get_node().get_friendly_name())


class Tracer:
    """What the requests of one instrumented model share. It does not hold the model."""

    def __init__(
        self, host: Host, name: str, model: Any, origin: Origin, status: HookStatus
    ) -> None:
        self.traced = TracedModel(host, name, "openvino")
        self.inputs = InputShapeReader(model)
        self.collector = status.module
        self.why_no_jobs = HOOK.why_no_jobs(status)
        self.nodes: CompiledNodes | None = None
        if self.collector is not None:
            try:
                self.why_no_jobs = _why_not_on_cpu(model)
                if not self.why_no_jobs:
                    self.nodes = CompiledNodes(self.collector, model, origin.texts)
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
    _has_been_ended = False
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

    def end(self, error: BaseException | None, is_late: bool) -> None:
        """For a call that does not block. Only the first time counts."""
        try:
            self.release(error)
            if is_late and not self._ended_ns and not self._has_been_ended:
                self.native.run.mark_end_unknown()
            self._has_been_ended = True
            self.native.end(error, self._ended_ns)
        except Exception:
            warn("a run of %r could not be ended", self.native.run.model, traceback=True)
