"""The traced methods of InferRequest and AsyncInferQueue.

An asynchronous run ends in the program's callback, or else when the program or our worker learns
that it is over. We set no callback of our own, since OpenVINO's threads would wait for the GIL.

A call that is ended early gives up its claim, and its inference may then be recorded as the next
call's. So a call is ended only on evidence from after OpenVINO accepted it.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Final, NamedTuple

import openvino

from otel_infer._adapters import Host, Options, TracedModel, open_run, subclassing
from otel_infer._model import attributes as names
from otel_infer._runtimes import versions
from otel_infer._runtimes.hooks import Method
from otel_infer._runtimes.openvino.hook import (
    HOOK,
    CompiledModelState,
    RequestSlot,
    model_state_of,
    slots_of,
)
from otel_infer._runtimes.openvino.inputs import InputShapeReader
from otel_infer._runtimes.openvino.jobs import CollectorJobs
from otel_infer._util.interrupts import reraise_signal_exception
from otel_infer._util.log import warn

_Request: Final = openvino.InferRequest
_Queue: Final = openvino.AsyncInferQueue
# Returns a queue's request by its index, without the cost of the Python wrapper.
_native_request: Final = _Queue.__base__.__getitem__
_TRACING: Final = "_otel_infer_tracing"  # the attribute that holds a `_ChildTracing`

_PRECISIONS: Final = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}

_BUSY: Final = "Infer Request is busy"  # OpenVINO's words
_NO_HANDLE: Final = "its request has no CPU request of its own, so no node can be tied to it"
_NOT_SEEN: Final = "its request's own CPU request did not run it, so no node can be tied to it"
_NOT_BEGUN: Final = "it failed before any of its nodes was seen"
_CONTESTED: Final = "its request was used by two calls at once"
_NO_ROOM: Final = "too many runs were being recorded at once"


class CompiledModelTracer:
    """What the requests of one instrumented model share. It does not keep the model alive."""

    def __init__(
        self, host: Host, name: str, model: Any, state: CompiledModelState, version: str | None
    ) -> None:
        status = HOOK.status(host.native_hooks)
        if precision := precision_of(model):
            host = replace(host, attributes={**host.attributes, names.RUNTIME_PRECISION: precision})
        self.traced = TracedModel(
            host,
            name,
            "openvino",
            version=version or _version(state.path),
            runtime_version=HOOK.version,
            threads=_threads(model),
            loaded=state,
            has_pool=True,
        )
        self.inputs = InputShapeReader(model, self.traced.symptoms)
        self.collector: Any = status.module
        self.why_no_jobs = HOOK.why_no_jobs(status)
        self.jobs: CollectorJobs | None = None
        if self.collector is not None:
            try:
                self.why_no_jobs = _why_not_on_cpu(model)
                if not self.why_no_jobs:
                    self.jobs = CollectorJobs(self.collector, model, state.texts)
            except Exception:
                warn("the nodes of %r could not be read", name, traceback=True)
                self.why_no_jobs = "OpenVINO's runtime model could not be read"
        reader = self.inputs
        wrap = functools.partial(
            self.traced.wrap,
            _Request.infer,
            lambda request, inputs, *_, **__: reader.shapes(inputs, request),
            feed="inputs",
            input_names=reader.names,
        )
        self.infer = self.infer_without_jobs = wrap(why_no_jobs=self.why_no_jobs or _NO_HANDLE)
        if self.jobs is not None:
            claimed = functools.partial(self.collector.record, _Request, _discard_jobs)
            self.infer = wrap(call=claimed, jobs=self.jobs)


def _version(path: str | None) -> str | None:
    """Hash a model's file, with the weights that OpenVINO's own format keeps beside it."""
    return path and versions.of_files(path, Path(path).with_suffix(".bin"))


def _threads(model: Any) -> int | None:
    """Return the threads that one request has, or None for a device that does not say."""
    try:
        streams = max(1, int(model.get_property("NUM_STREAMS")))
        return int(model.get_property("INFERENCE_NUM_THREADS")) // streams or None
    except (RuntimeError, TypeError):
        reraise_signal_exception()
        return None


def precision_of(model: Any) -> str | None:
    """Return the type that floats are computed in, or None if they keep the model's own."""
    try:
        return _PRECISIONS.get(model.get_property("INFERENCE_PRECISION_HINT").get_type_name())
    except (RuntimeError, AttributeError):
        reraise_signal_exception()
        return None


def _why_not_on_cpu(model: Any) -> str:
    devices = model.get_property("EXECUTION_DEVICES")
    devices = devices if isinstance(devices, str) else ", ".join(devices)
    return "" if devices == "CPU" else f"it runs on {devices}, and only the CPU reports its nodes"


