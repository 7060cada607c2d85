"""Jaeger's JSON, as its query API and its "Download" button give it."""

import base64
import re
from contextlib import suppress
from typing import Any, Final

import msgspec
from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import Link, Status, StatusCode

from otel_infer._model import attributes as names
from otel_infer._model.records import Annotations, SpanEvent
from otel_infer._tools.importers.chrome import nanoseconds
from otel_infer._tools.importers.span_list import SpanList, hex_id, node, span_kind
from otel_infer._tools.importers.spans import Span, context
from otel_infer._tools.importers.tree import natural_number, shallow, whole_number

# Jaeger has no arrays, and turns them into JSON text. Other such text may always have been text.
_ARRAYS: Final = (names.OPERATION_TYPES, names.OPERATION_SIZES, names.JOBS_SKIPPED)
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
decode: Final = msgspec.json.Decoder(list[dict[str, Any]]).decode


def is_array_of_traces(head: bytes) -> bool:
    return _TRACES.match(head) is not None


def is_array_of_responses(head: bytes) -> bool:
    """As `jq --slurp` makes of several downloads."""
    start = re.match(rb'\[\s*\{\s*"data"\s*:\s*', head)
    return start is not None and is_array_of_traces(head[start.end() :])


def is_trace(message: dict[str, Any]) -> bool:
    return "traceID" in message and isinstance(message.get("spans"), list)


def complaints(response: dict[str, Any]) -> list[str]:
    """Such as that a trace was not found."""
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
            return whole_number(value, str(tag["key"]))
        case "float64":
            return float(tag["value"])
        case "bool":
            return value in (True, "true")
        case "binary":
            return base64.b64decode(value or "")
    if tag["key"] in _ARRAYS and isinstance(value, str) and value.count("[") < 100:
        with suppress(ValueError):
            value = msgspec.json.decode(value)
    return shallow(value)


def _tags(tags: Any) -> dict[str, Any]:
    return {str(tag["key"]): _value(tag) for tag in tags or ()}


def _time(message: dict[str, Any], name: str) -> int:
    return natural_number(nanoseconds(message.get(name), name), name)


def _event(log: dict[str, Any]) -> SpanEvent:
    fields = _tags(log.get("fields"))
    return SpanEvent(str(fields.pop("event", "")), _time(log, "timestamp"), fields)


def _annotations(span: dict[str, Any]) -> Annotations:
    """Takes back out of the tags what OTLP has fields for."""
    own = Annotations(_tags(span.get("tags")), events=tuple(map(_event, span.get("logs") or ())))
    take = own.attributes.pop
    for key in _NOT_ATTRIBUTES:
        take(key, None)
    code, message = take("otel.status_code", None), take("otel.status_description", "")
    marked = own.attributes.get("error") in (True, "true") and take("error")
    if marked or code == "ERROR":
        own.status = Status(StatusCode.ERROR, str(message))
    elif code == "OK":
        own.status = Status(StatusCode.OK)
    # OpenTracing lets a kind be any word, which then stays an attribute.
    with suppress(ValueError, KeyError):
        own.kind = span_kind(own.attributes["span.kind"])
        take("span.kind")
    return own


def _span(span: dict[str, Any], resource: Resource) -> Span:
    own, start = _annotations(span), _time(span, "startTime")
    trace_id, parent_id = hex_id(span["traceID"], 16), hex_id(span.get("parentSpanID") or "", 8)
    links = []
    for reference in span.get("references") or ():
        ids = hex_id(reference["traceID"], 16), hex_id(reference["spanID"], 8)
        if reference["refType"] == "CHILD_OF" and ids[0] == trace_id and parent_id in (0, ids[1]):
            parent_id = ids[1]
        else:
            links.append(Link(context(*ids)))
    own.links = tuple(links)
    state = str(own.attributes.pop("w3c.tracestate", ""))
    timed = node(span["operationName"], start, start + _time(span, "duration"), own, "startTime")
    return Span(timed, trace_id, hex_id(span["spanID"], 8), parent_id, resource, state=state)


def add(trace: dict[str, Any], found: SpanList) -> None:
    """Raises ValueError, TypeError, KeyError or AttributeError for what is not Jaeger's."""

    def resource(process: dict[str, Any]) -> Resource:
        service = {names.SERVICE_NAME: str(process["serviceName"])}
        return found.resource(service | _tags(process.get("tags")))

    resources = {key: resource(one) for key, one in (trace.get("processes") or {}).items()}
    for span in trace["spans"] or ():
        own_process = span.get("process")
        found.add(
            _span(span, resource(own_process) if own_process else resources[span["processID"]])
        )
