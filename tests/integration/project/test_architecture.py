"""Rules that the check of imports in `make lint` cannot see."""

import ast
import shutil
import sys
from pathlib import Path

import pytest

import otel_infer as oi
from otel_infer._adapters import Adapter
from otel_infer._adapters.registry import registry
from support.needs import need_module
from support.processes import ROOT, cli, python, run

PACKAGE = Path(oi.__file__).parent


def private_members(files, of_self):
    return {
        node.attr
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.startswith("__")
        and (ast.unparse(node.value) == "self") == of_self
    }


def test_adapters_touch_no_private_member_of_the_layers_below():
    adapters = set((PACKAGE / "_runtimes").rglob("*.py"))
    below = [
        file
        for layer in ("_run", "_setup", "_delivery")
        for file in (PACKAGE / layer).rglob("*.py")
    ]
    ours = private_members(below, of_self=True)
    assert {"_recorder", "_destinations"} <= ours
    assert private_members(adapters, of_self=False) & ours == set()


@pytest.mark.parametrize("entry", registry(), ids=lambda entry: entry.runtime)
def test_each_adapter_has_the_interface(entry):
    need_module(entry.runtime, entry.runtime)
    adapter, wanted = entry.load(), [name for name in vars(Adapter) if not name.startswith("_")]
    assert [name for name in wanted if callable(getattr(adapter, name))] == wanted != []
    assert not adapter.accepts(object())


def test_a_broken_runtime_hides_no_other_and_is_named_as_the_cause():
    need_module("onnxruntime", "ONNX Runtime")
    code = """
        import sys, types, otel_infer
        sys.modules["torch"] = types.ModuleType("torch")
        try:
            otel_infer.configure().instrument({})
        except TypeError as error:
            print(error, "|", type(error.__cause__).__name__)
    """
    assert python(code).stdout.endswith("torch.nn.Module | AttributeError\n")


def test_the_chosen_core_is_the_base_of_events_too(request):
    for name, module in (("python", "fallback"), ("c", "_native")):
        if name == "c":
            request.getfixturevalue("c_core")
        code = "import otel_infer; print(otel_infer.Event.__base__.__module__)"
        assert python(code, env={"OTEL_INFER_CORE": name}).stdout == f"otel_infer._core.{module}\n"


def test_asking_for_a_c_core_that_is_missing_is_an_error(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "otel_infer", ignore=shutil.ignore_patterns("*.so"))
    without = {"PYTHONPATH": str(tmp_path), "OTEL_INFER_CORE": "c"}
    said = python("from otel_infer import configure", env=without, check=False).stderr
    assert "ConfigurationError: OTEL_INFER_CORE is c, but the C core cannot be loaded" in said
    refused = cli("--version", env=without, check=False)
    assert (refused.returncode, len(refused.stderr.splitlines())) == (2, 1)
    # Tracing with no code must still let the program run.
    (tmp_path / "torch.py").touch()
    startup = {"PYTHONPATH": f"{tmp_path}/otel_infer/_auto/startup:{tmp_path}"}
    traced = python("import torch; print('ran')", env=without | startup)
    assert (traced.stdout, "is not traced: OTEL_INFER_CORE is c" in traced.stderr) == (
        "ran\n",
        True,
    )
    assert "pure-Python core" in cli("--version", env=without | {"OTEL_INFER_CORE": ""}).stdout


@pytest.mark.once
def test_a_test_that_leaves_a_file_in_the_root_fails(tmp_path):
    shutil.copytree(ROOT / "tests" / "support", tmp_path / "tests" / "support")
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path / "tests")
    tests = "def test_untidy(): open('stray.json', 'w').close()\ndef test_tidy(): pass"
    (tmp_path / "tests" / "test_two.py").write_text(tests)
    result = run(sys.executable, "-m", "pytest", "-q", cwd=tmp_path, check=False)
    assert "root has gained ['stray.json']" in result.stdout
    assert "ERROR tests/test_two.py::test_untidy" in result.stdout
    assert (result.returncode, "2 passed, 1 error" in result.stdout) == (1, True)
