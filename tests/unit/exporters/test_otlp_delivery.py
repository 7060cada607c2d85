"""What becomes of spans when a receiver accepts, refuses, throttles or stalls."""

import threading
import time
from email.utils import formatdate
from functools import partial

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import otel_infer as oi
from otel_infer._delivery.channel import Channel
from support.inference import infer
from support.receivers import GrpcReceiver, HttpReceiver, free_port
from support.spans import named, tree


def refuse(receiver, status, code):
    if receiver.protocol == "grpc":
        receiver.script.append(lambda call: call.abort(code, "no"))
    else:
        receiver.script.append(lambda request: request.reply(status))


def answer(receiver, body):
    is_grpc = receiver.protocol == "grpc"
    receiver.script.append(lambda request: body if is_grpc else request.reply(200, body))


def test_spans_and_headers_arrive(configure, receiver):
    telemetry = configure(**receiver.settings, otlp_headers={"X-Key": "open sesame"})
    infer(telemetry, 2)
    assert telemetry.flush()
    assert tree(receiver.spans) == ["infer m", "  a", "  a"]
    assert receiver.headers[0]["x-key"] == "open sesame"
    assert telemetry.stats()["otlp"] == oi.Stats(exported=3)


def test_a_passing_refusal_is_retried(configure, receiver):
    refuse(receiver, 503, grpc.StatusCode.UNAVAILABLE)
    refuse(receiver, 429, grpc.StatusCode.ABORTED)
    telemetry = configure(**receiver.settings)
    infer(telemetry)
    assert telemetry.flush()
    assert receiver.attempts == 3
    assert len(receiver.spans) == 2


def test_requests_share_a_connection_and_return_a_load_balancers_cookie(configure, http):
    ports = set()

    def answer(request, **headers):
        ports.add(request.client_address[1])
        request.reply(200, headers=headers)

    cookies = "server=2", "server=2; Max-Age=0"
    http.script += [*(partial(answer, **{"Set-Cookie": one}) for one in cookies), answer]
    telemetry = configure(**http.settings)
    for _ in range(3):
        infer(telemetry)
        assert telemetry.flush()
    assert [headers.get("cookie") for headers in http.headers] == [None, "server=2", None]
    assert len(ports) == 1


def test_shutdown_closes_the_connection(configure, http):
    closed = threading.Event()

    def answer_and_wait(request):
        request.reply(200)
        if not request.rfile.read(1):
            closed.set()

    http.script.append(answer_and_wait)
    telemetry = configure(**http.settings)
    infer(telemetry)
    assert telemetry.flush()
    telemetry.shutdown()
    assert closed.wait(20)


def test_a_final_refusal_is_counted_and_reported_by_one_flush(configure, receiver, caplog):
    refuse(receiver, 400, grpc.StatusCode.INVALID_ARGUMENT)
    telemetry = configure(**receiver.settings)
    infer(telemetry)
    assert not telemetry.flush()
    infer(telemetry)
    assert telemetry.flush()
    assert telemetry.stats()["otlp"] == oi.Stats(exported=2, dropped=2)
    assert "refused 2 spans" in caplog.text


def test_a_partial_success_is_counted_and_never_retried(configure, receiver, caplog):
    partial = {"rejected_spans": 2, "error_message": "too old"}
    answer(receiver, ExportTraceServiceResponse(partial_success=partial).SerializeToString())
    telemetry = configure(**receiver.settings)
    infer(telemetry, 4)
    assert not telemetry.flush()
    assert telemetry.stats()["otlp"] == oi.Stats(exported=3, dropped=2)
    assert receiver.attempts == 1
    assert "too old" in caplog.text


def test_a_web_page_is_not_taken_for_success(configure, receiver):
    answer(receiver, b"<!doctype html><title>Jaeger UI</title>")
    telemetry = configure(**receiver.settings)
    infer(telemetry)
    assert not telemetry.flush()
    assert telemetry.stats()["otlp"] == oi.Stats(dropped=2)


@pytest.mark.parametrize("kind", [HttpReceiver, GrpcReceiver])
def test_a_receiver_that_starts_late_gets_everything(configure, kind):
    port = free_port()
    telemetry = configure(otlp_endpoint=f"http://127.0.0.1:{port}", otlp_protocol=kind.protocol)
    infer(telemetry)
    assert not telemetry.flush(0.3)
    assert telemetry.stats()["otlp"] == oi.Stats(pending=2)
    with kind(port) as receiver:
        assert telemetry.flush(30)
        assert len(receiver.spans) == 2


def test_a_stalled_receiver_holds_up_no_other_destination(configure, receiver, tmp_path):
    receiver.open.clear()
    telemetry = configure(**receiver.settings, exec_time=tmp_path / "e.json")
    infer(telemetry)
    telemetry._destinations.wait_for_files()
    assert not telemetry.shutdown(0.2)
    assert oi.ExecTimeTable(tmp_path / "e.json").lookup("cpu", "a", False, 0) is not None
    infer(telemetry)
    assert telemetry.stats()["otlp"] == oi.Stats(dropped=4)


