"""Each command and flag, by its effect and its exit status."""

import csv
import json
import sys
import threading
from pathlib import Path

import pytest

import otel_infer as oi
from otel_infer import analysis
from support.models import need_onnx, reshape_model
from support.needs import need_module
from support.processes import cli, error_line, python, run
from support.spans import named, tree
from support.traces import write_runs

SCRIPTS = Path(sys.executable).parent
ONNX_PROGRAM = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession("tiny.onnx")
session.run(None, {"x": numpy.ones(2, "float32"), "shape": numpy.array([2])})
"""
# `--threads` and `--warmup` leave no mark in the results, so this watches ONNX Runtime.
WATCHED_COMMAND = """
import runpy
from onnxruntime import InferenceSession
real = InferenceSession.run
def run(session, *arguments, **keywords):
    print("a run on threads:", session.get_session_options().intra_op_num_threads)
    return real(session, *arguments, **keywords)
InferenceSession.run = run
runpy.run_module("otel_infer", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def _beside_profiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, conv in (("before.json", 100), ("after.json", 200)):
        write_runs(tmp_path / name, [{"conv": conv + n % 3, "pool": 10} for n in range(30)])


def otlp_flags(receiver):
    return "--otlp-endpoint", receiver.endpoint, "--otlp-protocol", receiver.protocol


def test_version_names_the_core_that_the_variable_picks():
    said = run(SCRIPTS / "otel-infer", "--version", env={"OTEL_INFER_CORE": "python"}).stdout
    assert (oi.__version__ in said, "Python core" in said) == (True, True)


def test_errors_are_one_line_and_status_2():
    assert "missing.json" in error_line("report", "missing.json")
    assert "endpoint" in error_line("send", "before.json")
    assert "input" in error_line("convert", "before.json", "--to", "chrome", "-o", "before.json")


def test_report():
    flags = ("--format", "csv", "--warmup", 4, "--model", "named", "-o", "out")
    cli("report", "before.json", "after.json", *flags)
    rows = csv.DictReader(Path("out").read_text().splitlines())
    (pool,) = [row for row in rows if (row["section"], row["name"]) == ("job", "pool")]
    assert [pool[key] for key in ("model", "count", "self_ns")] == ["named", "52", "520000"]
    Path("trace.json").write_text(Path("before.json").read_text())
    report = analysis.analyze("before.json")
    assert cli("report", ".", "--top", 1).stdout == analysis.render(report, top=1)
    assert analysis.render(report, top=1).count("pool") < analysis.render(report).count("pool")
    assert "| conv |" in cli("report", ".", "--format", "markdown").stdout
    assert "</html>" in cli("report", ".", "--format", "html").stdout
    (model,) = analysis.analyze("before.json", warmup=4, model="named").models
    assert (model.name, model.runs.count) == ("named", 26)
    with pytest.raises(oi.ProfileError):
        analysis.analyze(__file__)


def test_diff():
    files = ("before.json", "after.json")
    result = cli("diff", *files, "--fail-over=10%", "--format=json", "--warmup=3", check=False)
    (model,) = json.loads(result.stdout)["models"]
    assert (result.returncode, model["runs_before"], model["runs_after"]) == (1, 27, 27)
    conv = {"name": "conv", "verdict": "slower", "effect_ns": 100_000, "over_limit": True}
    assert model["jobs"][0].items() >= conv.items()
    assert "slower" in cli("diff", *files, "--fail-over", "200%").stdout
    write_runs(Path("both.json"), [{"conv": 300, "pool": 50}] * 30)
    text = cli("diff", "before.json", "both.json", "--format", "markdown", "--top", 1).stdout
    assert ("| conv |" in text, "| pool |" in text) == (True, False)
    found = analysis.compare(*files, warmup=3, fail_over=0.1)
    assert (found.regressed, found.models[0].jobs[0].before_ns) == (True, 101_000)
    assert not analysis.compare(*files).regressed


def test_convert_and_send_name_the_model_of_another_tools_profile(grpc_receiver):
    cli("convert", "before.json", "--to", "chrome", "--model", "named", "-o", "t.json.gz")
    assert Path("t.json.gz").read_bytes()[:2] == b"\x1f\x8b"
    assert analysis.analyze("t.json.gz").models[0].name == "named"
    cli("send", "before.json", "--model", "named", "--timeout", 60, *otlp_flags(grpc_receiver))
    assert tree(grpc_receiver.spans) == ["infer named", "  conv", "  pool"] * 30
    runs = [span for span in grpc_receiver.spans if not span.parent_id]
    assert runs[0].attributes["infer.time.placed_at_import"] is True


def test_send_gives_up_after_its_timeout(http):
    over = threading.Event()  # The answer would come in time for the default timeout.
    http.script.append(lambda request: (over.wait(9), request.reply(200)))
    result = cli("send", "before.json", *otlp_flags(http), "--timeout", 0.2, check=False)
    over.set()
    assert result.returncode == 2


def test_doctor(grpc_receiver, http):
    said = cli("doctor", *otlp_flags(grpc_receiver), env={"OTEL_SERVICE_NAME": "shop"}).stdout
    assert any("shop" in line and "OTEL_SERVICE_NAME" in line for line in said.splitlines())
    assert grpc_receiver.spans[0].resource["service.name"] == "shop"
    http.script.extend([lambda request: request.reply(401)] * 5)
    refused = cli("doctor", env={"OTEL_EXPORTER_OTLP_ENDPOINT": http.endpoint}, check=False)
    assert (refused.returncode, "401" in refused.stdout) == (1, True)


def test_run_sets_variables_and_has_the_programs_exit_status():
    program = "import json, os; print(json.dumps(dict(os.environ))); exit(7)"
    flags = ("--ratio", 0.5, "--per-second", 2.5, "--keep-if-slow", "p99", "--keep-if-failed")
    result = cli("run", *flags, "--", sys.executable, "-c", program, check=False)
    variables = json.loads(result.stdout)
    fields = ("RATIO", "PER_SECOND", "KEEP_IF_SLOW", "KEEP_IF_FAILED")
    *values, failed = [variables[f"OTEL_INFER_DETAIL_{field}"].lower() for field in fields]
    assert (result.returncode, values, failed in ("true", "1")) == (7, ["0.5", "2.5", "p99"], True)


@pytest.mark.usefixtures("step_hook")
def test_run_traces_a_program_and_writes_its_files(grpc_receiver):
    reshape_model("tiny.onnx")
    flags = ("--chrome-trace", "t.json", "--exec-time", "e.json", "--summary", "s.md")
    flags += ("--service-name", "shop", *otlp_flags(grpc_receiver))
    cli("run", *flags, "--", sys.executable, "-c", ONNX_PROGRAM)
    assert tree(grpc_receiver.spans)[-3:] == ["infer tiny", "  ok", "  boom"]
    assert grpc_receiver.spans[0].resource["service.name"] == "shop"
    assert analysis.analyze("t.json").models[0].runs.count == 1
    assert oi.ExecTimeTable("e.json").fastest_backend("Relu", False, 16) == "CPUExecutionProvider"
    assert "|tiny|Run|" in Path("s.md").read_text()


@pytest.mark.usefixtures("step_hook")
def test_opentelemetry_instrument_traces_a_program(http):
    reshape_model("tiny.onnx")
    need_module("opentelemetry.distro", "the extra [auto]")
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": http.endpoint,
        "OTEL_EXPORTER_OTLP_PROTOCOL": http.protocol,
        "OTEL_METRICS_EXPORTER": "none",
        "OTEL_LOGS_EXPORTER": "none",
        "OTEL_INFER_EXEC_TIME": "e.json",
    }
    run(SCRIPTS / "opentelemetry-instrument", sys.executable, "-c", ONNX_PROGRAM, env=variables)
    assert tree(http.spans)[-3:] == ["infer tiny", "  ok", "  boom"]
    assert not Path("e.json").exists()


