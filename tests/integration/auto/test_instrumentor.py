"""`opentelemetry-instrument`, on programs that know nothing of otel-infer."""

import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from support.processes import PROGRAMS, run, run_program
from support.spans import tree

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


def launch(steps, http, **variables):
    """`steps` names functions of the program."""
    program = [sys.executable, PROGRAMS / "auto" / "app.py", *steps.split()]
    return run(LAUNCHER, *program, env=exporting_to(http) | variables)


@pytest.mark.usefixtures("step_hook")
def test_it_traces_on_a_budget_and_writes_no_exec_time(http):
    result = launch("infer print_runtimes", http, OTEL_INFER_EXEC_TIME="e.json")
    assert result.stdout == "['onnxruntime']\n"
    lines = tree(http.spans)
    assert lines.count("infer tiny") == 30
    assert 10 <= lines.count("  boom") < 30
    assert not Path("e.json").exists()


@pytest.mark.usefixtures("step_hook")
def test_it_sends_the_dashboards_metrics(http):
    result = launch("infer", http, OTEL_METRICS_EXPORTER="otlp", OTEL_TRACES_EXPORTER="none")
    assert http.paths == []
    assert "records no metrics" not in result.stderr
    (resource,) = http.metrics[-1].resource_metrics
    sent = {metric.name: metric for scope in resource.scope_metrics for metric in scope.metrics}
    assert sent["infer.run.duration"].histogram.data_points[0].count == 30
    assert {"infer.operation.time", "infer.spans.exported"} <= sent.keys()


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
def test_it_sends_the_spans_of_multiprocessing_children(http, method, ratio):
    launch("infer_in_children", http, START_METHOD=method, OTEL_INFER_DETAIL_RATIO=str(ratio))
    assert tree(http.spans) == ["infer tiny", *["  ok", "  boom"] * ratio] * 3


@pytest.mark.usefixtures("step_hook")
def test_it_sends_the_spans_of_a_terminated_uvicorn(http, serve_and_terminate):
    serve_and_terminate([LAUNCHER], 1, exporting_to(http))
    lines = tree(http.spans)
    assert lines.count("infer tiny") == 30
    assert lines.count("  boom") >= 10


@needs_launcher_in_children
def test_it_keeps_the_trace_of_a_process_that_has_ended(http):
    launch("infer_in_two_processes_in_turn", http, OTEL_INFER_CHROME_TRACE="t.json")
    assert ["infer tiny" in path.read_text() for path in Path().glob("t.*json")] == [True] * 2


def test_otel_sdk_disabled_turns_it_off(http):
    launch("infer check_session_is_plain", http, OTEL_SDK_DISABLED="true")
    assert http.attempts == 0
    assert list(Path().iterdir()) == [Path("tiny.onnx")]


def test_a_bad_variable_is_reported_and_the_program_still_runs(http):
    result = launch("infer", http, OTEL_INFER_DETAIL_RATIO="lots")
    assert "OTEL_INFER_DETAIL_RATIO: expected a number" in result.stderr


def test_the_instrumentor_can_be_undone(http):
    steps = ("start_instrumentor", "infer", "stop_instrumentor", "load", "infer")
    run_program("auto/app.py", *steps, env={"OTEL_INFER_OTLP_ENDPOINT": http.endpoint})
    assert tree(http.spans).count("infer tiny") == 30
