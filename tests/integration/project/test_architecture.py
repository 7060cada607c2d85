"""The adapters' interface, the choice of core, and the suite's own rule on stray files."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import otel_infer as oi
from otel_infer._adapters import Adapter
from otel_infer._adapters.registry import registry
from support.needs import need_module
from support.processes import PROGRAMS, ROOT, cli, error_line, run, run_program

PACKAGE = Path(oi.__file__).parent


@pytest.mark.parametrize("entry", registry(), ids=lambda entry: entry.runtime)
def test_each_adapter_has_the_interface(entry):
    if entry.runtime == "llama_cpp":
        pytest.importorskip(entry.runtime, reason="llama.cpp has an environment of its own")
    need_module(entry.runtime, entry.runtime)
    adapter, wanted = entry.load(), [name for name in vars(Adapter) if not name.startswith("_")]
    assert [name for name in wanted if callable(getattr(adapter, name))] == wanted != []
    assert not adapter.accepts(object())


def test_a_broken_runtime_hides_no_other_and_is_named_as_the_cause():
    need_module("onnxruntime", "ONNX Runtime")
    output = run_program("project/broken_runtime.py").stdout
    assert re.search(r"torch.nn.Module \| (Attribute|ModuleNotFound)Error$", output)


@pytest.mark.parametrize(("core", "module"), [("python", "fallback"), ("c", "_native")])
def test_the_chosen_core_is_the_base_of_events_too(request, core, module):
    if core == "c":
        request.getfixturevalue("c_core")
    output = run_program("project/print_event_base.py", env={"OTEL_INFER_CORE": core}).stdout
    assert output == f"otel_infer._core.{module}\n"


def test_asking_for_a_c_core_that_is_missing_is_an_error(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "otel_infer", ignore=shutil.ignore_patterns("*.so"))
    env = {"PYTHONPATH": str(tmp_path), "OTEL_INFER_CORE": "c"}
    imported = run(sys.executable, "-c", "from otel_infer import configure", env=env, check=False)
    assert "ConfigurationError: OTEL_INFER_CORE is c, but the C core cannot be" in imported.stderr
    assert "OTEL_INFER_CORE is c" in error_line("--version", env=env)
    assert "pure-Python core" in cli("--version", env=env | {"OTEL_INFER_CORE": ""}).stdout

    # Tracing with no code must still let the program run.
    (tmp_path / "torch.py").touch()
    env["PYTHONPATH"] = f"{tmp_path}/otel_infer/_auto/startup:{tmp_path}"
    traced = run(sys.executable, "-c", "import torch", env=env)
    assert "is not traced: OTEL_INFER_CORE is c" in traced.stderr


@pytest.mark.once
def test_a_test_that_leaves_a_file_in_the_root_fails(tmp_path):
    shutil.copytree(ROOT / "tests" / "support", tmp_path / "tests" / "support")
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path / "tests")
    shutil.copy(PROGRAMS / "project" / "untidy_suite.py", tmp_path / "tests" / "test_two.py")
    result = run(sys.executable, "-m", "pytest", "-q", cwd=tmp_path, check=False)
    assert "root has gained ['stray.json']" in result.stdout
    assert "ERROR tests/test_two.py::test_untidy" in result.stdout
    assert result.returncode == 1
    assert "2 passed, 1 error" in result.stdout
