"""Decides when a request's asynchronous calls are over.

A call that is ended early gives up its claim, and its inference may then be recorded as the next
call's. So a call is ended only on evidence from after OpenVINO accepted it.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Final

import openvino

from otel_infer._runtimes.openvino.calls import Call
from otel_infer._runtimes.openvino.origins import Slot
from otel_infer._util.interrupts import pass_on_interruption

# Without the cost of its Python wrapper.
native_request: Final = openvino.AsyncInferQueue.__base__.__getitem__


def started(slot: Slot) -> list[Call]:
    """Ask before the wait or the start that is to show them over."""
    return [call for call in slot.pending.copy() if call.is_started]


def end(slot: Slot, calls: Iterable[Call], error: BaseException | None = None) -> None:
    for call in calls:
        call.end(error)
        slot.pending.discard(call)


def start(slot: Slot, call: Call, owner: Any, index: int | None, method: Callable[[], Any]) -> Any:
    """Begin a call of a request, or of the request at `index` in a queue."""
    earlier = started(slot)
    try:
        call.native.begin(partial(_poll, slot, call, weakref.ref(owner), index))
        call.claim()
        slot.pending.add(call)
        result = method()
        call.is_started = True
    except BaseException as error:
        end(slot, [call], error)
        raise
    _end_before_callback(slot, earlier)  # Otherwise OpenVINO would have refused this one as busy.
    return result


def _poll(slot: Slot, call: Call, owner: Callable[[], Any], index: int | None) -> None:
    """End a call whose program has no callback that we know of, and has not waited for it."""
    if (alive := owner()) is not None:
        end_if_over(slot, alive if index is None else native_request(alive, index))
    elif call.has_ended is not False:  # A request waits for its inference as it is freed.
        end(slot, [call])


def end_if_over(slot: Slot, request: Any) -> None:
    if not (slot.pending and (calls := started(slot))):
        return
    try:
        if openvino.InferRequest.wait_for(request, 0):
            end(slot, calls)
        else:  # Until the callback returns, only the collector knows that the inference is over.
            _end_before_callback(slot, [call for call in calls if call.has_ended])
    except Exception as error:
        pass_on_interruption()
        end(slot, calls, error)


def end_at_callback(slot: Slot) -> None:
    """A request can be started again before its callback runs, so that may be an earlier call's."""
    is_late, slot.owes_callback = slot.owes_callback, False
    calls = slot.pending.copy()
    is_certain = len(calls) == 1 and not is_late
    end(slot, [call for call in calls if call.has_ended or (is_certain and call.has_ended is None)])


def _end_before_callback(slot: Slot, calls: list[Call]) -> None:
    if not slot.pending.isdisjoint(calls):
        slot.owes_callback = True
        end(slot, calls)
