"""The explanation of one run."""

import json
import re

import pytest

import otel_infer as oi
from otel_infer import analysis
from support.processes import DATA
from support.traces import write_runs
from support.verdicts import (
    LONG,
    SLOW_TRACE,
    collection,
    ordinary,
    respelt_collection,
    slow,
    slow_head,
    trace_id,
    write_judged_runs,
    write_verdicts,
)


@pytest.fixture(params=["t.json", "t.jsonl"])
def path(request, tmp_path):
    return write_judged_runs(tmp_path / request.param)


def test_it_prints_the_verdict_the_vitals_and_the_jobs(path):
    text = analysis.render(analysis.explain(path))
    assert text.startswith(
        f"m: a run of 36.0 ms, at 2027-01-15 08:00:00.864 UTC, trace {trace_id(22)}"
    )
    for line in (
        "Cause: gc",
        "Evidence: It was gc.",
        "Excess: 30.0 ms over a typical 6.00 ms",
        "Vitals: 5.90 ms on the CPU, 30.0 ms in garbage collection",
        "Picked: It is the slowest run in the files that was judged slow, first runs aside.",
        "Of the gap, 100.0% goes to gc, and not to a job.",
        "The baseline is 6.00 ms, from the files' 4 ordinary runs at this input shape nearest",
    ):
        assert f"\n{line}" in text
    assert re.search(r"\nnorm +30.1 ms +30.0 ms gc +100 µs +0 ns\n", text)


@pytest.mark.parametrize(
    "pasted",
    [
        SLOW_TRACE,
        SLOW_TRACE.upper(),
        f"0x{SLOW_TRACE}",
        f' "{SLOW_TRACE}"\n',
        SLOW_TRACE[:7],
        SLOW_TRACE[1:],
        SLOW_TRACE[1:8],
        f"00-{SLOW_TRACE}-b7ad6b7169203331-01",
        f"Traceparent: 00-{SLOW_TRACE}-b7ad6b7169203331-01",
        "0af76519-16cd-43dd-8448-eb211c80319c",
        int(SLOW_TRACE, 16),
    ],
)
def test_an_id_is_taken_as_people_paste_it(path, pasted):
    assert analysis.explain(path, trace_id=pasted).run.trace_id == SLOW_TRACE


def test_a_wrong_id_gets_a_clear_error(path, tmp_path):
    for malformed in ("", "0x", "xyz", SLOW_TRACE + "0", f"00-{SLOW_TRACE}"):
        with pytest.raises(oi.ProfileError, match="is not a trace id: give its 32 hex"):
            analysis.explain(path, trace_id=malformed)
    with pytest.raises(oi.ProfileError, match=r"no run has the trace id f{32}"):
        analysis.explain(path, trace_id="f" * 32)
    with pytest.raises(oi.ProfileError, match="skipped as warm-ups: 1 run"):
        analysis.explain(path, trace_id=trace_id(0), warmup=1)
    twins = write_verdicts(
        tmp_path / "twins.json", [ordinary(trace=0xAB << 120 | n) for n in (1, 2)]
    )
    with pytest.raises(oi.ProfileError, match=r"2 trace ids begin with ab, as ab0+1, ab0+2 do"):
        analysis.explain(twins, trace_id="ab")
    with pytest.raises(oi.ProfileError, match="these files have no trace ids"):
        analysis.explain(write_runs(tmp_path / "other.json", [{"a": 1}]), trace_id=SLOW_TRACE)


def test_it_says_which_rule_picked_the_run(tmp_path):
    def picked(*runs):
        found = analysis.explain(write_verdicts(tmp_path / "t.json", runs))
        return found.run.cause, found.picked

    first = slow("first_run", scale=9)
    assert picked(first) == ("first_run", "It is the only run in the files.")
    assert picked(first, ordinary()) == (
        "first_run",
        "It is the slowest of the 2 runs in the files.",
    )
    assert picked(first, slow_head(model="other"))[0] == "job"
    cause, rule = picked(ordinary(LONG, 9), slow_head())
    assert cause == ""
    assert rule.endswith(f"the slowest in trace {trace_id(1)}.")


