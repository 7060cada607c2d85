"""Whatever keeps the step hook from being proven, the profiler takes over, with one warning."""

import shutil
import sysconfig
from pathlib import Path

import onnxruntime as ort
import pytest

import otel_infer as oi
from otel_infer import testing
from otel_infer._runtimes.onnxruntime import access, private_api
from support.models import reshape_model
from support.processes import cli, python, run
from support.sessions import feeds, open_session, plainly

PROGRAM = """
    import sys
    import numpy as np, onnxruntime as ort
    from otel_infer import testing

    with testing.capture() as captured:
        for _ in range(2):
            session = captured.telemetry.instrument(ort.InferenceSession(sys.argv[1]))
            print(session.run(None, {"x": np.ones(2, "f"), "shape": np.array([2])})[0])
    print(captured.tree("infer.time.profiled", "infer.time.estimated_start"))
"""
PROFILED = "infer tiny infer.time.profiled=True infer.time.estimated_start=True\n  ok\n  boom\n"
HOOK = "src/otel_infer/_runtimes/onnxruntime"


@pytest.fixture
def path(tmp_path):
    return reshape_model(tmp_path / "tiny.onnx")


def assert_the_profiler_takes_over(path, why, **env):
    result = python(PROGRAM, path, env=env)
    assert result.stdout == "[1. 1.]\n" * 2 + PROFILED * 2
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
        (
            "step.cc",
            "    size_t node_index;",
            "    size_t other, node_index;",
            "do not see the same nodes",
        ),
        ("step.cc", "= !*go_on;", "= *go_on;", "do not see the same nodes"),
        ("step.cc", "(original.load());", "(size_t{8});", "crashed a trial process"),
        (
            "../../../include/otel_infer.h",
            "!= OTEL_INFER_API_VERSION",
            "!= OTEL_INFER_API_VERSION + 1",
            "different versions",
        ),
    ],
    ids=["no step", "moved index", "wrong failures", "crash", "another table"],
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
    assert_the_profiler_takes_over(path, why, PYTHONPATH=str(package / "src"))


def test_kernels_that_have_moved(package, path):
    edit(package / HOOK / "private_api.py", "Final = 224", "Final = 216")
    assert_the_profiler_takes_over(path, "has no step hook", PYTHONPATH=str(package / "src"))


def test_a_hook_that_was_not_built(package, path):
    for built in (package / HOOK).glob("_step_hook*"):
        built.unlink()
    assert_the_profiler_takes_over(path, "C++ compiler", PYTHONPATH=str(package / "src"))


def test_hooks_that_are_switched_off(path):
    assert_the_profiler_takes_over(path, "NATIVE_HOOKS is false", OTEL_INFER_NATIVE_HOOKS="false")


def test_the_pure_python_core(path):
    assert_the_profiler_takes_over(path, "needs the C core", OTEL_INFER_CORE="python")


def test_a_sound_hook_warns_of_nothing(step_hook, path):
    result = python(PROGRAM, path)
    assert (result.stderr, "estimated_start" in result.stdout) == ("", False)
    assert "the step hook and per-run profiling work" in cli("doctor", check=False).stdout


def test_a_switch_that_is_not_true_or_false_is_refused(monkeypatch):
    monkeypatch.setenv("OTEL_INFER_NATIVE_HOOKS", "off")
    with pytest.raises(oi.ConfigurationError, match="OTEL_INFER_NATIVE_HOOKS: expected true or"):
        oi.configure()


@pytest.fixture
def _unproven():
    def forget():
        access.find_access.cache_clear()
        access.access_or_warn.cache_clear()

    forget()
    yield
    forget()


@pytest.mark.usefixtures("_unproven")
def test_options_of_a_wrong_layout_crash_only_the_trial_and_leave_run_spans(
    captured, path, tmp_path, monkeypatch, caplog
):
    wrong = Path(shutil.copy(private_api.__file__, tmp_path))
    edit(wrong, "object.__basicsize__).value", "object.__basicsize__).value % 64")
    monkeypatch.setattr(private_api, "__file__", str(wrong))
    for _ in range(2):
        plainly(captured.telemetry.instrument(open_session(path)), feeds())
    assert captured.tree("infer.detailed") == "infer tiny\ninfer tiny"
    (message,) = caplog.messages
    assert "no job spans" in message
    assert "crashed a trial process" in message


@pytest.mark.usefixtures("_unproven")
def test_a_python_attribute_is_preferred_if_one_appears(path, monkeypatch):
    api, state = private_api.CApi(ort), {"prefix": "theirs", "on": False, "turns": 0}

    def turn(options, on):
        state.update(on=on, turns=state["turns"] + 1)
        api.enable(options, state["prefix"]) if on else api.disable(options)

    prefix = property(lambda _: state["prefix"], lambda _, value: state.update(prefix=value))
    monkeypatch.setattr(ort.RunOptions, "profile_file_prefix", prefix, raising=False)
    monkeypatch.setattr(
        ort.RunOptions, "enable_profiling", property(lambda _: state["on"], turn), raising=False
    )
    with testing.capture() as captured:
        plainly(captured.telemetry.instrument(open_session(path)), feeds(), ort.RunOptions())
    assert captured.span("ok").attributes["infer.input.shapes"] == "float[4]"
    assert state == {"prefix": "theirs", "on": False, "turns": 2}
