"""The metrics of runs, jobs and our own spans."""

import gc
import threading
import time
import weakref
from dataclasses import dataclass

import pytest
from opentelemetry.metrics import _internal as metrics_globals
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import otel_infer as oi
from otel_infer._util import threads as pacing
from support.inference import infer


@pytest.fixture
def reader():
    return InMemoryMetricReader()


@pytest.fixture
def meters(reader):
    return MeterProvider([reader], shutdown_on_exit=False)


def points(reader, name):
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    (metric,) = [metric for metric in scope.metrics if metric.name == name]
    return {tuple(point.attributes.values()): point for point in metric.data.data_points}


def values(reader, name):
    return {key: point.value for key, point in points(reader, name).items()}


def test_every_run_is_measured_even_by_a_provider_set_later(configure, meters, reader, monkeypatch):
    telemetry = configure(detail=oi.Detail(ratio=0))
    monkeypatch.setattr(metrics_globals, "_METER_PROVIDER", meters)
    for _ in range(3):
        with telemetry.run("m", runtime="mine"):
            time.sleep(0.001)
    with pytest.raises(KeyError), telemetry.run("m"):
        raise KeyError
    good = points(reader, "infer.run.duration")["m", "mine"]
    assert good.count == 3
    assert good.min >= 0.001
    assert good.explicit_bounds[:4] == (0.0001, 0.00025, 0.0005, 0.001)
    assert values(reader, "infer.run.failures") == {("m", "KeyError"): 1}


def test_the_longest_of_a_rounds_ordinary_runs_is_their_exemplar(
    native, configure, meters, reader, http
):
    telemetry = configure(meter_provider=meters, **http.settings, detail=oi.Detail(ratio=0))
    for _ in range(40):
        infer(telemetry, 0)
    telemetry.flush()
    reader.get_metrics_data()
    runs = [telemetry.run("m") for _ in range(20)]
    with telemetry._destinations.worker.paused():
        for run in runs:
            with run:
                pass
    telemetry.flush()
    longest = max((run for run in runs if not run._is_judged), key=lambda r: r.end_ns - r.start_ns)
    exemplars = {one.span_id for one in points(reader, "infer.run.duration")["m",].exemplars}
    ordinary = {run.span.get_span_context().span_id for run in runs if not run._is_judged}
    assert exemplars
    assert exemplars & ordinary <= {longest.span.get_span_context().span_id}
    assert telemetry.shutdown()


def test_operators_get_their_count_and_self_time(configure, meters, reader):
    telemetry = configure(meter_provider=meters)
    for _ in range(2):
        with telemetry.run("m") as run:
            now = time.monotonic_ns()
            time.sleep(0.001)
            loop = run.record(oi.Job("Loop"), now, now + 9000)
            for start in (now, now + 4000):
                run.record(oi.Job("MatMul", "npu"), start, start + 3000, parent=loop)
    assert telemetry.flush()
    loop, matmul = ("m", "cpu", "Loop"), ("m", "npu", "MatMul")
    assert values(reader, "infer.operation.count") == {loop: 2, matmul: 4}
    assert values(reader, "infer.operation.time") == pytest.approx({loop: 6e-6, matmul: 12e-6})


def test_a_collection_has_the_latest_operators_with_no_flush(
    configure, meters, reader, monkeypatch
):
    monkeypatch.setattr("otel_infer._setup.destinations.STATS_SECONDS", 60)
    infer(configure(meter_provider=meters), jobs=3)
    assert list(values(reader, "infer.operation.count").values()) == [3]


@pytest.fixture
def rests(monkeypatch):
    """The threads that have really rested, each time that they might have."""
    rested = []
    monkeypatch.setattr(pacing, "_WORK_SECONDS", -1)
    monkeypatch.setattr(pacing, "REST_SECONDS", 0.002)

    def begin_work(rest, *how, begin=pacing.begin_work):
        def timed(seconds):
            began = time.monotonic()
            rest(seconds)
            if time.monotonic() - began >= seconds:
                rested.append(threading.current_thread().name.split()[-1])

        begin(timed, *how)

    monkeypatch.setattr(pacing, "begin_work", begin_work)
    return rested


def counts_read_by_a_daemon(reader):
    found = []
    thread = threading.Thread(
        target=lambda: found.extend(values(reader, "infer.operation.count").values()), daemon=True
    )
    thread.start()
    thread.join()
    return found


