"""The rows of a report, and its formats."""

import csv
import io
import json
import random
import re

import numpy as np
import pytest
from markdown_it import MarkdownIt

import otel_infer as oi
from otel_infer import analysis
from support.processes import DATA
from support.slices import event, write_trace
from support.traces import write_runs

HOSTILE = ["=1+1", "<img src=x onerror=alert(1)>", "a|b `c` [d](e) *f*", "\x1b[2J[red]\nx"]


def test_a_report_says_why_its_shares_pass_the_whole(tmp_path):
    alone = [event("ProfilerStep#1", 0, 100, "user_annotation"), event("mm", 5, 90, "cpu_op")]
    note = "on several threads at once"
    assert note not in analysis.render(analysis.analyze(write_trace(tmp_path, alone)))
    both = [*alone, event("mm", 5, 90, "cpu_op", tid=2)]
    report = analysis.analyze(write_trace(tmp_path, both))
    assert note in analysis.render(report)
    text = analysis.render(report, full=True)
    assert "180.0%" in text
    assert text.count(note) == 4


def test_rows_hold_counts_times_and_percentiles(tmp_path):
    durations = [random.Random(n).randrange(1, 1000) for n in range(50)]
    path = write_runs(tmp_path / "t.json", [{"a": 10**6}] + [{"a": d, "b": 5} for d in durations])
    (model,) = analysis.analyze(path, path, warmup=1).models
    a, b = model.jobs
    whole = sum(durations) + 7 * 50
    assert model.runs.count == 100
    assert a.count == 100
    assert a.total_ns == 2000 * sum(durations)
    assert b.self_ns == 500_000
    assert [a.p50_ns, a.p95_ns, a.p99_ns] == pytest.approx(
        np.percentile(durations * 2, [50, 95, 99]) * 1000
    )
    assert a.share == pytest.approx(sum(durations) / whole)
    assert model.unaccounted.share == pytest.approx(100 / whole)
    assert [(row.name, row.count) for row in model.backends] == [("unknown", 200)]


def test_self_time_leaves_out_children():
    (model,) = analysis.analyze(DATA / "onnxruntime" / "ort_loop_if_run.json").models
    assert model.jobs[0].name == "loop"
    assert model.jobs[0].total_ns == 117_000
    assert model.jobs[0].self_ns == 70_000
    assert sum(row.share for row in [*model.jobs, model.unaccounted]) == pytest.approx(1)
    assert model.flame.children["loop"].children["body_mm"].total_ns == 21_000


def test_the_gap_is_charged_to_what_varies_and_not_to_what_is_largest(tmp_path):
    runs = [{"large": 9000, "cache": 10, "copy": 10} for _ in range(38)]
    runs[7:7] = [{"large": 9000, "cache": 310, "copy": 10, "retry": 99}] * 2
    slow = analysis.analyze(write_runs(tmp_path / "t.json", runs)).models[0].slow_runs
    assert slow.count == 2
    assert slow.slow_ns - slow.median_ns == 400_000
    assert slow.trace_ids == []
    assert [(cause.name, cause.share_of_gap) for cause in slow.causes[:4]] == [
        ("cache", 0.75),
        ("retry", 0.2475),
        ("(in no job)", 0.0025),
        ("copy", 0),
    ]


def test_a_live_trace_gives_failures_and_events(configure, tmp_path):
    telemetry = configure(chrome_trace=tmp_path / "trace.json")
    tokenize = oi.register_event("tokenize")
    with pytest.raises(KeyError), telemetry.run("m") as run, run.job(oi.Job("a")):
        raise KeyError
    for _ in range(4):
        with telemetry.run("m") as run, run.job(oi.Job("a")), tokenize:
            tokenize.add(2)
    assert telemetry.shutdown()
    report = analysis.analyze(tmp_path)
    (model,) = report.models
    assert model.failures == {"KeyError": 1}
    assert model.runs.count == 4
    assert model.jobs[0].failures == 1
    assert [(e.name, e.count, e.value) for e in model.events] == [("tokenize", 4, 8)]
    assert "1 failed with KeyError" in analysis.render(report)


def test_names_stay_text_in_every_format(tmp_path):
    report = analysis.analyze(
        write_runs(tmp_path / "t.json", [dict.fromkeys(HOSTILE, 5)] * 3, HOSTILE[2])
    )
    shown = [name.replace("\x1b", "\\x1b").replace("\n", "\\n") for name in HOSTILE]
    assert all(name in analysis.render(report) for name in shown)
    assert {
        row["name"] for row in json.loads(analysis.render(report, "json"))["models"][0]["jobs"]
    } == set(HOSTILE)
    rows = csv.DictReader(io.StringIO(analysis.render(report, "csv")))
    assert {row["name"] for row in rows if row["section"] == "job"} == {"'=1+1", *shown[1:]}
    tokens = MarkdownIt().enable("table").parse(analysis.render(report, "markdown"))
    inline = [part for token in tokens for part in token.children or ()]
    assert {part.type for part in inline} == {"text"}
    assert {part.content for part in inline} >= set(shown)


def test_a_job_of_many_operations_is_short_in_tables_and_whole_in_data(tmp_path):
    types = ["CONV_2D", "DEPTHWISE_CONV_2D", "CONV_2D", "ADD"] * 25 + ["SOFTMAX"]
    job = oi.Job("partition", "xnnpack", map(oi.Operation, types))
    with oi.configure(chrome_trace=tmp_path / "trace.json") as telemetry:
        with telemetry.run("m") as run, run.job(job):
            pass
    report, whole = analysis.analyze(tmp_path), "+".join(types)
    for format in ("table", "markdown", "html"):
        text = re.sub(r'title="[^"]*"', "", analysis.render(report, format))
        assert "CONV_2D×50+DEPTHWISE_CONV_2D×25+26 more" in text
        assert "ADD+CONV_2D" not in text
    assert all(whole in analysis.render(report, format) for format in ("json", "csv", "html"))
