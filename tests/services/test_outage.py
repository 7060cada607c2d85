"""The Collector is killed and restarted during inference, or refuses large requests."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import otel_infer as oi
from otel_infer._exporters.otlp.exporter import OtlpExporter
from services.harness import PROTOCOLS, eventually

JOBS = [oi.Job(f"node{number}") for number in range(19)]
SPANS_PER_RUN = len(JOBS) + 1

pytestmark = pytest.mark.parametrize("protocol", PROTOCOLS)


class Load:
    def __init__(self, telemetry):
        self.telemetry = telemetry
        self.runs = 0
        self.stop = threading.Event()
        self.future = None

    @property
    def stats(self):
        return self.telemetry.stats()["otlp"]

    def work(self):
        while not self.stop.wait(0.003):
            with self.telemetry.run("m") as run:
                for job in JOBS:
                    run.begin(job)
                    run.end(job)
            self.runs += 1
            stats = self.stats
            assert stats.exported + stats.pending + stats.dropped == self.runs * SPANS_PER_RUN

    def until(self, condition, what):
        eventually(lambda: self.future.result() if self.future.done() else condition(), what)

    def go_on(self, runs):
        target = self.runs + runs
        self.until(lambda: self.runs >= target, "inference to go on")

    def until_more_is_exported(self):
        before = self.stats.exported
        self.until(lambda: self.stats.exported > before, "delivery")


@contextmanager
def under_load(telemetry):
    load = Load(telemetry)
    with ThreadPoolExecutor(1) as pool:
        load.future = pool.submit(load.work)
        try:
            load.go_on(1)
            yield load
        finally:
            load.stop.set()
        load.future.result()


@pytest.fixture
def collector(make_collector):
    # Otherwise it answers on receipt, and what it holds dies with it through no fault of ours.
    return make_collector("collector-jaeger.yaml", WAIT_FOR_RESULT="true").start()


def distinct(backend):
    """A request whose answer was lost in the kill is sent again."""
    return len({(span.trace_id, span.span_id) for span in backend.spans})


def test_outages_that_fit_the_queue_lose_nothing(protocol, collector, backend, configure):
    telemetry = configure(**collector.settings(protocol))
    with under_load(telemetry) as load:
        load.until_more_is_exported()
        collector.kill()
        load.go_on(200)
        assert load.stats.pending >= 199 * SPANS_PER_RUN
        assert not telemetry.flush(0.2)
        collector.start()
        load.until_more_is_exported()

        # This time it dies holding a request that it has not answered.
        backend.open.clear()
        backend.script.append(lambda context: context.cancel() or b"")
        attempts = backend.attempts
        load.until(lambda: backend.attempts > attempts, "a request in flight")
        collector.kill()
        backend.open.set()
        load.go_on(50)
        collector.start()
    assert telemetry.flush(60)
    assert load.stats == oi.Stats(exported=load.runs * SPANS_PER_RUN)
    assert distinct(backend) == load.stats.exported


def test_an_outage_beyond_the_queue_loses_only_what_it_counts(
    protocol, collector, backend, configure, monkeypatch
):
    monkeypatch.setattr(OtlpExporter, "queue_bytes", 256 * 1024)
    telemetry = configure(**collector.settings(protocol))
    with under_load(telemetry) as load:
        load.until_more_is_exported()
        collector.kill()
        before = load.stats.dropped
        load.until(lambda: load.stats.dropped > before, "the queue to fill")
        load.go_on(50)
        collector.start()
    assert not telemetry.flush(60)
    stats = load.stats
    assert stats.pending == 0
    assert stats.dropped % SPANS_PER_RUN == 0
    assert distinct(backend) == stats.exported == load.runs * SPANS_PER_RUN - stats.dropped


def test_a_collector_with_a_small_limit_gets_every_span(
    protocol, make_collector, backend, configure
):
    limits = {
        "receivers::otlp::protocols::http::max_request_body_size": 200_000,
        "receivers::otlp::protocols::grpc::max_recv_msg_size_mib": 1,
    }
    collector = make_collector("collector-jaeger.yaml", overlay=limits).start()
    telemetry = configure(**collector.settings(protocol))
    for _ in range(4):
        with telemetry.run("m") as run:
            for job in JOBS * 200:
                run.begin(job)
                run.end(job)
    assert telemetry.flush(60)
    eventually(lambda: len(backend.spans) == 4 * 3801, "every span")
