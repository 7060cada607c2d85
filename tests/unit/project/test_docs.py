"""The manual's links and names are true, and none of its Python escapes being run."""

import ast
import re
import textwrap

import pytest

import otel_infer as oi
from otel_infer._verdict.findings import RULES
from support.manual import FENCE, PAGES, fences_in
from support.processes import ROOT

OTHER_LANGUAGES = {"c", "cpp", "json", "promql", "sh", "toml", "traceql", "yaml"}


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


def test_every_cause_and_finding_has_a_remedy():
    table = (ROOT / "docs" / "verdicts.md").read_text().partition("## Causes")[2].partition("##")[0]
    causes = re.findall(r"^\| `(\w+)` \|", table, re.M)
    headings = re.findall(r"^## ([a-z_]+)$", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert "gc" in causes
    assert sorted(headings) == sorted({*causes, *RULES})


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


def test_every_public_name_loads():
    assert [name for name in oi.__all__ if not hasattr(oi, name)] == []
