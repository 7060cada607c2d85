"""The spans that the SDK prints to the console."""

import io

import pytest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from opentelemetry.trace import (
    Link,
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    TraceState,
    set_span_in_context,
)

import otel_infer as oi
from otel_infer._tools.importers import json_stream, source
from support.profiles import NOW, job_times, read_with_warnings, refusal


@pytest.fixture
def printing():
    out, provider = io.StringIO(), TracerProvider(resource=Resource({"service.name": "s"}))
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=out)))
    return out, provider


@pytest.fixture
def text(printing):
    out, provider = printing
    tracer = provider.get_tracer("t")
    for _ in range(3):
        with tracer.start_as_current_span("requête"), tracer.start_as_current_span("work"):
            out.write('INFO {"name": "log", "level": 1} {"name": oops\n')
    return out.getvalue()


def test_our_runs_read_as_from_our_own_trace(printing, configure, tmp_path, save):
    out, provider = printing
    telemetry = configure(
        tracer_provider=provider, chrome_trace=tmp_path / "t.json", detail=oi.Detail()
    )
    fused = oi.Job("fused", operations=[oi.Operation("Conv", 4), oi.Operation("Relu", 8)])
    for _ in range(3):
        with telemetry.run("m") as run, run.job(oi.Job("block")), run.job(fused):
            print("hello", file=out)
    assert telemetry.flush()
    printed, warnings = read_with_warnings(save(out.getvalue()))
    assert len(printed) == 3
    assert warnings == []
    for actual, expected in zip(printed, read_with_warnings(tmp_path / "t.json")[0], strict=True):
        assert actual.span_context.span_id == expected.span_context.span_id
        assert [job.operations for job in actual.jobs] == [job.operations for job in expected.jobs]
        assert job_times(actual) == {
            path: pytest.approx(times, abs=1300) for path, times in job_times(expected).items()
        }


def test_all_that_a_span_says_is_kept(printing, save):
    out, provider = printing
    caller = SpanContext(7, 8, True, TraceFlags(1), TraceState([("a", "b"), ("c", "d")]))
    span = provider.get_tracer("t").start_span(
        "s",
        set_span_in_context(NonRecordingSpan(caller)),
        SpanKind.SERVER,
        {"n": 2**60, "x": float("inf")},
        [Link(caller, {"k": 1})],
        NOW,
    )
    span.add_event("e", {"v": True}, NOW + 1000)
    span.set_status(StatusCode.ERROR, "no")
    span.end(NOW + 5000)
    (record,), _ = read_with_warnings(save(out.getvalue()))
    annotations = record.run
    assert record.start_ns == NOW
    assert record.end_ns == NOW + 5000
    assert record.parent.span_id == 8
    assert annotations.attributes["n"] == 2**60
    assert annotations.attributes["x"] == float("inf")
    assert annotations.kind == 2
    assert annotations.failed
    assert annotations.status.description == "no"
    assert [(e.name, e.time_unix_ns, e.attributes) for e in annotations.events] == [
        ("e", NOW + 1000, {"v": True})
    ]
    assert [(link.context.span_id, dict(link.attributes)) for link in annotations.links] == [
        (8, {"k": 1})
    ]
    assert record.span_context.trace_state == caller.trace_state
    assert record.resource.attributes["service.name"] == "s"


@pytest.mark.parametrize("chunk", [601, 777, 1024, 2**20])
def test_other_output_is_passed_over(chunk, text, save, monkeypatch):
    monkeypatch.setattr(source, "_CHUNK_BYTES", chunk)
    records, warnings = read_with_warnings(save(text * 4))
    assert [(r.model, list(job_times(r))) for r in records] == [("requête", ["work"])] * 3
    assert warnings == []


def test_a_span_that_other_output_broke_up_is_counted(text, save):
    records, warnings = read_with_warnings(save(text.replace('"status"', 'oops\n"status"', 1)))
    assert [len(record.jobs) for record in records] == [0, 1, 1]
    assert warnings == ["left out spans that other output broke up: 1"]


@pytest.mark.parametrize("lost", [2, 50, 300])
def test_a_cut_keeps_the_whole_spans(lost, text, save):
    assert read_with_warnings(save(text[:-lost]))[1] == [
        "cut off; read the 5 events that are whole"
    ]


def test_a_prefix_on_each_line_is_named(text, save):
    assert "remove any prefix" in refusal(save(text.replace("\n", "\napp-1 | ")))


def test_the_limits_hold(text, save, monkeypatch):
    assert "nested deeper" in refusal(save(text + '{"name": ' + "[" * 10**6))
    monkeypatch.setattr(json_stream, "MAX_ELEMENT_BYTES", 2**20)
    assert "limit of 1 MiB" in refusal(save(text + '{"name": "' + "a" * 2**23))
