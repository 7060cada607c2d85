"""Imports Jaeger's JSON, as its query API and its "Download" button give it."""

import base64
import re
from contextlib import suppress
from typing import Any, Final

from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import Link, Status, StatusCode

from otel_infer._model import attributes as names
from otel_infer._model.records import Annotations, SpanEvent
from otel_infer._tools.importers.spans import Span, SpanList, sampled_context, span_kind, span_node
from otel_infer._tools.importers.values import (
    limit_depth,
    parse_hex_id,
    parse_int,
    parse_time,
    parse_uint,
)

# Of the instrumentation scope, which no importer keeps, and of Jaeger's own making.
_NOT_ATTRIBUTES: Final = (
    "otel.scope.name",
    "otel.scope.version",
    "otel.library.name",
    "otel.library.version",
    "internal.span.format",
)
_TRACES: Final = re.compile(
    rb'\[\s*\{\s*"(?:traceID|spans|processes|warnings)"\s*:(?=.*"(?:spanID|serviceName)")',
    re.DOTALL,
)


def is_array_of_traces(head: bytes) -> bool:
    return _TRACES.match(head) is not None


def is_array_of_responses(head: bytes) -> bool:
    """Recognise what `jq --slurp` makes of several downloads."""
    start = re.match(rb'\[\s*\{\s*"data"\s*:\s*', head)
    return start is not None and is_array_of_traces(head[start.end() :])


def is_trace(message: dict[str, Any]) -> bool:
    return "traceID" in message and isinstance(message.get("spans"), list)


def error_messages(response: dict[str, Any]) -> list[str]:
    """Return the errors in a response, such as that a trace was not found."""
    errors = response.get("errors")
    return [
        str(error["msg"])[:200]
        for error in (errors if isinstance(errors, list) else ())
        if isinstance(error, dict) and "msg" in error
    ]


def _value(tag: dict[str, Any]) -> Any:
    value = tag.get("value")
    match tag.get("type"):
        case "int64":  # which is text past 2**53
            return parse_int(value, str(tag["key"]))
        case "float64":
            return float(tag["value"])
        case "bool":
            return value in (True, "true")
        case "binary":
            return base64.b64decode(value or "")
    return limit_depth(value)


def _tags(tags: Any) -> dict[str, Any]:
    return {str(tag["key"]): _value(tag) for tag in tags or ()}


def _time(message: dict[str, Any], name: str) -> int:
    return parse_uint(parse_time(message.get(name), name), name)


def _event(log: dict[str, Any]) -> SpanEvent:
    fields = _tags(log.get("fields"))
    return SpanEvent(str(fields.pop("event", "")), _time(log, "timestamp"), fields)


def _annotations(span: dict[str, Any]) -> Annotations:
    """Take back out of a span's tags what OTLP has fields for."""
    annotations = Annotations(_tags(span.get("tags")))
    annotations.events = tuple(map(_event, span.get("logs") or ()))
    pop = annotations.attributes.pop
    for key in _NOT_ATTRIBUTES:
        pop(key, None)
    code, message = pop("otel.status_code", None), pop("otel.status_description", "")
    has_error_tag = annotations.attributes.get("error") in (True, "true") and pop("error")
    if has_error_tag or code == "ERROR":
        annotations.status = Status(StatusCode.ERROR, str(message))
    elif code == "OK":
        annotations.status = Status(StatusCode.OK)
    # OpenTracing lets a kind be any word, which then stays an attribute.
    with suppress(ValueError, KeyError):
        annotations.kind = span_kind(annotations.attributes["span.kind"])
        pop("span.kind")
    return annotations


def _span(span: dict[str, Any], resource: Resource) -> Span:
    annotations, start = _annotations(span), _time(span, "startTime")
    trace_id = parse_hex_id(span["traceID"], 16)
    parent_id = parse_hex_id(span.get("parentSpanID") or "", 8)
    links = []
    for reference in span.get("references") or ():
        ids = parse_hex_id(reference["traceID"], 16), parse_hex_id(reference["spanID"], 8)
        if reference["refType"] == "CHILD_OF" and ids[0] == trace_id and parent_id in (0, ids[1]):
            parent_id = ids[1]
        else:
            links.append(Link(sampled_context(*ids)))
    annotations.links = tuple(links)
    state = str(annotations.attributes.pop("w3c.tracestate", ""))
    name, end = span["operationName"], start + _time(span, "duration")
    node = span_node(name, start, end, annotations, "startTime")
    return Span(node, trace_id, parse_hex_id(span["spanID"], 8), parent_id, resource, state=state)


def add(trace: dict[str, Any], spans: SpanList) -> None:
    """Add the spans of one trace to `spans`."""

    def resource(process: dict[str, Any]) -> Resource:
        service = {names.SERVICE_NAME: str(process["serviceName"])}
        return spans.resource(service | _tags(process.get("tags")))

    resources = {key: resource(value) for key, value in (trace.get("processes") or {}).items()}
    for span in trace["spans"] or ():
        inline = span.get("process")
        spans.add(_span(span, resource(inline) if inline else resources[span["processID"]]))
