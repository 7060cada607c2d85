"""The runs of a `TracedModel` are like those of `telemetry.run`."""

import contextlib
import contextvars
import functools
import gc
import weakref

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import otel_infer as oi
from otel_infer import adapters
from otel_infer._exporters.otlp.exporter import OtlpExporter
from support.spans import tree, unchanging

NEVER = oi.Detail(ratio=0)


@functools.lru_cache(maxsize=1)
def model_of(telemetry):
    return adapters.TracedModel(telemetry._host, "m", "mine")


def adapters_run(telemetry):
    return model_of(telemetry).run()


def fail(telemetry):
    raise KeyError("k")


def stop_a_generator(telemetry):
    raise GeneratorExit


def annotate(telemetry):
    span = trace.get_current_span()
    span.set_attribute("mine", 1)
    span.add_event("seen")
    span.update_name("renamed")


def count_an_event(telemetry):
    oi.register_event("tokens").add(3)


def nest_runs(telemetry):
    with adapters_run(telemetry), telemetry.run("inner"):
        pass


@pytest.mark.parametrize(
    "inside", [lambda _: None, fail, stop_a_generator, annotate, count_an_event, nest_runs]
)
def test_the_spans_are_the_same(configure, http, inside):
    telemetry, seen = configure(**http.settings, detail=NEVER), []
    for make in (
        lambda: adapters_run(telemetry),
        lambda: telemetry.run("m", runtime="mine"),
    ):
        before = len(http.spans)
        with oi.EventStatistics().subscribe("tokens"):
            for action in (lambda _: None, inside, lambda _: None):
                with contextlib.suppress(KeyError, GeneratorExit), make():
                    action(telemetry)
                assert trace.get_current_span() is trace.INVALID_SPAN
        assert telemetry.flush()
        spans = http.spans[before:]
        assert len({span.trace_id for span in spans}) == 3
        described = [
            (
                s.name,
                unchanging(s.attributes),
                s.message,
                s.raw.flags,
                [e.name for e in s.raw.events],
            )
            for s in spans
        ]
        seen.append((tree(spans), described))
    assert seen[0] == seen[1]


def test_listeners_metrics_and_the_summary_hear_every_run(configure, http, tmp_path):
    reader, summary = InMemoryMetricReader(), tmp_path / "summary.md"
    with oi.EventStatistics().subscribe("nn_forward") as statistics:
        for more in ({}, {"summary": summary}, {"meter_provider": MeterProvider([reader])}):
            telemetry = configure(**http.settings, detail=NEVER, **more)
            with adapters_run(telemetry):
                pass
            assert telemetry.flush()
    assert statistics.result("nn_forward").count == 3
    assert len(http.spans) == 3
    assert "|1|ok" in summary.read_text()
    assert "infer.run.duration" in reader.get_metrics_data().to_json()


def test_the_sampler_is_still_asked(configure, http, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    telemetry = configure(**http.settings, detail=NEVER)
    with adapters_run(telemetry):
        pass
    assert telemetry.flush()
    assert http.spans == []


def test_the_budget_is_asked_once_for_a_run(configure, http):
    telemetry, detailed = configure(**http.settings, detail=oi.Detail(per_second=1e-9)), 0
    for _ in range(30):
        with adapters_run(telemetry) as run:
            detailed += run.detailed
    assert detailed == 10


def test_every_span_is_counted_when_the_queue_fills_and_after_shutdown(http, monkeypatch):
    monkeypatch.setattr(OtlpExporter, "queue_bytes", 2**20)
    monkeypatch.setattr(OtlpExporter, "export", lambda _, __, to: to.pause(60, mandatory=True))
    telemetry = oi.configure(**http.settings, detail=NEVER)
    for _ in range(3000):
        with adapters_run(telemetry):
            pass
    full = telemetry.stats()["otlp"]
    assert 500 < full.pending < 3000
    assert full.pending + full.dropped == 3000
    telemetry.shutdown(0)
    with adapters_run(telemetry):
        pass
    assert telemetry.stats()["otlp"] == oi.Stats(dropped=3001)


def test_a_queued_run_keeps_nothing_of_the_callers_alive(configure, http):
    telemetry, variable = configure(**http.settings, detail=NEVER), contextvars.ContextVar("v")

    def serve():
        variable.set(tensor := set())
        for _ in range(3):
            with adapters_run(telemetry):
                pass
        return weakref.ref(tensor)

    tensor = contextvars.Context().run(serve)
    gc.collect()
    assert tensor() is None


def test_each_run_says_why_it_has_no_jobs_however_many_reasons_there_are(captured):
    reasons = [f"reason {number}" for number in range(100)] * 2
    for reason in reasons:
        with model_of(captured.telemetry).native_call(why_no_jobs=reason):
            pass
    assert [span.attributes["infer.jobs.missing"] for span in captured.spans] == reasons
