"""The manual's examples run, and its links and names are true."""

import ast
import re
import shutil
import sys
import textwrap

import pytest

import otel_infer as oi
from support import litert_models
from support.models import need_onnx, reshape_model
from support.needs import need_module
from support.openvino_models import need_collector
from support.perfetto import load_slices
from support.pretrained import GPT2, pretrained
from support.processes import ROOT, cli, python, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)(```+|~~~+)([^\n]*)\n(.*?)^ *\2", re.M | re.S)
OTHER_LANGUAGES = {"c", "cpp", "json", "promql", "sh", "toml", "traceql", "yaml"}


def fences_in(text):
    return [(label, textwrap.dedent(code)) for _, _, label, code in FENCE.findall(text)]


def examples_in(page):
    return [code for label, code in fences_in(page.read_text()) if label == "python"]


def is_python(code):
    """Output can happen to parse too, but it calls, imports and assigns nothing."""
    try:
        nodes = ast.walk(ast.parse(code))
    except SyntaxError:
        return False
    return any(isinstance(n, ast.Call | ast.Import | ast.ImportFrom | ast.Assign) for n in nodes)


def blocks_that_would_escape(text):
    """Those that may be Python, and are not labelled so as to be run."""
    indented = re.findall(r"(?<=\n\n)(?: {4}.*\n)+", FENCE.sub("", text))
    blocks = fences_in(text) + [("", textwrap.dedent(code)) for code in indented]
    return [
        code
        for label, code in blocks
        if label not in {"python", *OTHER_LANGUAGES}
        and (label not in {"", "text"} or is_python(code))
    ]


# Each of these puts what a page assumes in the folder, and may return code to run first.


def an_onnx_file(folder, request):
    reshape_model(folder / "model.onnx")


def a_session(folder, request):
    request.getfixturevalue("step_hook")
    an_onnx_file(folder, request)
    return "import onnxruntime; session = onnxruntime.InferenceSession('model.onnx')"


def pytorch(folder, request):
    need_module("torch", "PyTorch")


def a_language_model(folder, request):
    pytorch(folder, request)
    pretrained("AutoModelForCausalLM", GPT2)
    # Its progress bars and its advice on generating are no warnings of ours.
    return (
        "from transformers import logging as l; l.set_verbosity_error(); l.disable_progress_bar()"
    )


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


ASSUMED = {
    "README.md": a_session,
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
    "README.md": ["infer mobilenet", "conv1"],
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
    before = ASSUMED[page.name](tmp_path, request) if page.name in ASSUMED else None
    said = python("\n".join([before or "", *examples_in(page)]), cwd=tmp_path).stderr
    # LiteRT announces XNNPACK there.
    assert [line for line in said.splitlines() if not line.startswith("INFO: ")] == []
    for name in IN_THE_TRACE.get(page.name, []):
        assert name in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_escapes_being_run(page):
    assert blocks_that_would_escape(page.read_text()) == []


@pytest.mark.parametrize(
    "block",
    [
        "```py\nf()\n```",
        "```pycon\n>>> f()\n```",
        "```python title=x\nf()\n```",
        "```\nf()\n```",
        "~~~text\nimport f\n~~~",
        "- An item:\n\n  ```py\n  f()\n  ```",
        "    x = 1",
    ],
)
def test_python_that_would_escape_is_noticed(block):
    assert len(blocks_that_would_escape(f"Words.\n\n{block}\n")) == 1


def test_the_readmes_table_lists_every_page():
    table = PAGES[0].read_text().partition("## Documentation")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


def test_every_cause_has_a_remedy():
    table = (ROOT / "docs" / "verdicts.md").read_text().partition("## Causes")[2].partition("##")[0]
    causes = re.findall(r"^\| `(\w+)` \|", table, re.M)
    headings = re.findall(r"^## ([a-z_]+)$", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert "gc" in causes
    assert sorted(headings) == sorted(causes)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_public_name_attribute_and_variable_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    used = re.findall(r'"(infer\.[a-z_.]+|OTEL_INFER_[A-Z_]+)"', source)
    assert [name for name in {*oi.__all__, *used} - {"__version__"} if name not in manual] == []


def test_the_own_runtime_example_writes_its_files_and_report(tmp_path):
    result = run(sys.executable, ROOT / "examples" / "own_runtime.py", cwd=tmp_path)
    assert re.search(r"^tokenize +8 .* 48$", result.stdout, re.M)
    assert len(load_slices(tmp_path / "trace.json")) == 1 + 10 * 4
    assert (
        oi.ExecTimeTable(tmp_path / "exec_time.json").fastest_backend("Mul+ReLU", False, 1) == "cpu"
    )
    assert "toy-runtime|cpu|toy|Run|" in (tmp_path / "summary.md").read_text()


def test_the_commands_of_getting_started_run(tmp_path):
    need_onnx()
    page = (ROOT / "docs" / "getting-started.md").read_text()
    for line in "".join(re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S)).splitlines():
        cli(*line.split()[1:], cwd=tmp_path)
    assert '"infer demo"' in (tmp_path / "spans.json").read_text()


def test_every_public_name_loads():
    assert [name for name in oi.__all__ if not hasattr(oi, name)] == []
