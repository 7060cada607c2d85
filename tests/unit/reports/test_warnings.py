"""What an analysis says when the files or the arguments would mislead it."""

import json
import math

import pytest

import otel_infer as oi
from otel_infer import analysis
from support.profiles import write_cut_off
from support.traces import write_runs
from support.verdicts import ordinary, write_verdicts


def test_a_run_that_was_cut_off_is_skipped_if_it_is_a_warm_up(tmp_path):
    with pytest.raises(oi.ProfileError, match="no run is left after 5 warm-ups"):
        analysis.analyze(write_cut_off(tmp_path / "t.json", 5), warmup=100)


def test_runs_that_are_in_two_files_earn_a_warning(tmp_path):
    first = write_verdicts(tmp_path / "a.json", [ordinary()] * 3)
    second = write_verdicts(tmp_path / "b.jsonl", [ordinary()] * 5)
    others = write_verdicts(tmp_path / "c.json", [ordinary(trace=7)] * 3)
    assert analysis.analyze(first, second).warnings == [
        f"{second}: counted twice, since an earlier file has the same ids: 3 runs"
    ]
    assert analysis.analyze(first, others).warnings == []


def test_runs_whose_jobs_were_dropped_earn_a_warning(tmp_path):
    capped = ordinary()
    capped.attributes["infer.jobs.dropped"] = 2
    whole = write_verdicts(tmp_path / "whole.jsonl", [ordinary()] * 20)
    path = write_verdicts(tmp_path / "capped.jsonl", [ordinary(), *[capped] * 19])
    (warning,) = analysis.compare(whole, path).warnings
    assert warning.startswith(f"{path}: runs with dropped jobs")
    assert warning.endswith(": 19")
    # The caps leave a Chrome trace whole, although its runs have the attribute.
    assert analysis.analyze(write_verdicts(tmp_path / "t.json", [capped])).warnings == []


def test_runs_without_their_own_span_earn_a_warning(tmp_path):
    path = write_verdicts(tmp_path / "t.jsonl", [ordinary(outside=4000)] * 3)
    requests = [json.loads(line) for line in path.read_text().splitlines()]
    for request in requests:
        for scope in (s for resource in request["resourceSpans"] for s in resource["scopeSpans"]):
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


def test_a_negative_number_of_rows_is_refused(tmp_path):
    path = write_runs(tmp_path / "t.json", [{"a": 100}] * 3)
    with pytest.raises(ValueError, match="top"):
        analysis.render(analysis.analyze(path), top=-1)
