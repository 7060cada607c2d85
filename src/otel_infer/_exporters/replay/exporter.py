"""Replays job spans through the application's own tracer provider."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Final

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.id_generator import IdGenerator

from otel_infer._delivery.caps import kept_entries
from otel_infer._delivery.exporter import Delivery, Exporter
from otel_infer._exporters.prepared import Prepared
from otel_infer._exporters.replay.ended import EndedSpans
from otel_infer._exporters.replay.pacing import Pacer
from otel_infer._exporters.replay.shutdown import watch
from otel_infer._model import attributes as names
from otel_infer._model.ids import job_span_id, new_trace_id
from otel_infer._model.jobs import span_attributes
from otel_infer._model.records import NO_PARENT, Annotations, Record
from otel_infer._util.log import warn
from otel_infer._version import __version__

_NO_ANNOTATIONS: Final = Annotations()


class _GivenIds(IdGenerator):
    next_span_id = 1

    def generate_span_id(self) -> int:
        return self.next_span_id

    def generate_trace_id(self) -> int:
        return new_trace_id()


class ReplayExporter(Exporter):
    """Here "exported" means handed over."""

    queue_spans = 30_000  # The SDK needs seconds for these. More would only be stale.

    def __init__(self, provider: trace.TracerProvider) -> None:
        self._provider = provider
        self._watch = watch(provider)
        self._ids = _GivenIds()
        self._attributes = Prepared(span_attributes)
        self._tracer: trace.Tracer | None = None
        self._ended: EndedSpans | None = None
        self._pacer = Pacer(provider)

    def span_count(self, record: Record) -> int:
        return record.job_spans

    def capped_count(self, record: Record) -> int:
        return record.capped_jobs

    def after_fork(self) -> None:
        self._tracer = None  # The provider's resource may have changed.

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        self._tracer = self._tracer or self._make_tracer()
        for record in records:
            self._replay(self._tracer, record, delivery)

    def _make_tracer(self) -> trace.Tracer:
        """A tracer that feeds the provider's processors, but takes our ids and samples nothing out.

        The provider's own would draw on the global `random`, and its sampler would leave orphans.
        """
        provider: Any = self._provider
        try:
            provider = TracerProvider(
                sampler=sampling.ALWAYS_ON,
                resource=provider.resource,
                shutdown_on_exit=False,
                active_span_processor=provider._active_span_processor,
                id_generator=self._ids,
                span_limits=getattr(provider, "_span_limits", None),
            )
        except AttributeError:
            warn(
                "%s does not expose its span processor, so job spans get ids of its making, and"
                " spans started inside a job will lack their parent",
                type(provider).__name__,
            )
        tracer: trace.Tracer = provider.get_tracer(names.SCOPE_NAME, __version__)
        if provider is not self._provider:
            with suppress(AttributeError):
                self._ended = EndedSpans(tracer)
        return tracer

    def _replay(self, tracer: trace.Tracer, record: Record, delivery: Delivery) -> None:
        ended = self._ended if self._ended is not None and self._ended.will_do() else None
        # For a span that a fallback's sampler left out, this holds its parent: no orphans.
        as_parent = {NO_PARENT: record.span_context}
        of_jobs, within_caps = self._attributes.of(record.jobs), kept_entries(record)
        for index, (start, end, parent, thread) in enumerate(record.unpacked()):
            if within_caps is not None and index not in within_caps:
                continue
            self._pacer.wait_for_room(delivery)
            if delivery.abandoned:
                return
            if self._watch.shut_down:
                warn("provider: job spans are dropped, as the tracer provider has shut down")
                return
            own = record.annotations.get(index, _NO_ANNOTATIONS)
            name, outer = own.name or record.jobs[index].name, as_parent[parent]
            span_id = self._ids.next_span_id = job_span_id(record.span_context.span_id, index)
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
                made = _start_and_end(tracer, name, context, attributes, own, times)
            as_parent[index] = made or outer
            if made is None:
                warn("provider: its sampler dropped job spans of a run that it had kept")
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
    span = tracer.start_span(
        name, context, attributes=attributes, links=own.links, start_time=times[0]
    )
    kept = span.is_recording() and span.get_span_context().trace_flags.sampled
    for event in own.events:
        span.add_event(event.name, event.attributes, event.time_unix_ns)
    if own.status is not None:
        span.set_status(own.status)
    span.end(times[1])
    return span.get_span_context() if kept else None
