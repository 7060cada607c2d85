"""Stages that were only timed, such as tokenising, which wait in their call as plain tuples.

A call has several, so the request's thread makes no span for them. The worker makes their records.
"""

from collections.abc import Iterable
from typing import Final

from opentelemetry.trace import SpanContext

from otel_infer._delivery.route import Route
from otel_infer._model import ids
from otel_infer._model.records import Annotations, GroupedRun, Record
from otel_infer._util.threads import Thread

# Its name, its parent, its start, its end, the wall clock's offset and its thread.
TimedStage = tuple[str, SpanContext, int, int, int, Thread]

NO_FIGURES: Final = (None,) * 5


def as_record(stage: TimedStage, route: Route, detailed: bool) -> Record:
    name, parent, start_ns, end_ns, offset_ns, thread = stage
    flags, state = parent.trace_flags, parent.trace_state
    context = SpanContext(parent.trace_id, ids.new_span_id(), False, flags, state)
    times = start_ns, end_ns, offset_ns
    return Record(
        name, "", context, parent, route.resource, thread, *times, Annotations(), detailed=detailed
    )


def shared_records(stages: Iterable[TimedStage], route: Route) -> list[Record]:
    """Return one record for each name, with all the stages that have it."""
    firsts: dict[str, TimedStage] = {}
    others: dict[str, list[GroupedRun]] = {}
    for stage in stages:
        name, parent, start_ns, end_ns, offset_ns, _ = stage
        if firsts.setdefault(name, stage) is stage:
            others[name] = []
        else:
            span = parent.trace_id, ids.new_span_id(), parent.trace_flags, parent
            others[name].append((*span, start_ns, end_ns, offset_ns, NO_FIGURES, None, None))
    return [as_record(firsts[name], route, False)._replace(grouped=others[name]) for name in firsts]
