"""Without a delegate that has passed its trial, runs have no jobs, and say why."""

import re
from pathlib import Path

import pytest

from otel_infer import testing
from support import litert_models as models
from support.litert_interpreters import (
    LOOKUP,
    MISSING,
    interpreter_of,
    listed_operations,
    other_than_info,
)
from support.litert_models import outputs
from support.processes import run_program


def test_an_interpreter_made_without_the_delegate_says_so(litert, hook, captured, caplog):
    plain = captured.telemetry.instrument(litert.Interpreter(model_content=models.lookup()))
    outputs(plain, **LOOKUP)
    (run,) = captured.spans
    assert "otel_infer.litert.Interpreter" in run.attributes[MISSING]
    assert run.attributes["infer.input.shapes"] == "x[1,4], rows[2]"
    assert caplog.text.count("will have no job spans") == 1


def test_with_hooks_off_it_is_a_plain_interpreter(monkeypatch, np):
    monkeypatch.setenv("OTEL_INFER_NATIVE_HOOKS", "false")
    with testing.capture() as captured:
        interpreter = captured.telemetry.instrument(interpreter_of(models.lookup()), name="m")
        outputs(interpreter, **LOOKUP)
        runner = interpreter.get_signature_runner()
        runner(x=np.ones((1, 4), np.float32), rows=np.zeros(2, np.int32))
    assert not interpreter._delegates
    reasons = [span.attributes[MISSING] for span in captured.spans]
    assert (
        reasons == ["LiteRT has no delegate that times nodes: OTEL_INFER_NATIVE_HOOKS is false"] * 2
    )


def test_the_pure_python_core_gives_run_spans(model_file):
    result = run_program("litert/serve.py", "twice", env={"OTEL_INFER_CORE": "python"})
    assert re.fullmatch(
        r"(64.0 infer model infer.jobs.missing=.*: the hook .*\n){2}", result.stdout
    )
    assert len(other_than_info(result)) == 1


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("os.abort()", "checking it crashed a trial process"),
        ("_listed_nodes = lambda interpreter: []", "do not show the same nodes"),
        ("_listed_nodes = id", "the delegate changes what LiteRT does"),
    ],
)
def test_after_a_trial_that_fails_no_interpreter_gets_the_delegate(hook, model_file, fault, reason):
    from otel_infer._runtimes.litert.hook import TRIAL

    Path("trial.py").write_text(f"{TRIAL.read_text()}\nimport os; {fault}")
    result = run_program("litert/serve.py", "with_trial", "trial.py")
    span, delegates, description = result.stdout.splitlines()
    (warning,) = other_than_info(result)
    assert span.startswith("64.0 infer model infer.jobs.missing=")
    assert delegates == "[]"
    for text in (span, description, warning):
        assert reason in text


def test_the_trials_model_is_the_one_that_it_names(litert):
    from otel_infer._runtimes.litert import trial

    kept = litert.Interpreter(model_content=trial.MODEL)
    built = litert.Interpreter(model_content=models.trial())
    assert listed_operations(kept) == listed_operations(built)
