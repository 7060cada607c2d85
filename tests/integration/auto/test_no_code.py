"""Programs that know nothing of otel-infer."""

import json
import os
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from packaging.version import Version

from support.models import reshape_model
from support.needs import need_module
from support.processes import cli, error_line, python, run
from support.receivers import free_port
from support.spans import tree

ONNX_PROGRAM = """
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("tiny.onnx")
for _ in range(30):
    session.run(None, {"x": np.ones(2, np.float32), "shape": np.array([2])})
"""
TORCH_PROGRAM = """
import torch
torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()).eval()(torch.ones(2))
"""
LIST_RUNTIMES = "\nimport sys; print([m for m in ('onnxruntime', 'torch') if m in sys.modules])\n"


@pytest.fixture(autouse=True)
def _beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reshape_model(tmp_path / "tiny.onnx")


def otel_infer_run(program, *options, **keywords):
    Path("app.py").write_text(program)
    return cli("run", *options, "--", sys.executable, "app.py", **keywords)


@pytest.mark.parametrize("same", [True, False])
def test_an_endpoint_option_takes_our_headers_only_to_their_own_origin(http, same):
    named = http.endpoint if same else f"http://127.0.0.1:{free_port()}"
    env = {"OTEL_INFER_OTLP_ENDPOINT": named, "OTEL_INFER_OTLP_HEADERS": "key=ours"}
    otel_infer_run(ONNX_PROGRAM, "--otlp-endpoint", http.endpoint, env=env)
    assert http.headers[0].get("key") == ("ours" if same else None)


@pytest.mark.usefixtures("step_hook")
def test_run_traces_on_a_budget_and_writes_its_files_at_the_end(http):
    files = ("--exec-time", "e.json", "--chrome-trace", "t.json", "--summary", "s.md")
    program = ONNX_PROGRAM + LIST_RUNTIMES + "import os; os.chdir('..'); sys.exit(7)"
    result = otel_infer_run(
        program, "--otlp-endpoint", http.endpoint, "--service-name", "s", *files, check=False
    )
    warnings = [line for line in result.stderr.splitlines() if "has no step hook" not in line]
    assert (result.returncode, result.stdout, warnings) == (7, "['onnxruntime']\n", [])
    lines = tree(http.spans)
    assert lines.count("infer tiny") == 30
    assert 10 <= lines.count("  boom") < 20
    assert http.spans[0].resource["service.name"] == "s"
    assert set(json.loads(Path("e.json").read_text())["CPUExecutionProvider"]) == {
        "Relu",
        "Reshape",
    }
    assert "|30|ok" in Path("s.md").read_text()
    assert '"boom"' in Path("t.json").read_text()


def test_run_traces_pytorch(http):
    need_module("torch", "PyTorch")
    result = otel_infer_run(TORCH_PROGRAM + LIST_RUNTIMES, "--otlp-endpoint", http.endpoint)
    assert result.stdout == "['torch']\n"
    assert tree(http.spans) == ["infer Sequential", "  0", "  1"]


@pytest.mark.alone
@pytest.mark.usefixtures("native")
def test_run_flushes_a_program_that_is_terminated(http):
    program = ONNX_PROGRAM + "import os, time; os.kill(os.getpid(), 15); time.sleep(30)"
    options = ("--otlp-endpoint", http.endpoint, "--exec-time", "e.json", "--keep-if-slow", "0")
    assert otel_infer_run(program, *options, check=False).returncode == -15
    lines = tree(http.spans)
    assert (lines.count("infer tiny"), "  ok" in lines) == (30, True)
    assert "Relu" in Path("e.json").read_text()


def serve_and_terminate(launcher, workers, variables=()):
    Path("served.py").write_text(
        ONNX_PROGRAM
        + "import os, fastapi\nready = lambda: open(f'{os.getpid()}.ready', 'w').close()\n"
        + "app = fastapi.FastAPI(on_startup=[ready])"  # By then uvicorn has its own handler.
    )
    server = f"uvicorn served:app --host 127.0.0.1 --port {free_port()} --workers {workers}"
    command = [*launcher, sys.executable, "-m", *server.split()]
    with subprocess.Popen(command, env=os.environ | dict(variables)) as process:
        try:
            while len(list(Path().glob("*.ready"))) < workers:
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.terminate()