def _why_not_its_jobs(
    outcome: tuple[int, int], error: BaseException | None, is_contested: bool = False
) -> str:
    """Say why what a claim recorded may not be its call's, or return nothing if it surely is."""
    inferences, ended_ns = outcome
    if is_contested or (isinstance(error, RuntimeError) and _BUSY in str(error)):
        return _CONTESTED
    if inferences:
        return "" if inferences == 1 and ended_ns else _CONTESTED
    # Another call's inference could still write to the buffer.
    return _NOT_SEEN if error is None else _NOT_BEGUN


def _discard_jobs(outcome: tuple[int, int] | None, error: BaseException | None) -> None:
    """Discard a blocking call's jobs, unless they are surely its own."""
    why = _NO_ROOM if outcome is None else _why_not_its_jobs(outcome, error)
    if why and (run := open_run()) is not None:
        run.discard_jobs(why)


class _RequestCall:
    """One asynchronous inference of one request, as a run.

    First `prepare` it, then begin `native` and `claim`, and last `end` it.
    """

    is_contested = False  # whether it may have run on another request than the one it claimed
    is_started = False  # whether OpenVINO has accepted it
    _has_been_ended = False
    _claim: Any = None
    _ended_ns = 0  # when its inference ended, if that is known

    def prepare(self, tracer: CompiledModelTracer, handle: int, request: Any, inputs: Any) -> None:
        """Make the run, once it is known which request is to serve it."""
        self._collector, self._handle = tracer.collector, handle
        shapes = functools.partial(tracer.inputs.shapes, inputs, request)
        if tracer.jobs is None or not handle:
            self._handle, why = 0, tracer.why_no_jobs or _NO_HANDLE
            self.native = tracer.traced.native_call(shapes, why_no_jobs=why)
        else:
            self.native = tracer.traced.native_call(shapes, jobs=tracer.jobs)

    def claim(self) -> None:
        """Claim the request's next inference, even with no buffer, lest another call take it."""
        if self._handle:
            self._claim = self._collector.claim(self._handle, self.native.buffer)
            if self._claim is None:
                self.native.discard_jobs(_NO_ROOM)

    @property
    def has_ended(self) -> bool | None:
        """Whether its inference has ended, or None if the collector cannot tell."""
        if (claim := self._claim) is None:
            return None
        inferences, ended_ns = self._collector.outcome(claim)
        return bool(ended_ns) if inferences == 1 else None

    @property
    def has_succeeded(self) -> bool:
        """Whether its inference is known to have ended well. An exception takes a while to show."""
        claim = self._claim
        return bool(self.has_ended) and not self._collector.has_failed(claim)

    def _release(self, error: BaseException | None) -> None:
        """Give up the claim, and discard the jobs unless they are surely this call's."""
        if (claim := self._claim) is None:
            return
        outcome = self._collector.outcome(claim)
        if why := _why_not_its_jobs(outcome, error, self.is_contested):
            self.native.discard_jobs(why)
        else:
            self._ended_ns = outcome[1]
        self._claim = None  # Last, so that another thread that ends the call cannot skip the check.

    def end(self, error: BaseException | None, is_late: bool) -> None:
        """End the run of an asynchronous call. Only the first time counts."""
        try:
            self._release(error)
            if is_late and not self._ended_ns and not self._has_been_ended:
                self.native.run.mark_end_unknown()
            self._has_been_ended = True
            self.native.end(error, self._ended_ns)
        except Exception:
            warn("a run of %r could not be ended", self.native.run.model, traceback=True)


def _started_calls(slot: RequestSlot) -> list[_RequestCall]:
    """Return the pending calls that OpenVINO has accepted.

    Ask before the wait or the start that is to show that they are over.
    """
    return [call for call in slot.pending.copy() if call.is_started]


def _end_calls(
    slot: RequestSlot,
    calls: Iterable[_RequestCall],
    error: BaseException | None = None,
    is_late: bool = False,
) -> None:
    """End these calls. `is_late` says that they were found to be over, and not seen to end."""
    for call in calls:
        call.end(error, is_late)
        slot.pending.discard(call)


def _start_call(
    slot: RequestSlot, call: _RequestCall, owner: Any, index: int | None, method: Callable[[], Any]
) -> Any:
    """Begin a call of a request, or of the request at `index` in a queue."""
    earlier = _started_calls(slot)
    try:
        call.native.begin(functools.partial(_poll, slot, call, weakref.ref(owner), index))
        call.claim()
        slot.pending.add(call)
        result = method()
        call.is_started = True
    except BaseException as error:
        _end_calls(slot, [call], error)
        raise
    _end_before_callback(slot, earlier)  # Otherwise OpenVINO would have refused this one as busy.
    return result


