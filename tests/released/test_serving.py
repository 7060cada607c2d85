"""What a service relies on: routes, batches, verdicts and short names."""

import pickle
import time

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import otel_infer as oi
from support.inference import JOB, infer
from support.spans import links_of, named, tree


@pytest.mark.parametrize(
    ("has_provider", "endpoint", "key", "to_provider"),
    [
        (False, "OTEL_EXPORTER_OTLP_ENDPOINT", "otlp", set()),
        (True, "OTEL_EXPORTER_OTLP_ENDPOINT", "provider", {"infer m", "a"}),
        (True, "OTEL_INFER_OTLP_ENDPOINT", "otlp", {"infer m"}),
    ],
)
def test_routes(configure, http, app, monkeypatch, has_provider, endpoint, key, to_provider):
    monkeypatch.setenv(endpoint, http.endpoint)
    telemetry = configure(tracer_provider=app.provider if has_provider else None)
    # A service's default promises only the first ten.
    assert all(infer(telemetry).detailed for _ in range(10 if key == "provider" else 30))
    assert telemetry.flush()
    assert {span.name for span in app.spans} == to_provider
    assert {span.name for span in http.spans} == {"infer m", "a"} - to_provider
    assert telemetry.stats().keys() >= {key, "recorder"}


def test_a_batch_is_linked_with_its_requests(configure, app):
    telemetry = configure(tracer_provider=app.provider)
    with app.tracer.start_as_current_span("request"):
        ticket = pickle.loads(pickle.dumps(telemetry.ticket()))
    assert isinstance(ticket, oi.Ticket)
    with telemetry.batch([ticket, ticket, telemetry.ticket()]):
        infer(telemetry)
    assert telemetry.flush()
    assert tree(app.spans) == ["request", "  batched m", "batch m", "  infer m", "    a"]
    batch, run, batched = (named(app.spans, f"{kind} m") for kind in ("batch", "infer", "batched"))
    assert [span.attributes["infer.batch.size"] for span in (batch, run, batched)] == [2] * 3
    assert links_of(batched) == [(run.trace_id, run.span_id)]
    assert [trace_id for trace_id, _ in links_of(run)] == [batched.trace_id]
    assert batched.attributes["infer.queue.duration_ns"] >= 0
    assert batched.attributes["infer.slow.cause"] == "first_run"


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_slow_run_has_a_verdict_and_is_kept(configure, http, monkeypatch, by_variable):
    if by_variable:
        monkeypatch.setenv("OTEL_INFER_DETAIL_KEEP_IF_SLOW", "auto")
    detail = None if by_variable else oi.Detail(keep_if_slow="auto")
    meters = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    telemetry = configure(**http.settings, detail=detail, meter_provider=meters)
    began = time.monotonic_ns()
    for number in range(31):
        with telemetry.run("m", input_shapes={"x": (1, 16), "y": [2]}) as run, run.job(JOB):
            if number == 30:  # far longer than any before, on any machine
                start = time.monotonic_ns()
                time.sleep(0.2 + 5 * (start - began) / 1e9)
                run.note_compilation(compile_ns := time.monotonic_ns() - start)
    assert telemetry.flush()
    runs = sorted((span for span in http.spans if not span.parent_id), key=lambda span: span.start)
    first, *others, slow = [span.attributes for span in runs]
    assert (first["infer.slow.cause"], slow["infer.slow.cause"]) == ("first_run", "compile")
    assert all("infer.slow.cause" in one for one in others if one.get("infer.detailed"))
    assert (run.detailed, tree(http.spans)[-1]) == (True, "  a")
    assert slow["infer.slow.excess_ns"] > slow["infer.slow.typical_ns"] > 0
    assert isinstance(slow["infer.slow.explanation"], str)
    assert slow["infer.run.compile_ns"] == compile_ns
    assert slow["infer.input.shapes"] == "x[1,16], y[2]"
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    (counter,) = [metric for metric in scope.metrics if metric.name == "infer.run.slow"]
    wanted = {"infer.model.name": "m", "infer.slow.cause": "compile"}.items()
    assert [p.value for p in counter.data.data_points if p.attributes.items() >= wanted] == [1]


@pytest.mark.parametrize("by_variable", [False, True])
def test_short_names(configure, http, monkeypatch, by_variable):
    monkeypatch.setenv("OTEL_INFER_SHORT_NAMES", str(by_variable).lower())
    telemetry = configure(**http.settings, short_names=None if by_variable else True)
    names = {
        "Transformer 0": "0",
        "Linear layer.0/query": "encoder.layer.0.attention.self.query",
        "MatMul layer.3/key": "/encoder/layer.3/attention/self/key/MatMul",
    }
    with telemetry.run("m") as run:
        for short, full in names.items():
            with run.job(oi.Job(full, operations=[oi.Operation(short.split()[0])])):
                pass
    assert telemetry.flush()
    assert {s.name: s.attributes["infer.job.name"] for s in http.spans if s.parent_id} == names
