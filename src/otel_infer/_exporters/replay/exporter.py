"""Replays job spans through the application's own tracer provider."""

from collections.abc import Iterable
from typing import Any, Final

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

from otel_infer._delivery.caps import kept_entries
from otel_infer._delivery.exporter import Delivery, Exporter
from otel_infer._exporters.replay.pacing import Pacer
from otel_infer._exporters.replay.tracer import JobTracer
from otel_infer._model import attributes as names
from otel_infer._model.ids import job_span_id
from otel_infer._model.job_cache import JobCache
from otel_infer._model.jobs import span_attributes
from otel_infer._model.records import NO_PARENT, Annotations, Record
from otel_infer._util import otel_compat, pacing
from otel_infer._util.log import warn

_NO_ANNOTATIONS: Final = Annotations()


class ReplayExporter(Exporter):
    """Here "exported" means handed over. Raises TypeError for a provider that cannot take jobs."""

    queue_spans = 30_000  # The SDK needs seconds for these. More would only be stale.

    def __init__(self, provider: trace.TracerProvider) -> None:
        self._jobs = JobTracer(provider)
        self._provider, self._had_exit_handler = provider, otel_compat.has_exit_handler(provider)
        self._attributes = JobCache(span_attributes)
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
            processors = otel_compat.nested_processors(sdk.span_processor)
            senders = [each for each in processors if hasattr(each, "span_exporter")]
            self._replay(record, senders, delivery)

    def _has_shut_down(self, senders: list[Any]) -> bool:
        """A provider tells only its processors that it has shut down, but that leaves marks."""
        if self._had_exit_handler and not otel_compat.has_exit_handler(self._provider):
            return True
        return bool(senders) and all(map(otel_compat.has_stopped, senders))

    def _replay(self, record: Record, senders: list[Any], delivery: Delivery) -> None:
        # For a span that a vendor's wrapper left out, this holds its parent: no orphans.
        as_parent = {NO_PARENT: record.span_context}
        of_jobs, within_caps = self._attributes.of(record.jobs), kept_entries(record)
        for index, (start, end, parent, thread) in enumerate(record.unpacked()):
            if within_caps is not None and index not in within_caps:
                continue
            pacing.rest_if_due()
            self._pacer.wait_for_room(delivery)
            if delivery.abandoned:
                return
            if self._has_shut_down(senders):
                warn("provider: job spans are dropped, as the tracer provider has shut down")
                return
            own = record.annotations.get(index, _NO_ANNOTATIONS)
            name, outer = own.name or record.jobs[index].name, as_parent[parent]
            self._jobs.ids.next_span_id = job_span_id(record.span_context.span_id, index)
            attributes = {
                **of_jobs[index],
                **own.attributes,
                names.MODEL_NAME: record.model,
                names.THREAD_ID: record.threads[thread].id,
            }
            times = start + record.wall_offset_ns, end + record.wall_offset_ns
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
