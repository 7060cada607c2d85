"""The traced methods of InferRequest and AsyncInferQueue.

An asynchronous run ends in the program's callback, or else when the program learns that it is over.
We set no callback of our own, since OpenVINO's workers would then have to wait for the GIL.
"""

import functools
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import openvino

from otel_infer._adapters import Options, subclassing
from otel_infer._runtimes.openvino.calls import Call, Tracer
from otel_infer._runtimes.openvino.origins import handle_of
from otel_infer._util.interrupts import pass_on_interruption

_STATE: Final = "_otel_infer_state"
_Method = Callable[..., Any]


class _State:
    """Of one request or queue. It does not hold that, so a callback can hold it."""

    def __init__(self) -> None:
        self.tracer: Tracer | None = None
        self.pending: dict[int, Call] = {}  # by the request's index in the queue, or 0
        self.starting: set[Call] = set()  # the calls that are within a queue's `start_async`
        self.takes_tickets = False

    def end(self, index: int, call: Call | None, error: BaseException | None = None) -> None:
        if call is not None:
            if self.pending.get(index) is call:
                self.pending.pop(index, None)
            call.end(error)

    def end_if_over(self, index: int, request: Any) -> None:
        if (call := self.pending.get(index)) is None:
            return
        try:
            # Within a callback, only the collector knows that the inference is over.
            if openvino.InferRequest.wait_for(request, 0) or call.has_ended:
                self.end(index, call)
        except Exception as error:
            pass_on_interruption()
            self.end(index, call, error)

    def start(self, index: int, call: Call, start: Callable[[], Any]) -> Any:
        earlier = self.pending.get(index)
        try:
            call.native.begin()
            call.claim()
            self.pending.setdefault(index, call)
            result = start()
        except BaseException as error:
            self.end(index, call, error)
            raise
        if earlier is not None:  # It is over, or OpenVINO would have refused this one as busy.
            self.pending[index] = call
            earlier.end()
        return result


class _Ticket(NamedTuple):
    """Goes in place of a queue's userdata, since its callback is not told which request it is."""

    place: int
    call: Call
    userdata: Any


def _userdata_in(given: Any) -> Any:
    return given.userdata if type(given) is _Ticket else given


def _request_members(original: Any) -> dict[str, Any]:
    def infer(self: Any, *given: Any, **keywords: Any) -> Any:
        state = self._otel_infer_state
        if state.pending:
            state.end_if_over(0, self)
        if (tracer := state.tracer) is None:
            return original.infer(self, *given, **keywords)
        call = Call(tracer)
        call.aim(handle_of(self), self, given[0] if given else keywords.get("inputs"))
        with call.native:
            failed = True
            try:
                call.claim()
                result = original.infer(self, *given, **keywords)
                failed = False
            finally:
                call.release(failed)
        return result

    def start_async(self: Any, *given: Any, **keywords: Any) -> Any:
        state, start = self._otel_infer_state, original.start_async
        state.end_if_over(0, self)
        if (tracer := state.tracer) is None:
            return start(self, *given, **keywords)
        call = Call(tracer)
        call.aim(handle_of(self), self, given[0] if given else keywords.get("inputs"))
        return state.start(0, call, functools.partial(start, self, *given, **keywords))

    def set_callback(self: Any, callback: Any, userdata: Any) -> Any:
        state = self._otel_infer_state

        def end_and_call(userdata: Any) -> Any:
            # Another thread may have started the request again already.
            if (call := state.pending.get(0)) is not None and call.has_ended is not False:
                state.end(0, call)
            return callback(userdata)

        return original.set_callback(
            self, end_and_call if callable(callback) else callback, userdata
        )

    waits = {name: _ending_a_run(getattr(original, name)) for name in ("wait", "wait_for")}
    return _like(original, infer, start_async, set_callback) | waits


def _ending_a_run(wait: _Method) -> _Method:
    @functools.wraps(wait)
    def wait_and_end(self: Any, *given: Any, **keywords: Any) -> Any:
        state = self._otel_infer_state
        call = state.pending.get(0)  # A callback may start the next one meanwhile.
        try:
            result = wait(self, *given, **keywords)
        except RuntimeError as error:
            pass_on_interruption()
            state.end(0, call, error)
            raise
        if result is not False:
            state.end(0, call)
        return result

    return wait_and_end


def _queue_members(original: Any) -> dict[str, Any]:
    def start_async(
        self: Any, inputs: Any = None, userdata: Any = None, *given: Any, **keywords: Any
    ) -> Any:
        state, start = self._otel_infer_state, original.start_async
        if (tracer := state.tracer) is None:
            return start(self, inputs, userdata, *given, **keywords)
        call = Call(tracer)
        try:
            state.starting.add(call)
            # The idle request is the one that is started next, unless another thread starts first.
            if len(state.starting) > 1:
                for one in state.starting.copy():
                    one.is_contested = True
            index = _settling_on_failure(self, original.get_idle_request_id)
            request = self[index]
            state.end_if_over(index, request)
            call.aim(handle_of(self, index), request, inputs)
            userdata = _Ticket(index, call, userdata) if state.takes_tickets else userdata
            bound = functools.partial(start, self, inputs, userdata, *given, **keywords)
            return state.start(index, call, bound)
        finally:
            state.starting.discard(call)

    def set_callback(self: Any, callback: Any) -> Any:
        state = self._otel_infer_state

        def end_and_call(request: Any, userdata: Any) -> Any:
            if type(userdata) is _Ticket:
                state.end(userdata.place, userdata.call)
            return callback(request, _userdata_in(userdata))

        result = original.set_callback(self, end_and_call if callable(callback) else callback)
        state.takes_tickets = True
        return result

    def wait_all(self: Any) -> Any:
        try:
            return original.wait_all(self)
        finally:
            _settle(self)

    def userdata(self: Any) -> list[Any]:
        return list(map(_userdata_in, original.userdata.__get__(self)))

    return _like(original, start_async, set_callback, wait_all) | {"userdata": property(userdata)}


def _settle(queue: Any) -> None:
    state = queue._otel_infer_state
    for index in state.pending.copy():
        state.end_if_over(index, queue[index])


def _settling_on_failure(queue: Any, method: _Method) -> Any:
    """The error may be that of an earlier run."""
    try:
        return method(queue)
    except Exception:
        _settle(queue)
        raise


def _like(original: Any, *methods: _Method) -> dict[str, Any]:
    return {one.__name__: functools.wraps(getattr(original, one.__name__))(one) for one in methods}


@functools.lru_cache(maxsize=64)
def _traced_class(original: Any, automatic: bool) -> type:
    """One for all requests, since `infer_new_request` makes a request for each call."""
    is_queue = issubclass(original, openvino.AsyncInferQueue)
    members = (_queue_members if is_queue else _request_members)(original)
    return subclassing.traced_class(original, members, Options(automatic=automatic))


def trace(child: Any, tracer: Tracer, options: Options) -> None:
    """Of a request or a queue."""
    if not subclassing.must_yield(child, options):
        vars(child).setdefault(_STATE, _State()).tracer = tracer
        child.__class__ = _traced_class(subclassing.original_class(child), options.automatic)


def stop_tracing(child: Any) -> None:
    if (state := vars(child).get(_STATE)) is not None:
        state.tracer = None
        # Otherwise it has yet to end a run, or to hide its tickets.
        if not (state.pending or state.takes_tickets):
            subclassing.restore_class(child)
