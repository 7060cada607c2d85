"""`otel-infer run` and `doctor` find other packages' adapters, and survive broken ones."""

import sys

import pytest

from support.processes import PROGRAMS, cli
from support.spans import tree
from support.toy_plugin import toy_installer

CALL_TOY = sys.executable, PROGRAMS / "adapters/call_toy.py"


@pytest.fixture
def install(tmp_path, monkeypatch):
    with toy_installer(tmp_path, monkeypatch) as install:
        yield install


def test_an_adapter_is_used_with_no_code(install, http):
    install()
    cli("run", "--otlp-endpoint", http.endpoint, "--", *CALL_TOY)
    assert tree(http.spans) == ["infer toy", "  invert"]


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("exits", "could not be loaded"),
        ("instrument_all raises", "could not instrument its runtime"),
    ],
)
def test_a_broken_adapter_lets_a_program_run(install, tmp_path, fault, warning):
    install(fault)
    result = cli("run", "--chrome-trace", tmp_path / "t.json", "--", *CALL_TOY)
    assert result.stdout == "0.25\n"
    assert warning in result.stderr


@pytest.mark.once
def test_doctor_names_a_broken_adapter(install):
    install("missing import")
    output = cli("doctor", check=False, env={"OTEL_INFER_NATIVE_HOOKS": "false"}).stdout
    assert "has an adapter from toy 2.0, which is broken: No module named" in output
