"""Setting up holds no application up, and survives the processes that services really have."""

import errno
import sys
import threading
from pathlib import Path

import pytest

import otel_infer as oi
from otel_infer._adapters.registry import registry
from otel_infer._auto.startup import sitecustomize
from otel_infer._runtimes.hooks import TrialError, run_trial
from support import litert_models, onert_models, openvino_models
from support.inference import infer
from support.models import reshape_model
from support.needs import need, need_module
from support.processes import cli, python, run

PROGRAM = Path(__file__).parents[2] / "programs" / "starting.py"
RUNTIMES = ["onnxruntime", "openvino", "litert", "onert"]
COUNT_TRIALS = """
import sys
trials = []
sys.addaudithook(lambda event, _: event == "os.posix_spawn" and trials.append(event))
"""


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


def reports(hardship, runtime, model):
    return run(sys.executable, PROGRAM, hardship, runtime, model).stdout.splitlines()


@pytest.mark.once
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_hook_is_tried_once_however_many_threads_ask(runtime, model):
    assert reports("threads", runtime, model) == ["1 trials, 8 runs with jobs"]


@pytest.mark.once
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_trial_needs_nothing_writable(runtime, model):
    assert reports("unwritable", runtime, model) == ["1 trials, 1 runs with jobs"]


@pytest.mark.parametrize("runtime", ["onnxruntime"])
@pytest.mark.parametrize("hardship", ["sigchld", "gevent_pool"])
def test_a_trial_needs_no_exit_status_and_no_main_thread(hardship, runtime, model):
    if hardship == "gevent_pool":
        need_module("gevent", "gevent")
    assert reports(hardship, runtime, model) == ["1 trials, 1 runs with jobs"]


@pytest.mark.parametrize("runtime", ["onnxruntime", "litert"])
def test_a_child_that_is_forked_during_a_trial_makes_its_own(runtime, model):
    assert reports("fork", runtime, model) == [f"{n} trials, 1 runs with jobs" for n in (2, 1)]


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("raise ValueError('no')", "failed"),
        ("os.abort()", "crashed"),
        ("atexit.register(os.abort)", "crashed"),
        ("signal.alarm(1); signal.pause()", "hung"),
    ],
)
def test_a_trial_says_how_it_went_wrong(tmp_path, body, kind):
    (tmp_path / "t.py").write_text(f"import atexit, os, signal\ndef main(_): {body}")
    with pytest.raises(TrialError) as raised:
        run_trial(tmp_path / "t.py", threading)
    assert raised.value.kind == kind


def test_what_a_trial_prints_is_not_taken_for_its_result(tmp_path):
    body = "print('{}' * 99999); os.write(2, bytes(200_000)); return [n]"
    (tmp_path / "t.py").write_text(f"import os\ndef main(_, n): {body}")
    assert run_trial(tmp_path / "t.py", threading, arguments=[7]) == [7]


@pytest.mark.parametrize(
    "error",
    [RuntimeError("can't start new thread"), MemoryError(), OSError(errno.ENOMEM, "no memory")],
    ids=repr,
)
def test_without_threads_or_memory_tracing_is_off(configure, http, monkeypatch, caplog, error):
    def refuse(_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        telemetry = configure(**http.settings)
        infer(telemetry)
    assert (telemetry.shutdown(), http.spans) == (True, [])
    assert ["tracing is off" in message for message in caplog.messages] == [True]


def test_another_fault_of_configure_is_still_raised(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        oi.configure()


def test_a_python_that_imports_no_runtime_imports_nothing_of_ours():
    code = "import importlib.util, sys; importlib.util.find_spec('torch'); print(*sys.modules)"
    bare = set(python(code).stdout.split())
    traced = set(cli("run", sys.executable, "-c", code).stdout.split())
    assert traced - bare - {"importlib.machinery"} - sys.stdlib_module_names == {"sitecustomize"}
    assert not (traced - bare) & {"importlib.metadata", "pathlib", "re", "typing"}


def test_start_up_knows_every_runtime():
    own = [entry.runtime for entry in registry() if entry.plugin is None]
    assert list(sitecustomize.OWN_RUNTIMES) == own


@pytest.mark.parametrize("runtime", ["onnxruntime"])
def test_under_run_a_request_that_loads_a_model_waits_for_no_trial(model):
    code = f"{COUNT_TRIALS}import onnxruntime\nprint(len(trials))\n"
    code += "onnxruntime.InferenceSession(sys.argv[1])\nprint(len(trials))"
    assert cli("run", sys.executable, "-c", code, model).stdout.split() == ["1", "1"]


@pytest.mark.parametrize("runtime", ["openvino"])
def test_openvino_is_left_alone_until_a_core_is_used(model):
    code = f"""{COUNT_TRIALS}
import openvino, otel_infer
before = openvino.Core.compile_model
otel_infer.configure()
core = openvino.Core()
print(len(trials), openvino.Core.compile_model is before)
core.available_devices
print(len(trials), "__getattribute__" in vars(openvino.Core))
"""
    assert python(code).stdout.splitlines() == ["0 True", "1 False"]


@pytest.mark.parametrize("runtime", ["onnxruntime"])
def test_under_run_a_child_that_is_forked_during_a_trial_is_traced(model):
    code = f"""{COUNT_TRIALS}
import os, signal, threading, time
threading.Thread(target=__import__, args=["onnxruntime"]).start()
while not trials:
    time.sleep(0.001)
if os.fork():
    sys.exit(os.wait()[1])
signal.alarm(60)
import onnxruntime
print(type(onnxruntime.InferenceSession(sys.argv[1])) is not onnxruntime.InferenceSession)
"""
    assert cli("run", sys.executable, "-c", code, model).stdout == "True\n"


@pytest.mark.once
def test_under_run_our_own_import_of_a_runtime_is_traced_too():
    need_module("torch", "PyTorch")
    code = "import otel_infer; otel_infer.configure().compile_backend('eager')"
    assert "cannot trace" not in cli("run", sys.executable, "-c", code).stderr
