"""Turns encoded requests into OTLP's JSON, or into JSON lines for a file."""

import base64
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, Final

import msgspec
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_infer._exporters.otlp.encoder import OtlpEncoder
from otel_infer._model.limits import NO_LIMITS
from otel_infer._model.records import Record

_IDS: Final = ("trace_id", "span_id", "parent_span_id")
_TIMES: Final = ("start_time_unix_nano", "end_time_unix_nano")
_MAX_CACHED_BYTES: Final = 1024


def _spell_ids_in_hex(holders: Iterable[dict[str, Any]]) -> None:
    """Protobuf's JSON has base64 ids, which receivers refuse."""
    for holder in holders:
        for key in holder.keys() & {"traceId", "spanId"}:
            holder[key] = base64.b64decode(holder[key]).hex()


def _constant_fields(encoded: bytes) -> bytes:
    """Convert the fields that are the same in every run, as the end of a span's JSON object."""
    fields = MessageToDict(Span.FromString(encoded), use_integers_for_enums=True)
    _spell_ids_in_hex(fields.get("links", ()))
    return b"," + msgspec.json.encode(fields)[1:] if fields else b"}"


# Protobuf's converter is in Python, and would hold the GIL for long.
_cached_constant_fields = lru_cache(maxsize=4096)(_constant_fields)


def _span_as_json(span: Span) -> msgspec.Raw:
    varying = {"traceId": span.trace_id.hex(), "spanId": span.span_id.hex()}
    if span.parent_span_id:
        varying["parentSpanId"] = span.parent_span_id.hex()
    varying["startTimeUnixNano"] = str(span.start_time_unix_nano)
    varying["endTimeUnixNano"] = str(span.end_time_unix_nano)
    for name in _IDS + _TIMES:
        span.ClearField(name)
    rest = span.SerializeToString()
    convert = _cached_constant_fields if len(rest) <= _MAX_CACHED_BYTES else _constant_fields
    return msgspec.Raw(msgspec.json.encode(varying)[:-1] + convert(rest))


def as_json(body: bytes) -> bytes:
    """Convert a request that is empty, or has one resource and one scope as all of ours do."""
    if not body:
        return b"{}"
    request = ExportTraceServiceRequest.FromString(body)
    scope = request.resource_spans[0].scope_spans[0]
    spans = [_span_as_json(span) for span in scope.spans]
    scope.ClearField("spans")
    message: dict[str, Any] = MessageToDict(request)
    message["resourceSpans"][0]["scopeSpans"][0]["spans"] = spans
    return msgspec.json.encode(message)


def metrics_as_json(body: bytes) -> bytes:
    request = ExportMetricsServiceRequest.FromString(body)
    message = MessageToDict(request, use_integers_for_enums=True)
    for metric in message["resourceMetrics"][0]["scopeMetrics"][0]["metrics"]:
        points = metric.get("sum") or metric.get("histogram") or metric["gauge"]
        for point in points.get("dataPoints", ()):
            _spell_ids_in_hex(point.get("exemplars", ()))
    return msgspec.json.encode(message)


def json_lines(records: Iterable[Record]) -> Iterator[bytes]:
    for request in OtlpEncoder(limits=NO_LIMITS).requests(records):
        yield as_json(bytes(request.body)) + b"\n"
