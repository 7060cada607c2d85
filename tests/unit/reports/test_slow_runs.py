"""What a report makes of verdicts, and which jobs it blames."""

import csv
import io
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import otel_infer as oi
from otel_infer import analysis
from otel_infer._tools.analysis.breakdown import make_report
from otel_infer._tools.analysis.samples import Samples
from support.traces import write_runs
from support.verdicts import (
    LONG,
    SHORT,
    USUAL,
    collection,
    ordinary,
    records,
    slow,
    slow_head,
    trace_id,
    write_verdicts,
)

CANNOT_TELL = "a wait for a core cannot be told from a slow job"
TIMES = st.fixed_dictionaries({job: st.integers(-time, 9000) for job, time in USUAL.items()})
CAUSES = st.sampled_from(["gc", "job", "outside_jobs", "unknown", "first_run", "input_size"])


def report_of(runs):
    samples = Samples()
    for record in records(runs):
        samples.add(record)
    return make_report(samples)


def shares(runs):
    causes = report_of(runs).models[0].slow_runs.causes
    return {cause.name: round(cause.share_of_gap, 2) for cause in causes if cause.share_of_gap}


def many(count=20, **options):
    return [ordinary(**options) for _ in range(count)]


@pytest.fixture
def mixed(tmp_path):
    runs = [slow("first_run", scale=100), *many(), *many(4, shape=LONG, scale=9)]
    runs += [collection(30_000 + n) for n in range(5)] + [slow_head(failed=True)]
    return write_verdicts(tmp_path / "t.json", runs)


@pytest.mark.parametrize("format", ["table", "markdown"])
def test_it_opens_with_the_slow_runs_by_cause_and_then_the_shapes(mixed, format):
    text = analysis.render(analysis.analyze(mixed), format, full=True).replace("\\", "")
    expected = [
        "gc: 5 runs, 150 ms lost",
        f"36.0 ms, trace {trace_id(29)}: It was gc.",
        "and 2 more",
        f"26.0 ms, failed with KeyError, trace {trace_id(30)}: It was job.",
        "first_run: 1 run\n",
        "Latency by input shape",
        SHORT,
        LONG,
        "Why the slow runs were slow",
        "By backend",
    ]
    assert sorted(expected, key=text.index) == expected
    assert CANNOT_TELL not in text


def test_json_and_csv_hold_every_slow_run_and_shape(mixed):
    report = analysis.analyze(mixed)
    (model,) = json.loads(analysis.render(report, "json"))["models"]
    counts = [(group["cause"], len(group["runs"])) for group in model["slow_by_cause"]]
    assert counts == [("gc", 5), ("job", 1), ("first_run", 1)]
    assert model["slow_by_cause"][0]["runs"][0]["vitals"]["infer.run.gc_ns"] == 30_004_000
    shapes = [(row["name"], row["count"], row["p50_ns"]) for row in model["input_shapes"]]
    assert shapes == [(SHORT, 26, 6e6), (LONG, 4, 54e6)]
    assert "timeline" not in model
    rows = list(csv.DictReader(io.StringIO(analysis.render(report, "csv"))))
    sections = [row["section"] for row in rows[:10]]
    assert sections == ["slow_run"] * 7 + ["input_shape"] * 2 + ["runs"]
    first = [rows[0][key] for key in ("cause", "trace_id", "excess_ns", "explanation")]
    assert first == ["gc", trace_id(29), "30004000", "It was gc."]


def test_endless_shapes_take_a_bounded_table_that_counts_every_run():
    report = report_of([ordinary(f"ids[1,{n}]", 1 + n / 10) for n in range(500)])
    (model,) = report.models
    assert len(model.input_shapes) == 101
    assert model.input_shapes[-1].name == "(400 other shapes)"
    assert sum(row.count for row in model.input_shapes) == 500
    assert "and 490 runs at other shapes" in analysis.render(report, full=True)
    assert model.slow_runs is None
    assert "There is no baseline, so no job is blamed" in analysis.render(report)


@pytest.mark.parametrize("format", ["table", "json", "markdown", "csv", "html"])
def test_a_file_without_vitals_says_what_it_cannot_know(tmp_path, format):
    path = write_runs(tmp_path / "t.json", [{"a": 10}] * 9 + [{"a": 100}])
    text = analysis.render(analysis.analyze(path), format)
    assert CANNOT_TELL in text
    assert "a larger input would look like slow jobs" in text


