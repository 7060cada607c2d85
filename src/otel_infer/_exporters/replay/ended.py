"""Hands processors job spans that have already ended, which costs far less than starting them."""

from types import MethodType
from typing import Any

from opentelemetry.sdk.trace import (
    ConcurrentMultiSpanProcessor,
    ReadableSpan,
    SynchronousMultiSpanProcessor,
    Tracer,
)
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.trace import SpanContext


def _is_unpatched(thing: object, *methods: str) -> bool:
    """On itself, as Traceloop patches, or on its class. A wrapper can copy all but the globals."""
    for name in methods:
        method = getattr(thing, name, None)
        function = method.__func__ if type(method) is MethodType else None
        if (
            not getattr(function, "__globals__", {})
            .get("__name__", "")
            .startswith("opentelemetry.")
        ):
            return False
    return True


def _is_stock(processor: Any) -> bool:
    """Any other, even a subclass, may act as a span starts, or redact through private fields."""
    kind = type(processor)
    if not _is_unpatched(processor, "on_start", "_on_ending", "on_end"):
        return False
    if kind in (SynchronousMultiSpanProcessor, ConcurrentMultiSpanProcessor):
        return all(map(_is_stock, getattr(processor, "_span_processors", [None])))
    if kind in (BatchSpanProcessor, SimpleSpanProcessor):
        exporter = getattr(processor, "span_exporter", None)
        is_official = type(exporter).__module__.startswith("opentelemetry.")
        return is_official and _is_unpatched(exporter, "export")
    return False


class EndedSpans:
    """Makes the spans that an SDK tracer would. Raises AttributeError for another kind."""

    def __init__(self, tracer: Any) -> None:
        self._processor, self._resource = tracer.span_processor, tracer.resource
        self._info, self._scope = tracer.instrumentation_info, tracer._instrumentation_scope
        limits = tracer._span_limits
        self._most_attributes = limits.max_span_attributes
        self._is_plain = type(tracer) is Tracer and limits.max_span_attribute_length is None

    def will_do(self) -> bool:
        return self._is_plain and _is_stock(self._processor)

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
