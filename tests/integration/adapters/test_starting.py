"""Setting up holds no application up, and survives the processes that services really have."""

import sys
import threading

import pytest

from otel_infer._runtimes.hooks import TrialError, run_trial
from support import litert_models, onert_models, openvino_models
from support.models import reshape_model
from support.needs import need, need_module
from support.processes import PROGRAMS, cli, run_program
from support.spans import tree

TRIALS = PROGRAMS / "adapters/trials.py"
RUNTIMES = ["onnxruntime", "openvino", "litert", "onert"]


@pytest.fixture
def model(native, runtime, tmp_path):
    need(sys.platform == "linux", "Linux")
    need_module({"litert": "ai_edge_litert"}.get(runtime, runtime), runtime)
    if runtime == "onnxruntime":
        return reshape_model(tmp_path / "m.onnx")
    if runtime == "openvino":
        openvino_models.need_collector().save_model(openvino_models.dense(), tmp_path / "m.xml")
        return tmp_path / "m.xml"
    if runtime == "onert":
        return onert_models.write(tmp_path / "m.tflite", onert_models.dense())
    (tmp_path / "m.tflite").write_bytes(litert_models.lookup())
    return tmp_path / "m.tflite"


def reports(scenario, runtime, model):
    return run_program("adapters/starting.py", scenario, runtime, model).stdout.splitlines()


def under_run(program, *arguments):
    return cli("run", sys.executable, PROGRAMS / program, *arguments)


@pytest.mark.once
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_hook_is_tried_once_however_many_threads_ask(runtime, model):
    assert reports("threads", runtime, model) == ["1 trials, 8 runs with jobs"]


@pytest.mark.once
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_trial_needs_nothing_writable(runtime, model):
    assert reports("unwritable", runtime, model) == ["1 trials, 1 runs with jobs"]


@pytest.mark.parametrize("runtime", ["onnxruntime"])
@pytest.mark.parametrize("scenario", ["sigchld", "gevent_pool"])
def test_a_trial_needs_no_exit_status_and_no_main_thread(scenario, runtime, model):
    if scenario == "gevent_pool":
        need_module("gevent", "gevent")
    assert reports(scenario, runtime, model) == ["1 trials, 1 runs with jobs"]


@pytest.mark.parametrize("runtime", ["onnxruntime", "litert"])
def test_a_child_that_is_forked_during_a_trial_makes_its_own(runtime, model):
    assert reports("fork", runtime, model) == [f"{n} trials, 1 runs with jobs" for n in (2, 1)]


@pytest.mark.parametrize(
    ("function", "kind"),
    [("fail", "failed"), ("crash", "crashed"), ("crash_at_exit", "crashed"), ("hang", "hung")],
)
def test_a_trial_says_how_it_went_wrong(function, kind):
    with pytest.raises(TrialError) as raised:
        run_trial(TRIALS, threading, function=function)
    assert raised.value.kind == kind


def test_what_a_trial_prints_is_not_taken_for_its_result():
    assert run_trial(TRIALS, threading, arguments=[7], function="print_a_lot") == [7]


def test_a_python_that_imports_no_runtime_imports_nothing_of_ours():
    bare = set(run_program("adapters/list_modules.py").stdout.split())
    added = set(under_run("adapters/list_modules.py").stdout.split()) - bare
    assert added - {"importlib.machinery"} - sys.stdlib_module_names == {"sitecustomize"}
    assert not added & {"importlib.metadata", "pathlib", "re", "typing"}


@pytest.mark.parametrize("runtime", ["onnxruntime"])
def test_under_run_a_request_that_loads_a_model_waits_for_no_trial(model):
    assert under_run("adapters/count_trials.py", "load_a_session", model).stdout == "1\n1\n"


@pytest.mark.parametrize("runtime", ["openvino"])
def test_openvino_is_left_alone_until_a_core_is_used(model):
    assert run_program("adapters/count_trials.py", "use_a_core").stdout == "0 True\n1 False\n"


@pytest.mark.parametrize("runtime", ["onnxruntime"])
def test_under_run_a_child_that_is_forked_during_a_trial_is_traced(model):
    assert under_run("adapters/count_trials.py", "fork_during_import", model).stdout == "True\n"


@pytest.mark.once
def test_under_run_our_own_import_of_a_runtime_is_traced_too():
    need_module("torch", "PyTorch")
    assert "cannot trace" not in under_run("pytorch/make_backend.py").stderr


def test_a_run_that_is_open_at_a_fork_is_the_parents(http):
    run_program("adapters/fork_in_a_run.py", http.endpoint)
    assert tree(http.spans) == ["infer m"]
