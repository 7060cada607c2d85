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
from functools import partial
from typing import Any, Final, NamedTuple

import openvino

from otel_infer._adapters import Options, subclassing
from otel_infer._runtimes.openvino.calls import Call, Tracer
from otel_infer._runtimes.openvino.origins import Slot, origin_of, slots_of
from otel_infer._util.interrupts import pass_on_interruption

# Without the cost of its Python wrapper.
_native_request: Final = openvino.AsyncInferQueue.__base__.__getitem__
_STATE: Final = "_otel_infer_state"
_Request: Final = openvino.InferRequest
_Queue: Final = openvino.AsyncInferQueue
_Method = Callable[..., Any]


def _started(slot: Slot) -> list[Call]:
    """Ask before the wait or the start that is to show them over."""
    return [call for call in slot.pending.copy() if call.is_started]


def _end_calls(
    slot: Slot, calls: Iterable[Call], error: BaseException | None = None, is_late: bool = False
) -> None:
    """`is_late` says that they were found to be over, and not seen to end."""
    for call in calls:
        call.end(error, is_late)
        slot.pending.discard(call)


def _start_call(
    slot: Slot, call: Call, owner: Any, index: int | None, method: Callable[[], Any]
) -> Any:
    """Begin a call of a request, or of the request at `index` in a queue."""
    earlier = _started(slot)
    try:
        call.native.begin(partial(_poll, slot, call, weakref.ref(owner), index))
        call.claim()
        slot.pending.add(call)
        result = method()
        call.is_started = True
    except BaseException as error:
        _end_calls(slot, [call], error)
        raise
    _end_before_callback(slot, earlier)  # Otherwise OpenVINO would have refused this one as busy.
    return result


def _poll(slot: Slot, call: Call, owner: Callable[[], Any], index: int | None) -> None:
    """End a call whose program has no callback that we know of, and has not waited for it."""
    if (alive := owner()) is not None:
        _end_if_over(slot, alive if index is None else _native_request(alive, index))
    elif call.has_ended is not False:  # A request waits for its inference as it is freed.
        _end_calls(slot, [call], is_late=True)


def _end_if_over(slot: Slot, request: Any) -> None:
    if not (slot.pending and (calls := _started(slot))):
        return
    try:
        if openvino.InferRequest.wait_for(request, 0):
            _end_calls(slot, calls, is_late=True)
        else:  # Until the callback returns, only the collector knows that the inference is over.
            _end_before_callback(slot, [call for call in calls if call.has_ended])
    except Exception as error:
        pass_on_interruption()
        _end_calls(slot, calls, error, is_late=True)


def _end_at_callback(slot: Slot) -> None:
    """A request can be started again before its callback runs, so that may be an earlier call's."""
    is_late, slot.owes_callback = slot.owes_callback, False
    calls = slot.pending.copy()
    is_certain = len(calls) == 1 and not is_late
    _end_calls(
        slot, [call for call in calls if call.has_ended or (is_certain and call.has_ended is None)]
    )


def _end_before_callback(slot: Slot, calls: list[Call]) -> None:
    if not slot.pending.isdisjoint(calls):
        slot.owes_callback = True
        _end_calls(slot, calls)


class _State:
    """Of a request, or of a queue and its requests. It holds none of them."""

    def __init__(self, tracer: Tracer | None = None) -> None:
        self.tracer = tracer
        self.starting: set[Call] = set()  # the calls that are within a queue's `start_async`
        self.takes_tickets = False


class _Ticket(NamedTuple):
    """Goes in place of a queue's userdata, since its callback is not told which request it is."""

    slot: Slot
    call: Call
    userdata: Any


class _TracedRequest:
    """Only its methods are used, as members of a subclass of OpenVINO's class."""

    def infer(self: Any, inputs: Any = None, *given: Any, **keywords: Any) -> Any:
        (slot,) = self._otel_infer_slots
        _end_if_over(slot, self)
        if (tracer := self._otel_infer_state.tracer) is None:
            return _Request.infer(self, inputs, *given, **keywords)
        call = Call()
        call.aim(tracer, slot.handle, self, inputs)
        with call.native:
            try:
                call.claim()
                result = _Request.infer(self, inputs, *given, **keywords)
                call.release(None)
            except BaseException as error:
                call.release(error)
                raise
        return result

    def start_async(self: Any, inputs: Any = None, *given: Any, **keywords: Any) -> Any:
        (slot,) = self._otel_infer_slots
        _end_if_over(slot, self)
        if (tracer := self._otel_infer_state.tracer) is None:
            return _Request.start_async(self, inputs, *given, **keywords)
        call = Call()
        call.aim(tracer, slot.handle, self, inputs)
        start = functools.partial(_Request.start_async, self, inputs, *given, **keywords)
        return _start_call(slot, call, self, None, start)

    def set_callback(self: Any, callback: Any, userdata: Any) -> Any:
        (slot,) = self._otel_infer_slots

        def end_and_call(userdata: Any) -> Any:
            _end_at_callback(slot)
            return callback(userdata)

        ours = end_and_call if callable(callback) else callback
        return _Request.set_callback(self, ours, userdata)


