"""Ties requests that wait in a queue to the batch that serves them."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

from otel_infer._delivery.route import FindRoute
from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._run.stage import ChildOutcome, RunRole, Stage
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
        """Rebuild the context of the request's span."""
        return trace.SpanContext(
            self._trace_id,
            self._span_id,
            self._process_id != os.getpid(),
            trace.TraceFlags(self._flags),
            trace.TraceState.from_header([self._state]),
        )


def new_ticket() -> Ticket:
    """Make a ticket for the request whose span is current."""
    request = trace.get_current_span().get_span_context()
    state = request.trace_state.to_header() if request.trace_state else ""
    span = request.trace_id, request.span_id, int(request.trace_flags), state
    return Ticket(*span, os.getpid(), time.time_ns(), ids.new_span_id())


class Batch(Stage):
    """A stage whose runs serve several requests, made by `Telemetry.batch`.

    It starts a trace of its own, which links to the requests. Each of those gets a span in return.
    """

    def __init__(self, tickets: Iterable[Ticket], find_route: FindRoute) -> None:
        tickets = list(tickets)
        for ticket in tickets:
            if not isinstance(ticket, Ticket):
                raise TypeError(f"expected what ticket() returns, not {type(ticket).__name__}")
        # A batcher has the context of whichever request started it, so only suppression is kept.
        context = Context({SUPPRESS_KEY: True} if context_api.get_value(SUPPRESS_KEY) else {})
        super().__init__("batch", find_route, context)
        self._outer = None
        requests = {ticket: ticket._request() for ticket in tickets}
        self._size_attribute = {names.BATCH_SIZE: len(requests)}
        self._initial_annotations.attributes.update(self._size_attribute)
        self._pending_requests = [pair for pair in requests.items() if pair[1].is_valid]
        by_id = {(span.trace_id, span.span_id): span for _, span in self._pending_requests}
        self._links = list(by_id.values())
        self._slowest: ChildOutcome | None = None

    def _on_open(self) -> None:
        for link in self._links:
            self.span.add_link(link)

    def assign_role(self, target: int) -> RunRole:
        role = self._next_role()
        role.attributes = self._size_attribute
        role.links = () if role.is_routine else self._links
        return role

    def on_child_end(self, child: ChildOutcome) -> None:
        self._count_child(child)
        self._keep_if_slowest(child)

    def on_child_judged(self, child: ChildOutcome, has_gained_span: bool) -> None:
        self._recount_child(child, has_gained_span)
        self._keep_if_slowest(child)

    def _keep_if_slowest(self, child: ChildOutcome) -> None:
        if self._slowest is None or child.slowness > self._slowest.slowness:
            self._slowest = child

    def _on_close(self, error: BaseException | None) -> None:
        if self._slowest is not None:
            self._name = f"batch {self._slowest.model}"
            self.span.update_name(self._name)
        elif self._sampled and self._pending_requests and error is None:
            warn(
                "a batch held no run: is its model called on a thread without the batch's context?"
            )
        while self._pending_requests:
            ticket, request = self._pending_requests.pop()
            # Another machine's clock may be ahead of ours.
            start_ns = min(ticket._unix_ns - self.wall_offset_ns, self.start_ns)
            verdict = self._judge_request(self.start_ns - start_ns)
            if request.trace_flags.sampled or verdict.get(names.SLOW_CAUSE) == "queue":
                span = _RequestSpan(self, request, start_ns, verdict)
                span.record(start_ns, self.end_ns, error)

    def _judge_request(self, wait_ns: int) -> dict[str, Any]:
        of_batch, judge = dict(self._slowest.verdict) if self._slowest else {}, self._route.judge
        if judge is None or self._counters is None or self._slowest is None:
            return of_batch
        return judge.call_baseline(self._name).request_verdict(self._counters, wait_ns, of_batch)


class _RequestSpan(Stage):
    """The span in a request's own trace, from its ticket to the end of its batch."""

    def __init__(
        self, batch: Batch, request: trace.SpanContext, start_ns: int, verdict: dict[str, Any]
    ) -> None:
        run = batch._slowest
        context = trace.set_span_in_context(trace.NonRecordingSpan(request), Context())
        super().__init__(f"batched {run.model}" if run else "batched", batch._find_route, context)
        self._outer, self._enclosing_run = None, batch
        self._link = (run and run.context) or batch._span_context
        self.detailed = batch.detailed
        attributes = self._initial_annotations.attributes
        attributes.update(batch._size_attribute)
        attributes[names.QUEUE_NS] = batch.start_ns - start_ns
        self._verdict = verdict
        if run and verdict.get(names.SLOW_CAUSE) == "queue":
            # The verdict is its own, to be counted and to outlive sampling.
            self._model = run.model

    def _on_open(self) -> None:
        self.span.add_link(self._link)
        self._set_verdict(self._verdict)