def _poll(
    slot: RequestSlot, call: _RequestCall, owner: Callable[[], Any], index: int | None
) -> None:
    """End a call whose program has no callback that we know of, and has not waited for it."""
    if (target := owner()) is not None:
        _end_if_over(slot, target if index is None else _native_request(target, index))
    elif call.has_ended is not False:  # A request waits for its inference as it is freed.
        _end_calls(slot, [call], is_late=True)


def _end_if_over(slot: RequestSlot, request: Any) -> None:
    """End a request's pending calls if their inferences are over, without blocking."""
    if not (slot.pending and (calls := _started_calls(slot))):
        return
    try:
        if openvino.InferRequest.wait_for(request, 0):
            _end_calls(slot, calls, is_late=True)
        else:  # Until the callback returns, only the collector knows that the inference is over.
            _end_before_callback(slot, [call for call in calls if call.has_succeeded])
    except Exception as error:
        reraise_signal_exception()
        _end_calls(slot, calls, error, is_late=True)


def _end_at_callback(slot: RequestSlot) -> None:
    """End the call that a callback is for.

    A request can be started again before its callback runs, so that may be an earlier call's.
    """
    is_late, slot.owes_callback = slot.owes_callback, False
    calls = slot.pending.copy()
    is_certain = len(calls) == 1 and not is_late
    over = [call for call in calls if call.has_ended or (is_certain and call.has_ended is None)]
    _end_calls(slot, over)


def _end_before_callback(slot: RequestSlot, calls: list[_RequestCall]) -> None:
    """End these calls, and remember that a callback for them may yet come."""
    if not slot.pending.isdisjoint(calls):
        slot.owes_callback = True
        _end_calls(slot, calls)


class _ChildTracing:
    """How a request, or a queue with its requests, is traced. It keeps none of them alive."""

    def __init__(self, tracer: CompiledModelTracer | None = None) -> None:
        self.tracer = tracer  # None once it is uninstrumented
        self.starting: set[_RequestCall] = set()  # those within a queue's `start_async`
        self.tags_userdata = False


class _TaggedUserdata(NamedTuple):
    """Goes in place of a queue's userdata, since its callback is not told which request it is."""

    slot: RequestSlot
    call: _RequestCall
    userdata: Any