def _ending_a_run(wait: _Method) -> _Method:
    @functools.wraps(wait)
    def wait_and_end(self: Any, *given: Any, **keywords: Any) -> Any:
        (slot,) = self._otel_infer_slots
        if not slot.handle:
            _end_if_over(slot, self)  # Without the collector, only a wait that blocks sees the end.
        calls = _started(slot)  # A callback may start the next one meanwhile.
        try:
            result = wait(self, *given, **keywords)
        except RuntimeError as error:
            pass_on_interruption()
            _end_calls(slot, calls, error)
            raise
        if result is not False:
            _end_calls(slot, calls)
        return result

    return wait_and_end


class _TracedQueue:
    """As `_TracedRequest`."""

    def start_async(
        self: Any, inputs: Any = None, userdata: Any = None, *given: Any, **keywords: Any
    ) -> Any:
        state, start = self._otel_infer_state, _Queue.start_async
        if (tracer := state.tracer) is None:
            return start(self, inputs, userdata, *given, **keywords)
        call = Call()
        try:
            state.starting.add(call)
            # The idle request is the one that is started next, unless another thread starts first.
            if len(state.starting) > 1:
                for one in state.starting.copy():
                    one.is_contested = True
            try:
                index = _Queue.get_idle_request_id(self)
            except Exception:
                _end_finished_calls(self)  # The error may be that of an earlier run.
                raise
            slot, request = self._otel_infer_slots[index], _native_request(self, index)
            _end_if_over(slot, request)
            call.aim(tracer, slot.handle, request, inputs)
            userdata = _Ticket(slot, call, userdata) if state.takes_tickets else userdata
            start = functools.partial(start, self, inputs, userdata, *given, **keywords)
            return _start_call(slot, call, self, index, start)
        finally:
            state.starting.discard(call)

    def set_callback(self: Any, callback: Any) -> Any:
        def end_and_call(request: Any, userdata: Any) -> Any:
            if type(userdata) is _Ticket:
                slot, call, userdata = userdata
                _end_calls(slot, [call])
            return callback(request, userdata)

        result = _Queue.set_callback(self, end_and_call if callable(callback) else callback)
        self._otel_infer_state.takes_tickets = True
        return result

    def wait_all(self: Any) -> Any:
        try:
            return _Queue.wait_all(self)
        finally:
            _end_finished_calls(self)

    def __getitem__(self: Any, i: int) -> Any:
        return _as_member(self, i, _Queue.__getitem__(self, i))

    def __iter__(self: Any) -> Any:
        return (_as_member(self, *found) for found in enumerate(_Queue.__iter__(self)))


def _userdata(queue: Any) -> list[Any]:
    held = _Queue.userdata.__get__(queue)
    return [one.userdata if type(one) is _Ticket else one for one in held]


def _as_member(queue: Any, index: int, request: Any) -> Any:
    """OpenVINO makes a new object each time that a queue is asked for a request."""
    request._otel_infer_origin = queue._otel_infer_origin
    request._otel_infer_slots = [queue._otel_infer_slots[index]]
    request._otel_infer_state = queue._otel_infer_state
    request.__class__ = _traced_class(_Request, True)
    return request


def _end_finished_calls(queue: Any) -> None:
    for index, slot in enumerate(queue._otel_infer_slots):
        if slot.pending:
            _end_if_over(slot, _native_request(queue, index))


def _members(base: Any, traced: type) -> dict[str, Any]:
    methods = filter(inspect.isfunction, vars(traced).values())
    return {one.__name__: functools.wraps(getattr(base, one.__name__))(one) for one in methods}


_OF_A_QUEUE: Final = _members(_Queue, _TracedQueue) | {"userdata": property(_userdata)}
_OF_A_REQUEST: Final = _members(_Request, _TracedRequest) | {
    name: _ending_a_run(getattr(_Request, name)) for name in ("wait", "wait_for")
}


@functools.lru_cache(maxsize=64)
def _traced_class(original: Any, automatic: bool) -> type:
    """One for all requests, since `infer_new_request` makes a request for each call."""
    is_queue = issubclass(original, _Queue)
    base, members = (_Queue, _OF_A_QUEUE) if is_queue else (_Request, _OF_A_REQUEST)
    return subclassing.traced_beneath(original, base, members, Options(automatic=automatic))


def _set_tracer(child: Any, tracer: Tracer | None) -> None:
    if isinstance(child, _Queue):
        vars(child).setdefault(_STATE, _State()).tracer = tracer
    else:  # The one that it has may be its queue's.
        vars(child)[_STATE] = _State(tracer)


def trace(child: Any, tracer: Tracer, options: Options) -> None:
    """Of a request or a queue."""
    if not subclassing.is_instrumented_manually(child, options):
        slots_of(child)  # One that was made before any was noted has yet to get these.
        origin_of(child)
        _set_tracer(child, tracer)
        child.__class__ = _traced_class(subclassing.original_class(child), options.automatic)


def stop_tracing(child: Any) -> None:
    if _STATE in vars(child):
        _set_tracer(child, None)
        # Otherwise it has yet to end a run, or to hide its tickets.
        if not (vars(child)[_STATE].takes_tickets or any(one.pending for one in slots_of(child))):
            subclassing.restore_class(child)
