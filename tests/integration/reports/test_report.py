import contextlib
import csv
import io
import json
import random
import time

import numpy as np
import pytest

import otel_infer as oi
from otel_infer import analysis
from otel_infer._tools.analysis.comparison import holm, p_greater
from support.processes import DATA, cli, error_line
from support.traces import write_runs

HOSTILE = ["=1+1", "<img src=x onerror=alert(1)>", "a|b `c` [d](e) *f*", "\x1b[2J[red]\nx"]


def test_rows_hold_counts_times_and_percentiles(tmp_path):
    durations = [random.Random(n).randrange(1, 1000) for n in range(50)]
    path = write_runs(tmp_path / "t.json", [{"a": 10**6}] + [{"a": d, "b": 5} for d in durations])
    (model,) = analysis.analyze(path, path, warmup=1).models
    a, b = model.jobs
    whole = sum(durations) + 7 * 50
    assert (model.runs.count, a.count, a.total_ns, b.self_ns) == (
        100,
        100,
        2000 * sum(durations),
        500_000,
    )
    assert [a.p50_ns, a.p95_ns, a.p99_ns] == pytest.approx(
        np.percentile(durations * 2, [50, 95, 99]) * 1000
    )
    assert (a.share, model.unaccounted.share) == pytest.approx(
        (sum(durations) / whole, 100 / whole)
    )
    assert [(row.name, row.count) for row in model.backends] == [("unknown", 200)]


def test_self_time_leaves_out_children():
    (model,) = analysis.analyze(DATA / "onnxruntime" / "ort_loop_if_run.json").models
    assert (model.jobs[0].name, model.jobs[0].total_ns, model.jobs[0].self_ns) == (
        "loop",
        117_000,
        70_000,
    )
    assert sum(row.share for row in [*model.jobs, model.unaccounted]) == pytest.approx(1)
    assert model.flame.children["loop"].children["body_mm"].total_ns == 21_000


def test_the_gap_is_charged_to_what_varies_and_not_to_what_is_largest(tmp_path):
    runs = [{"large": 9000, "cache": 10, "copy": 10} for _ in range(38)]
    runs[7:7] = [{"large": 9000, "cache": 310, "copy": 10, "retry": 99}] * 2
    slow = analysis.analyze(write_runs(tmp_path / "t.json", runs)).models[0].slow_runs
    assert (slow.count, slow.slow_ns - slow.median_ns, slow.trace_ids) == (2, 400_000, [])
    assert [(cause.name, cause.share_of_gap) for cause in slow.causes[:4]] == [
        ("cache", 0.75),
        ("retry", 0.2475),
        ("(in no job)", 0.0025),
        ("copy", 0),
    ]


def test_a_live_trace_gives_failures_events_and_the_slow_runs_id(configure, tmp_path):
    telemetry, event = (
        configure(chrome_trace=tmp_path / "trace.json"),
        oi.register_event("tokenize"),
    )
    with pytest.raises(KeyError), telemetry.run("m") as run, run.job(oi.Job("a")):
        time.sleep(0.3)
        raise KeyError
    for pause in (0, 0, 0, 0.2):
        with telemetry.run("m") as run, run.job(oi.Job("a")), event:
            event.add(2)
            time.sleep(pause)
    assert telemetry.shutdown()
    (model,) = json.loads(cli("report", tmp_path, "--format", "json").stdout)["models"]
    assert (model["failures"], model["runs"]["count"], model["jobs"][0]["failures"]) == (
        {"KeyError": 1},
        4,
        1,
    )
    assert [(e["name"], e["count"], e["value"]) for e in model["events"]] == [("tokenize", 4, 8)]
    assert model["slow_runs"]["trace_ids"] == [f"{run.span.get_span_context().trace_id:032x}"]
    assert "1 failed with KeyError" in cli("report", tmp_path).stdout


def test_names_stay_text_in_every_format(tmp_path):
    from markdown_it import MarkdownIt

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


@pytest.mark.parametrize("count", [5, 10**30])
def test_too_many_warmups_is_an_error(tmp_path, count):
    path = write_runs(tmp_path / "t.json", [{"a": 1}] * 2)
    assert "no run is left after 2 warm-ups" in error_line("report", path, "--warmup", count)


def noisy(path, seed, runs=30, **scales):
    """`big` and `half` are 30% of a run each, `tiny` 0.3%, and there are 100 others."""
    generator = random.Random(seed)
    usual = {"big": 10_000, "half": 10_000, "tiny": 100} | {f"job{n}": 130 for n in range(100)}
    times = {name: time * scales.get(name, scales.get("every", 1)) for name, time in usual.items()}
    times |= {"added": 500 * scales.get("added", 0)}
    draws = [
        {n: round(t * generator.lognormvariate(0, 0.08)) for n, t in times.items() if t}
        for _ in range(runs)
    ]
    return write_runs(path / f"{seed}.json", draws)


