"""Whatever keeps the step hook from being proven, runs have no jobs, and say why."""

import shutil
import sysconfig
from pathlib import Path

import pytest

import otel_infer as oi
from support.models import reshape_model
from support.processes import cli, python, run

PROGRAM = """
    import sys
    import numpy as np, onnxruntime as ort
    from otel_infer import testing

    with testing.capture() as captured:
        for _ in range(2):
            session = captured.telemetry.instrument(ort.InferenceSession(sys.argv[1]))
            print(session.run(None, {"x": np.ones(2, "f"), "shape": np.array([2])})[0])
    print(captured.tree("infer.jobs.missing"))
"""
HOOK = "src/otel_infer/_runtimes/onnxruntime"


@pytest.fixture
def path(tmp_path):
    return reshape_model(tmp_path / "tiny.onnx")


def assert_no_jobs(path, why, **env):
    result = python(PROGRAM, path, env=env)
    lines = result.stdout.splitlines()
    assert lines[:2] == ["[1. 1.]"] * 2
    assert [line.startswith("infer tiny") and why in line for line in lines[2:]] == [True] * 2
    (warning,) = result.stderr.splitlines()
    assert why in warning
    assert why in cli("doctor", env=env, check=False).stdout


@pytest.fixture
def package(step_hook, tmp_path):
    """A copy to break."""
    shutil.copytree(Path(oi.__file__).parent, tmp_path / "copy" / "src" / "otel_infer")
    return tmp_path / "copy"


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "old", "new", "why"),
    [
        ("vtable.cc", "16LaunchKernelStepE", "16LaunchKernelStopE", "no step that launches"),
        ("layout.h", "    size_t node_index;", "    size_t other, node_index;", "does not see"),
        ("layout.h", "kTensor = 2", "kTensor = 3", "does not see"),
        ("step.cc", "= !*go_on;", "= *go_on;", "does not see"),
        ("step.cc", "(original.load());", "(size_t{8});", "crashed a trial process"),
        (
            "../../../include/otel_infer.h",
            "!= OTEL_INFER_API_VERSION",
            "!= OTEL_INFER_API_VERSION + 1",
            "different versions",
        ),
    ],
    ids=["no step", "moved index", "other types", "wrong failures", "crash", "another table"],
)
def test_a_hook_built_for_another_layout(package, path, file, old, new, why):
    edit(package / HOOK / "native" / file, old, new)
    (built,) = (package / HOOK).glob(f"_step_hook{sysconfig.get_config_var('EXT_SUFFIX')}")
    includes = [f"-I{sysconfig.get_path('include')}", f"-I{package}/src/otel_infer/include"]
    sources = (package / HOOK / "native").glob("*.cc")
    run(
        "c++",
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        *includes,
        *sources,
        "-o",
        built,
    )
    assert_no_jobs(path, why, PYTHONPATH=str(package / "src"))


def test_kernels_that_have_moved(package, path):
    edit(package / HOOK / "layout.py", "Final = 224", "Final = 216")
    assert_no_jobs(path, "its graph cannot be found", PYTHONPATH=str(package / "src"))


def test_a_hook_that_was_not_built(package, path):
    for built in (package / HOOK).glob("_step_hook*"):
        built.unlink()
    assert_no_jobs(path, "C++ compiler", PYTHONPATH=str(package / "src"))


def test_hooks_that_are_switched_off(path):
    assert_no_jobs(path, "NATIVE_HOOKS is false", OTEL_INFER_NATIVE_HOOKS="false")


def test_the_pure_python_core(path):
    assert_no_jobs(path, "needs the C core", OTEL_INFER_CORE="python")


def test_a_sound_hook_warns_of_nothing(step_hook, path):
    result = python(PROGRAM, path)
    assert (result.stderr, result.stdout.count("boom")) == ("", 2)
    assert "the step hook works" in cli("doctor", check=False).stdout


def test_a_switch_that_is_not_true_or_false_is_refused(monkeypatch):
    monkeypatch.setenv("OTEL_INFER_NATIVE_HOOKS", "off")
    with pytest.raises(oi.ConfigurationError, match="OTEL_INFER_NATIVE_HOOKS: expected true or"):
        oi.configure()
