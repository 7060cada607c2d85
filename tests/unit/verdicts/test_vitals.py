"""What every run reports, whether or not it is slow."""

import asyncio
import contextvars
import platform
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import sampling

from otel_infer._core.fallback import Vitals
from support.batches import remote
from support.needs import need
from support.spans import named


def test_a_run_that_ends_on_another_thread_has_no_vitals_of_a_thread(captured):
    run = captured.telemetry.run("m")
    contextvars.Context().run(run.__enter__)
    thread = threading.Thread(target=run.__exit__, args=(None, None, None))
    thread.start()
    thread.join()
    assert "infer.run.cpu_ns" not in captured.span("infer m").attributes


@pytest.mark.parametrize("sampled", [True, False])
def test_slow_runs_are_counted_and_durations_have_exemplars(configure, make_application, sampled):
    app = make_application(sampler=sampling.ALWAYS_ON if sampled else sampling.ALWAYS_OFF)
    reader = InMemoryMetricReader()
    meters = MeterProvider([reader], shutdown_on_exit=False)
    telemetry = configure(tracer_provider=app.provider, meter_provider=meters)
    with telemetry.run("m"):
        pass
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points[0] for metric in scope.metrics}
    slow = points["infer.run.slow"]
    assert slow.value == 1
    assert slow.attributes == {"infer.model.name": "m", "infer.slow.cause": "first_run"}
    exemplars = [f"{one.span_id:016x}" for one in points["infer.run.duration"].exemplars]
    assert exemplars == [span.span_id for span in app.spans]
    assert len(exemplars) == sampled


@pytest.mark.parametrize("bad", [(1, 16), {"x": (1.5,)}, "abc", {"x": (-1, 3)}, 7])
def test_bad_shapes_are_refused(captured, bad):
    with pytest.raises((TypeError, ValueError), match="input_shapes must be"):
        captured.telemetry.run("m", input_shapes=bad)


def test_every_run_says_how_many_were_under_way_and_how_old_its_request_was(traced, app):
    with app.tracer.start_as_current_span("request", start_time=time.time_ns() - 10**9):
        for _ in range(40):  # The later ones are the C core's alone.
            with traced.run("m", version="7b"):
                pass
    with traced.run("outer"), traced.run("inner"):
        pass
    spans = traced.spans()
    request, runs = named(spans, "request"), [span for span in spans if span.name == "infer m"]
    assert {run.attributes["infer.run.concurrency"] for run in runs} == {1}
    assert {run.attributes["infer.model.version"] for run in runs} == {"7b"}
    assert {run.start - run.attributes["infer.run.request_age_ns"] for run in runs} == {
        request.start
    }
    assert named(spans, "infer inner").attributes["infer.run.concurrency"] == 2
    assert "infer.run.request_age_ns" not in named(spans, "infer outer").attributes


def test_a_remote_parent_gives_no_age(traced):
    for _ in range(40):
        with remote(1), traced.run("m"):
            pass
    assert not any("infer.run.request_age_ns" in span.attributes for span in traced.spans())


def test_every_run_has_its_wait_for_a_core(traced, native):
    need(Path("/proc/thread-self/schedstat").exists(), "Linux's schedstat")
    for _ in range(40):
        with traced.run("m"):
            pass
    for span in traced.spans():
        assert 0 <= span.attributes["infer.run.queue_wait_ns"] <= span.end - span.start


@pytest.mark.parametrize(("awaits", "blocks"), [(False, 1), (True, 0)])
def test_a_run_that_awaits_does_not_block_its_loop(captured, native, awaits, blocks):
    async def handler():
        with captured.telemetry.run("m") as run:
            if awaits:
                await asyncio.sleep(0)
        return Vitals(*run._counters.counts())

    assert asyncio.run(handler()).blocks_loop == blocks


def test_the_flag_for_subnormal_numbers_is_each_runs_own_and_is_handed_back(captured, native):
    need(platform.machine() == "x86_64", "x86-64")
    tiny = float("1e-320")
    with captured.telemetry.run("outer") as outer:
        assert tiny * 1.5
        with captured.telemetry.run("inner") as inner:
            pass
    assert [Vitals(*run._counters.counts()).denormals for run in (outer, inner)] == [1, 0]


def test_the_gauge_is_1_while_a_finding_holds_and_then_0(configure):
    reader = InMemoryMetricReader()
    telemetry = configure(meter_provider=MeterProvider([reader], shutdown_on_exit=False))

    def gauge_after(runs, loads):
        for _ in range(runs):
            with telemetry.load("m") if loads else nullcontext():
                pass
            with telemetry.run("m"):
                pass
        telemetry.flush()
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        (gauge,) = [metric for metric in scope.metrics if metric.name == "infer.finding.active"]
        return [(dict(point.attributes), point.value) for point in gauge.data.data_points]

    series = {"infer.model.name": "m", "infer.finding.kind": "reloading"}
    assert gauge_after(20, loads=True) == [(series, 1)]
    assert gauge_after(40, loads=False) == [(series, 0)]