@pytest.mark.parametrize("workers", [1, 2])
def test_run_flushes_uvicorns_workers_when_it_is_terminated(http, workers):
    options = ["--otlp-endpoint", http.endpoint, "--summary", "s.md"]
    serve_and_terminate([sys.executable, "-m", "otel_infer", "run", *options, "--"], workers)
    assert tree(http.spans).count("infer tiny") == 30 * workers
    assert ["|30|ok" in path.read_text() for path in Path().glob("s.*md")] == [True] * workers


@pytest.mark.alone
@pytest.mark.usefixtures("native")
def test_a_handler_that_calls_the_one_before_it_does_not_kill_the_program():
    program = """
import signal
def handle(*given):
    if callable(before):
        before(*given)
print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
before = signal.signal(signal.SIGTERM, handle)
signal.raise_signal(signal.SIGTERM)
print("alive", flush=True)
signal.signal(signal.SIGTERM, before)
import time; time.sleep(2)  # The worker notices that the default is back.
signal.raise_signal(signal.SIGTERM)
"""
    result = otel_infer_run(ONNX_PROGRAM + program, "--summary", "s.md", check=False)
    assert (result.stdout, result.returncode) == ("True\nalive\n", -15)
    assert "|30|ok" in Path("s.md").read_text()


def test_run_says_once_that_it_has_nowhere_to_send():
    assert otel_infer_run(ONNX_PROGRAM).stderr.count("nowhere to send") == 1


def test_run_does_not_wait_for_a_servers_end_to_say_so():
    hurry = "from otel_infer._auto import hooks; hooks._PATIENCE_SECONDS = 0"
    result = otel_infer_run(hurry + ONNX_PROGRAM + "import os; os._exit(0)")
    assert result.stderr.count("nowhere to send") == 1


LATE_PROVIDER = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
trace.set_tracer_provider(TracerProvider())
"""
OWN_TELEMETRY = "import otel_infer; otel_infer.configure(summary='s.md').instrument(session)\n"


@pytest.mark.parametrize(
    "program",
    [ONNX_PROGRAM + LATE_PROVIDER, ONNX_PROGRAM.replace("for _", OWN_TELEMETRY + "for _")],
    ids=["provider", "configure"],
)
def test_run_keeps_quiet_if_the_program_has_a_destination_of_its_own(program):
    assert "nowhere" not in otel_infer_run(program).stderr


LATE_METERS = """
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
metrics.set_meter_provider(MeterProvider())
"""


@pytest.mark.parametrize(
    ("exporter", "then", "warnings"),
    [("otlp", "", 1), ("otlp", LATE_PROVIDER, 1), ("otlp", LATE_METERS, 0), ("none", "", 0)],
    ids=["alone", "tracer provider", "meter provider", "none"],
)
def test_run_says_once_that_the_metrics_asked_for_need_a_provider(exporter, then, warnings):
    env = {"OTEL_METRICS_EXPORTER": exporter}
    said = otel_infer_run(ONNX_PROGRAM + then, "--summary", "s.md", env=env).stderr
    assert (said.count("records no metrics"), "nowhere" in said) == (warnings, False)


def test_a_signal_handlers_exception_during_set_up_reaches_the_program():
    program = """
import signal
from otel_infer._auto import hooks
def give_up(*_):
    raise TimeoutError
signal.signal(signal.SIGALRM, give_up)
hooks.global_provider = lambda: signal.raise_signal(signal.SIGALRM)
try:
    import onnxruntime
except TimeoutError:
    print("timed out")
