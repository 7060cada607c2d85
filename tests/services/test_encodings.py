"""The real Collector reads each encoding and compression to the same spans."""

import pytest
from opentelemetry.trace import SpanContext, TraceState

import otel_infer as oi
from services.harness import eventually
from support.spans import named, tree


def test_every_protocol_and_compression(make_collector, backend, configure, monkeypatch):
    collector = make_collector("gateway.yaml", DECISION_WAIT="1s").start()
    linked = SpanContext(7, 9, True, trace_state=TraceState([("vendor", "x")]))
    ways = [
        (protocol, compression)
        for protocol in ("http/protobuf", "http/json", "grpc")
        for compression in ("none", "gzip", "deflate")
    ]
    for protocol, compression in ways:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", compression)
        telemetry = configure(**collector.settings(protocol))
        with pytest.raises(OSError, match="bad"), telemetry.run("m") as run:
            with run.job(oi.Job("a", attributes={"text": "é" * 500, "big": 2**62})) as job:
                job.add_link(linked)
            raise OSError("bad")  # The gateway keeps failed traces.
        assert telemetry.flush(60), (protocol, compression)
    eventually(lambda: len(backend.spans) == 2 * len(ways), "every trace")
    for trace_id in {span.trace_id for span in backend.spans}:
        spans = [span for span in backend.spans if span.trace_id == trace_id]
        assert tree(spans) == ["infer m !OSError", "  a"]
        job = named(spans, "a")
        assert job.attributes["text"] == "é" * 500
        assert job.attributes["big"] == 2**62
        ((span_id, state),) = [(link.span_id, link.trace_state) for link in job.raw.links]
        assert int.from_bytes(span_id) == 9
        assert state == "vendor=x"