def test_values_that_protobuf_refuses_do_not_cost_the_batch(configure, http):
    telemetry = configure(**http.settings)
    with telemetry.run("m", attributes={"big": 2**64, "text": "\ud800"}):
        pass
    assert telemetry.flush()
    attributes = named(http.spans, "infer m").attributes
    assert attributes["big"] == "0x10000000000000000"
    assert attributes["text"] == "\\ud800"


@pytest.mark.parametrize(
    ("status", "retried"), [(502, True), (504, True), (500, False), (413, False), (302, False)]
)
def test_http_retries_only_what_the_specification_lists(configure, http, status, retried):
    http.script.append(lambda request: request.reply(status, headers={"Location": "/v1/traces"}))
    telemetry = configure(**http.settings)
    infer(telemetry)
    assert telemetry.flush() == retried
    assert http.attempts == 1 + retried


@pytest.mark.parametrize(
    ("code", "retried"),
    [(name, True) for name in ("CANCELLED", "DEADLINE_EXCEEDED", "OUT_OF_RANGE", "DATA_LOSS")]
    + [(name, False) for name in ("RESOURCE_EXHAUSTED", "INTERNAL", "UNAUTHENTICATED")],
)
def test_grpc_retries_only_what_the_specification_lists(configure, grpc_receiver, code, retried):
    refuse(grpc_receiver, None, grpc.StatusCode[code])
    telemetry = configure(**grpc_receiver.settings)
    infer(telemetry)
    assert telemetry.flush() == retried
    assert grpc_receiver.attempts == 1 + retried


def throttle_grpc(call):
    details = Status()
    details.details.add().Pack(RetryInfo(retry_delay={"seconds": 100}))
    call.set_trailing_metadata([("grpc-status-details-bin", details.SerializeToString())])
    call.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "slow down")


@pytest.mark.parametrize("form", ["seconds", "date", "grpc"])
def test_the_delay_that_a_receiver_asks_for_is_kept(request, configure, monkeypatch, form):
    pauses = []
    monkeypatch.setattr(
        Channel, "pause", lambda _, seconds, mandatory: not pauses.append((seconds, mandatory))
    )
    receiver = request.getfixturevalue("grpc_receiver" if form == "grpc" else "http")

    def throttle_http(request):
        after = "100" if form == "seconds" else formatdate(time.time() + 100, usegmt=True)
        request.reply(429, headers={"Retry-After": after})

    receiver.script.append(throttle_grpc if form == "grpc" else throttle_http)
    telemetry = configure(**receiver.settings)
    infer(telemetry)
    assert telemetry.flush()
    assert pauses == [(pytest.approx(100, abs=10), True)]


@pytest.mark.parametrize("after", ["", "soon", "-5", "1.5", "Mon, 01 Jan 99999999999 00:00:00 GMT"])
def test_a_delay_that_cannot_be_read_leaves_our_own_backoff(configure, http, monkeypatch, after):
    firmness = []
    monkeypatch.setattr(
        Channel, "pause", lambda _, seconds, mandatory: not firmness.append(mandatory)
    )
    http.script.append(lambda request: request.reply(429, headers={"Retry-After": after}))
    telemetry = configure(**http.settings)
    infer(telemetry)
    assert telemetry.flush()
    assert firmness == [False]


def test_a_flush_does_not_cut_short_a_delay_that_was_asked_for(configure, grpc_receiver):
    grpc_receiver.script.append(throttle_grpc)
    telemetry = configure(**grpc_receiver.settings)
    infer(telemetry)
    assert not telemetry.flush(0.5)
    assert grpc_receiver.attempts <= 1
    telemetry.shutdown(0)


def test_pauses_grow_and_are_jittered(configure, http, monkeypatch):
    pauses = []
    monkeypatch.setattr(Channel, "pause", lambda _, seconds, mandatory: not pauses.append(seconds))
    for _ in range(12):
        refuse(http, 503, None)
    telemetry = configure(**http.settings)
    infer(telemetry)
    assert telemetry.flush()
    longest = [min(0.25 * 2**attempt, 15) for attempt in range(12)]
    assert all(most / 2 <= pause <= most for pause, most in zip(pauses, longest, strict=True))
    assert len(set(pauses)) == 12


def test_a_span_that_is_too_large_alone_is_the_only_one_dropped(configure):
    with HttpReceiver(most_bytes=50_000) as receiver:
        telemetry = configure(**receiver.settings)
        for size in (1, 60_000, 1):
            with telemetry.run("m", attributes={"text": "x" * size}):
                pass
        assert not telemetry.flush(60)
    assert telemetry.stats()["otlp"] == oi.Stats(exported=2, dropped=1)


@pytest.mark.parametrize("is_stock", [False, True])
def test_the_size_of_requests_is_a_setting(configure, http, monkeypatch, is_stock):
    monkeypatch.setenv("OTEL_INFER_OTLP_MAX_REQUEST_BYTES", "10000")
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{http.endpoint}/v1/traces")))
    telemetry = configure(**({"tracer_provider": provider} if is_stock else http.settings))
    infer(telemetry, 499)
    assert telemetry.flush()
    provider.shutdown()
    assert len(http.spans) == 500
    assert max(map(len, http.bodies)) <= 10_000
    with pytest.raises(oi.ConfigurationError, match="otlp_max_request_bytes: expected from 4096"):
        oi.configure(otlp_max_request_bytes=10)
