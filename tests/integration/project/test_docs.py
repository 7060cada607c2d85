"""The manual's examples run."""

import re
import shutil
import sys

import pytest

import otel_infer as oi
from support import litert_models
from support.manual import PAGES, fences_in
from support.models import need_onnx, reshape_model
from support.needs import need_module
from support.openvino_models import need_collector
from support.perfetto import load_slices
from support.pretrained import GPT2, pretrained
from support.processes import ROOT, cli, run, run_program


def examples_in(page):
    return [code for label, code in fences_in(page.read_text()) if label == "python"]


# Each of these puts what a page assumes in the folder, and may name more for the program.


def an_onnx_file(folder, request):
    reshape_model(folder / "model.onnx")


def a_session(folder, request):
    request.getfixturevalue("step_hook")
    an_onnx_file(folder, request)
    return "session"


def pytorch(folder, request):
    need_module("torch", "PyTorch")


def a_language_model(folder, request):
    pytorch(folder, request)
    pretrained("AutoModelForCausalLM", GPT2)
    return "quiet transformers"


def openvino(folder, request):
    request.getfixturevalue("native")
    need_collector()


def a_mobilenet(folder, request):
    request.getfixturevalue("native")
    need_module("ai_edge_litert", "LiteRT")
    need_module("otel_infer._runtimes.litert._delegate", "Linux and a C++ compiler")
    (folder / "mobilenet.tflite").write_bytes(litert_models.mobilenet(224, 0.25))


def a_model_for_onert(folder, request):
    request.getfixturevalue("native")
    need_module("onert", "onert")
    need_module("otel_infer._runtimes.onert._observer_hook", "Linux and a C++ compiler")
    models = need_module("support.onert_models", "NumPy")
    models.write(folder / "model.tflite", models.dense())


def llama_cpp(folder, request):
    pytest.skip("llama.cpp has an environment of its own")


ASSUMED = {
    "llama-cpp.md": llama_cpp,
    "README.md": a_session,
    "getting-started.md": a_session,
    "production.md": a_session,
    "troubleshooting.md": an_onnx_file,
    "pytorch.md": pytorch,
    "huggingface.md": a_language_model,
    "openvino.md": openvino,
    "litert.md": a_mobilenet,
    "onert.md": a_model_for_onert,
}
SLOW = {"pytorch.md", "huggingface.md", "openvino.md", "litert.md", "onert.md"}
IN_THE_TRACE = {
    "own-runtime.md": ["infer mobilenet", "conv1"],
    "pytorch.md": ["infer mlp", "ReLU", "subgraph 0"],
    "huggingface.md": [f"{span} {GPT2}" for span in ("pipeline", "generate", "infer")],
    "openvino.md": ["infer classifier", "Softmax"],
    "litert.md": ["infer mobilenet", "xnnpack to scores"],
    "onert.md": ["infer model", "@0 FullyConnected"],
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.once] if page.name in SLOW else [])
        for page in filter(examples_in, PAGES)
    ],
)
def test_a_pages_examples_run_in_order_and_warn_of_nothing(page, tmp_path, request):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    assumption = ASSUMED[page.name](tmp_path, request) if page.name in ASSUMED else None
    (tmp_path / "page.py").write_text("\n".join(examples_in(page)))
    result = run_program("project/run_examples.py", "page.py", assumption or "", cwd=tmp_path)
    # LiteRT announces XNNPACK there.
    assert [line for line in result.stderr.splitlines() if not line.startswith("INFO: ")] == []
    for name in IN_THE_TRACE.get(page.name, []):
        assert name in (tmp_path / "trace.json").read_text()


def test_the_own_runtime_example_writes_its_files_and_report(tmp_path):
    result = run(sys.executable, ROOT / "examples" / "own_runtime.py", cwd=tmp_path)
    assert re.search(r"^tokenize +8 .* 48$", result.stdout, re.M)
    assert len(load_slices(tmp_path / "trace.json")) == 1 + 10 * 4
    assert (
        oi.ExecTimeTable(tmp_path / "exec_time.json").fastest_backend("Mul+ReLU", False, 1) == "cpu"
    )
    assert "toy-runtime|cpu|toy|Run|" in (tmp_path / "summary.md").read_text()


def test_getting_started_reaches_a_verdict_and_its_commands_run(tmp_path):
    need_onnx()
    page = ROOT / "docs" / "getting-started.md"
    reshape_model(tmp_path / "model.onnx")
    a_request = 'session.run(None, {"x": [1.0, 2.0], "shape": [2]})'
    (tmp_path / "page.py").write_text("\n".join([*examples_in(page), a_request]))
    run_program("project/run_examples.py", "page.py", "session", cwd=tmp_path)
    shell = "".join(code for label, code in fences_in(page.read_text()) if label == "sh")
    install, *commands = shell.splitlines()
    assert install == "pip install ."
    outputs = [cli(*command.split()[1:], cwd=tmp_path) for command in commands]
    assert "first_run" in outputs[0].stdout
    assert '"infer demo"' in (tmp_path / "spans.json").read_text()
