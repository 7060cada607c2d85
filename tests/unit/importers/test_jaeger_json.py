"""Jaeger's downloads."""

import json

import pytest

from otel_infer import analysis
from support.profiles import JAEGER, NOW, analysis_error, job_times, read_with_warnings, refusal

MODEL = ("infer.model.name", "string", "m")
JOB = (MODEL, ("infer.operation.type", "string", "Add"))


def jaeger_span(name, number, parent, start, duration, tags=(), **fields):
    references = [{"refType": "CHILD_OF", "traceID": "abc", "spanID": f"{parent:x}"}]
    return {
        "traceID": "abc",
        "spanID": f"{number:x}",
        "operationName": name,
        "references": references if parent else [],
        "startTime": NOW // 1000 + start,
        "duration": duration,
        "tags": [{"key": key, "type": kind, "value": value} for key, kind, value in tags],
        "logs": None,
        "processID": "p1",
        **fields,
    }


def jaeger_trace(*spans):
    return {"traceID": "abc", "spans": list(spans), "processes": {"p1": {"serviceName": "s"}}}


@pytest.mark.parametrize(
    "form",
    [
        json.dumps,
        lambda download: json.dumps(download, indent=2, sort_keys=True),
        lambda download: json.dumps(
            {"data": [dict(reversed(t.items())) for t in download["data"]]}
        ),
        lambda download: json.dumps(download["data"]),
        lambda download: "\n".join(map(json.dumps, download["data"])),
        lambda download: "\n".join(json.dumps({"data": [item]}) for item in download["data"]),
        lambda download: json.dumps([{"data": [item]} for item in download["data"]]),
    ],
    ids=["download", "sorted", "reversed", "traces", "lines", "joined", "slurped"],
)
def test_a_download_is_read_in_any_layout(form, save):
    report = analysis.analyze(save(form(json.loads(JAEGER.read_bytes()))))
    (model,) = report.models
    assert model.name == "minilm"
    assert model.run_durations_ns == [2_000_000] * 3
    assert [(job.name, job.mean_ns) for job in model.jobs] == [("dense", 1_500_000)]
    assert report.warnings == []


def test_tags_become_what_they_were(save):
    run = jaeger_span(
        "infer m", 1, 0, 0, 9,
        [
            MODEL,
            ("big", "int64", str(2**60 + 1)),
            ("raw", "binary", "AAE="),
            ("text", "string", "[1]"),
            ("infer.jobs.skipped", "string", '["a"]'),
            ("error", "bool", True),
            ("otel.status_description", "string", "no"),
            ("span.kind", "string", "server"),
            ("otel.scope.name", "string", "otel_infer"),
            ("w3c.tracestate", "string", "a=b"),
        ],
        references=[{"refType": "FOLLOWS_FROM", "traceID": "abc", "spanID": "f"}],
        logs=[{"timestamp": 5, "fields": [{"key": "event", "type": "string", "value": "e"}]}],
    )  # fmt: skip
    arrays = [
        ("infer.operation.types", "string", '["Conv","Relu"]'),
        ("infer.operation.sizes", "string", "[4,8]"),
    ]
    job = jaeger_span("fused", 2, 1, 1, 2, [*JOB, *arrays])
    (record,), _ = read_with_warnings(save(jaeger_trace(run, job)))
    annotations = record.run
    assert annotations.attributes.pop("infer.jobs.skipped") == ["a"]
    assert annotations.attributes == {
        MODEL[0]: "m",
        "big": 2**60 + 1,
        "raw": b"\0\1",
        "text": "[1]",
    }
    assert annotations.failed
    assert annotations.status.description == "no"
    assert annotations.kind == 2
    assert record.parent is None
    assert [link.context.span_id for link in annotations.links] == [15]
    assert [(event.name, event.time_unix_ns) for event in annotations.events] == [("e", 5000)]
    assert dict(record.span_context.trace_state) == {"a": "b"}
    assert record.jobs[0].operation_type == "Conv+Relu"
    assert record.jobs[0].size == 12


def test_rounding_moves_no_job_out_of_its_parent_but_device_work_keeps_its_times(save):
    spans = [
        jaeger_span("infer m", 1, 0, 0, 9, [MODEL]),
        jaeger_span("outer", 2, 1, 1, 9, JOB),
        jaeger_span("inner", 3, 2, 2, 8, JOB),
        jaeger_span("instant", 4, 2, 10, 0, JOB),
        jaeger_span("kernel", 5, 1, 3, 7, [*JOB, ("infer.time.kind", "string", "device")]),
    ]
    (record,), _ = read_with_warnings(save(jaeger_trace(*spans)))
    assert job_times(record) == {
        "outer": (1000, 9000),
        "outer > inner": (2000, 9000),
        "outer > instant": (9000, 9000),
        "kernel": (3000, 10_000),
    }


def test_a_cut_costs_only_the_trace_that_it_fell_in(save):
    report = analysis.analyze(save(JAEGER.read_bytes()[:-400]))
    assert report.models[0].runs.count == 2
    assert "cut off; read the 6 events" in report.warnings[0]


def test_what_jaeger_could_not_find_is_told(save):
    errors = {"errors": [{"code": 404, "msg": "trace not found"}]}
    assert "Jaeger answered: trace not found" in refusal(save({"data": None, **errors}))
    partly = {"data": [jaeger_trace(jaeger_span("a", 1, 0, 0, 1))], **errors}
    assert read_with_warnings(save(partly))[1] == ["Jaeger also answered: trace not found"]
    assert analysis_error(save({"data": [], "total": 0})).endswith("no runs")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"duration": -1}, "duration is out of range"),
        ({"startTime": "soon"}, "its startTime is 'soon', not a number"),
        ({"spanID": "xyz"}, "'xyz' is not an id of 8 bytes"),
        ({"processID": "p9"}, "'p9' is missing"),
        ({"logs": 3}, "a field has the wrong type"),
    ],
)
def test_a_bad_span_is_named(fields, message, save):
    spans = [jaeger_span("a", 1, 0, 0, 1), jaeger_span("b", 2, 0, 0, 1) | fields]
    assert f"span 2: {message}" in refusal(save({"data": [jaeger_trace(*spans)]}))
