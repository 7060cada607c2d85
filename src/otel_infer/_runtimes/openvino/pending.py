"""Decides when a request's asynchronous calls are over.

A call that is ended early gives up its claim, and its inference may then be recorded as the next
call's. So a call is ended only on evidence from after OpenVINO accepted it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import openvino

from otel_infer._runtimes.openvino.calls import Call
from otel_infer._runtimes.openvino.origins import Slot
from otel_infer._util.interrupts import pass_on_interruption


def started(slot: Slot) -> list[Call]:
    """Ask before the wait or the start that is to show them over."""
    return [call for call in slot.pending.copy() if call.is_started]


def end(slot: Slot, calls: Iterable[Call], error: BaseException | None = None) -> None:
    for call in calls:
        call.end(error)
        slot.pending.discard(call)


def start(slot: Slot, call: Call, method: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    earlier = started(slot)
    try:
        call.native.begin()
        call.claim()
        slot.pending.add(call)
        result = method(*given, **named)
        call.is_started = True
    except BaseException as error:
        end(slot, [call], error)
        raise
    _end_before_callback(slot, earlier)  # Otherwise OpenVINO would have refused this one as busy.
    return result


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
