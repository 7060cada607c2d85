"""The manual's examples run, and its links and names are true."""

import re
import shutil
import sys

import pytest

import otel_infer as oi
from support.models import need_onnx
from support.perfetto import load_slices
from support.processes import ROOT, cli, python, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(examples_in, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order_and_warn_of_nothing(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    assert python("\n".join(examples_in(page)), cwd=tmp_path).stderr == ""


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
