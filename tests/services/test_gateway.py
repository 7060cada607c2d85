"""The gateway keeps slow and failed traces whole, and counts the operators of all."""

import re
import time
from collections import Counter

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.trace import use_span

import otel_infer as oi
from services.harness import eventually, minilm_inputs
from support.spans import tree


@pytest.fixture
def gateway(make_collector):
    # No stall of a busy machine makes a run slow by this threshold.
    variables = {"SLOW_MS": 600_000, "DECISION_WAIT": "2s", "METRICS_INTERVAL": "200ms"}
    return make_collector("gateway.yaml", **variables).start()


def series(gateway, metric):
    lines = re.findall(rf"^{metric}\{{(.*)\}} (\S+)$", gateway.metrics(), re.M)
    return [(dict(re.findall(r'(\w+)="(.*?)"', labels)), float(n)) for labels, n in lines]


def counted(gateway, operators):
    def whole():
        counts = series(gateway, "infer_operator_duration_seconds_count")
        return sum(n for _, n in counts) >= operators and counts

    return eventually(whole, f"{operators} operators in the metrics")


def test_a_slow_trace_is_kept_whole_and_a_fast_one_only_counted(
    gateway, backend, configure, app, minilm
):
    url = f"{gateway.settings()['otlp_endpoint']}/v1/traces"
    app.provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(url)))
    telemetry = configure(tracer_provider=app.provider, **gateway.settings())
    session = telemetry.instrument(minilm, name="minilm")
    session.run(None, minilm_inputs())
    # Sent before its operators, so that the verdict does not depend on how soon they follow.
    slow = app.tracer.start_span("slow", start_time=time.time_ns() - 3600 * 10**9)
    slow.end()
    with use_span(slow):
        session.run(None, minilm_inputs())
    assert telemetry.flush(60)
    nodes = telemetry.stats()["otlp"].exported // 2
    assert nodes > 100
    eventually(lambda: len(backend.spans) >= nodes + 2, "the slow trace")

    # Traces are judged in order, so once this one is through, the fast one has had its turn.
    marker = configure(**gateway.settings())
    with pytest.raises(OSError, match="bad"), marker.run("marker"):
        raise OSError("bad")
    eventually(lambda: any(span.failed for span in backend.spans), "the failed trace")
    request, run, *kept, failed = tree(backend.spans)
    assert request == "slow"
    assert run == "  infer minilm"
    assert failed == "infer marker !OSError"
    assert len(kept) == nodes

    types = Counter(span.attributes.get("infer.operation.type") for span in backend.spans)
    del types[None]
    found = {labels["infer_operation_type"]: n for labels, n in counted(gateway, 2 * nodes)}
    assert found == {kind: 2 * n for kind, n in types.items()}


def test_a_run_with_a_verdict_is_kept_however_short(gateway, backend, configure):
    telemetry = configure(**gateway.settings())
    for compiles in (False, False, True):
        with telemetry.run("m") as run:
            if compiles:
                time.sleep(0.01)
                run.note_compilation(10**9)
        assert telemetry.flush(60)
    (kept,) = eventually(lambda: backend.spans, "the slow trace")  # Traces are judged in order.
    assert kept.attributes["infer.slow.cause"] == "compile"


def test_microseconds_fall_in_their_own_buckets_and_names_make_no_series(gateway, configure):
    for process in range(2):
        telemetry = configure(service_name="embedder", **gateway.settings())
        with telemetry.run("m") as run:
            start = time.monotonic_ns()
            for number, nanoseconds in enumerate([3_000, 20_000, 400_000]):
                job = oi.Job(f"node{process}{number}", "cpu", [oi.Operation("MatMul", 64)])
                run.record(job, start, start + nanoseconds)
                start += nanoseconds
            time.sleep(0.001)  # The run must outlast its jobs.
        assert telemetry.flush(60)
    ((labels, count),) = counted(gateway, 6)
    assert count == 6
    expected = {"service_name": "embedder", "infer_model_name": "m", "infer_backend": "cpu"}
    assert expected.items() <= labels.items()
    assert "span_name" not in labels
    buckets = series(gateway, "infer_operator_duration_seconds_bucket")
    below = {float(labels["le"]): n for labels, n in buckets}
    assert [below[le] for le in (2e-6, 5e-6, 25e-6, 250e-6, 500e-6)] == [0, 2, 4, 4, 6]


def test_one_name_in_two_namespaces_is_two_services(gateway, configure, monkeypatch):
    for namespace, jobs in {"staging": 1, "live": 2}.items():
        monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", f"service.namespace={namespace}")
        telemetry = configure(service_name="embedder", **gateway.settings())
        with telemetry.run("m") as run:
            for _ in range(jobs):
                with run.job(oi.Job("node")):
                    pass
        assert telemetry.flush(60)
    found = {labels["job"]: count for labels, count in counted(gateway, 3)}
    assert found == {"staging/embedder": 1, "live/embedder": 2}


def test_endless_operator_types_make_a_bounded_number_of_series(gateway, configure):
    telemetry = configure(**gateway.settings())
    with telemetry.run("m") as run:
        for number in range(2500):
            with run.job(oi.Job("node", "cpu", [oi.Operation(f"Op{number}", 64)])):
                pass
    assert telemetry.flush(60)
    assert len(counted(gateway, 2500)) <= 2001  # One more for the overflow.