"""
    assert otel_infer_run(program).stdout == "timed out\n"


def test_a_program_that_calls_configure_under_run_shares_its_files():
    program = "import otel_infer\nt = otel_infer.configure()\nwith t.run('mine'): pass\n"
    program += "t.flush()" + ONNX_PROGRAM
    otel_infer_run(program, "--chrome-trace", "t.json", "--summary", "s.md")
    assert list(Path().glob("*.pid*")) == []
    for name in ("t.json", "s.md"):
        assert [model in Path(name).read_text() for model in ("mine", "tiny")] == [True, True]


def test_a_process_that_starts_later_keeps_the_files_of_one_that_has_ended():
    Path("worker.py").write_text(ONNX_PROGRAM)
    program = "import subprocess, sys\nfor _ in 1, 2: subprocess.run([sys.executable, 'worker.py'])"
    for name in ("t.json", "s.md"):
        Path(name).write_text("[] from an earlier command")
    otel_infer_run(program, "--chrome-trace", "t.json", "--summary", "s.md")
    assert ["infer tiny" in path.read_text() for path in Path().glob("t.*json")] == [True] * 2
    assert ["|30|ok" in path.read_text() for path in Path().glob("s.*md")] == [True] * 2


def test_a_program_without_models_imports_no_runtime_and_keeps_its_sitecustomize(tmp_path):
    Path("sitecustomize.py").write_text("print('theirs')")
    result = otel_infer_run(
        LIST_RUNTIMES, "--chrome-trace", "t.json", env={"PYTHONPATH": str(tmp_path)}
    )
    assert result.stdout.endswith("theirs\n[]\n")
    assert not Path("t.json").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "no-such-program"], "cannot run no-such-program: No such file"),
        (["--ratio", "2", "--", "true"], "ratio must be a number from 0 to 1"),
        (["--keep-if-slow", "p95", "--", "true"], "seconds, p99 or auto, not 'p95'"),
        (["--exec-time", "tiny.onnx", "--", "true"], "is not an exec-time table"),
        (["--chrome-trace", "tiny.onnx/t.json", "--", "true"], "cannot write"),
        ([], "Missing argument"),
    ],
)
def test_run_refuses_bad_input_before_starting(arguments, cause):
    assert cause in error_line("run", *arguments)


LAUNCHER = Path(sys.executable).with_name("opentelemetry-instrument")
needs_launcher_in_children = pytest.mark.skipif(
    Version(version("opentelemetry-instrumentation")) < Version("0.63b0"),
    reason="this opentelemetry-instrument keeps itself out of every Python that the program starts",
)


def exporting_to(receiver):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint,
        "OTEL_EXPORTER_OTLP_PROTOCOL": receiver.protocol,
        "OTEL_METRICS_EXPORTER": "none",
        "OTEL_LOGS_EXPORTER": "none",
        "OTEL_BSP_SCHEDULE_DELAY": "600000",  # so that only a flush sends anything
    }


def opentelemetry_instrument(program, http, check=True, **variables):
    Path("app.py").write_text(program)
    return run(LAUNCHER, sys.executable, "app.py", env=exporting_to(http) | variables, check=check)


CHILDREN = """
import multiprocessing, os, numpy as np, onnxruntime
session = onnxruntime.InferenceSession("tiny.onnx")

def infer():
    session.run(None, {"x": np.ones(2, np.float32), "shape": np.array([2])})

if __name__ == "__main__":
    context = multiprocessing.get_context(os.environ["METHOD"])
    child = context.Process(target=infer)
    child.start()
    child.join()
    with context.Pool(1) as pool:  # Leaving it terminates the worker.
        pool.apply(infer)
    infer()
