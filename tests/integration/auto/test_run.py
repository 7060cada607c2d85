"""`otel-infer run`, on programs that know nothing of otel-infer."""

import json
import signal
import sys
from pathlib import Path

import pytest

from support.models import reshape_model
from support.needs import need, need_module
from support.processes import PROGRAMS, cli
from support.receivers import free_port
from support.spans import attributes_of, tree


def otel_infer_run(steps, *options, **keywords):
    """`steps` names functions of the program."""
    program = [sys.executable, PROGRAMS / "auto" / "app.py", *steps.split()]
    return cli("run", *options, "--", *program, **keywords)


def files_with(text, pattern):
    """For each file that matches, whether it holds the text."""
    return [text in path.read_text() for path in Path().glob(pattern)]


@pytest.mark.parametrize("same", [True, False])
def test_an_endpoint_option_takes_our_headers_only_to_their_own_origin(http, same):
    endpoint = http.endpoint if same else f"http://127.0.0.1:{free_port()}"
    env = {"OTEL_INFER_OTLP_ENDPOINT": endpoint, "OTEL_INFER_OTLP_HEADERS": "key=ours"}
    otel_infer_run("infer", "--otlp-endpoint", http.endpoint, env=env)
    assert http.headers[0].get("key") == ("ours" if same else None)


def test_our_headers_are_withheld_even_if_the_standard_ones_take_their_place(http):
    env = {
        "OTEL_INFER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}",
        "OTEL_INFER_OTLP_HEADERS": "key=ours",
        "OTEL_EXPORTER_OTLP_HEADERS": "key=standard",
    }
    otel_infer_run("infer", "--otlp-endpoint", http.endpoint, env=env)
    assert http.headers[0]["key"] == "standard"


@pytest.mark.usefixtures("step_hook")
def test_it_traces_on_a_budget_and_writes_its_files_at_the_end(http):
    result = otel_infer_run(
        "infer print_runtimes exit_7_in_another_folder",
        *("--otlp-endpoint", http.endpoint, "--service-name", "s"),
        *("--exec-time", "e.json", "--chrome-trace", "t.json", "--summary", "s.md"),
        check=False,
    )
    assert result.returncode == 7
    assert result.stdout == "['onnxruntime']\n"
    assert [line for line in result.stderr.splitlines() if "has no step hook" not in line] == []
    lines = tree(http.spans)
    assert lines.count("infer tiny") == 30
    assert 10 <= lines.count("  boom") < 30
    assert http.spans[0].resource["service.name"] == "s"
    table = json.loads(Path("e.json").read_text())
    assert set(table["CPUExecutionProvider"]) == {"Relu", "Reshape"}
    assert "|30|ok" in Path("s.md").read_text()
    assert '"boom"' in Path("t.json").read_text()


def test_it_traces_pytorch(http):
    need_module("torch", "PyTorch")
    result = otel_infer_run("infer_with_torch print_runtimes", "--otlp-endpoint", http.endpoint)
    assert result.stdout == "['torch']\n"
    assert tree(http.spans) == ["infer Sequential", "  0", "  1"]


@pytest.mark.once
def test_a_module_in_training_mode_is_traced_or_else_named(http):
    need_module("torch", "PyTorch")
    result = otel_infer_run("call_modules_in_training_mode", "--otlp-endpoint", http.endpoint)
    assert tree(http.spans) == ["infer Linear"]
    assert result.stderr.count("does not trace Bilinear") == 1
    assert result.stderr.count("training") == 1


def test_two_files_of_one_name_are_not_pooled(http):
    for folder in ("ranker", "embedder"):
        Path(folder).mkdir()
        reshape_model(Path(folder, "model.onnx"))
    otel_infer_run("infer_with_files_of_one_name", "--otlp-endpoint", http.endpoint)
    runs = [line for line in tree(http.spans) if line.startswith("infer")]
    assert runs == ["infer model", "infer embedder/model", "infer model"]


@pytest.mark.alone
@pytest.mark.usefixtures("native")
def test_it_flushes_a_program_that_is_terminated(http):
    options = ("--otlp-endpoint", http.endpoint, "--exec-time", "e.json", "--keep-if-slow", "0")
    assert otel_infer_run("infer terminate", *options, check=False).returncode == -signal.SIGTERM
    lines = tree(http.spans)
    assert lines.count("infer tiny") == 30
    assert "  ok" in lines
    assert "Relu" in Path("e.json").read_text()


@pytest.mark.parametrize("workers", [1, 2])
def test_it_flushes_uvicorns_workers_when_it_is_terminated(http, serve_and_terminate, workers):
    options = ["--otlp-endpoint", http.endpoint, "--summary", "s.md"]
    serve_and_terminate([sys.executable, "-m", "otel_infer", "run", *options, "--"], workers)
    assert tree(http.spans).count("infer tiny") == 30 * workers
    assert files_with("|30|ok", "s.*md") == [True] * workers


@pytest.mark.alone
@pytest.mark.usefixtures("native")
def test_a_handler_that_calls_the_one_before_it_does_not_kill_the_program():
    need(sys.platform == "linux", "Linux")
    steps = "infer survive_sigterm wait_until_sigterm_is_caught terminate"
    result = otel_infer_run(steps, "--summary", "s.md", check=False)
    assert result.stdout == "True\nalive\n"
    assert result.returncode == -signal.SIGTERM
    assert "|30|ok" in Path("s.md").read_text()