class _TracedRequest:
    """Holds the methods for a traced subclass of InferRequest. It is never instantiated."""

    def infer(self: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        (slot,) = self._otel_infer_slots
        if slot.pending:
            _end_if_over(slot, self)
        if (tracer := self._otel_infer_tracing.tracer) is None:
            return _Request.infer(self, inputs, *args, **kwargs)
        infer = tracer.infer if slot.handle else tracer.infer_without_jobs
        return infer(self, inputs, *args, **kwargs)

    def start_async(self: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        (slot,) = self._otel_infer_slots
        _end_if_over(slot, self)
        if (tracer := self._otel_infer_tracing.tracer) is None:
            return _Request.start_async(self, inputs, *args, **kwargs)
        call = _RequestCall()
        call.prepare(tracer, slot.handle, self, inputs)
        start = functools.partial(_Request.start_async, self, inputs, *args, **kwargs)
        return _start_call(slot, call, self, None, start)

    def set_callback(self: Any, callback: Any, userdata: Any) -> Any:
        (slot,) = self._otel_infer_slots

        def end_and_call(userdata: Any) -> Any:
            _end_at_callback(slot)
            return callback(userdata)

        wrapped = end_and_call if callable(callback) else callback
        return _Request.set_callback(self, wrapped, userdata)


def _wrap_wait(wait: Method) -> Method:
    """Wrap `wait` or `wait_for`, so that it ends the calls that it has waited for."""

    @functools.wraps(wait)
    def wait_and_end(self: Any, *args: Any, **kwargs: Any) -> Any:
        (slot,) = self._otel_infer_slots
        if not slot.handle:
            _end_if_over(slot, self)  # Without the collector, only a wait that blocks sees the end.
        calls = _started_calls(slot)  # A callback may start the next one meanwhile.
        try:
            result = wait(self, *args, **kwargs)
        except RuntimeError as error:
            reraise_signal_exception()
            _end_calls(slot, calls, error)
            raise
        if result is not False:
            _end_calls(slot, calls)
        return result

    return wait_and_end


class _TracedQueue:
    """Holds the methods for a traced subclass of AsyncInferQueue. It is never instantiated."""

    def start_async(
        self: Any, inputs: Any = None, userdata: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        tracing, start = self._otel_infer_tracing, _Queue.start_async
        if (tracer := tracing.tracer) is None:
            return start(self, inputs, userdata, *args, **kwargs)
        call = _RequestCall()
        try:
            tracing.starting.add(call)
            # The idle request is the one that is started next, unless another thread starts first.
            if len(tracing.starting) > 1:
                for starting in tracing.starting.copy():
                    starting.is_contested = True
            try:
                index = _Queue.get_idle_request_id(self)
            except Exception:
                _end_finished_calls(self)  # The error may be that of an earlier run.
                raise
            slot, request = self._otel_infer_slots[index], _native_request(self, index)
            _end_if_over(slot, request)
            call.prepare(tracer, slot.handle, request, inputs)
            userdata = _TaggedUserdata(slot, call, userdata) if tracing.tags_userdata else userdata
            start = functools.partial(start, self, inputs, userdata, *args, **kwargs)
            return _start_call(slot, call, self, index, start)
        finally:
            tracing.starting.discard(call)

    def set_callback(self: Any, callback: Any) -> Any:
        def end_and_call(request: Any, userdata: Any) -> Any:
            if type(userdata) is _TaggedUserdata:
                slot, call, userdata = userdata
                _end_calls(slot, [call])
            return callback(request, userdata)

        result = _Queue.set_callback(self, end_and_call if callable(callback) else callback)
        self._otel_infer_tracing.tags_userdata = True
        return result

    def wait_all(self: Any) -> Any:
        try:
            return _Queue.wait_all(self)
        finally:
            _end_finished_calls(self)

    def __getitem__(self: Any, i: int) -> Any:
        return _trace_queue_request(self, i, _Queue.__getitem__(self, i))

    def __iter__(self: Any) -> Any:
        requests = enumerate(_Queue.__iter__(self))
        return (_trace_queue_request(self, index, request) for index, request in requests)


def _userdata(queue: Any) -> list[Any]:
    """Return a queue's userdata as the program gave it, without our tags."""
    items = _Queue.userdata.__get__(queue)
    return [item.userdata if type(item) is _TaggedUserdata else item for item in items]


def _trace_queue_request(queue: Any, index: int, request: Any) -> Any:
    """Trace a request as part of its queue, which gives a new object each time it is asked."""
    request._otel_infer_model_state = queue._otel_infer_model_state
    request._otel_infer_slots = [queue._otel_infer_slots[index]]
    request._otel_infer_tracing = queue._otel_infer_tracing
    request.__class__ = _traced_class(_Request, True)
    return request


def _end_finished_calls(queue: Any) -> None:
    for index, slot in enumerate(queue._otel_infer_slots):
        if slot.pending:
            _end_if_over(slot, _native_request(queue, index))


def _methods_of(base: Any, traced: type) -> dict[str, Any]:
    """Return the methods of `traced`, with the signatures and docstrings that `base` gives them."""
    return {
        name: functools.wraps(getattr(base, name))(method)
        for name, method in vars(traced).items()
        if inspect.isfunction(method)
    }


_QUEUE_MEMBERS: Final = _methods_of(_Queue, _TracedQueue) | {"userdata": property(_userdata)}
_REQUEST_MEMBERS: Final = _methods_of(_Request, _TracedRequest) | {
    name: _wrap_wait(getattr(_Request, name)) for name in ("wait", "wait_for")
}


@functools.lru_cache(maxsize=64)
def _traced_class(original: Any, automatic: bool) -> type:
    """Return the traced subclass. All share one, as `infer_new_request` makes many requests."""
    is_queue = issubclass(original, _Queue)
    base, members = (_Queue, _QUEUE_MEMBERS) if is_queue else (_Request, _REQUEST_MEMBERS)
    return subclassing.traced_class_at_base(original, base, members, Options(automatic=automatic))


def _set_tracer(child: Any, tracer: CompiledModelTracer | None) -> None:
    if isinstance(child, _Queue):
        vars(child).setdefault(_TRACING, _ChildTracing()).tracer = tracer
    else:  # It may share the one that it has with its queue.
        vars(child)[_TRACING] = _ChildTracing(tracer)


def trace(child: Any, tracer: CompiledModelTracer, options: Options) -> None:
    """Trace a request or a queue."""
    if not subclassing.is_instrumented_manually(child, options):
        slots_of(child)  # One that is older than our patches has yet to get these.
        model_state_of(child)
        _set_tracer(child, tracer)
        child.__class__ = _traced_class(subclassing.original_class(child), options.automatic)


def stop_tracing(child: Any) -> None:
    """Stop tracing a request or a queue. It keeps our class to end a run, or to hide our tags."""
    if _TRACING not in vars(child):
        return
    _set_tracer(child, None)
    if not (vars(child)[_TRACING].tags_userdata or any(slot.pending for slot in slots_of(child))):
        subclassing.restore_class(child)