def test_the_workers_rest_while_a_daemon_collects(configure, meters, reader, monkeypatch, rests):
    monkeypatch.setattr("otel_infer._setup.destinations.STATS_SECONDS", 60)
    telemetry = configure(meter_provider=meters)
    for _ in range(5):
        infer(telemetry, jobs=3)
    assert counts_read_by_a_daemon(reader) == [15]
    assert {"runs", "metrics"} <= set(rests)


@pytest.mark.parametrize("is_daemon", [True, False])
def test_the_rests_end_for_a_daemon_that_has_waited_long_and_at_once_for_another_thread(
    configure, meters, reader, monkeypatch, is_daemon
):
    monkeypatch.setattr(pacing, "_WORK_SECONDS", -1)
    monkeypatch.setattr(pacing, "REST_SECONDS", 1000)
    monkeypatch.setattr("otel_infer._setup.destinations.STATS_SECONDS", 2 if is_daemon else 1000)
    infer(configure(meter_provider=meters), jobs=3)
    if is_daemon:
        assert counts_read_by_a_daemon(reader) == [3]
    else:
        assert list(values(reader, "infer.operation.count").values()) == [3]


@pytest.mark.parametrize("timeout_millis", [500, 10_000])
def test_a_collection_is_waited_for_once_and_well_within_its_timeout(
    configure, meters, reader, monkeypatch, timeout_millis
):
    telemetry, waits = configure(meter_provider=meters), []

    def wait(deadline, is_urgent=True):
        waits.append((is_urgent, deadline - time.monotonic()))
        return True

    with monkeypatch.context() as patch:
        patch.setattr(telemetry._destinations.worker, "wait", wait)
        (
            thread := threading.Thread(target=reader.collect, args=[timeout_millis], daemon=True)
        ).start()
        thread.join()
    ((is_urgent, seconds),) = waits
    assert is_urgent == (timeout_millis == 500)
    assert seconds <= timeout_millis / 3000


def test_our_own_counts_add_up_over_telemetry_objects(configure, meters, reader, http):
    for _ in range(2):
        telemetry = configure(meter_provider=meters, **http.settings, max_spans_per_run=1)
        with telemetry.run("m") as run, run.job(oi.Job("a")), run.job(oi.Job("b")):
            pass
        assert telemetry.flush()
    assert values(reader, "infer.spans.exported")["otlp",] == 4
    assert values(reader, "infer.spans.dropped")["otlp",] == 2


def test_a_telemetry_is_freed_after_shutdown_and_its_counts_stay(meters, reader, http):
    for total in (2, 4):
        with oi.configure(meter_provider=meters, **http.settings) as telemetry:
            infer(telemetry)
        freed = weakref.ref(telemetry)
        del telemetry
        gc.collect()
        assert freed() is None
        assert values(reader, "infer.spans.exported")["otlp",] == total


def test_what_is_dropped_after_shutdown_is_measured(configure, meters, reader, http):
    telemetry = configure(meter_provider=meters, **http.settings)
    telemetry.shutdown()
    infer(telemetry)
    assert values(reader, "infer.spans.dropped")["otlp",] == 2


@pytest.mark.parametrize("slots", [False, True])
def test_a_meter_provider_may_be_unhashable_and_equal_to_another(configure, slots):
    @dataclass(slots=slots)
    class Proxy:
        inner: MeterProvider

        def __eq__(self, other):
            return True

        def get_meter(self, *arguments):
            return self.inner.get_meter(*arguments)

        def shutdown(self):
            pass

    for reader in (InMemoryMetricReader(), InMemoryMetricReader()):
        proxy = Proxy(MeterProvider([reader], shutdown_on_exit=False))
        for _ in range(2):
            telemetry = configure(meter_provider=proxy)
            infer(telemetry)
            assert telemetry.flush()
        assert values(reader, "infer.spans.exported")["metrics",] == 2


def test_endless_names_make_a_bounded_number_of_series(configure, meters, reader):
    telemetry = configure(meter_provider=meters)
    for number in range(800):
        with telemetry.run(f"m{number}") as run, run.job(oi.Job(f"op{number}")):
            pass
    assert telemetry.flush()
    runs, jobs = points(reader, "infer.run.duration"), values(reader, "infer.operation.count")
    assert len(runs) == 501
    assert len(jobs) == 501
    assert runs["_OTHER",].count == 300
    assert jobs["_OTHER", "_OTHER", "_OTHER"] == 300
