"""`otel-infer run`, `doctor` and `profile` with LiteRT, and the example in its docs."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from otel_infer._tools.profiling.loading import InputSpec, LoadOptions
from otel_infer._util.errors import ConfigurationError, ModelError
from support import litert_models as models
from support.litert_interpreters import LOOKUP_JOBS, other_than_info
from support.processes import PROGRAMS, ROOT, cli, error_line, run
from support.spans import tree

pytestmark = pytest.mark.usefixtures("model_file")


def test_run_adds_the_delegate_and_names_each_model(hook, http):
    Path("other").mkdir()
    shutil.copy("model.tflite", "other")
    program = PROGRAMS / "litert" / "three_interpreters.py"
    result = cli("run", "--otlp-endpoint", http.endpoint, "--", sys.executable, program)
    assert result.stdout == "1 0\n" * 3
    assert other_than_info(result) == []
    names = ["infer model", "infer other/model", "infer tflite"]
    assert tree(http.spans) == [line for name in names for line in (name, *LOOKUP_JOBS)]


@pytest.mark.once
def test_doctor_says_that_the_delegate_works(hook):
    assert "the delegate that times nodes works" in cli("doctor", check=False).stdout


def test_the_example_in_the_docs_runs(hook):
    Path("mobilenet.tflite").write_bytes(models.mobilenet(224, 0.25))
    page = (ROOT / "docs" / "litert.md").read_text()
    Path("example.py").write_text(
        "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S))
    )
    result = run(sys.executable, "example.py")
    assert other_than_info(result) == []
    assert "xnnpack to scores" in Path("trace.json").read_text()


def test_profile_takes_a_tflite_file(hook):
    Path("net.tflite").write_bytes(models.mobilenet(64, 0.25, batch=-1))
    cli("profile", "net.tflite", "--provider", "cpu", "--shape", "image=2,64,64,3")
    assert "DEPTHWISE_CONV_2D" in Path("otel-infer-out/exec_time.json").read_text()


@pytest.mark.once
@pytest.mark.parametrize(
    ("arguments", "key", "other"), [([], "z", "a"), (["--signature=a"], "a", "z")]
)
def test_profile_says_which_signature_it_measures(hook, http, arguments, key, other):
    Path("two.tflite").write_bytes(models.lookup("z", "a"))
    arguments = [*arguments, "--shape=x=2,4", "--runs=2", f"--otlp-endpoint={http.endpoint}"]
    printed = cli("profile", "two.tflite", *arguments).stdout
    assert re.search(f"the signature {key}, .* also has {other} ", printed)
    subgraphs = {span.attributes.get("infer.litert.subgraph") for span in http.spans}
    assert subgraphs == {None, "za".index(key)}


@pytest.mark.once
def test_profile_refuses_a_signature_that_it_cannot_run():
    assert "the model has lookup" in error_line("profile", "model.tflite", "--signature=a")
    arguments = ["--signature=lookup", "--runtime=onert"]
    assert "is for LiteRT, not onert" in error_line("profile", "model.tflite", *arguments)


def load(path="model.tflite", providers=(), native_hooks=True):
    from otel_infer._tools.profiling import litert as loader

    return loader.load(LoadOptions(Path(path), 1, providers, native_hooks))


@pytest.mark.parametrize(
    ("options", "jobs"),
    [
        ({}, LOOKUP_JOBS),
        ({"providers": ["CPU"]}, ["  twice", "  squared", "  picked", "  y"]),
        ({"native_hooks": False}, []),
    ],
)
def test_a_model_file_is_loaded_for_profiling(hook, captured, options, jobs):
    import numpy as np

    loaded = load(**options)
    x, rows = InputSpec("x", "float32", [None, 4], [1, 4]), InputSpec("rows", "int32", [2], [2])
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
    Path("crash.py").write_text("import os; os.abort()")
    monkeypatch.setattr("otel_infer._runtimes.litert.hook.TRIAL", Path("crash.py"))
    with pytest.raises(ModelError, match="it crashed LiteRT"):
        load()
