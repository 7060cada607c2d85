"""Whatever keeps the step hook from passing its trial, runs have no jobs, and say why."""

import shutil
import sysconfig
from pathlib import Path

import pytest

import otel_infer as oi
from support.processes import cli, run, run_program

PACKAGE = Path(oi.__file__).parent
HOOK = "_runtimes/onnxruntime"


def assert_no_jobs(path, why, **env):
    result = run_program("onnxruntime/two_sessions.py", path, env=env)
    outputs, spans = result.stdout.splitlines()[:2], result.stdout.splitlines()[2:]
    assert outputs == ["[1. 1.]"] * 2
    assert len(spans) == 2
    for span in spans:
        assert span.startswith("infer tiny")
        assert why in span
    (warning,) = result.stderr.splitlines()
    assert why in warning


@pytest.fixture
def package(step_hook, tmp_path):
    """A copy of the package to break. Its parent folder is for PYTHONPATH."""
    return shutil.copytree(PACKAGE, tmp_path / "copy" / "otel_infer")


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def compile_with(package, *arguments, **options):
    folders = sysconfig.get_path("include"), package / "include", package / "_core/native"
    includes = [f"-I{folder}" for folder in folders]
    run("c++", "-std=c++17", "-fPIC", "-fvisibility=hidden", *includes, *arguments, **options)


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """Returns the sound object file of a source, and compiles each only once."""
    folder = tmp_path_factory.mktemp("objects")

    def object_of(name):
        if not (file := folder / f"{name}.o").exists():
            compile_with(PACKAGE, "-c", PACKAGE / HOOK / "native" / name, "-o", file)
        return file

    return object_of


@pytest.mark.parametrize(
    ("file", "old", "new", "rebuilt", "why"),
    [
        ("vtable.cc", "KernelStepE", "KernelStopE", "vtable.cc", "no step that launches"),
        ("layout.h", "size_t node_index;", "size_t other, node_index;", "step.cc", "does not see"),
        ("layout.h", "kTensor = 2", "kTensor = 3", "shapes.cc", "does not see"),
        ("step.cc", "= !*continue_flag;", "= *continue_flag;", "step.cc", "does not see"),
        ("step.cc", "(original.load());", "(size_t{8});", "step.cc", "crashed a trial process"),
        (
            "../../../include/otel_infer.h",
            "!= OTEL_INFER_API_VERSION",
            "!= OTEL_INFER_API_VERSION + 1",
            "step.cc",
            "different versions",
        ),
    ],
    ids=["no step", "moved index", "other types", "wrong failures", "crash", "another table"],
)
def test_a_hook_built_for_another_layout(package, objects, path, file, old, new, rebuilt, why):
    sources = package / HOOK / "native"
    edit(sources / file, old, new)
    others = [objects(source.name) for source in sources.glob("*.cc") if source.name != rebuilt]
    module = package / HOOK / f"_step_hook{sysconfig.get_config_var('EXT_SUFFIX')}"
    compile_with(package, "-shared", sources / rebuilt, *others, "-o", module)
    assert_no_jobs(path, why, PYTHONPATH=str(package.parent))


def test_kernels_that_have_moved(package, path):
    edit(package / HOOK / "layout.py", "Final = 224", "Final = 216")
    why, env = "its graph cannot be found", {"PYTHONPATH": str(package.parent)}
    assert_no_jobs(path, why, **env)
    assert why in cli("doctor", env=env, check=False).stdout


def test_a_hook_that_was_not_built(package, path):
    for module in (package / HOOK).glob("_step_hook*"):
        module.unlink()
    assert_no_jobs(path, "C++ compiler", PYTHONPATH=str(package.parent))


@pytest.mark.parametrize(
    ("env", "why"),
    [
        ({"OTEL_INFER_NATIVE_HOOKS": "false"}, "NATIVE_HOOKS is false"),
        ({"OTEL_INFER_CORE": "python"}, "needs the C core"),
    ],
    ids=["switched off", "pure-Python core"],
)
def test_settings_that_rule_the_hook_out(path, env, why):
    assert_no_jobs(path, why, **env)
    assert why in cli("doctor", env=env, check=False).stdout


def test_a_sound_hook_warns_of_nothing(step_hook, path):
    result = run_program("onnxruntime/two_sessions.py", path)
    assert result.stderr == ""
    assert result.stdout.count("boom") == 2
    assert "the step hook works" in cli("doctor", check=False).stdout