def test_profile(grpc_receiver):
    reshape_model("tiny.onnx")
    need_module("numpy", "NumPy").save("shape.npy", [5])
    flags = ("--dim", "n=5", "--input", "shape=shape.npy", "--provider", "cpu", "--name", "named")
    flags += ("--runs", 1, "--warmup", 8, "--threads", 3, "--out", "o", *otlp_flags(grpc_receiver))
    said = python(WATCHED_COMMAND, "profile", "tiny.onnx", *flags).stdout
    assert (said.count("a run on threads: 3") >= 9, "boom" in said) == (True, True)
    assert tree(grpc_receiver.spans) == ["load named", "infer named", "  ok", "  boom"]
    assert named(grpc_receiver.spans, "ok").attributes["infer.input.shapes"] == "float[5]"
    written = {path.name for path in Path("o").iterdir()}
    assert written >= {"trace.json", "exec_time.json", "summary.md", "report.html"}


def test_profile_defaults_and_failures():
    reshape_model("tiny.onnx")
    cli("profile", "tiny.onnx")
    (model,) = analysis.analyze("otel-infer-out").models
    assert (model.name, model.runs.count) == ("tiny", 20)
    assert "nonesuch" in error_line("profile", "tiny.onnx", "--provider", "nonesuch")
    assert cli("profile", "tiny.onnx", "--dim", "n=5", "--out", "o", check=False).returncode == 2
    assert "|failed" in Path("o/summary.md").read_text()
    assert not Path("o/report.html").exists()


def test_demo(grpc_receiver):
    need_onnx()
    flags = ("--runs", 2, "--warmup", 8, "--threads", 3, "--out", "o", *otlp_flags(grpc_receiver))
    assert python(WATCHED_COMMAND, "demo", *flags).stdout.count("a run on threads: 3") >= 10
    assert tree(grpc_receiver.spans).count("infer demo") == 2
    assert (analysis.analyze("o").models[0].runs.count, Path("o/demo.onnx").exists()) == (2, True)
