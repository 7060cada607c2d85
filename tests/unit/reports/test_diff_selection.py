"""`diff` on files that hold generations, or hold some runs only because they were slow."""

import pytest

from otel_infer import analysis
from support.request_traces import MS, Spans

PICKED = {"infer.detailed": True}


def write_engine(path, step=20, prompt=8, slow_steps=0, count=30, failed=0, steps=0):
    spans = Spans()
    figures = {
        "gen_ai.usage.input_tokens": prompt,
        "gen_ai.usage.output_tokens": 11,
        "infer.generation.first_token_ns": 100 * MS,
    }
    for _ in range(failed):
        spans.add(None, "generate m", 0, 5, figures)["status"] = {"code": 2}
    for _ in range(steps):
        spans.run(None, 0, 10, PICKED)
    for number in range(count):
        spans.add(None, "generate m", 0, 100 + 10 * step + number % 3, figures)
    for _ in range(slow_steps):
        spans.run(None, 0, 10 * slow_steps, {"infer.run.kept": "span"}, job=None)
    return spans.write(path)


def write_runs(path, kept, plain=0, picked=30):
    spans = Spans()
    for _ in range(picked):
        spans.run(None, 0, 10, PICKED)
    for _ in range(plain):
        spans.run(None, 0, 10, job=None)
    for _ in range(kept):
        spans.run(None, 0, 90, PICKED | {"infer.run.kept": "jobs"})
    return spans.write(path)


def test_slower_tokens_are_a_regression_though_no_step_has_a_span(tmp_path):
    before, after = write_engine(tmp_path / "a.json"), write_engine(tmp_path / "b.json", step=30)
    found = analysis.compare(before, after, fail_over=0.1)
    assert (found.regressed, found.inconclusive) == (True, False)
    assert [(one.name, one.verdict) for one in found.models[0].generations] == [
        ("(each later token)", "slower"),
        ("(time to first token)", "same"),
    ]
    assert "30 generations before, 30 after" in analysis.render(found)


def test_an_engine_is_not_judged_by_its_slow_steps(tmp_path):
    before = write_engine(tmp_path / "a.json", slow_steps=20)
    after = write_engine(tmp_path / "b.json", slow_steps=40)
    found = analysis.compare(before, after, fail_over=0.1)
    assert (found.regressed, found.inconclusive) == (False, False)


def test_longer_prompts_are_pointed_out(tmp_path):
    before, after = write_engine(tmp_path / "a.json"), write_engine(tmp_path / "b.json", prompt=80)
    (warning,) = analysis.compare(before, after).warnings
    assert warning.endswith("8 tokens before, and 80 after")


@pytest.mark.parametrize(
    ("after", "warning", "inconclusive"),
    [
        ({"failed": 5}, "more generations fail, 0 before and 5 after", False),
        ({"failed": 5, "count": 0}, "every generation fails after", True),
        ({"count": 2}, "too few generations to judge", False),
    ],
)
def test_what_generations_cannot_show_is_said(tmp_path, after, warning, inconclusive):
    before = write_engine(tmp_path / "a.json", steps=30, count=8)
    found = analysis.compare(before, write_engine(tmp_path / "b.json", steps=30, **after))
    assert any(warning in said for said in found.warnings), found.warnings
    assert found.inconclusive == inconclusive


def test_it_says_why_it_compares_no_jobs(tmp_path):
    before = write_runs(tmp_path / "a.json", kept=0, plain=30)
    found = analysis.compare(before, write_runs(tmp_path / "b.json", kept=3, plain=30, picked=0))
    assert "m: only its slow runs have jobs after, so none is compared" in found.warnings


def test_runs_cannot_be_compared_with_generations(tmp_path):
    found = analysis.compare(write_runs(tmp_path / "a.json", 0), write_engine(tmp_path / "b.json"))
    assert (found.models, found.inconclusive) == ([], True)


@pytest.mark.parametrize(("plain", "runs"), [(0, 30), (3000, 3060)])
def test_kept_runs_count_only_where_the_ordinary_ones_do(tmp_path, plain, runs):
    before, after = (write_runs(tmp_path / f"{kept}.json", kept, plain) for kept in (0, 30))
    (model,) = analysis.compare(before, after).models
    assert model.runs_after == runs
    assert {change.verdict for change in (model.run, *model.jobs)} == {"same"}


def test_a_report_says_that_its_runs_are_no_fair_sample(tmp_path):
    (model,) = analysis.analyze(write_runs(tmp_path / "a.json", kept=10)).models
    assert any(note.startswith("10 of these 40 runs were exported only") for note in model.notes)
