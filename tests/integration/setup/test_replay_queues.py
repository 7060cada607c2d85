"""Replayed job spans, and the queues of the application's processors."""

import threading
import time

import pytest
from opentelemetry.sdk.trace import (
    SpanProcessor,
    TracerProvider,
)
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_infer as oi
from support.inference import infer
from support.spans import tree


class GatedExporter(InMemorySpanExporter):
    def __init__(self, delay=0):
        super().__init__()
        self.delay, self.open = delay, threading.Event()
        self.open.set()

    def export(self, spans):
        time.sleep(self.delay)
        self.open.wait(60)
        return super().export(spans)


def batching_provider(exporter):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


class Wrapping(SpanProcessor):
    """As one that redacts would. `hide` puts the inner processor beyond our sight."""

    def __init__(self, inner, hide):
        self.inner = None if hide else inner
        self.on_end = lambda span: inner.on_end(span)
        self.force_flush = lambda timeout: inner.force_flush(timeout)
        self.shutdown = lambda: inner.shutdown()


@pytest.mark.parametrize("processor", ["plain", "deeply wrapped", "hidden"])
def test_a_burst_of_jobs_evicts_none_of_the_applications_spans(configure, processor):
    exporter = GatedExporter(delay=0.2)
    provider, batching = TracerProvider(shutdown_on_exit=False), BatchSpanProcessor(exporter)
    telemetry, tracer = configure(tracer_provider=provider), provider.get_tracer("app")
    for _ in range({"plain": 0, "deeply wrapped": 6, "hidden": 1}[processor]):
        batching = Wrapping(batching, hide=processor == "hidden")
    provider.add_span_processor(batching)
    tracer.start_span("request").end()
    requests = 1
    infer(telemetry, 4000)
    # Steady traffic, under which the SDK's flush never returns: only a hidden queue needs that.
    while not telemetry.flush(0.02):
        if processor != "hidden" or requests < 20:
            tracer.start_span("request").end()
            requests += 1
    provider.shutdown()
    names = [span.name for span in exporter.get_finished_spans()]
    assert names.count("request") == requests
    assert names.count("a") == 4000


def test_whole_runs_are_dropped_when_the_provider_cannot_keep_up(configure, caplog):
    exporter = GatedExporter()
    exporter.open.clear()
    provider = batching_provider(exporter)
    telemetry = configure(tracer_provider=provider, detail=oi.Detail())
    for _ in range(50):
        infer(telemetry, 1000)
    exporter.open.set()
    assert not telemetry.flush(60)
    provider.shutdown()

    stats = telemetry.stats()["provider"]
    assert stats.exported + stats.dropped == 50_000
    assert stats.dropped > 0
    assert stats.exported % 1000 == 0
    assert len(exporter.get_finished_spans()) == stats.exported + 50
    assert caplog.text.count("the queue is full") == 1


@pytest.mark.parametrize("processor", ["simple", "batch", "wrapped", "hidden"])
def test_what_comes_after_the_providers_shutdown_is_dropped_and_counted(
    configure, caplog, processor
):
    provider = TracerProvider(shutdown_on_exit=processor == "hidden")
    kind = SimpleSpanProcessor if processor == "simple" else BatchSpanProcessor
    sender = kind(InMemorySpanExporter())
    if processor in ("wrapped", "hidden"):
        sender = Wrapping(sender, hide=processor == "hidden")
    provider.add_span_processor(sender)
    telemetry = configure(tracer_provider=provider)
    provider.shutdown()
    infer(telemetry, 3)
    assert not telemetry.flush()
    assert telemetry.stats()["provider"] == oi.Stats(dropped=3)
    assert "has shut down" in caplog.text


def test_one_processor_that_has_shut_down_does_not_stop_the_others(configure, app):
    app.provider.add_span_processor(ended := SimpleSpanProcessor(InMemorySpanExporter()))
    ended.shutdown()
    telemetry = configure(tracer_provider=app.provider)
    infer(telemetry)
    assert telemetry.flush()
    assert tree(app.spans) == ["infer m", "  a"]


def test_replay_keeps_moving_through_a_queue_no_larger_than_its_batch(configure):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter, 512, schedule_delay_millis=600_000))
    telemetry = configure(tracer_provider=provider)
    infer(telemetry, 1000)
    assert telemetry.flush(30)
    provider.shutdown()
    assert len(exporter.get_finished_spans()) == 1001


def test_a_burst_of_runs_with_new_jobs_fits_the_replay_queue(configure):
    exporter = GatedExporter()
    exporter.open.clear()
    provider = batching_provider(exporter)
    telemetry = configure(tracer_provider=provider)
    for _ in range(10):
        with telemetry.run("m") as run:
            for job in [oi.Job(f"shaped {n}") for n in range(500)]:
                run.begin(job)
                run.end(job)
    exporter.open.set()
    assert telemetry.flush(60)
    provider.shutdown()
