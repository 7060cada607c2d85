"""Getting the collector in place, and going without it. Each test needs a new process."""

import json

import pytest

from support import openvino_models as models
from support.processes import run_program

WITH_JOBS = "infer ranker\n  dense\n  softmax\n" * 2


def run_steps(file, steps, **env):
    return run_program("openvino/steps.py", file, *steps.split(), env=env)


def assert_run_spans_only(result, why):
    lines = result.stdout.splitlines()
    assert len(lines) == 2
    assert all(line.startswith("infer ") and why in line for line in lines)
    assert result.stderr.count("will have no job spans") == 1


@pytest.mark.parametrize("first", ["", "create_core"])
def test_configuring_before_the_first_compilation_is_enough(ov, file, first):
    result = run_steps(file, f"{first} configure compile_model print_spans")
    assert result.stdout == WITH_JOBS
    assert result.stderr == ""


@pytest.mark.once
def test_configuring_imports_no_openvino_and_no_child_sees_a_variable(ov, file):
    printed = run_steps(file, "configure check_not_imported describe_hook print_environment").stdout
    assert "collector works" in printed
    assert "PATH=" in printed
    assert "ITTNOTIFY" not in printed


def test_a_model_that_was_compiled_too_early_has_run_spans_that_say_so(ov, file):
    assert_run_spans_only(run_steps(file, "compile_model print_spans"), "configure() before")


@pytest.mark.once
@pytest.mark.parametrize(
    ("variable", "value", "why"),
    [
        ("OTEL_INFER_NATIVE_HOOKS", "false", "OTEL_INFER_NATIVE_HOOKS is false"),
        ("OTEL_INFER_CORE", "python", "needs the C core"),
        ("INTEL_LIBITTNOTIFY64", "theirs.so", "INTEL_LIBITTNOTIFY64 is set"),
        ("OPENVINO_TRACE_DEPTH", "3", "OPENVINO_TRACE_DEPTH is set"),
    ],
)
def test_without_the_collector_runs_say_why(ov, file, variable, value, why):
    steps = "configure compile_model print_spans check_variables_kept"
    assert_run_spans_only(run_steps(file, steps, **{variable: value}), why)


@pytest.mark.once
def test_a_trial_that_crashes_leaves_the_plugin_alone(ov, file):
    file.with_name("trial.py").write_text("import os; os.kill(os.getpid(), 9)")
    result = run_steps(file, "replace_trial configure compile_model print_spans")
    assert_run_spans_only(result, "crashed a trial process")


@pytest.mark.once
def test_a_forked_child_records_its_own_nodes(ov, file):
    assert run_steps(file, "configure fork compile_model print_spans").stdout == WITH_JOBS


@pytest.mark.once
def test_the_process_can_exit_with_requests_under_way(ov, file):
    assert run_steps(file, "configure compile_model leave_requests_running").stderr == ""


def test_without_the_collector_a_run_that_is_found_late_gets_no_verdict(file):
    attributes = json.loads(run_steps(file, "compile_model wait_late").stdout)
    assert attributes["infer.time.estimated_end"] is True
    assert "infer.slow.cause" not in attributes


@pytest.mark.parametrize("make", [models.looping, models.branching])
def test_each_kind_of_body_switches_on_the_types_of_nodes(ov, tmp_path, make):
    ov.save_model(make(), tmp_path / "m.xml")
    result = run_steps(tmp_path / "m.xml", "configure compile_model print_types")
    assert "'turn': 'Softmax'" in result.stdout
