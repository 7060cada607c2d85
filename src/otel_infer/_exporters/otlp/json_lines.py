"""OTLP as JSON lines, which Jaeger opens and the Collector reads."""

import base64
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_infer._exporters.otlp.encoder import OtlpEncoder
from otel_infer._model.limits import NO_LIMITS
from otel_infer._model.records import Record


def _ids_to_hex(message: dict[str, Any]) -> None:
    """Protobuf's JSON has base64 ids, which receivers refuse."""
    for key in ("traceId", "spanId", "parentSpanId"):
        if key in message:
            message[key] = base64.b64decode(message[key]).hex()
    for key in ("resourceSpans", "scopeSpans", "spans", "links"):
        for inner in message.get(key, ()):
            _ids_to_hex(inner)


def json_lines(records: Iterable[Record]) -> Iterator[bytes]:
    for request in OtlpEncoder(limits=NO_LIMITS).requests(records):
        parsed = ExportTraceServiceRequest.FromString(request.body)
        message = MessageToDict(parsed, use_integers_for_enums=True)
        _ids_to_hex(message)
        yield msgspec.json.encode(message) + b"\n"
