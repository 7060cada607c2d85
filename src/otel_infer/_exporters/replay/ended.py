"""Hands processors job spans that have already ended, which costs far less than starting them."""

from typing import Any, Final

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.trace import SpanContext

from otel_infer._exporters.replay.shutdown import ShutdownWatch

# These only pass ended spans on. Any other, even a subclass, may act as a span starts.
_PASSIVE: Final = (BatchSpanProcessor, SimpleSpanProcessor, ShutdownWatch)


class EndedSpans:
    """Makes the spans that an SDK tracer would. Raises AttributeError for another kind."""

    def __init__(self, tracer: Any) -> None:
        self._processor, self._resource = tracer.span_processor, tracer.resource
        self._info, self._scope = tracer.instrumentation_info, tracer._instrumentation_scope
        limits = tracer._span_limits
        self._most_attributes = limits.max_span_attributes
        self._cuts_values = limits.max_span_attribute_length is not None

    def will_do(self) -> bool:
        """Ask for each run, since processors can be added at any time."""
        processors = getattr(self._processor, "_span_processors", (self._processor,))
        return not self._cuts_values and all(type(each) in _PASSIVE for each in processors)

    def hand_over(
        self,
        name: str,
        span_id: int,
        parent: SpanContext,
        attributes: dict[str, Any],
        start_unix_ns: int,
        end_unix_ns: int,
    ) -> SpanContext | None:
        """None for a span over the limits, which is the SDK's to cut."""
        if self._most_attributes is not None and len(attributes) > self._most_attributes:
            return None
        own = SpanContext(parent.trace_id, span_id, False, parent.trace_flags, parent.trace_state)
        span = ReadableSpan(
            name,
            own,
            parent,
            self._resource,
            attributes,
            instrumentation_info=self._info,
            start_time=start_unix_ns,
            end_time=end_unix_ns,
            instrumentation_scope=self._scope,
        )
        self._processor.on_end(span)
        return own
