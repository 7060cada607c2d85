"""Takes the place of a provider's stock processors for our spans, which its others still see.

The SDK encodes a batch in one go and holds the GIL for it, so a run's ten attributes would slow the
requests meanwhile. Our workers encode in short slices.
"""

from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, SynchronousMultiSpanProcessor

from otel_infer._delivery.channel import Channel
from otel_infer._delivery.worker import Deliverable, Worker
from otel_infer._model import attributes as names
from otel_infer._model.records import Record, annotations_of_span
from otel_infer._util import otel_compat
from otel_infer._util.text import encodable
from otel_infer._util.threads import current_thread


class _EndedSpan(Deliverable):
    """A span that is read only on the worker, since a later processor may yet redact it."""

    def __init__(self, span: ReadableSpan, replaced: SpanProcessor, channel: Channel) -> None:
        self._span: Any = span
        self._replaced, self._channel = replaced, channel

    def _deliver(self, *others: Any) -> None:
        span, annotations = self._span, annotations_of_span(self._span)
        is_as_made = (
            span.kind is trace.SpanKind.INTERNAL
            and span.instrumentation_scope.name == names.SCOPE_NAME
            and not span.events
        )
        if annotations is None or not is_as_made or self._channel.abandoned:
            self._replaced.on_end(span)
            return
        ids, times = (span.context, span.parent), (span.start_time, span.end_time, 0)
        name = encodable(str(span.name))
        self._channel.put(
            Record(name, "", *ids, span.resource, current_thread(), *times, annotations)
        )


class _StandIn(SpanProcessor):
    def __init__(self, replaced: SpanProcessor, channel: Channel, worker: Worker) -> None:
        self._replaced, self._channel, self._worker = replaced, channel, worker

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and span.context.trace_flags.sampled:
            self._worker.put(_EndedSpan(span, self._replaced, self._channel))


class Diversion:
    """Has spans end in a provider's processors, with a channel in place of each stock one."""

    def __init__(self, holder: object, channels: Mapping[int, Channel], worker: Worker) -> None:
        """`channels` is keyed by the ids of the processors that they replace."""
        self._holder = holder
        self._substitute = SynchronousMultiSpanProcessor()  # type: ignore[no-untyped-call]
        for processor in otel_compat.processors_in(holder):
            if (channel := channels.get(id(processor))) is not None:
                processor = _StandIn(processor, channel, worker)
            self._substitute.add_span_processor(processor)

    def __call__(self, span: trace.Span) -> None:
        otel_compat.replace_processor(span, self._holder, self._substitute)