@pytest.mark.parametrize("baseline", [0, 20], ids=["only slow runs", "with ordinary runs"])
@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (collection(), {"(gc)": 1}),
        (slow_head(), {"head": 1}),
        (slow("gil", {"norm": 30_000}), {"(gil)": 1}),
        (slow("a_later_cause", {"norm": 30_000}), {"(a_later_cause)": 1}),
        (slow("input_size", shape=LONG, scale=9), {"(input_size)": 1}),
        (slow("cpu_wait", {"matmul": 9000}, vitals={"queue_wait_ns": 8000}), {"(cpu_wait)": 1}),
        (slow("unknown", {"norm": 5000, "head": 5000}), {"norm": 0.5, "head": 0.5}),
        (slow("unknown", {"norm": 9000}, vitals={"queue_wait_ns": 4000}), {"(unknown)": 1}),
        (
            slow("job", {"head": 6000, "norm": 4000}, job="head", vitals={"gc_ns": 4000}),
            {"head": 0.6, "(unknown)": 0.4},
        ),
        (
            slow("gc", {"norm": 6000, "head": 4000}, pause=("norm", 6000), vitals={"gc_ns": 6000}),
            {"(gc)": 0.6, "head": 0.4},
        ),
        (
            slow("gc", {"norm": 9500, "head": 500}, pause=("norm", 9000), vitals={"gc_ns": 9000}),
            {"(gc)": 1},
        ),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_a_job_is_blamed_only_for_time_that_no_verdict_explains(run, expected, baseline):
    assert shares([*many(baseline), run, run, run]) == expected


def test_time_outside_the_jobs_and_our_own_work_blame_no_job():
    outside, ours = slow("outside_jobs", outside=9000), slow_head()
    ours.attributes["infer.slow.own_work"] = True
    assert shares([*many(), outside]) == {"(in no job)": 1}
    assert shares([outside]) == {"(outside_jobs)": 1}
    assert "head" not in shares([*many(), ours])
    assert "otel-infer's own work slowed it" in analysis.render(report_of([ours]))


def test_a_measured_pause_is_given_no_more_than_it_took():
    assert shares([collection(6000, outside=4000)]) == {"(gc)": 0.6, "(unknown)": 0.4}


def test_only_slow_runs_are_not_compared_with_each_other():
    """The slowest differs from the others only in `matmul`, which is not why any was slow."""
    runs = [slow_head() for _ in range(9)] + [
        slow("job", {"head": 20_000, "matmul": 90}, job="head")
    ]
    (model,) = report_of(runs).models
    assert shares(runs)["head"] == 1
    assert model.slow_runs.median_ns == 6e6
    assert "the baseline is the one in the verdict" in model.slow_runs.notes[0]
    assert "Most of these runs are slow ones" in model.notes[0]


def test_slow_runs_kept_without_a_verdict_are_no_baseline():
    kept = many(10, extra={"head": 20_000})
    assert shares([*kept, slow_head()]) == {"head": 1}  # Its typical time gives them away.
    (model,) = report_of([*many(200, detailed=False), *kept]).models  # So do the other spans.
    assert model.slow_runs is None
    assert "There is no baseline" in model.notes[-1]
    assert shares([*many(200, detailed=False), *kept, ordinary()]) == {"head": 1}
    assert "If Detail kept only slow runs" in report_of(kept).models[0].slow_runs.notes[-1]


def test_runs_are_compared_with_those_of_their_own_shape():
    runs = [*many(40), *many(10, shape=LONG, scale=9)]
    assert shares(runs) == {}
    assert shares([*runs, ordinary(extra={"norm": 9000})]) == {"norm": 1}
    assert shares([*runs, ordinary(LONG, 9, {"head": 30_000})]) == {"head": 1}
    (model,) = report_of([*runs, ordinary("ids[1,999]", 40)]).models
    assert "Left out for want of a baseline: 1 run." in model.slow_runs.notes


def test_a_long_input_is_set_beside_ordinary_runs_of_its_length():
    runs = [*many(), slow("input_size", shape=LONG, scale=9), *many(3, shape=LONG, scale=9)]
    assert shares(runs) == {}
    assert report_of(runs).models[0].slow_runs.median_ns == 54e6


def test_slow_runs_that_are_not_compared_are_counted():
    runs = [*many(), slow_head(), collection(detailed=False), ordinary(extra={"norm": 900})]
    assert report_of(runs).models[0].slow_runs.notes == [
        "Left out as slow but failed or without jobs: 1 run.",
        "Left out as less slow, and without a verdict: 1 run.",
    ]


def test_a_first_run_does_not_crowd_out_the_slow_run():
    assert shares([slow("first_run", {"matmul": 900_000}), *many(), slow_head()]) == {"head": 1}


