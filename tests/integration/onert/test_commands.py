"""`otel-infer run`, `doctor` and `profile` with onert, and the example in its docs."""

import json
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

from otel_infer._tools.profiling.loading import LoadOptions
from support import litert_models
from support.needs import need_module
from support.onert_sessions import DENSE
from support.processes import PROGRAMS, ROOT, cli, error_line, run

pytestmark = pytest.mark.once


def test_the_example_in_the_docs_runs(hook, models, tmp_path):
    models.write(tmp_path / "model.tflite", models.dense())
    (example,) = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/onert.md").read_text(), re.M | re.S
    )
    Path("example.py").write_text(example)
    assert run(sys.executable, "example.py").stderr == ""
    assert DENSE[0] in Path("trace.json").read_text()


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({}, None),
        ({"OTEL_INFER_NATIVE_HOOKS": "false"}, "OTEL_INFER_NATIVE_HOOKS is false"),
        ({"OTEL_INFER_CORE": "python"}, "the hook needs the C core"),
    ],
)
def test_run_names_each_model(hook, models, http, tmp_path, variables, reason):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        models.write(tmp_path / folder / "model.tflite", models.dense())
    files = [f"{folder}/model.tflite" for folder in "aba"]
    variables = {**variables, "OTEL_EXPORTER_OTLP_ENDPOINT": http.endpoint}
    cli("run", sys.executable, PROGRAMS / "onert" / "infer.py", "cpu", 16, *files, env=variables)
    runs = [span for span in http.spans if span.name.startswith("infer ")]
    assert Counter(span.name for span in runs) == {"infer model": 2, "infer b/model": 1}
    assert {span.attributes.get("infer.jobs.missing") for span in runs} == {
        reason and f"onert has no observer hook: {reason}"
    }
    assert {span.name for span in http.spans if "@" in span.name} == set(DENSE * (not reason))


def test_doctor_says_that_the_hook_works(hook, http):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": http.endpoint}
    assert "0.1.0, the observer hook works" in cli("doctor", env=variables, check=False).stdout


@pytest.mark.parametrize("case", ["package", "quantized", "free dimension"])
def test_profile_fills_the_exec_time_table(hook, models, tmp_path, case):
    arguments, (backend, kind, quantized, size) = {
        "package": (
            [models.write_package(tmp_path / "p", models.dense(1))],
            ("cpu", "FullyConnected", "0", 1152),
        ),
        "quantized": (
            [models.write(tmp_path / "q.circle", models.quantized()), "--provider=CPU"],
            ("cpu", "Add", "1", 24),
        ),
        "free dimension": (
            [
                models.write(tmp_path / "f.tflite", models.dense(1, rows=-1)),
                *("--runtime=onert", "--shape=input0=4,16"),
            ],
            ("cpu", "Tanh", "0", 512),
        ),
    }[case]
    cli("profile", *arguments, "--runs=3", "--out=out")
    table = json.loads(Path("out/exec_time.json").read_text())
    assert dict(table[backend][kind][quantized]).keys() == {size}


def test_profile_says_which_signatures_it_leaves_out(models, tmp_path):
    from otel_infer._tools.profiling.onert import load

    need_module("ai_edge_litert.schema_py_generated", "LiteRT")
    builder = litert_models.Builder()
    for key in ("encode", "decode"):
        graph = builder.graph(key)
        graph.returns(graph.node("NEG", [graph.input("x", [2])], graph.tensor("y", [2])))
        builder.signature(key, graph)
    Path("two.tflite").write_bytes(builder.finish())
    (note,) = load(LoadOptions(Path("two.tflite"), None, [], True)).notes
    assert note.endswith("the signature encode. The model also has decode.")
    package = Path(models.write_package(tmp_path / "p", models.branching()))
    assert load(LoadOptions(package, None, [], True)).notes == []


def test_profile_refuses_in_one_line(models, tmp_path):
    whole = Path(models.write(tmp_path / "whole.circle", models.dense()))
    Path("cut.circle").write_bytes(whole.read_bytes()[:200])
    assert re.search(r"cannot load cut.circle: \w", error_line("profile", "cut.circle"))
    assert "has only cpu, ruy" in error_line("profile", whole, "--provider=npu")
    assert "--threads: onert" in error_line("profile", whole, "--threads=1")
    assert "'ElementwiseActivation'" in error_line("profile", whole, "--provider=ruy")


def test_a_file_that_crashes_onert_is_an_error(models, tmp_path):
    package = Path(models.write_package(tmp_path / "two", models.dense()))
    manifest = {"models": ["model.circle"] * 2, "model-types": ["circle"] * 2}
    manifest |= {"pkg-inputs": ["0:0:0"], "pkg-outputs": ["1:0:0"]}
    manifest["model-connect"] = [{"from": "0:0:0", "to": ["1:0:0"]}]
    (package / "metadata" / "MANIFEST").write_text(json.dumps(manifest))
    for path in (package, models.write(tmp_path / "runs.circle", models.crashing())):
        assert "crashed a trial process" in error_line("profile", path)


def test_a_model_that_loops_on_made_up_inputs_is_loaded(models, tmp_path):
    from otel_infer._tools.profiling.onert import load

    path = Path(models.write(tmp_path / "endless.circle", models.endless()))
    (declared,) = load(LoadOptions(path, None, [], True)).inputs
    assert declared[:3] == ("input0", "float32", [1])
