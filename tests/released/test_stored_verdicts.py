"""Stored files with verdicts, short names and a batch. They too are never written again."""

import json
import shutil
from pathlib import Path

import pytest

import otel_infer as oi
from otel_infer import analysis
from support.inference import infer
from support.processes import DATA, cli, error_line
from support.traces import write_runs

FORMATS = DATA / "formats"
TRACE, LINES = FORMATS / "trace-1-verdicts.json", FORMATS / "otlp-1-verdicts.jsonl"
QUERY, FIRST_TRACE = "encoder.layer.0.query", "d2a0adcaf5b2aad4817096a217308277"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def holds(new, old):
    """Whether JSON has all that it had, whatever it has gained."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(any(holds(one, value) for one in new) for value in old)
    return new == old


@pytest.mark.parametrize("path", [TRACE, LINES], ids=lambda path: path.name)
def test_verdicts_are_reported_and_explained(path):
    (model,) = analysis.analyze(path).models
    assert [job.name for job in model.jobs] == [QUERY, "pool"]
    assert {group.cause for group in model.slow_by_cause} == {"first_run", "job"}
    found = analysis.explain(path)
    run, job = found.run, found.jobs[0]
    assert (run.cause, run.job, run.input_shapes) == ("job", QUERY, "x[1,16]")
    assert (run.duration_ns, run.typical_ns, run.excess_ns) == (30_247_418, 1_232_391, 29_015_027)
    assert (run.vitals["infer.run.idle_ns"], found.baseline) == (264_306, "verdict")
    assert (job.name, job.self_ns, job.typical_ns) == (QUERY, 30_012_718, 1_008_917)
    assert run.explanation in analysis.render(found, "markdown").replace("\\", "")
    for trace_id in (int(FIRST_TRACE, 16), "0xD2A0", f"00-{FIRST_TRACE}-{'1' * 16}-01"):
        assert analysis.explain(path, trace_id=trace_id).run.cause == "first_run"


def test_explain():
    cli("explain", TRACE, "--trace-id", "d2a0", "--span-id", "b488", "--format=json", "-o", "out")
    assert json.loads(Path("out").read_text())["run"]["trace_id"] == FIRST_TRACE
    assert QUERY in cli("explain", TRACE, "--top", 1, "--warmup", 1, "--format=markdown").stdout
    assert "abc" in error_line("explain", TRACE, "--trace-id", "abc")


def test_run_says_which_slices_are_runs():
    path = write_runs(Path("t.json"), [{"conv": 100, "pool": 10}] * 3)
    said = cli("explain", path, "--run", "conv", "--model", "named", "--format=json").stdout
    assert holds(json.loads(said), {"run": {"model": "named", "duration_ns": 100_000}})
    assert analysis.analyze(path, run="whole-file").models[0].runs.count == 1
    assert analysis.compare(path, path, run="pool").models[0].runs_after == 3


def test_convert_writes_what_it_wrote():
    cli("convert", TRACE, "--to", "otlp-json", "-o", "lines")
    old = json.loads(LINES.read_text())
    del old["resourceSpans"][0]["scopeSpans"][0]["scope"]["version"]
    assert holds([json.loads(line) for line in Path("lines").read_text().splitlines()], [old])
    cli("convert", LINES, "--to", "exec-time", "-o", "e.json")
    stored = shutil.copy(FORMATS / "exec-time-1-verdicts.json", "stored.json")
    assert json.loads(Path("e.json").read_text()) == json.loads(Path(stored).read_text())
    assert oi.ExecTimeTable(stored).lookup("npu", "Linear", False, 4096) == 15_518


def test_a_new_trace_has_the_parts_of_format_1(configure):
    telemetry = configure(chrome_trace="t.json")
    with telemetry.load("m"):
        pass
    with telemetry.batch([telemetry.ticket()]):
        infer(telemetry)
    assert telemetry.flush()
    events = json.loads(Path("t.json").read_text())
    slices = {"load": "load m", "span": "batch m", "run": "infer m", "job": "a"}
    assert holds(events, [{"ph": "X", "cat": cat, "name": name} for cat, name in slices.items()])
    assert holds(events, [{"name": "otel_infer", "ph": "M", "args": {"format": 1}}])
    assert holds(events, [{"name": "resident memory", "ph": "C"}])
    args = {event["name"]: event.get("args") for event in events}
    assert int(args["otel_infer_clock"]["base_time_unix_ns"]) > 0
    assert args["a"].keys() >= {"trace_id", "span_id", "parent_span_id", "infer.backend"}
