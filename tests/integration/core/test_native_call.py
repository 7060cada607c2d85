"""Runs that the C core starts and ends, with a real runtime and across forks."""

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import otel_infer as oi
from otel_infer._verdict import baseline
from support.models import reshape_model
from support.native_calls import our_calls_in, warm
from support.processes import run_program
from support.providers import stock_provider

pytestmark = pytest.mark.usefixtures("native")


@pytest.mark.parametrize("detail", [None, oi.Detail()], ids=["the default", "every run"])
@pytest.mark.parametrize("has_provider", [True, False])
def test_an_onnx_runtime_run_executes_none_of_our_python(
    http, configure, tmp_path, step_hook, has_provider, detail, monkeypatch
):
    from support.sessions import feeds, open_session

    # Otherwise a busy machine would send some runs down the Python path.
    monkeypatch.setattr(baseline, "MIN_EXCESS_NS", 10**12)
    reader = InMemoryMetricReader()
    with stock_provider(http) as provider:
        settings = {"tracer_provider": provider} if has_provider else http.settings
        telemetry = configure(**settings, detail=detail, meter_provider=MeterProvider([reader]))
        session = telemetry.instrument(open_session(reshape_model(tmp_path / "tiny.onnx")))
        warm(telemetry, lambda: session.run(None, feeds(100)))

        def serve():
            for size in range(1, 101):
                with provider.get_tracer("app").start_as_current_span("request"):
                    session.run(None, input_feed=feeds(size))

        assert our_calls_in(serve) == []
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        assert telemetry.flush()
    spans = http.spans
    runs = [span for span in spans if span.name == "infer tiny" and span.parent_id]
    runs.sort(key=lambda run: run.start)  # Detailed runs travel apart from the others.
    assert [run.attributes["infer.input.shapes"] for run in runs] == [
        f"x[{size}], shape[1]" for size in range(1, 101)
    ]
    assert {run.parent_id for run in runs} == {s.span_id for s in spans if s.name == "request"}
    (durations,) = [
        metric.data.data_points for metric in scope.metrics if metric.name == "infer.run.duration"
    ]
    assert durations[0].count == 120
    if detail is not None:
        shapes = [span.attributes["infer.input.shapes"] for span in spans if span.name == "ok"]
        assert shapes[20:] == [f"float[{size}]" for size in range(1, 101)]


def test_a_run_with_many_nodes_pays_for_them_before_the_next_is_picked(
    http, configure, tmp_path, step_hook, monkeypatch
):
    from support.sessions import feeds, open_session

    monkeypatch.setattr(baseline, "MIN_EXCESS_NS", 10**12)
    telemetry = configure(**http.settings, detail=oi.Detail(per_second=0.001))
    policy = telemetry._route.policy
    policy._spans_per_run = policy.jobs_per_token = 1  # so that a tiny model counts as large
    session = telemetry.instrument(open_session(reshape_model(tmp_path / "tiny.onnx")))
    warm(telemetry, lambda: session.run(None, feeds(4)))
    policy.budget("tiny").picked.fields[1] = -1e12  # a full bucket
    http.bodies.clear()
    with telemetry._route.worker.paused():
        for _ in range(20):
            session.run(None, feeds(4))
    assert telemetry.flush()
    assert 1 <= sum(span.name == "ok" for span in http.spans) <= 5


def test_forks_among_threads_repeat_no_span_and_no_id(http):
    run_program("core/fork_among_threads.py", http.endpoint)
    ids = [span.span_id for span in http.spans]
    assert len(ids) == len(set(ids)) == 100 + 3000 + 4 + 400
