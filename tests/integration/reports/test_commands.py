"""`report`, `diff` and `explain`, as commands."""

import json
import re

import pytest

import otel_infer as oi
from otel_infer import analysis
from support.processes import DATA, cli, error_line
from support.profiles import write_cut_off, write_noisy, write_trtexec
from support.traces import write_runs
from support.verdicts import (
    SLOW_TRACE,
    collection,
    ordinary,
    slow_head,
    write_judged_runs,
    write_verdicts,
)


@pytest.mark.parametrize("count", [5, 10**30])
def test_too_many_warmups_is_an_error(tmp_path, count):
    path = write_runs(tmp_path / "t.json", [{"a": 1}] * 2)
    assert "no run is left after 2 warm-ups" in error_line("report", path, "--warmup", count)


@pytest.mark.parametrize(("scale", "status"), [(1.06, 0), (1.2, 1)])
def test_diff_exits_with_1_over_the_limit(tmp_path, scale, status):
    files = write_noisy(tmp_path, 1), write_noisy(tmp_path, 2, every=scale)
    result = cli("diff", *files, "--fail-over", "10%", check=False)
    assert result.returncode == status
    assert ("over the limit" in result.stdout) == bool(status)


def test_too_few_runs_earn_a_warning_and_cannot_pass_a_limit(tmp_path):
    files = write_noisy(tmp_path, 1, 3), write_noisy(tmp_path, 2, 4, every=16)
    assert "too few runs to judge (3 and 4); it takes 11 of each" in cli("diff", *files).stderr
    result = cli("diff", *files, "--fail-over", "10%", check=False)
    assert result.returncode == 2
    assert "cannot pass a model that has too few runs" in result.stderr
    assert "(the run)" in result.stdout


def test_report_prints_every_table_if_asked(tmp_path):
    path = write_judged_runs(tmp_path / "t.json")
    text = cli("report", path, "--full").stdout
    assert text == analysis.render(analysis.analyze(path), full=True)
    assert "By backend" in text


def test_diffs_errors_exit_with_2(tmp_path):
    path = write_noisy(tmp_path, 1, 1)
    assert "is not a percentage" in error_line("diff", path, path, "--fail-over", "0.1")
    assert "no successful run" in error_line(
        "diff", path, DATA / "onnxruntime" / "ort_failed_run.json"
    )


def test_explain_prints_what_the_function_renders_and_takes_the_options_of_report(tmp_path):
    path = write_judged_runs(tmp_path / "t.json")
    assert cli("explain", path).stdout == analysis.render(analysis.explain(path))
    cli("explain", path, "--trace-id", SLOW_TRACE, "--format", "json", "-o", tmp_path / "out")
    found = json.loads((tmp_path / "out").read_text())
    head = {"name": "head", "typical_ns": 900_000, "extra_ns": 20_000_000, "share_of_gap": 1}
    assert found["run"]["job"] == "head"
    assert found["jobs"][0].items() >= head.items()
    text = cli("explain", path, "--format", "markdown", "--top", 1, "--warmup", 1).stdout
    assert "| norm |" in text
    assert "and 3 more" in text
    assert "of the 23 runs" in text
    assert "would replace its input" in error_line("explain", path, "-o", path)
    assert "no run has the trace id" in error_line("explain", path, "--trace-id", "f" * 32)


def test_explain_picks_among_the_runs_of_one_trace(tmp_path):
    runs = [ordinary(trace=7), slow_head(trace=7, model="b"), ordinary(trace=7), collection()]
    path = write_verdicts(tmp_path / "t.json", runs)
    text = cli("explain", path, "--trace-id", "7", "--top", 1).stdout
    assert text.startswith("b: a run of 26.0 ms")
    assert "It is the slowest of the 3 runs in this trace." in text
    assert re.search(r"\nabc0000000000000 +m +6.00 ms\nand 1 more\nPick one with --span-id", text)
    assert "span abc0000000000002" in cli("explain", path, "--span-id", "ABC0000000000002").stdout
    with pytest.raises(oi.ProfileError, match=r"no run has the span id abc0+3 in this trace"):
        analysis.explain(path, trace_id=7, span_id="abc0000000000003")


def test_what_needs_runs_refuses_totals(tmp_path):
    path = write_trtexec(tmp_path / "t.json", [("a", 20, 0.1)])
    assert "only report and diff can read it" in error_line("explain", path)
    assert "no runs or timeline" in error_line(
        "convert", path, "--to", "chrome", "-o", tmp_path / "o"
    )
    assert "--fail-over needs runs" in error_line("diff", path, path, "--fail-over", "5%")
    assert "no warm-up runs to skip" in analysis.analyze(path, warmup=1).warnings[0]


def test_an_unfinished_run_is_neither_used_nor_left_out_in_silence(tmp_path):
    # The converted file is whole, so nothing else warns of the run.
    path = tmp_path / "whole.json"
    cli("convert", write_cut_off(tmp_path / "t.json", 5), "--to", "chrome", "-o", path)
    report = analysis.analyze(path)
    assert report.models[0].runs.count == 4
    assert report.warnings == ["m: left out 1 run that may be unfinished"]
    report = analysis.analyze(path, warmup=4)
    assert report.models[0].runs.count == 1
    assert report.warnings == ["m: the figures are of 1 run that may be unfinished"]


def test_a_file_without_runs_says_what_was_left_out(tmp_path):
    path = tmp_path / "t.json"
    path.write_text(json.dumps([{"ph": half, "name": "a", "ts": 1, "id": 1} for half in "be"]))
    expected = f"otel-infer: {path}: no runs; left out asynchronous or unknown events: 2"
    assert error_line("report", path) == expected
    assert error_line("convert", path, "--to", "chrome", "-o", tmp_path / "out.json") == expected
