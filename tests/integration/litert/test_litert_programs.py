"""LiteRT in whole programs: the commands, forks, model files and a trial that fails."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from otel_infer._tools.profiling.loading import Declared, LoadOptions
from otel_infer._util.errors import ConfigurationError, ModelError
from support import litert_models as models
from support.needs import need_module
from support.processes import ROOT, cli, error_line, python
from support.spans import tree

JOBS = ["  xnnpack to squared", "  picked", "  xnnpack to y"]
CAPTURING = """
import os, numpy as np
from otel_infer import testing
from otel_infer.litert import Interpreter

def show(interpreter):
    with testing.capture() as captured:
        runner = captured.telemetry.instrument(interpreter).get_signature_runner()
        y = runner(x=np.ones((1, 4), np.float32), rows=np.zeros(2, np.int32))["y"]
    print(y.sum(), captured.tree("infer.jobs.missing"), flush=True)
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    need_module("ai_edge_litert.interpreter", "LiteRT")
    monkeypatch.chdir(tmp_path)
    Path("model.tflite").write_bytes(models.lookup())


@pytest.fixture
def hook(native):
    return need_module("otel_infer._runtimes.litert._delegate", "Linux and a C++ compiler")


def warnings_in(result):
    return [line for line in result.stderr.splitlines() if not line.startswith("INFO: ")]


def test_run_adds_the_delegate_and_names_each_model(hook, http):
    Path("other").mkdir()
    shutil.copy("model.tflite", "other")
    program = """
from ai_edge_litert.interpreter import Interpreter, InterpreterWithCustomOps
import otel_infer.litert
theirs = []
for interpreter in (
    Interpreter("model.tflite", None, theirs),
    InterpreterWithCustomOps([], model_path="other/model.tflite"),
    otel_infer.litert.Interpreter(model_content=open("model.tflite", "rb").read()),
):
    interpreter.allocate_tensors()
    interpreter.set_tensor(1, __import__("numpy").zeros(2, "int32"))
    interpreter.invoke()
    print(len(interpreter._delegates), len(theirs))
"""
    result = cli("run", "--otlp-endpoint", http.endpoint, "--", sys.executable, "-c", program)
    assert (result.stdout, warnings_in(result)) == ("1 0\n" * 3, [])
    runs = ["infer model", "infer other/model", "infer tflite"]
    assert tree(http.spans) == [line for run in runs for line in (run, *JOBS)]


def test_instrumenting_all_can_be_undone(hook, captured):
    from ai_edge_litert.interpreter import Interpreter

    from otel_infer._runtimes.litert import adapter

    undo = adapter.instrument_all(captured.telemetry._host)
    try:
        with pytest.raises(ValueError, match="must be specified"):
            Interpreter()
        assert Interpreter("model.tflite")._delegates
    finally:
        undo()
    plain = Interpreter("model.tflite")
    assert (type(plain), plain._delegates) == (Interpreter, [])


@pytest.mark.once
def test_doctor_says_that_the_delegate_works(hook):
    assert "the delegate that times nodes works" in cli("doctor", check=False).stdout


def test_the_pure_python_core_gives_run_spans():
    program = CAPTURING + "show(Interpreter('model.tflite')); show(Interpreter('model.tflite'))"
    result = python(program, env={"OTEL_INFER_CORE": "python"})
    assert re.fullmatch(
        r"(64.0 infer model infer.jobs.missing=.*: the hook .*\n){2}", result.stdout
    )
    assert len(warnings_in(result)) == 1


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("os.abort()", "checking it crashed a trial process"),
        ("_account = lambda interpreter: []", "do not show the same nodes"),
        ("_account = id", "the delegate changes what LiteRT does"),
    ],
)
def test_after_a_trial_that_fails_no_interpreter_gets_the_delegate(hook, fault, reason):
    from otel_infer._runtimes.litert import trial

    script = Path(trial.__file__).read_text()
    Path("trial.py").write_text(f"{script}\nimport os; {fault}")
    program = f"""{CAPTURING}
from otel_infer._runtimes.litert import construction
construction.TRIAL = "trial.py"
interpreter = Interpreter("model.tflite")
show(interpreter)
print(interpreter._delegates, construction.HOOK.describe(True))
"""
    result = python(program)
    run, described = result.stdout.splitlines()
    assert run.startswith("64.0 infer model infer.jobs.missing=")
    assert described.startswith("[] ")
    (warning,) = warnings_in(result)
    assert [reason in line for line in (run, described, warning)] == [True] * 3


