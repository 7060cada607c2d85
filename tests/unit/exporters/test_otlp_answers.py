"""An answer over HTTP is read as its own Content-Type says, whatever the request's was."""

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

import otel_infer as oi
from support.inference import infer

PROTOBUF, JSON, TEXT = "application/x-protobuf", "application/json", "text/plain"
PARTIAL_IN_JSON = b'{"partialSuccess": {"rejectedSpans": "1", "errorMessage": "too old"}}'
PARTIAL_IN_PROTOBUF = ExportTraceServiceResponse(
    partial_success={"rejected_spans": 1, "error_message": "too old"}
).SerializeToString()
REFUSAL_IN_JSON = b'{"code": 3, "message": "no tenant"}'
REFUSAL_IN_PROTOBUF = Status(message="no tenant").SerializeToString()


@pytest.fixture(params=["http/protobuf", "http/json"])
def answered(request, http, configure):
    """Send two spans, have the receiver answer as it is told, and return the counts."""

    def send(content_type, body, status=200):
        def reply(handler):
            handler.send_response(status)
            if content_type is not None:
                handler.send_header("Content-Type", content_type)
            handler.send_header("Content-Length", str(len(body)))
            handler.end_headers()
            handler.wfile.write(body)

        http.script.append(reply)
        telemetry = configure(otlp_endpoint=http.endpoint, otlp_protocol=request.param)
        infer(telemetry)
        is_whole = telemetry.flush()
        stats = telemetry.stats()["otlp"]
        assert is_whole == (not stats.dropped)
        return stats

    return send


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        (PROTOBUF, b""),
        (JSON, b""),
        (None, b""),
        (JSON, b"{}"),
        (JSON, b'\n{"partialSuccess": {}, "took": 3}'),
        (JSON, b'{"partialSuccess": true}'),
        (JSON, b"null"),
        (JSON, b'["ok"]'),
        (TEXT, b"OK\n"),
        (TEXT, b"{}\n"),
        (TEXT, b'{"partialSuccess": {"rejectedSpans": "0"}}'),
        (TEXT, b'"OK"'),
        ("text/html", b"[]"),
        (TEXT, b'{"status": "ok"}\n'),
        (None, ExportTraceServiceResponse(partial_success={}).SerializeToString()),
        ("text/html; charset=utf-8", b"OK"),
        (PROTOBUF, b"OK\n"),
    ],
)
def test_a_success(answered, caplog, content_type, body):
    assert answered(content_type, body) == oi.Stats(exported=2)
    assert not caplog.text


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        (PROTOBUF, PARTIAL_IN_PROTOBUF),
        ("application/protobuf", PARTIAL_IN_PROTOBUF),
        (JSON, PARTIAL_IN_JSON),
        ("Application/JSON; charset=utf-8", PARTIAL_IN_JSON),
        (JSON, b'{"partial_success": {"rejected_spans": 1, "error_message": "too old"}}'),
    ],
)
def test_a_partial_success(answered, caplog, content_type, body):
    assert answered(content_type, body) == oi.Stats(exported=1, dropped=1)
    assert caplog.text.count("rejected 1 spans (too old)") == 1


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        (PROTOBUF, PARTIAL_IN_JSON),
        (JSON, PARTIAL_IN_PROTOBUF),
        (TEXT, PARTIAL_IN_JSON),
        (None, PARTIAL_IN_PROTOBUF),
        ("text/html", b"<!doctype html><title>Jaeger UI</title>"),
        pytest.param(JSON, b"[" * 60_000, id="nested too deeply"),
    ],
)
def test_a_body_that_is_not_what_it_is_called_is_not_guessed_at(
    answered, caplog, content_type, body
):
    assert answered(content_type, body) == oi.Stats(dropped=2)
    assert "the answer is not OTLP" in caplog.text


@pytest.mark.parametrize(
    ("content_type", "body", "reason"),
    [
        (PROTOBUF, REFUSAL_IN_PROTOBUF, "(HTTP 400: no tenant)"),
        (JSON, REFUSAL_IN_JSON, "(HTTP 400: no tenant)"),
        ("application/problem+json", REFUSAL_IN_JSON, "(HTTP 400: no tenant)"),
        (PROTOBUF, REFUSAL_IN_JSON, "(HTTP 400)"),
        (TEXT, REFUSAL_IN_PROTOBUF, "(HTTP 400)"),
    ],
)
def test_a_refusal_is_quoted_if_it_can_be_read(answered, caplog, content_type, body, reason):
    assert answered(content_type, body, status=400) == oi.Stats(dropped=2)
    assert reason in caplog.text