"""


@pytest.mark.parametrize(
    ("method", "ratio"),
    [
        ("fork", 1),
        ("fork", 0),
        pytest.param("forkserver", 1, marks=needs_launcher_in_children),
        pytest.param("spawn", 1, marks=needs_launcher_in_children),
    ],
)
@pytest.mark.alone
@pytest.mark.usefixtures("native")
def test_opentelemetry_instrument_sends_the_spans_of_multiprocessing_children(http, method, ratio):
    opentelemetry_instrument(CHILDREN, http, METHOD=method, OTEL_INFER_DETAIL_RATIO=str(ratio))
    assert tree(http.spans) == ["infer tiny", *["  ok", "  boom"] * ratio] * 3


@pytest.mark.usefixtures("step_hook")
def test_opentelemetry_instrument_sends_the_spans_of_a_terminated_uvicorn(http):
    serve_and_terminate([LAUNCHER], 1, exporting_to(http))
    lines = tree(http.spans)
    assert (lines.count("infer tiny"), lines.count("  boom") >= 10) == (30, True)


@needs_launcher_in_children
def test_opentelemetry_instrument_keeps_the_trace_of_a_process_that_has_ended(http):
    Path("worker.py").write_text(ONNX_PROGRAM)
    program = "import subprocess, sys\nfor _ in 1, 2: subprocess.run([sys.executable, 'worker.py'])"
    opentelemetry_instrument(program, http, OTEL_INFER_CHROME_TRACE="t.json")
    assert ["infer tiny" in path.read_text() for path in Path().glob("t.*json")] == [True] * 2


@pytest.mark.usefixtures("step_hook")
def test_opentelemetry_instrument_finds_us_and_writes_no_exec_time(http):
    result = opentelemetry_instrument(
        ONNX_PROGRAM + LIST_RUNTIMES, http, OTEL_INFER_EXEC_TIME="e.json"
    )
    lines = tree(http.spans)
    assert (result.stdout, lines.count("infer tiny")) == ("['onnxruntime']\n", 30)
    assert 10 <= lines.count("  boom") < 20
    assert not Path("e.json").exists()


@pytest.mark.usefixtures("step_hook")
def test_opentelemetry_instrument_sends_the_dashboards_metrics(http):
    result = opentelemetry_instrument(
        ONNX_PROGRAM, http, OTEL_METRICS_EXPORTER="otlp", OTEL_TRACES_EXPORTER="none"
    )
    assert (set(http.paths), "records no metrics" in result.stderr) == ({"/v1/metrics"}, False)
    (resource,) = ExportMetricsServiceRequest.FromString(http.bodies[-1]).resource_metrics
    sent = {metric.name: metric for scope in resource.scope_metrics for metric in scope.metrics}
    assert sent["infer.run.duration"].histogram.data_points[0].count == 30
    assert {"infer.operation.time", "infer.spans.exported"} <= sent.keys()


def test_otel_sdk_disabled_turns_both_off(http):
    program = ONNX_PROGRAM + "assert type(session) is onnxruntime.InferenceSession"
    opentelemetry_instrument(program, http, OTEL_SDK_DISABLED="true")
    options = ("--otlp-endpoint", http.endpoint, "--chrome-trace", "t.json")
    otel_infer_run(program, *options, env={"OTEL_SDK_DISABLED": "true"})
    assert (http.attempts, sorted(os.listdir())) == (0, ["app.py", "tiny.onnx"])  # noqa: PTH208


def test_a_bad_variable_is_reported_and_the_program_still_runs(http):
    result = opentelemetry_instrument(ONNX_PROGRAM, http, OTEL_INFER_DETAIL_RATIO="lots")
    assert "OTEL_INFER_DETAIL_RATIO: expected a number" in result.stderr


def test_the_instrumentor_can_be_undone(http):
    code = "from otel_infer._auto.instrumentor import Instrumentor as I\nI().instrument()\n"
    code += f"{ONNX_PROGRAM}I().uninstrument()\n{ONNX_PROGRAM}"
    python(code, env={"OTEL_INFER_OTLP_ENDPOINT": http.endpoint})
    assert tree(http.spans).count("infer tiny") == 30


def test_two_files_of_one_name_are_not_pooled(http):
    for folder in ("ranker", "embedder"):
        Path(folder).mkdir()
        reshape_model(Path(folder, "model.onnx"))
    program = "".join(
        ONNX_PROGRAM.replace("tiny.onnx", f"{folder}/model.onnx").replace("(30)", "(1)")
        for folder in ("ranker", "embedder", "./ranker")
    )
    otel_infer_run(program, "--otlp-endpoint", http.endpoint)
    runs = [line for line in tree(http.spans) if line.startswith("infer")]
    assert runs == ["infer model", "infer embedder/model", "infer model"]


@pytest.mark.once
def test_a_module_in_training_mode_is_traced_or_else_named(http):
    need_module("torch", "PyTorch")
    program = """import torch
for _ in range(2):
    torch.nn.MSELoss()(torch.nn.Bilinear(1, 1, 1)(*[torch.ones(1)] * 2), torch.ones(1))
with torch.no_grad():
    torch.nn.MSELoss()(torch.nn.Linear(1, 1)(torch.ones(1)), torch.ones(1))
"""
    result = otel_infer_run(program, "--otlp-endpoint", http.endpoint)
    assert tree(http.spans) == ["infer Linear"]
    assert result.stderr.count("does not trace Bilinear") == result.stderr.count("training") == 1
