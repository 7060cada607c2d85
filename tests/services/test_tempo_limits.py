"""What the Collector would hand to Tempo fits Tempo's default limits."""

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

import otel_infer as oi
from services.harness import eventually, minilm_inputs

TRACE_BYTES = 5_000_000
ATTRIBUTE_BYTES = 2048


@pytest.fixture
def collector(make_collector):
    return make_collector("collector-tempo.yaml").start()


def arrived(backend, count):
    return eventually(lambda: len(spans := backend.spans) == count and spans, f"{count} spans")


def too_long(spans):
    """The keys of what Tempo would cut."""
    return {
        pair.key
        for span in spans
        for owner in (span.raw, *span.raw.events)
        for pair in owner.attributes
        if max(len(pair.key.encode()), len(pair.value.string_value.encode())) > ATTRIBUTE_BYTES
    }


def test_a_request_of_many_minilm_runs_fits(collector, backend, configure, app, minilm):
    telemetry = configure(tracer_provider=app.provider, **collector.settings())
    session = telemetry.instrument(minilm, name="minilm")
    with app.tracer.start_as_current_span("generate"):
        for _ in range(90):
            session.run(None, minilm_inputs())
            assert telemetry.flush(60)
    sdk = OTLPSpanExporter(f"{collector.settings()['otlp_endpoint']}/v1/traces")
    sdk.export(app.exporter.get_finished_spans())
    stats = telemetry.stats()["otlp"]
    spans = arrived(backend, stats.exported + 91)
    size = sum(map(len, backend.bodies))
    assert size < TRACE_BYTES
    assert size * (stats.exported + stats.dropped) / stats.exported > TRACE_BYTES, "no cap needed"
    assert too_long(spans) == set()


@pytest.mark.parametrize("letter", ["x", "語"], ids=["ascii", "three-byte"])
def test_a_long_error_fits(letter, collector, backend, configure):
    telemetry = configure(**collector.settings(), error_messages=True)
    with pytest.raises(ValueError, match=letter), telemetry.run("m") as run:
        with run.job(oi.Job("a")):
            raise ValueError(letter * 10_000)
    spans = arrived(backend, 2)
    assert all(letter * 100 in span.message for span in spans)
    assert too_long(spans) == set()


def test_a_job_of_many_fused_operations_fits(collector, backend, configure):
    telemetry = configure(**collector.settings())
    with telemetry.run("m") as run:
        with run.job(oi.Job("subgraph", "npu", [oi.Operation("DepthwiseConv2D", 64)] * 300)):
            pass
    assert too_long(arrived(backend, 2)) == set()
