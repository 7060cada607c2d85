"""Replays job spans through the application's own tracer provider."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Final

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer

from otel_infer._delivery.caps import kept_entries
from otel_infer._delivery.exporter import Delivery, Exporter
from otel_infer._exporters.prepared import Prepared
from otel_infer._exporters.replay.ended import EndedSpans
from otel_infer._exporters.replay.pacing import Pacer
from otel_infer._exporters.replay.processors import ShutdownSigns
from otel_infer._exporters.replay.tracer import JobTracer
from otel_infer._model import attributes as names
from otel_infer._model.ids import job_span_id
from otel_infer._model.jobs import span_attributes
from otel_infer._model.records import NO_PARENT, Annotations, Record
from otel_infer._util.log import warn

_NO_ANNOTATIONS: Final = Annotations()


class ReplayExporter(Exporter):
    """Here "exported" means handed over. Raises TypeError for a provider that cannot take jobs."""

    queue_spans = 30_000  # The SDK needs seconds for these. More would only be stale.

    def __init__(self, provider: trace.TracerProvider) -> None:
        self._jobs = JobTracer(provider)
        self._shutdown = ShutdownSigns(provider)
        self._attributes = Prepared(span_attributes)
        self._pacer = Pacer()

    def span_count(self, record: Record) -> int:
        return record.job_spans

    def capped_count(self, record: Record) -> int:
        return record.capped_jobs

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        for record in records:
            if (sdk := self._jobs.refresh()) is None:
                warn("provider: job spans are dropped, as the provider has switched our tracer off")
                continue
            self._pacer.look_at(sdk.span_processor)
            self._shutdown.look_at(sdk.span_processor)
            self._replay(record, self._short_way(sdk), delivery)

    def _short_way(self, sdk: Tracer) -> EndedSpans | None:
        with suppress(AttributeError):
            if not self._jobs.is_wrapped and (ended := EndedSpans(sdk)).will_do():
                return ended
        return None

    def _replay(self, record: Record, ended: EndedSpans | None, delivery: Delivery) -> None:
        # For a span that a vendor's wrapper left out, this holds its parent: no orphans.
        as_parent = {NO_PARENT: record.span_context}
        of_jobs, within_caps = self._attributes.of(record.jobs), kept_entries(record)
        for index, (start, end, parent, thread) in enumerate(record.unpacked()):
            if within_caps is not None and index not in within_caps:
                continue
            self._pacer.wait_for_room(delivery)
            if delivery.abandoned:
                return
            if self._shutdown.seen():
                warn("provider: job spans are dropped, as the tracer provider has shut down")
                return
            own = record.annotations.get(index, _NO_ANNOTATIONS)
            name, outer = own.name or record.jobs[index].name, as_parent[parent]
            span_id = self._jobs.ids.next_span_id = job_span_id(record.span_context.span_id, index)
            attributes = {
                **of_jobs[index],
                **own.attributes,
                names.MODEL_NAME: record.model,
                names.THREAD_ID: record.threads[thread].id,
            }
            times = start + record.wall_offset_ns, end + record.wall_offset_ns
            made = None
            if ended is not None and own is _NO_ANNOTATIONS:
                made = ended.hand_over(name, span_id, outer, attributes, *times)
            if made is None:
                context = trace.set_span_in_context(trace.NonRecordingSpan(outer), record.context)
                made = _start_and_end(self._jobs.tracer, name, context, attributes, own, times)
            as_parent[index] = made or outer
            if made is None:
                warn("provider: its tracer left out job spans of a run that it had kept")
            else:
                delivery.delivered(1)


def _start_and_end(
    tracer: trace.Tracer,
    name: str,
    context: Context,
    attributes: dict[str, Any],
    own: Annotations,
    times: tuple[int, int],
) -> trace.SpanContext | None:
    """None if the span was not sampled."""
    # Processors read the current context, and the worker's own tells them to record nothing.
    token = context_api.attach(context)
    try:
        span = tracer.start_span(
            name, context, attributes=attributes, links=own.links, start_time=times[0]
        )
        kept = span.is_recording() and span.get_span_context().trace_flags.sampled
        for event in own.events:
            span.add_event(event.name, event.attributes, event.time_unix_ns)
        if own.status is not None:
            span.set_status(own.status)
        span.end(times[1])
    finally:
        context_api.detach(token)
    return span.get_span_context() if kept else None
