"""Ties requests that wait in a queue to the batch that serves them."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._run.stage import Ended, Place, Stage
from otel_infer._util.log import warn
from otel_infer._util.otel_compat import SUPPRESS_KEY


@dataclass(frozen=True, slots=True)
class Ticket:
    """A request's place in a queue. Made by `Telemetry.ticket`; it can be pickled."""

    _trace_id: int
    _span_id: int
    _flags: int
    _state: str
    _process_id: int
    _unix_ns: int  # the wall clock, which every process shares
    _serial: int  # tells it from another that one request made at the same instant

    def _request(self) -> trace.SpanContext:
        return trace.SpanContext(
            self._trace_id,
            self._span_id,
            self._process_id != os.getpid(),
            trace.TraceFlags(self._flags),
            trace.TraceState.from_header([self._state]),
        )


def new_ticket() -> Ticket:
    request = trace.get_current_span().get_span_context()
    state = request.trace_state.to_header() if request.trace_state else ""
    place = request.trace_id, request.span_id, int(request.trace_flags), state
    return Ticket(*place, os.getpid(), time.time_ns(), ids.new_span_id())


class Batch(Stage):
    """A context manager, made by `Telemetry.batch`."""

    def __init__(self, tickets: Iterable[Ticket], find_route: Callable[[], Route]) -> None:
        given = list(tickets)
        for ticket in given:
            if not isinstance(ticket, Ticket):
                raise TypeError(f"expected what ticket() returns, not {type(ticket).__name__}")
        # Nothing else is kept, since a batcher has the context of whichever request started it.
        own = Context({SUPPRESS_KEY: True} if context_api.get_value(SUPPRESS_KEY) else {})
        super().__init__("batch", find_route, own)
        self._outer = None
        requests = {ticket: ticket._request() for ticket in given}
        self._size = {names.BATCH_SIZE: len(requests)}
        self._described.attributes.update(self._size)
        self._waiting = [pair for pair in requests.items() if pair[1].is_valid]
        self._links = list({(one.trace_id, one.span_id): one for _, one in self._waiting}.values())
        self._slowest: Ended | None = None

    def _opened(self) -> None:
        for link in self._links:
            self.span.add_link(link)

    def admit(self, target: int) -> Place:
        place = self._next_place()
        place.attributes = self._size
        place.links = () if place.is_routine else self._links
        return place

    def hear(self, ended: Ended) -> None:
        self._note(ended)
        if self._slowest is None or ended.slowness > self._slowest.slowness:
            self._slowest = ended

    def _closing(self, error: BaseException | None) -> None:
        if self._slowest is not None:
            self._name = f"batch {self._slowest.model}"
            self.span.update_name(self._name)
        elif self._sampled and self._waiting and error is None:
            warn(
                "a batch held no run: is its model called on a thread without the batch's context?"
            )
        while self._waiting:
            ticket, request = self._waiting.pop()
            if request.trace_flags.sampled:
                # Another machine's clock may be ahead of ours.
                start_ns = min(ticket._unix_ns - self.wall_offset_ns, self.start_ns)
                _Batched(self, request, start_ns).record(start_ns, self.end_ns, error)


class _Batched(Stage):
    """The span that a request's own trace gets."""

    def __init__(self, batch: Batch, request: trace.SpanContext, start_ns: int) -> None:
        run = batch._slowest
        context = trace.set_span_in_context(trace.NonRecordingSpan(request), Context())
        super().__init__(f"batched {run.model}" if run else "batched", batch._find_route, context)
        self._outer, self._run_around = None, batch
        self._link = (run and run.context) or batch._span_context
        self.detailed = batch.detailed
        found: dict[str, Any] = {names.QUEUE_NS: batch.start_ns - start_ns}
        self._described.attributes.update(batch._size | found | dict(run.verdict if run else {}))

    def _opened(self) -> None:
        self.span.add_link(self._link)
