"""Without a hook that has passed its trial, runs have no jobs, and say why."""

from pathlib import Path

import pytest

from otel_infer import testing
from support.needs import need_module
from support.onert_sessions import rows


@pytest.fixture
def untried(onert, monkeypatch):
    """The hook's Python module, as it is before the trial."""
    module = need_module("otel_infer._runtimes.onert.hook", "onert")
    monkeypatch.setattr(module.HOOK, "_statuses", {})
    monkeypatch.setattr(module.HOOK, "_logged_problems", set())
    return module


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("import os; os.abort()", "checking it crashed a trial process"),
        (('"cpu", 12,', '"cpu", 13,'), "the hook does not see the jobs that its model has"),
    ],
    ids=["crash", "jobs"],
)
def test_a_failed_trial_leaves_run_spans(hook, make, untried, monkeypatch, caplog, fault, reason):
    script = fault if isinstance(fault, str) else untried.TRIAL.read_text().replace(*fault)
    Path("trial.py").write_text(script)
    Path("trial.tflite").write_bytes(untried.TRIAL.with_suffix(".tflite").read_bytes())
    monkeypatch.setattr(untried, "TRIAL", Path("trial.py").absolute())
    with testing.capture() as captured:
        for _ in range(2):
            captured.telemetry.instrument(make()).infer(rows())
    reasons = [span.attributes["infer.jobs.missing"] for span in captured.spans]
    assert reasons == [f"onert has no observer hook: {reason}"] * 2
    assert caplog.text.count(reason) == 1
    assert reason in untried.HOOK.describe(True)


def test_the_trials_model_is_the_one_that_we_build(models, untried, tmp_path):
    built = Path(models.write(tmp_path / "m.tflite", models.of_the_trial()))
    assert built.read_bytes() == untried.TRIAL.with_suffix(".tflite").read_bytes()