def test_noise_in_a_hundred_jobs_is_not_called_a_change(tmp_path):
    files = [noisy(tmp_path, seed, runs=20) for seed in range(21)]
    found = [analysis.compare(files[n], files[n + 1], fail_over=0) for n in range(20)]
    alarms = [
        any(job.verdict != "same" for job in one.models[0].jobs) or one.regressed for one in found
    ]
    assert sum(alarms) <= 1


def test_changes_are_ordered_by_their_effect_on_the_run(tmp_path):
    after = noisy(tmp_path, 2, tiny=3, big=1.2, half=0.5, job7=0, added=1)
    (model,) = analysis.compare(noisy(tmp_path, 1), after).models
    assert [(job.name, job.verdict) for job in model.jobs if job.verdict != "same"] == [
        ("half", "faster"),
        ("big", "slower"),
        ("added", "new"),
        ("tiny", "slower"),
        ("job7", "gone"),
    ]


@pytest.mark.parametrize(
    ("scales", "status"),
    [
        ({}, 0),
        ({"every": 1.06}, 0),
        ({"tiny": 3}, 0),
        ({"every": 1.2}, 1),
        ({"big": 1.3, "half": 0.7}, 1),
    ],
    ids=str,
)
def test_fail_over(tmp_path, scales, status):
    result = cli(
        "diff", noisy(tmp_path, 1), noisy(tmp_path, 2, **scales), "--fail-over", "10%", check=False
    )
    assert (result.returncode, "over the limit" in result.stdout) == (status, bool(status))


def test_too_few_runs_are_said_to_be(tmp_path):
    result = cli(
        "diff", noisy(tmp_path, 1, 3), noisy(tmp_path, 2, 4, every=2), "--fail-over", "10%"
    )
    assert "too few runs to judge (3 and 4); it takes 11 of each" in result.stderr
    assert (
        analysis.compare(noisy(tmp_path, 1, 11), noisy(tmp_path, 2, 11, every=3))
        .models[0]
        .run.verdict
        == "slower"
    )


def test_diffs_errors_exit_with_2(tmp_path):
    path = noisy(tmp_path, 1, 1)
    assert "is not a percentage" in error_line("diff", path, path, "--fail-over", "0.1")
    assert "no successful run" in error_line(
        "diff", path, DATA / "onnxruntime" / "ort_failed_run.json"
    )


def test_the_statistics_agree_with_a_permutation_test_and_a_worked_example():
    generator = np.random.default_rng(0)
    before, after = generator.integers(0, 8, 25), generator.integers(1, 9, 25)
    pooled = np.concatenate([before, after])

    def wins(values):
        return np.sign(values[25:, None] - values[:25]).sum()

    expected = np.mean([wins(generator.permutation(pooled)) >= wins(pooled) for _ in range(10_000)])
    assert p_greater(before.tolist(), after.tolist()) == pytest.approx(expected, abs=0.012)
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_a_slow_tail_is_a_regression_and_more_failures_are_said(tmp_path):
    generator = random.Random(0)
    before = write_runs(
        tmp_path / "a.json", [{"a": generator.randrange(950, 1050)} for _ in range(50)]
    )
    tail = [{"a": generator.randrange(950, 1050) * (10 if n % 5 < 2 else 1)} for n in range(50)]
    assert analysis.compare(before, write_runs(tmp_path / "b.json", tail), fail_over=0.1).regressed

    good = DATA / "onnxruntime" / "ort_mlp_run.json"
    failed = json.loads((DATA / "onnxruntime" / "ort_failed_run.json").read_text())
    mixed = json.loads(good.read_text()) + [{**event, "ts": event["ts"] + 1000} for event in failed]
    (tmp_path / "c.json").write_text(json.dumps({"traceEvents": mixed}))
    assert (
        "model: more runs fail, 0 before and 1 after"
        in analysis.compare(good, tmp_path / "c.json").warnings
    )


def two_models(path, failing=""):
    with oi.configure(chrome_trace=path) as telemetry:
        for model in "ab" * 20:
            with contextlib.suppress(KeyError), telemetry.run(model):
                if model in failing:
                    raise KeyError
    return path


def test_a_model_that_always_fails_is_not_called_gone_or_paired_with_another(tmp_path):
    both, only_a, only_b = (two_models(tmp_path / f"{x}_.json", x) for x in ("", "b", "a"))
    assert "b: every run fails after" in analysis.compare(both, only_a).warnings
    assert "b: every run fails before" in analysis.compare(only_a, both).warnings
    with pytest.raises(oi.ProfileError, match="no model is in both"):
        analysis.compare(only_a, only_b)


def test_time_in_no_job_is_not_counted_as_a_job(tmp_path):
    before, after = (write_runs(tmp_path / f"{n}.json", [{"a": n, "b": 5}] * 30) for n in (10, 20))
    assert "1 of 2 jobs changed" in cli("diff", before, after).stdout


def test_a_folder_with_more_traces_than_are_read_earns_a_warning(tmp_path):
    write_runs(tmp_path / "trace.json", [{"a": 1}])
    assert cli("report", tmp_path).stderr == ""
    write_runs(tmp_path / "trace.pid7.json", [{"a": 1}])
    assert "1 rotated or other processes' traces are not read" in cli("report", tmp_path).stderr