def test_a_profiled_run_is_not_compared_with_unprofiled_ones():
    profiled = many(3, scale=2)
    for run in profiled:
        run.attributes["infer.time.profiled"] = True
    assert shares([*many(), *profiled]) == {}


@pytest.mark.parametrize("seed", range(5))
def test_noise_is_blamed_on_nothing(seed):
    draw = random.Random(seed).gauss
    runs = [
        ordinary(extra={job: draw(0, time / 20) for job, time in USUAL.items()}) for _ in range(200)
    ]
    report = report_of(runs)
    assert shares(runs) == {}
    assert report.models[0].slow_runs.is_noise
    assert "nothing is blamed" in analysis.render(report, full=True)
    assert "% of the gap" not in analysis.render(report, "html")


def test_a_job_that_grew_by_more_than_the_gap_has_all_of_it():
    assert shares([*many(), ordinary(extra={"head": 4600, "matmul": -4000})]) == {"head": 1}


@settings(max_examples=60)
@given(
    st.lists(
        st.builds(ordinary, st.sampled_from([SHORT, LONG]), extra=TIMES, detailed=st.booleans())
        | st.builds(slow, CAUSES, TIMES, job=st.just("head"), failed=st.booleans())
        | st.builds(slow, st.just("gc"), st.just({"norm": 50}), pause=st.just(("norm", 10**6))),
        min_size=1,
    )
)
def test_shares_stay_within_the_whole(runs):
    report = report_of(runs)
    (model,) = report.models
    splits = [[cause.share_of_gap for cause in model.slow_runs.causes]] if model.slow_runs else []
    splits += [
        [*(job.share_of_gap for job in run.jobs), *run.shares_by_cause.values()]
        for run in model.timeline.runs
    ]
    assert all(min(split, default=0) >= 0 and sum(split) < 1 + 1e-9 for split in splits)
    assert "</html>" in analysis.render(report, "html")


def test_the_chart_leaves_out_ordinary_runs_first_and_keeps_each_cause():
    runs = [*many(3000, detailed=False), slow_head(7000), ordinary(extra={"head": 9000})]
    report = report_of(runs)
    timeline = report.models[0].timeline
    assert [found.run.cause for found in timeline.runs[-2:]] == ["job", ""]
    assert len(timeline.runs) == 602
    assert timeline.outliers == [601]
    assert "leaves out 2400 ordinary runs, and no slow one" in analysis.render(report, "html")
    report = report_of([*runs, *(collection() for _ in range(2500))])
    causes = [found.run.cause for found in report.models[0].timeline.runs]
    assert causes.count("gc") == 1999
    assert causes.count("job") == 1
    assert len(causes) == 2000
    page = analysis.render(report, "html")
    assert "leaves out 3000 ordinary runs, and 502 slow or failed ones" in page
    assert len(page) < 2_000_000


def test_a_verdicts_text_stays_text():
    hostile = "<img src=x> [a](b) *c* | `d`\x1b[2J\n# e"
    run = slow(hostile, {"head": 9000}, job=hostile, shape=hostile)
    run.attributes["infer.slow.explanation"] = f"={hostile}"
    report = report_of([run])
    (found,) = report.models[0].timeline.runs
    for result in (report, found):
        assert "\x1b" not in (text := analysis.render(result))
        assert "=<img src=x> [a](b) *c* | `d`\\x1b[2J\\n# e" in text
        tokens = MarkdownIt().enable("table").parse(analysis.render(result, "markdown"))
        assert {part.type for token in tokens for part in token.children or ()} == {"text"}
    row = next(csv.DictReader(io.StringIO(analysis.render(report, "csv"))))
    assert row["explanation"].startswith("'=")
    assert "<img" not in analysis.render(report, "html")


def test_a_verdict_on_a_live_run_reaches_the_report(configure, tmp_path):
    telemetry = configure(chrome_trace=tmp_path / "trace.json")
    verdict = {"infer.slow.cause": "gil", "infer.slow.explanation": "Planted."}
    for attributes in ({}, verdict):
        with telemetry.run("m", attributes=attributes) as run, run.job(oi.Job("a")):
            pass
    assert telemetry.shutdown()
    (found,) = analysis.analyze(tmp_path).models[0].slow_by_cause[0].runs
    assert found.cause == "gil"
    assert found.explanation == "Planted."
    assert int(found.trace_id, 16) == run.span.get_span_context().trace_id


def test_the_slow_runs_id_is_given_and_not_that_of_a_slower_failure():
    runs = [ordinary(scale=30, failed=True), *many(3), ordinary(scale=20)]
    assert report_of(runs).models[0].slow_runs.trace_ids == [trace_id(4)]