def test_without_ordinary_runs_of_its_shape_the_baseline_is_the_verdicts(tmp_path):
    path = write_verdicts(tmp_path / "t.json", [ordinary(LONG, 2), collection(9000), slow_head()])
    found = analysis.explain(path)
    assert [(job.name, job.typical_ns, job.share_of_gap) for job in found.jobs[:2]] == [
        ("head", 900_000, 1),
        ("matmul", None, 0),
    ]
    assert found.baseline == "verdict"
    assert "The baseline is the verdict's" in analysis.render(found)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (slow("first_run"), "There is no baseline"),
        (slow_head(detailed=False), "The files hold no jobs of this run."),
        (slow_head(failed=True), "The run failed, so it may have ended before some of its jobs."),
        (ordinary(), "No verdict: the run was not judged, or was not found slow."),
    ],
)
def test_it_says_what_is_missing(tmp_path, run, message):
    assert message in analysis.render(analysis.explain(write_verdicts(tmp_path / "t.jsonl", [run])))


def test_a_run_is_not_its_own_baseline(tmp_path):
    path = write_verdicts(tmp_path / "t.json", [ordinary(extra={"head": n}) for n in (0, 10, 30)])
    found = analysis.explain(path, trace_id=trace_id(1))
    assert found.jobs[0].extra_ns == 10_000
    assert found.jobs[0].share_of_gap == 0
    assert "nothing is blamed" in found.notes[0]


def test_executions_of_one_job_are_added_up():
    found = analysis.explain(DATA / "onnxruntime" / "ort_loop_if_run.json", model="named")
    times = {job.name: job.self_ns for job in found.jobs}
    assert found.run.model == "named"
    assert times["body_mm"] == 21_000
    assert sum(times.values()) == found.run.duration_ns
    assert "vitals were not measured" in found.notes[-1]


def test_jobs_whose_run_span_went_elsewhere_are_no_baseline_and_not_blamed(tmp_path):
    path = write_verdicts(
        tmp_path / "t.jsonl", [slow("gil", {"norm": 9000}), ordinary(), ordinary()]
    )
    request = json.loads(path.read_text())
    scope = request["resourceSpans"][0]["scopeSpans"][0]
    scope["spans"] = [span for span in scope["spans"] if span["name"] != "infer m"]
    path.write_text(json.dumps(request))
    found = analysis.explain(path)
    assert "the span with its verdict is not in this file" in found.run.explanation
    assert found.jobs[0].extra_ns == 9_000_000
    assert found.shares_by_cause == {"unknown": 1}


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
@pytest.mark.parametrize("spell", [int, str, float, "{:e}".format])
def test_numbers_in_any_spelling_are_read(tmp_path, name, spell):
    path = write_verdicts(tmp_path / name, [respelt_collection(spell)])
    found = analysis.explain(path)
    assert found.run.typical_ns == 6_000_000
    assert found.run.own_work
    assert found.warnings == []
    assert found.jobs[0].pause_ns == 30_000_000
    assert found.jobs[0].typical_ns == 100_000


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
@pytest.mark.parametrize("wrong", [[1, 2], {"a": 1}, None, -5, float("nan"), "1e99", True], ids=str)
def test_values_of_the_wrong_type_are_unknown_and_said_to_be(tmp_path, name, wrong):
    run = collection(job="norm")
    for attributes in (run.attributes, run.marks["norm"]):
        attributes |= dict.fromkeys(attributes, wrong)
    path = write_verdicts(tmp_path / name, [run, ordinary(), ordinary()])
    found, report = analysis.explain(path), analysis.analyze(path)
    assert found.run.typical_ns is None
    assert found.run.vitals == {}
    assert found.jobs[0].pause_ns == 0
    assert found.run.cause
    assert not any(job.share_of_gap for job in found.jobs)
    warning = "infer.slow.typical_ns is not a whole number from 0 up in 1 span"
    assert any(warning in message for message in report.warnings)
    for format in ("table", "json", "markdown", "csv", "html"):
        assert trace_id(0) in analysis.render(report, format)
