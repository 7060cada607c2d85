"""Telling a change from noise."""

import contextlib
import json
import random

import numpy as np
import pytest

import otel_infer as oi
from otel_infer import analysis
from otel_infer._tools.analysis.comparison import holm, p_greater
from support.processes import DATA
from support.profiles import write_noisy
from support.traces import write_runs


def two_models(path, failing=""):
    with oi.configure(chrome_trace=path) as telemetry:
        for model in "ab" * 20:
            with contextlib.suppress(KeyError), telemetry.run(model):
                if model in failing:
                    raise KeyError
    return path


def test_noise_in_a_hundred_jobs_is_not_called_a_change(tmp_path):
    files = [write_noisy(tmp_path, seed, runs=20) for seed in range(21)]
    found = [analysis.compare(files[n], files[n + 1], fail_over=0) for n in range(20)]
    alarms = [
        any(job.verdict != "same" for job in comparison.models[0].jobs) or comparison.regressed
        for comparison in found
    ]
    assert sum(alarms) <= 1


def test_changes_are_ordered_by_their_effect_on_the_run(tmp_path):
    after = write_noisy(tmp_path, 2, tiny=3, big=1.2, half=0.5, job7=0, added=1)
    (model,) = analysis.compare(write_noisy(tmp_path, 1), after).models
    assert [(job.name, job.verdict) for job in model.jobs if job.verdict != "same"] == [
        ("half", "faster"),
        ("big", "slower"),
        ("added", "new"),
        ("tiny", "slower"),
        ("job7", "gone"),
    ]


@pytest.mark.parametrize(
    ("scales", "regressed"),
    [
        ({}, False),
        ({"every": 1.06}, False),
        ({"tiny": 3}, False),
        ({"every": 1.2}, True),
        ({"big": 1.3, "half": 0.7}, True),
    ],
    ids=str,
)
def test_only_a_large_part_that_is_over_the_limit_is_a_regression(tmp_path, scales, regressed):
    comparison = analysis.compare(
        write_noisy(tmp_path, 1), write_noisy(tmp_path, 2, **scales), fail_over=0.1
    )
    assert comparison.regressed == regressed
    assert ("over the limit" in analysis.render(comparison)) == regressed


def test_eleven_runs_of_each_are_enough_for_a_hundred_jobs(tmp_path):
    comparison = analysis.compare(
        write_noisy(tmp_path, 1, 11), write_noisy(tmp_path, 2, 11, every=3)
    )
    assert comparison.models[0].run.verdict == "slower"


def test_the_statistics_agree_with_a_permutation_test_and_a_worked_example():
    generator = np.random.default_rng(0)
    before, after = generator.integers(0, 8, 25), generator.integers(1, 9, 25)
    pooled = np.concatenate([before, after])

    def wins(values):
        return np.sign(values[25:, None] - values[:25]).sum()

    expected = np.mean([wins(generator.permutation(pooled)) >= wins(pooled) for _ in range(10_000)])
    assert p_greater(before.tolist(), after.tolist()) == pytest.approx(expected, abs=0.012)
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_a_slow_tail_is_a_regression(tmp_path):
    generator = random.Random(0)
    before = write_runs(
        tmp_path / "a.json", [{"a": generator.randrange(950, 1050)} for _ in range(50)]
    )
    tail = [{"a": generator.randrange(950, 1050) * (10 if n % 5 < 2 else 1)} for n in range(50)]
    assert analysis.compare(before, write_runs(tmp_path / "b.json", tail), fail_over=0.1).regressed


def test_more_failures_earn_a_warning(tmp_path):
    good = DATA / "onnxruntime" / "ort_mlp_run.json"
    failed = json.loads((DATA / "onnxruntime" / "ort_failed_run.json").read_text())
    mixed = json.loads(good.read_text()) + [{**event, "ts": event["ts"] + 1000} for event in failed]
    (tmp_path / "c.json").write_text(json.dumps({"traceEvents": mixed}))
    assert (
        "model: more runs fail, 0 before and 1 after"
        in analysis.compare(good, tmp_path / "c.json").warnings
    )


def test_a_model_that_always_fails_is_not_called_gone_or_paired_with_another(tmp_path):
    both, only_a, only_b = (two_models(tmp_path / f"{x}_.json", x) for x in ("", "b", "a"))
    assert "b: every run fails after" in analysis.compare(both, only_a).warnings
    assert "b: every run fails before" in analysis.compare(only_a, both).warnings
    with pytest.raises(oi.ProfileError, match="no model is in both"):
        analysis.compare(only_a, only_b)


def test_time_in_no_job_is_not_counted_as_a_job(tmp_path):
    before, after = (write_runs(tmp_path / f"{n}.json", [{"a": n, "b": 5}] * 30) for n in (10, 20))
    assert "1 of 2 jobs changed" in analysis.render(analysis.compare(before, after))
