"""OTLP JSON: one request, one a line, or an array of them.

Not through protobuf's json_format, which reads OTLP's hex ids as base64 without complaint, and
takes four times as long to make the messages as this module takes to make the spans.
"""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Final

import msgspec
from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import Link, Status, StatusCode, TraceState

from otel_infer._model.records import Annotations, SpanEvent
from otel_infer._tools.importers.span_list import SpanList, enum, hex_id, node, span_kind
from otel_infer._tools.importers.spans import Span, context
from otel_infer._tools.importers.tree import natural_number, shallow, whole_number

# Tempo's API says "batches".
KEYS: Final = ("resourceSpans", "resource_spans", "batches")
AROUND_A_SPAN: Final = b"{[{["
decode: Final = msgspec.json.Decoder(list[dict[str, Any]]).decode


def is_array_of_requests(head: bytes) -> bool:
    """As `jq --slurp` makes of JSON lines."""
    first_key = re.match(rb'\[\s*\{\s*"(\w+)"', head)
    return first_key is not None and first_key[1].decode() in KEYS


def _get(message: dict[str, Any], name: str, default: Any = None) -> Any:
    """Protobuf's JSON allows a field's original name beside its lowerCamelCase one."""
    value = message.get(name)
    if value is None:
        value = message.get("".join(f"_{c.lower()}" if c.isupper() else c for c in name))
    return default if value is None else value


def _id(text: str, size: int) -> int:
    """Hex, as OTLP says, or base64, as protobuf's own JSON and Tempo's API have it."""
    # The base64 of either size ends in padding.
    if isinstance(text, str) and text.endswith("="):
        with suppress(ValueError):
            if len(raw := base64.b64decode(text, validate=True)) == size:
                return int.from_bytes(raw)
    return hex_id(text, size)


def _value(value: dict[str, Any]) -> Any:
    for kind, content in value.items():
        if content is None:
            continue
        match kind.replace("_v", "V").removesuffix("Value"):
            case "string":
                return str(content)
            case "int":
                return whole_number(content, "an intValue")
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
    return {str(pair["key"]): shallow(_value(_get(pair, "value", {}))) for pair in pairs or ()}


def _time(message: dict[str, Any], name: str) -> int:
    return natural_number(_get(message, name, 0), name)


def _uint32(message: dict[str, Any], name: str) -> int:
    return whole_number(_get(message, name, 0), name) % 2**32


def _link(link: Any) -> Link:
    trace_id, span_id = _id(_get(link, "traceId", ""), 16), _id(_get(link, "spanId", ""), 8)
    state = TraceState.from_header([str(_get(link, "traceState", ""))])
    return Link(context(trace_id, span_id, state=state), _attributes(link.get("attributes")))


def _annotations(span: dict[str, Any]) -> Annotations:
    status = _get(span, "status", {})
    code = StatusCode(enum(_get(status, "code", 0), ("UNSET", "OK", "ERROR")))
    message = str(_get(status, "message", "")) if code is StatusCode.ERROR else None
    return Annotations(
        _attributes(span.get("attributes")),
        None if code is StatusCode.UNSET else Status(code, message),
        tuple(
            SpanEvent(
                str(_get(e, "name", "")), _time(e, "timeUnixNano"), _attributes(e.get("attributes"))
            )
            for e in _get(span, "events", ())
        ),
        tuple(map(_link, _get(span, "links", ()))),
        dropped_attributes=_uint32(span, "droppedAttributesCount"),
        dropped_events=_uint32(span, "droppedEventsCount"),
        dropped_links=_uint32(span, "droppedLinksCount"),
        kind=span_kind(_get(span, "kind", 1)),
    )


def _span(span: dict[str, Any], resource: Resource) -> Span:
    start, end = _time(span, "startTimeUnixNano"), _time(span, "endTimeUnixNano")
    return Span(
        node(_get(span, "name", ""), start, end, _annotations(span), "startTimeUnixNano"),
        _id(_get(span, "traceId", ""), 16),
        _id(_get(span, "spanId", ""), 8),
        _id(_get(span, "parentSpanId", ""), 8),
        resource,
        _uint32(span, "flags"),
        str(_get(span, "traceState", "")),
    )


def add(batch: list[dict[str, Any]], found: SpanList) -> None:
    """Raises ValueError, TypeError, KeyError or AttributeError for what is not OTLP."""
    for resource_spans in batch:
        attributes = _attributes(_get(resource_spans, "resource", {}).get("attributes"))
        resource = found.resource(attributes)
        for span in _spans_in(resource_spans):
            found.add(_span(span, resource))


def _spans_in(resource_spans: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for name in ("scopeSpans", "instrumentationLibrarySpans"):
        for scope in _get(resource_spans, name, ()):
            yield from _get(scope, "spans", ())
