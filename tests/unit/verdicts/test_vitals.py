"""What every run reports, whether or not it is slow."""

import contextvars
import threading

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import sampling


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