def test_a_forked_child_has_its_own_jobs(hook):
    program = """
interpreter = Interpreter("model.tflite")
show(interpreter)
if not (child := os.fork()):
    show(interpreter)
    show(Interpreter("model.tflite"))
    raise SystemExit
assert os.waitpid(child, 0)[1] == 0
show(interpreter)
"""
    assert python(CAPTURING + program).stdout.splitlines() == ["64.0 infer model", *JOBS] * 4


def test_the_example_in_the_docs_runs(hook):
    Path("mobilenet.tflite").write_bytes(models.mobilenet(224, 0.25))
    page = (ROOT / "docs" / "litert.md").read_text()
    result = python("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)))
    assert warnings_in(result) == []
    assert "xnnpack to scores" in Path("trace.json").read_text()


def test_profile_takes_a_tflite_file(hook):
    Path("net.tflite").write_bytes(models.mobilenet(64, 0.25, batch=-1))
    said = cli("profile", "net.tflite", "--provider", "cpu", "--shape", "image=2,64,64,3").stdout
    assert "DEPTHWISE_CONV_2D" in said


@pytest.mark.once
@pytest.mark.parametrize(("given", "key", "other"), [([], "z", "a"), (["--signature=a"], "a", "z")])
def test_profile_says_which_signature_it_measures(hook, http, given, key, other):
    Path("two.tflite").write_bytes(models.lookup("z", "a"))
    given = [*given, "--shape=x=2,4", "--runs=2", f"--otlp-endpoint={http.endpoint}"]
    said = cli("profile", "two.tflite", *given).stdout
    assert re.search(f"the signature {key}, .* also has {other} ", said)
    subgraphs = {span.attributes.get("infer.litert.subgraph") for span in http.spans}
    assert subgraphs == {None, "za".index(key)}


@pytest.mark.once
def test_profile_refuses_a_signature_that_it_cannot_run():
    assert "the model has lookup" in error_line("profile", "model.tflite", "--signature=a")
    given = ["--signature=lookup", "--runtime=onert"]
    assert "is for LiteRT, not onert" in error_line("profile", "model.tflite", *given)


def load(path="model.tflite", providers=(), native_hooks=True):
    from otel_infer._tools.profiling import litert as model_file

    return model_file.load(LoadOptions(Path(path), 1, providers, native_hooks))


@pytest.mark.parametrize(
    ("options", "jobs"),
    [
        ({}, JOBS),
        ({"providers": ["CPU"]}, ["  twice", "  squared", "  picked", "  y"]),
        ({"native_hooks": False}, []),
    ],
)
def test_a_model_file_is_loaded_for_profiling(hook, captured, options, jobs):
    import numpy as np

    loaded = load(**options)
    x, rows = Declared("x", "float32", [None, 4], [1, 4]), Declared("rows", "int32", [2], [2])
    assert loaded.inputs == [x, rows]
    captured.telemetry.instrument(loaded.target)
    loaded.bind({"x": np.ones((3, 4), np.float32), "rows": np.array([0, 2], np.int32)})()
    assert captured.tree().splitlines() == ["infer model", *jobs]
    assert captured.span("infer model").attributes["infer.input.shapes"] == "x[3,4], rows[2]"


def test_inputs_that_do_not_fit_and_unknown_providers_are_refused():
    import numpy as np

    Path("trial.tflite").write_bytes(models.trial())
    with pytest.raises(ModelError, match="cannot take those inputs"):
        load("trial.tflite", ["cpu"]).bind({"x": np.ones((1, 3)), "rows": np.zeros(1)})
    with pytest.raises(ConfigurationError, match="only xnnpack and cpu"):
        load(providers=["cuda"])


@pytest.mark.parametrize("damage", ["missing", "empty", "another kind", "cut", "scrambled"])
def test_a_damaged_file_is_refused(damage):
    whole = models.lookup()
    contents = {"empty": b"", "another kind": b"\x08\x08onnx" * 9, "cut": whole[: len(whole) // 2]}
    contents["scrambled"] = whole[:8] + whole[:7:-1]
    if damage in contents:
        Path("bad.tflite").write_bytes(contents[damage])
    with pytest.raises(ModelError, match=r"cannot load bad\.tflite: \S"):
        load("bad.tflite")


def test_a_file_that_crashes_litert_is_refused(monkeypatch):
    from otel_infer._tools.profiling import litert as model_file

    Path("crash.py").write_text("import os; os.abort()")
    monkeypatch.setattr(model_file.construction, "TRIAL", Path("crash.py"))
    with pytest.raises(ModelError, match="it crashed LiteRT"):
        load()
