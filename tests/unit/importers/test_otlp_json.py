"""OTLP JSON, from otel-infer, from Tempo and from other programs."""

import base64
import json

import pytest

from otel_infer import analysis
from otel_infer._exporters.otlp.as_json import json_lines
from otel_infer._tools.importers import files
from support.profiles import (
    JAEGER,
    NOW,
    job_times,
    otlp,
    otlp_span,
    outline,
    read_records,
    read_with_warnings,
    refusal,
    saved,
)
from support.verdicts import collection, ordinary, write_verdicts


@pytest.fixture
def local(tmp_path):
    runs = [*(ordinary() for _ in range(5)), collection()]
    return write_verdicts(tmp_path / "local.jsonl", runs)


def spans_of(path):
    lines = map(json.loads, path.read_text().splitlines())
    scopes = [s for line in lines for r in line["resourceSpans"] for s in r["scopeSpans"]]
    return [span for scope in scopes for span in scope["spans"]]


@pytest.fixture
def request_trace(save):
    return save(
        otlp(
            otlp_span("GET", 1, 0, 0, 9000),
            otlp_span("predict", 2, 1, 1000, 3000),
            otlp_span("encode", 3, 2, 1500, 2500),
            otlp_span("predict", 4, 3, 1600, 1700),
            otlp_span("predict", 5, 1, 4000, 8000),
            otlp_span("db", 6, 1, 8000, 8500),
        )
    )


def test_a_report_is_of_our_runs_even_if_their_spans_went_by_another_way(tmp_path):
    ours = {"infer_model_name": "m", "infer_operation_type": "Add"}
    path = saved(
        tmp_path,
        {"result": otlp(otlp_span("GET", 1, 0, 0, 9), otlp_span("add", 3, 2, 2, 7, **ours))},
    )
    assert [(m.name, m.jobs[0].total_ns) for m in analysis.analyze(path).models] == [("m", 5)]
    assert b"".join(json_lines(read_records(path))).count(b'"spanId"') == 2


def test_each_of_many_json_lines_is_decoded_once(save, monkeypatch):
    lines = [json.dumps(otlp(otlp_span("a", n, 0, 0, 1))) for n in range(1, 501)]
    path, sizes, decode = save("\n".join(lines).encode()), [], files.decode_objects
    monkeypatch.setattr(
        files, "decode_objects", lambda text: sizes.append(len(text)) or decode(text)
    )
    assert len(read_records(path)) == 500
    assert sum(sizes) < 4 * path.stat().st_size


def test_otlp_lines_gathered_into_an_array_are_read(save):
    requests = [otlp(otlp_span("GET", 1, 0, 0, 9)), otlp(otlp_span("call", 2, 1, 1, 8))]
    assert outline(read_records(save(requests))) == ["GET", "  call"]


def test_a_link_keeps_its_trace_state(save):
    link = {"traceId": "1" * 32, "spanId": "2" * 16, "traceState": "vendor=1"}
    records = read_records(save(otlp(otlp_span("a", 1, 0, 1, 2) | {"links": [link]})))
    assert b'"vendor=1"' in b"".join(json_lines(records))


def test_the_api_gives_base64_and_says_when_a_trace_is_partial(local, save):
    spans = spans_of(local)
    for span in spans:
        for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
            span[key] = base64.b64encode(bytes.fromhex(span[key])).decode()
    first = {"batches": otlp(*spans)["resourceSpans"]}
    assert analysis.analyze(save(first)) == analysis.analyze(local)
    report = analysis.analyze(save({"trace": otlp(*spans), "status": "PARTIAL"}))
    assert report.models == analysis.analyze(local).models
    assert "only part of the trace" in report.warnings[0]


def test_grafana_passes_times_through_floats(local, save):
    spans = spans_of(local)
    for span in spans:
        start, end = int(span["startTimeUnixNano"]), int(span["endTimeUnixNano"])
        span["startTimeUnixNano"] = start / 1e6 * 1e6
        span["endTimeUnixNano"] = (start / 1e6 + (end - start) / 1e6) * 1e6
        span["attributes"].append({"key": "unset", "value": {"stringValue": None}})
        span["links"] = [{"traceId": "abc", "spanId": "00000000000000ff"}]
    path = save({"batches": [{"instrumentationLibrarySpans": [{"spans": spans}]}]})
    actual, expected = analysis.explain(path), analysis.explain(local)
    assert actual.run.trace_id == expected.run.trace_id
    assert actual.run.cause == "gc"
    assert {job.name: job.self_ns for job in actual.jobs} == pytest.approx(
        {job.name: job.self_ns for job in expected.jobs}, abs=1500
    )
    for record in read_with_warnings(path)[0]:
        assert max(entry[1] for entry in record.unpacked()) <= record.end_ns
        assert record.run.attributes["unset"] is None


def test_jobs_that_lost_their_parents_are_no_runs(local, save):
    spans = [span | {"parentSpanId": ""} for span in spans_of(local)]
    records, warnings = read_with_warnings(save(otlp(*spans)))
    assert len(records) == 6
    assert warnings == ["left out job spans that name no parent: 18"]


@pytest.mark.parametrize(
    ("now", "start", "end", "is_child"),
    [
        (NOW, 5000, 9_000_001, True),
        (NOW, -1, 9_001_000, True),
        (NOW, 5000, 9_001_001, False),
        (NOW - 123_000, 1_000_000, 9_700_000, True),
        (NOW - 123_000, 1_000_000, 10_000_001, False),
    ],
)
def test_a_child_may_be_one_rounding_step_out(now, start, end, is_child, save):
    spans = otlp_span("a", 1, 0, 0, 9_000_000, now), otlp_span("b", 2, 1, start, end, now)
    records, _ = read_with_warnings(save(otlp(*spans)))
    inside = [{"b": (max(start, 0), 9_000_000)}]
    assert list(map(job_times, records)) == (inside if is_child else [{}, {}])


def test_run_says_which_spans_are_runs(request_trace):
    records, warnings = read_with_warnings(request_trace, run="predict")
    runs = [record for record in records if record.model]
    assert [list(job_times(run)) for run in runs] == [["encode", "encode > predict"], []]
    assert {run.run.attributes["infer.run.rule"] for run in runs} == {"each span named predict"}
    assert warnings == ["left out spans that are neither runs nor jobs, such as 'GET', 'db': 2"]
    assert [record.model for record in read_with_warnings(request_trace)[0]] == ["GET"]


def test_a_run_that_matches_nothing_gets_likely_names(request_trace):
    assert "no span is named 'predcit'; try 'predict', 'GET'" in refusal(
        request_trace, run="predcit"
    )


def test_run_does_not_apply_to_our_spans():
    records, warnings = read_with_warnings(JAEGER, run="GET /embed")
    assert [record.model for record in records if record.model] == ["minilm"] * 3
    assert warnings[0].startswith("--run is ignored")


def test_different_spans_with_the_same_ids_are_counted(save):
    first, second = otlp_span("a", 1, 0, 0, 5), otlp_span("a", 1, 0, 7, 9)
    assert read_with_warnings(save(otlp(first, first)))[1] == []
    assert read_with_warnings(save(otlp(first, second)))[1] == [
        "left out spans whose ids a different span has too: 1"
    ]