def test_a_signal_handlers_exception_during_set_up_reaches_the_program():
    assert otel_infer_run("time_out_during_set_up").stdout == "timed out\n"


def test_it_says_once_that_it_has_nowhere_to_send():
    assert otel_infer_run("infer").stderr.count("nowhere to send") == 1


def test_it_does_not_wait_for_a_servers_end_to_say_so():
    result = otel_infer_run("skip_the_grace_period infer exit_without_handlers")
    assert result.stderr.count("nowhere to send") == 1


@pytest.mark.parametrize("steps", ["infer set_tracer_provider", "instrument_by_hand infer"])
def test_it_keeps_quiet_if_the_program_has_a_destination_of_its_own(steps):
    assert "nowhere" not in otel_infer_run(steps).stderr


def runs_counted(receiver):
    """Return the latest count of runs that each process sent."""
    counts = {}
    for request in receiver.metrics:
        (resource,) = request.resource_metrics
        for metric in resource.scope_metrics[0].metrics:
            if metric.name == "infer.run.duration":
                instance = attributes_of(resource.resource)["service.instance.id"]
                counts[instance] = metric.histogram.data_points[0].count
    return sorted(counts.values())


@pytest.mark.parametrize("protocol", ["http/protobuf", "http/json", "grpc"])
def test_it_sends_metrics_to_its_endpoint(http, grpc_receiver, protocol):
    receiver = grpc_receiver if protocol == "grpc" else http
    options = "--otlp-endpoint", receiver.endpoint, "--otlp-protocol", protocol
    result = otel_infer_run("infer", *options, env={"OTEL_METRICS_EXPORTER": "otlp"})
    assert runs_counted(receiver) == [30]
    assert "metrics" not in result.stderr


@pytest.mark.usefixtures("native")  # The pool ends its worker by SIGTERM.
def test_a_forked_child_sends_only_its_own_metrics(http):
    env = {"START_METHOD": "fork"}
    otel_infer_run("infer infer_in_children", "--otlp-endpoint", http.endpoint, env=env)
    assert runs_counted(http) == [1, 1, 31]


@pytest.mark.parametrize(
    ("steps", "exporter"), [("infer", "none"), ("infer set_meter_provider infer", "")]
)
def test_it_sends_no_metrics_if_told_so_or_if_the_program_takes_them(http, steps, exporter):
    otel_infer_run(steps, "--otlp-endpoint", http.endpoint, env={"OTEL_METRICS_EXPORTER": exporter})
    assert http.metrics == []


def test_an_endpoint_that_takes_no_metrics_is_asked_once_and_quietly(receiver):
    receiver.takes_metrics = False
    options = "--otlp-endpoint", receiver.endpoint, "--otlp-protocol", receiver.protocol
    result = otel_infer_run("infer rest infer", *options, env={"OTEL_METRIC_EXPORT_INTERVAL": "10"})
    assert len(receiver.metrics) == 1
    assert "metrics" not in result.stderr


@pytest.mark.parametrize(
    ("exporter", "steps", "warnings"),
    [
        ("otlp", "infer", 1),
        ("otlp", "infer set_tracer_provider", 1),
        ("otlp", "infer set_meter_provider", 0),
        ("none", "infer", 0),
    ],
)
def test_it_says_once_that_the_metrics_asked_for_need_a_provider(exporter, steps, warnings):
    result = otel_infer_run(steps, "--summary", "s.md", env={"OTEL_METRICS_EXPORTER": exporter})
    assert result.stderr.count("records no metrics") == warnings
    assert "nowhere" not in result.stderr


def test_a_program_that_calls_configure_shares_its_files():
    otel_infer_run("make_a_run_by_hand infer", "--chrome-trace", "t.json", "--summary", "s.md")
    assert list(Path().glob("*.pid*")) == []
    for name in ("t.json", "s.md"):
        assert "mine" in Path(name).read_text()
        assert "tiny" in Path(name).read_text()


def test_a_process_that_starts_later_keeps_the_files_of_one_that_has_ended():
    for name in ("t.json", "s.md"):
        Path(name).write_text("[] from an earlier command")
    otel_infer_run("infer_in_two_processes_in_turn", "--chrome-trace=t.json", "--summary=s.md")
    assert files_with("infer tiny", "t.*json") == [True] * 2
    assert files_with("|30|ok", "s.*md") == [True] * 2


def test_a_program_without_models_imports_no_runtime_and_keeps_its_sitecustomize(tmp_path):
    Path("sitecustomize.py").write_text("print('theirs')")
    env = {"PYTHONPATH": str(tmp_path)}
    result = otel_infer_run("print_runtimes", "--chrome-trace", "t.json", env=env)
    assert result.stdout.endswith("theirs\n[]\n")
    assert not Path("t.json").exists()


def test_otel_sdk_disabled_turns_it_off(http):
    options = ("--otlp-endpoint", http.endpoint, "--chrome-trace", "t.json")
    otel_infer_run("infer check_session_is_plain", *options, env={"OTEL_SDK_DISABLED": "true"})
    assert http.attempts == 0
    assert list(Path().iterdir()) == [Path("tiny.onnx")]
