"""Imports OTLP JSON: one request, one a line, or an array of them.

It does not use protobuf's json_format, which reads OTLP's hex ids as base64 without complaint, and
takes four times as long to make the messages as this module takes to make the spans.
"""

import base64
import functools
import re
from contextlib import suppress
from typing import Any, Final

from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import Link, TraceState

from otel_infer._model.records import Annotations, SpanEvent
from otel_infer._tools.importers.spans import (
    Span,
    SpanList,
    sampled_context,
    span_kind,
    span_node,
    span_status,
)
from otel_infer._tools.importers.values import limit_depth, parse_hex_id, parse_int, parse_uint

# Tempo's API says "batches".
KEYS: Final = ("resourceSpans", "resource_spans", "batches")
AROUND_A_SPAN: Final = b"{[{["  # the brackets that are open, from a resource's element down


def is_array_of_requests(head: bytes) -> bool:
    """Recognise what `jq --slurp` makes of JSON lines."""
    first_key = re.match(rb'\[\s*\{\s*"(\w+)"', head)
    return first_key is not None and first_key[1].decode() in KEYS


@functools.cache
def _snake_case(name: str) -> str:
    return "".join(f"_{c.lower()}" if c.isupper() else c for c in name)


def _get(message: dict[str, Any], name: str, default: Any = None) -> Any:
    """Get a field by its lowerCamelCase name, or by its original one, which protobuf allows."""
    value = message.get(name)
    if value is None:
        value = message.get(_snake_case(name))
    return default if value is None else value


def _parse_id(text: str, size: int) -> int:
    """Parse an id in hex, as OTLP says, or in base64, as protobuf's JSON and Tempo have it."""
    # The base64 of either size ends in padding.
    if isinstance(text, str) and text.endswith("="):
        with suppress(ValueError):
            if len(raw := base64.b64decode(text, validate=True)) == size:
                return int.from_bytes(raw)
    return parse_hex_id(text, size)


def _value(value: dict[str, Any]) -> Any:
    for field, content in value.items():
        if content is None:
            continue
        match field.replace("_v", "V").removesuffix("Value"):
            case "string":
                return str(content)
            case "int":
                return parse_int(content, "an intValue")
            case "double":
                return float(content)
            case "bool":
                return content in (True, "true")
            case "bytes":
                return base64.b64decode(content)
            case "array":
                return tuple(map(_value, _get(content, "values", ())))
            case "kvlist":
                return _attributes(_get(content, "values", ()))
    return None


def _attributes(pairs: Any) -> dict[str, Any]:
    return {str(pair["key"]): limit_depth(_value(_get(pair, "value", {}))) for pair in pairs or ()}


def _time(message: dict[str, Any], name: str) -> int:
    return parse_uint(_get(message, name, 0), name)


def _uint32(message: dict[str, Any], name: str) -> int:
    return parse_int(_get(message, name, 0), name) % 2**32


def _link(link: Any) -> Link:
    ids = _parse_id(_get(link, "traceId", ""), 16), _parse_id(_get(link, "spanId", ""), 8)
    state = TraceState.from_header([str(_get(link, "traceState", ""))])
    return Link(sampled_context(*ids, state=state), _attributes(link.get("attributes")))


def _event(event: Any) -> SpanEvent:
    name, time = str(_get(event, "name", "")), _time(event, "timeUnixNano")
    return SpanEvent(name, time, _attributes(event.get("attributes")))


def _annotations(span: dict[str, Any]) -> Annotations:
    status = _get(span, "status", {})
    return Annotations(
        _attributes(span.get("attributes")),
        span_status(_get(status, "code", 0), _get(status, "message", "")),
        tuple(map(_event, _get(span, "events", ()))),
        tuple(map(_link, _get(span, "links", ()))),
        dropped_attributes=_uint32(span, "droppedAttributesCount"),
        dropped_events=_uint32(span, "droppedEventsCount"),
        dropped_links=_uint32(span, "droppedLinksCount"),
        kind=span_kind(_get(span, "kind", 1)),
    )


def _span(span: dict[str, Any], resource: Resource) -> Span:
    start, end = _time(span, "startTimeUnixNano"), _time(span, "endTimeUnixNano")
    return Span(
        span_node(_get(span, "name", ""), start, end, _annotations(span), "startTimeUnixNano"),
        _parse_id(_get(span, "traceId", ""), 16),
        _parse_id(_get(span, "spanId", ""), 8),
        _parse_id(_get(span, "parentSpanId", ""), 8),
        resource,
        _uint32(span, "flags"),
        str(_get(span, "traceState", "")),
    )


def add(batch: list[dict[str, Any]], spans: SpanList) -> None:
    """Add the spans of some resources to `spans`."""
    for resource_spans in batch:
        attributes = _attributes(_get(resource_spans, "resource", {}).get("attributes"))
        resource = spans.resource(attributes)
        for key in ("scopeSpans", "instrumentationLibrarySpans"):
            for scope in _get(resource_spans, key, ()):
                for span in _get(scope, "spans", ()):
                    spans.add(_span(span, resource))
