"""What `report`, `explain` and `diff` say when the files or the arguments would mislead them."""

import json
import math
import os

import pytest

import otel_infer as oi
from otel_infer import analysis
from otel_infer._model.attributes import SIZE_UNKNOWN
from support import verdicts
from support.processes import cli, error_line
from support.traces import write_runs


def cut_off(path, runs):
    text = write_runs(path, [{"a": 100, "b": 50}] * runs).read_text()
    path.write_text(text[:-30])
    return path


def test_a_run_that_was_cut_off_is_skipped_if_it_is_a_warm_up(tmp_path):
    with pytest.raises(oi.ProfileError, match="no run is left after 5 warm-ups"):
        analysis.analyze(cut_off(tmp_path / "t.json", 5), warmup=100)


def test_an_unfinished_run_is_neither_used_nor_left_out_in_silence(tmp_path):
    # The converted file is whole, so nothing else warns of the run.
    path = tmp_path / "whole.json"
    cli("convert", cut_off(tmp_path / "t.json", 5), "--to", "chrome", "-o", path)
    report = analysis.analyze(path)
    assert report.models[0].runs.count == 4
    assert report.warnings == ["m: left out 1 run that may be unfinished"]
    report = analysis.analyze(path, warmup=4)
    assert report.models[0].runs.count == 1
    assert report.warnings == ["m: the figures are of 1 run that may be unfinished"]


def test_runs_that_are_in_two_files_earn_a_warning(tmp_path):
    first = verdicts.write(tmp_path / "a.json", [verdicts.ordinary()] * 3)
    second = verdicts.write(tmp_path / "b.jsonl", [verdicts.ordinary()] * 5)
    others = verdicts.write(tmp_path / "c.json", [verdicts.ordinary(trace=7)] * 3)
    assert analysis.analyze(first, second).warnings == [
        f"{second}: counted twice, since an earlier file has the same ids: 3 runs"
    ]
    assert analysis.analyze(first, others).warnings == []


def test_runs_whose_jobs_were_dropped_earn_a_warning(tmp_path):
    capped = verdicts.ordinary()
    capped.attributes["infer.jobs.dropped"] = 2
    whole = verdicts.write(tmp_path / "whole.jsonl", [verdicts.ordinary()] * 20)
    path = verdicts.write(tmp_path / "capped.jsonl", [verdicts.ordinary(), *[capped] * 19])
    (warning,) = analysis.compare(whole, path).warnings
    assert warning.startswith(f"{path}: runs with dropped jobs")
    assert warning.endswith(": 19")
    # The caps leave a Chrome trace whole, although its runs have the attribute.
    assert analysis.analyze(verdicts.write(tmp_path / "t.json", [capped])).warnings == []


def test_runs_without_their_own_span_earn_a_warning(tmp_path):
    path = verdicts.write(tmp_path / "t.jsonl", [verdicts.ordinary(outside=4000)] * 3)
    requests = [json.loads(line) for line in path.read_text().splitlines()]
    for request in requests:
        for scope in (s for one in request["resourceSpans"] for s in one["scopeSpans"]):
            scope["spans"] = [span for span in scope["spans"] if span["name"] != "infer m"]
    path.write_text(json.dumps(requests))
    report = analysis.analyze(path)
    assert report.models[0].runs.mean_ns == 6_000_000
    (warning,) = report.warnings
    assert warning.startswith(f"{path}: runs without their own span")
    assert warning.endswith(": 3")


@pytest.mark.parametrize("share", [math.nan, -0.5])
def test_a_limit_that_is_no_share_is_refused(tmp_path, share):
    path = write_runs(tmp_path / "t.json", [{"a": 100}] * 30)
    with pytest.raises(ValueError, match="fail_over must be"):
        analysis.compare(path, path, fail_over=share)


def test_a_file_without_runs_says_what_was_left_out(tmp_path):
    path = tmp_path / "t.json"
    path.write_text(json.dumps([{"ph": half, "name": "a", "ts": 1, "id": 1} for half in "be"]))
    expected = f"otel-infer: {path}: no runs; left out asynchronous or unknown events: 2"
    assert error_line("report", path) == expected
    assert error_line("convert", path, "--to", "chrome", "-o", tmp_path / "out.json") == expected


def test_json_can_hold_a_warning_about_a_file_whose_name_is_not_utf8(tmp_path):
    path = cut_off(tmp_path / os.fsdecode(b"\xff.json"), 5)
    found = json.loads(analysis.render(analysis.analyze(path), "json"))
    assert r"\udcff.json: cut off" in found["warnings"][0]


def test_json_can_hold_the_lone_surrogates_that_a_console_printed(tmp_path):
    span = {
        "name": "a\ud800",
        "context": {"trace_id": "0x1", "span_id": "0x2"},
        "kind": "SpanKind.INTERNAL",
        "start_time": "2024-01-01T00:00:00Z",
        "end_time": "2024-01-01T00:00:01Z",
        "attributes": {"infer.input.shapes": "b\ud800"},
    }
    (path := tmp_path / "log.txt").write_text(json.dumps(span))
    (model,) = json.loads(analysis.render(analysis.analyze(path), "json"))["models"]
    assert (model["name"], model["input_shapes"][0]["name"]) == (r"a\ud800", r"b\ud800")


def test_converting_to_exec_time_says_which_jobs_have_no_size(tmp_path):
    with oi.configure(chrome_trace=(trace := tmp_path / "t.json")) as telemetry:
        with telemetry.run("m") as run:
            for job in (
                oi.Job("sized", "cpu", [oi.Operation("Add", 8)]),
                oi.Job("plain", "cpu", [oi.Operation("Mul")]),
                oi.Job("dynamic", "cpu", [oi.Operation("Div")], {SIZE_UNKNOWN: True}),
            ):
                with run.job(job):
                    pass
    said = cli("convert", trace, "--to", "exec-time", "-o", tmp_path / "e.json").stderr
    assert "their size is unknown: 1" in said
    assert "counts as 0: 1" in said


def test_a_negative_number_of_rows_is_refused(tmp_path):
    path = write_runs(tmp_path / "t.json", [{"a": 100}] * 3)
    with pytest.raises(ValueError, match="top"):
        analysis.render(analysis.analyze(path), top=-1)
