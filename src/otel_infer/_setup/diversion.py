"""Takes the place of a provider's stock processors for our spans, which its others still see.

The SDK encodes a batch in one go and holds the GIL for it, so a run's ten attributes would slow the
requests meanwhile. Our workers encode in short slices.
"""

from collections.abc import Mapping
from typing import Any, Final

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, SynchronousMultiSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_infer._delivery.channel import Channel
from otel_infer._delivery.worker import Deliverable, Worker
from otel_infer._model import attributes as names
from otel_infer._model.records import Record, annotations_of_span
from otel_infer._util import otel_compat
from otel_infer._util.text import encodable
from otel_infer._util.threads import current_thread
from otel_infer._version import __version__

_SCOPE: Final = InstrumentationScope(names.SCOPE_NAME, __version__)


class _StandIn(SpanProcessor):
    """Sends spans through a channel, and leaves any that a record cannot hold to the processor."""

    def __init__(
        self, provider: Any, replaced: SpanProcessor, channel: Channel, worker: Worker
    ) -> None:
        self._provider, self._replaced = provider, replaced
        self._channel, self._worker = channel, worker

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and span.context.trace_flags.sampled:
            self._worker.put(_EndedSpan(span, self))

    def send(self, span: Any) -> None:
        # A resource of its own would make each span a request.
        is_plain = (
            span.resource is self._provider.resource
            and span.instrumentation_scope is not None
            and span.instrumentation_scope == _SCOPE
            and span.kind is trace.SpanKind.INTERNAL
            and not span.events
        )
        if is_plain and not self._channel.abandoned and (annotations := annotations_of_span(span)):
            ids, times = (span.context, span.parent), (span.start_time, span.end_time, 0)
            described = encodable(str(span.name)), "", *ids, span.resource, current_thread()
            self._channel.put(Record(*described, *times, annotations))
        else:
            self._replaced.on_end(span)


class _EndedSpan(Deliverable):
    def __init__(self, span: ReadableSpan, stand_in: _StandIn) -> None:
        self._span, self._stand_in = span, stand_in

    def _deliver(self, *others: Any) -> None:
        self._stand_in.send(self._span)


class Diversion:
    """Has spans end in a provider's processors, with a channel in place of each stock one."""

    def __init__(
        self, provider: object, holder: object, channels: Mapping[int, Channel], worker: Worker
    ) -> None:
        """`holder` has the processors. `channels` is keyed by the ids of those to replace."""
        self._holder = holder
        self._substitute = SynchronousMultiSpanProcessor()  # type: ignore[no-untyped-call]
        # The stock ones go last, since one that was added after them may yet redact the span.
        for processor in sorted(otel_compat.processors_in(holder), key=lambda p: id(p) in channels):
            if (channel := channels.get(id(processor))) is not None:
                processor = _StandIn(provider, processor, channel, worker)
            self._substitute.add_span_processor(processor)

    def __call__(self, span: trace.Span) -> None:
        otel_compat.replace_processor(span, self._holder, self._substitute)
