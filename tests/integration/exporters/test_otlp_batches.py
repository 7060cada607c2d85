"""When batches are sent, and how large ones are split."""

import threading

import pytest

from support.inference import infer
from support.receivers import GrpcReceiver, HttpReceiver


def test_spans_arrive_without_a_flush(configure, http):
    arrived = threading.Event()
    http.script.append(lambda request: (arrived.set(), request.reply(200)))
    infer(configure(**http.settings))
    assert arrived.wait(30)


def test_a_huge_run_is_split_into_requests_under_four_mebibytes(configure, receiver):
    uncapped = {"max_spans_per_run": 10**6, "max_spans_per_trace": 10**6}
    telemetry = configure(**receiver.settings, **uncapped)
    infer(telemetry, 50_000)
    assert telemetry.flush(60)
    assert len(receiver.bodies) > 1
    assert max(map(len, receiver.bodies)) < 4 * 2**20
    assert len({span.span_id for span in receiver.spans}) == 50_001


def test_json_requests_stay_under_four_mebibytes(configure, http):
    http.script.extend([lambda request: request.reply(200)] * 20)
    uncapped = {"max_spans_per_run": 10**6, "max_spans_per_trace": 10**6}
    telemetry = configure(otlp_endpoint=http.endpoint, otlp_protocol="http/json", **uncapped)
    infer(telemetry, 15_000)
    assert telemetry.flush(60)
    sizes = [int(headers["content-length"]) for headers in http.headers]
    assert max(sizes) < 4 * 2**20 < sum(sizes)


@pytest.mark.parametrize("protocol", ["http/protobuf", "http/json", "grpc"])
def test_a_receiver_with_a_small_limit_gets_every_span(configure, protocol):
    with (GrpcReceiver if protocol == "grpc" else HttpReceiver)(most_bytes=10_000) as receiver:
        telemetry = configure(otlp_endpoint=receiver.endpoint, otlp_protocol=protocol)
        for _ in range(2):
            for _ in range(5):
                infer(telemetry, 199)
            assert telemetry.flush(60)
    assert len({span.span_id for span in receiver.spans}) == len(receiver.spans) == 2000
    if protocol != "grpc":  # A gRPC server refuses before its handler can count.
        # The size is remembered, and each refusal halves it. Otherwise there would be dozens.
        assert 1 <= receiver.attempts - len(receiver.bodies) <= 10
