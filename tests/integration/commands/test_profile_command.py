"""`otel-infer profile` and `demo`, on ONNX Runtime."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import click
import numpy as np
import pytest
from onnx import TensorProto, helper

import otel_infer as oi
from otel_infer._tools.importers.files import ProfileFile
from otel_infer._tools.profiling import onnxruntime as loader
from otel_infer._util.text import duration
from support.models import reshape_model, save_model
from support.needs import need
from support.perfetto import load_slices
from support.processes import PROGRAMS, cli, error_line, run, run_program
from support.spans import named, tree


@pytest.fixture
def model(tmp_path):
    return reshape_model(tmp_path / "tiny.onnx")


def test_minilm_end_to_end(step_hook, minilm_onnx, receiver, tmp_path):
    result = cli(
        *("profile", minilm_onnx, "--runs", 20, "--out", "out", "--threads", 1),
        *("--dim", "batch_size=1", "--dim", "sequence_length=16"),
        *("--otlp-endpoint", receiver.endpoint, "--otlp-protocol", receiver.protocol),
    )
    load, *spans = receiver.spans
    assert tree(spans).count("infer model") == 20
    assert load.attributes["infer.memory.resident.after"] > 80e6
    summary = (tmp_path / "out" / "summary.md").read_text()
    assert re.search(r"^onnxruntime\|CPUExecutionProvider\|model\|Run\|.*\|20\|ok$", summary, re.M)
    (spans_a_run,) = set(Counter(span.trace_id for span in spans).values())
    assert spans_a_run > 100
    doubts = {f"infer.time.{word}" for word in ("clipped", "profiled", "estimated_start")}
    assert not any(doubts & span.attributes.keys() for span in spans)
    dense = next(s for s in spans if s.name == "/encoder/layer.0/intermediate/dense/MatMul")
    assert dense.attributes["infer.backend"] == "CPUExecutionProvider"
    assert dense.attributes["infer.output.shapes"] == "float[1,16,1536]"

    slices = load_slices(tmp_path / "out" / "trace.json")
    assert {row["span_id"] for row in slices} == {span.span_id for span in [load, *spans]}
    table = json.loads((tmp_path / "out" / "exec_time.json").read_text())["CPUExecutionProvider"]
    jobs = [span for span in spans if span.parent_id]
    assert set(table) == {span.attributes["infer.operation.type"] for span in jobs}

    def share(selected):
        runs = [span for span in spans if not span.parent_id]
        return sum(s.end - s.start for s in selected) / sum(s.end - s.start for s in runs)

    matmuls = [span for span in jobs if span.attributes["infer.operation.type"] == "MatMul"]
    assert f"MatMul ({share(matmuls):.0%})" in result.stdout
    assert f"Sent {len(spans) + 1} spans" in result.stdout


def test_without_the_hook_it_says_that_the_profiler_slowed_the_runs(model, http):
    options = ("--runs", 2, "--threads", 1, "--otlp-endpoint", http.endpoint)
    result = cli("profile", model, *options, env={"OTEL_INFER_NATIVE_HOOKS": "false"})
    assert tree(http.spans) == ["load tiny", *["infer tiny", "  ok", "  boom"] * 2]
    runs = [span for span in http.spans if span.name == "infer tiny"]
    assert [span.attributes["infer.time.profiled"] for span in runs] == [True] * 2
    assert runs[0].attributes["infer.runtime.threads"] == 1
    assert runs[0].attributes.keys() >= {"infer.model.version", "infer.runtime.version"}
    assert "include the profiler's work" in result.stderr
    assert "a profiler slowed 2 of 2 runs" in cli("report", "otel-infer-out").stderr


def test_demo_builds_its_model_and_says_how_to_view_the_result(tmp_path):
    result = cli("demo", "--runs", 3)
    slices = load_slices(tmp_path / "otel-infer-out" / "trace.json")
    assert [row["name"] for row in slices if not row["depth"]] == ["load demo"] + ["infer demo"] * 3
    jobs = [job for record in ProfileFile(Path("otel-infer-out")).records() for job in record.jobs]
    assert [job.operation_type for job in jobs].count("Conv") == 9
    assert re.search(r"How well demo uses the machine: [\d.]+ GFLOP a run", result.stdout)
    page = (tmp_path / "otel-infer-out" / "report.html").read_text()
    assert "Where the time goes" in page
    assert "Heaviest arithmetic" in page  # Whether a job gets a limit depends on its speed.
    assert "otel-infer-out/trace.json at https://ui.perfetto.dev" in result.stdout


def test_a_terminal_shows_progress(model):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "otel_infer", "profile", model]
    environment = {**os.environ, "TERM": "xterm"}
    subprocess.run(command, stderr=theirs, stdout=subprocess.PIPE, env=environment, check=True)
    assert b"100%" in os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)


def test_an_input_file_is_used_and_fixes_dimensions(model, http, profile):
    np.save("x.npy", np.zeros(6, np.float32))
    np.save("shape.npy", np.array([6]))
    options = ("--input", "x=x.npy", "--input", "shape=shape.npy", "--provider", "cpu")
    profile(model, *options, "--runs", 1, "--name", "mine", "--otlp-endpoint", http.endpoint)
    assert tree(http.spans) == ["load mine", "infer mine", "  ok", "  boom"]
    assert named(http.spans, "ok").attributes["infer.input.shapes"] == "float[6]"


def test_valid_inputs_are_generated_for_every_tensor_type(tmp_path, profile):
    kinds = ["FLOAT", "DOUBLE", "FLOAT16", "INT32", "UINT8", "INT64", "BOOL", "STRING"]
    nodes = [helper.make_node("Identity", [kind], [f"{kind}_out"]) for kind in kinds]
    inputs = {kind: (kind, [2, None, "n"]) for kind in kinds} | {"FLOAT": ("FLOAT", [])}
    outputs = {f"{name}_out": declared for name, declared in inputs.items()}
    output = profile(save_model(tmp_path / "all.onnx", nodes, inputs, outputs))
    assert "with n at 1 (see --dim)" in output
    assert sum(len(record.jobs) for record in ProfileFile(Path("otel-infer-out")).records()) == 16


def test_a_failing_node_is_marked_and_the_command_fails(model, http):
    result = cli("profile", model, "--dim", "n=4", "--otlp-endpoint", http.endpoint, check=False)
    assert result.returncode == 2
    assert re.search(r"tiny.onnx failed to run: .*'boom'", result.stderr.splitlines()[-1])
    assert [(span.name, span.failed) for span in http.spans] == [
        ("load tiny", False),
        ("infer tiny", True),
        ("ok", False),
        ("boom", True),
    ]


def test_a_failed_run_keeps_its_row(model, tmp_path, profile):
    with pytest.raises(oi.OtelInferError, match="failed to run"):
        profile(model, "--dim", "n=4", "--out", ".")
    lines = (tmp_path / "summary.md").read_text().splitlines()[2:]
    load, *runs = (line.split("|")[3:] for line in lines)
    assert load[0] == "Load"
    assert load[-1] == "ok"
    assert runs == [["Run", "0", "0", "0", "1", "failed"]]
    table = json.loads((tmp_path / "exec_time.json").read_text())
    assert list(table["CPUExecutionProvider"]) == ["Relu"]


def test_a_broken_model_gets_one_line_and_still_its_files(tmp_path):
    (tmp_path / "broken.onnx").write_text("not a model")
    assert "cannot load broken.onnx" in error_line("profile", "broken.onnx", "--out", ".")
    assert (tmp_path / "summary.md").read_text().splitlines()[2:] == [
        "onnxruntime|CPUExecutionProvider|broken|Load|0|0|0|1|failed",
        "onnxruntime|CPUExecutionProvider|broken|Run|0|0|0|1|failed",
    ]
    (load,) = load_slices(tmp_path / "trace.json")
    assert load["name"] == "load broken"
    assert load["dur"] > 0
    assert json.loads((tmp_path / "exec_time.json").read_text()) == {}


@pytest.mark.parametrize("hooks", [True, False])
def test_a_long_measurement_takes_batches_and_loses_no_run(
    request, model, monkeypatch, http, profile, hooks
):
    if hooks:
        request.getfixturevalue("step_hook")
    monkeypatch.setattr(loader, "_MAX_EVENTS_PER_SESSION", 200)
    monkeypatch.setenv("OTEL_INFER_NATIVE_HOOKS", str(hooks))
    profile(model, "--runs=250", "--warmup=3", "--threads=1", "--otlp-endpoint", http.endpoint)
    lines = tree(http.spans)
    assert (lines.count("load tiny") == 1) == hooks
    assert [line for line in lines if line != "load tiny"] == ["infer tiny", "  ok", "  boom"] * 250


def test_a_nodes_name_stays_text_in_the_terminal(tmp_path, profile):
    model = reshape_model(tmp_path / "m.onnx", "[red]:smile:\x1b[2J")
    assert "[red]:smile:\\x1b[2J" in profile(model)


def test_undelivered_spans_fail_the_command_after_the_report(model, http):
    http.script.extend([lambda request: request.reply(404)] * 100)
    result = cli("profile", model, "--otlp-endpoint", http.endpoint, check=False)
    assert result.returncode == 2
    assert "Slowest jobs" in result.stdout
    assert "HTTP 404" in result.stderr
    assert result.stderr.splitlines()[-1] == "otel-infer: not delivered: 61 spans for otlp"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.onnx"], "'missing.onnx' does not exist"),
        (["tiny.onnx", "--dim", "batch=2"], "--dim batch: no such dimension; the model has n"),
        (["tiny.onnx", "--dim", "n"], "'n' is not of the form NAME=N"),
        (["tiny.onnx", "--dim", "n=many"], "'many' is not a valid integer"),
        (["tiny.onnx", "--dim", "n=1", "--dim", "n=2"], "n is given twice"),
        (["tiny.onnx", "--dim", f"n={10**18}"], "is too large"),
        (["tiny.onnx", "--input", "y=doubles.npy"], "no such input; the model has x, shape"),
        (["tiny.onnx", "--input", "x=doubles.npy"], "holds float64; the model takes float32"),
        (["tiny.onnx", "--input", "x=square.npy"], "has shape [2, 2]; the model takes ['n']"),
        (
            ["tiny.onnx", "--input", "x=broken.onnx"],
            "cannot read broken.onnx as a .npy file: it is not one",
        ),
        (["tiny.onnx", "--provider", "abacus"], "--provider abacus: this ONNX Runtime has only"),
        (["tiny.onnx", "--shape", "x=1,many"], "'many' is not a valid integer"),
        (["tiny.onnx", "--sweep", "n=1,2", "--dim", "n=1"], "--sweep n: --dim fixes it too"),
        (["tiny.onnx", "--sweep", "n=1,2", "--shape", "x=1"], "the model takes [2]"),
        (["corrupt"], "corrupt is a folder"),
        (["tiny.onnx", "--runs", "0"], "Invalid value for '--runs'"),
        (["tiny.onnx", "--out", "broken.onnx"], "--out: cannot write in broken.onnx"),
        (["tiny.onnx", "--otlp-endpoint", "127.0.0.1:4318"], "'127.0.0.1:4318' is not a URL"),
        (["tiny.onnx", "--out", "corrupt"], "exec_time.json is not an exec-time table"),
    ],
)
def test_bad_input_is_refused_and_earlier_results_are_kept(
    model, tmp_path, profile, arguments, cause
):
    (tmp_path / "broken.onnx").write_text("not a model")
    np.save("doubles.npy", np.zeros(1))
    np.save("square.npy", np.zeros((2, 2), np.float32))
    earlier = [tmp_path / "otel-infer-out" / "trace.json", tmp_path / "corrupt" / "exec_time.json"]
    for file in earlier:
        file.parent.mkdir()
        file.write_text("earlier")
    with pytest.raises((click.UsageError, oi.OtelInferError)) as raised:
        profile(*arguments)
    error = raised.value
    assert cause in (error.format_message() if isinstance(error, click.UsageError) else str(error))
    assert [file.read_text() for file in earlier] == ["earlier"] * 2


@pytest.mark.parametrize(
    ("dim", "cause"), [("n", "is not of the form NAME=N"), ("batch=2", "no such dimension")]
)
def test_a_refusal_is_one_line_whether_it_comes_before_or_after_the_load(model, dim, cause):
    assert cause in error_line("profile", model, "--dim", dim)


def test_without_onnx_runtime_it_names_the_extra(model):
    result = run_program("commands/without_runtimes.py", "profile", model, check=False)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert "extra [onnx]" in line


def test_it_names_the_files_that_it_really_wrote(model, profile, monkeypatch):
    monkeypatch.setenv("OTEL_INFER_CHROME_TRACE_MAX_BYTES", "1")
    monkeypatch.setenv("OTEL_INFER_CHROME_TRACE_MAX_FILES", "1")
    output = profile(model, "--out", "o")
    assert "Wrote trace.2.json, exec_time.json, summary.md, report.html in o" in output
    assert "open o/trace.2.json" in output


@pytest.mark.alone
def test_the_demo_ends_with_the_verdicts_on_its_planted_causes(step_hook):
    output = cli("demo", "--verdicts", "--out", "o").stdout
    verdicts = output.partition("What was done to four requests")[2]
    causes = re.findall(r"^\S.*: (\w+)\n  .* against a typical ", verdicts, re.M)
    assert len(causes) == 4, verdicts
    for cause, planted in zip(causes, ["input_size", "gc", "gil", "job"], strict=True):
        # On a busy machine, a run may truly have lost more by waiting for a core.
        assert cause in (planted, "cpu_wait"), verdicts
    assert "\nblocks_event_loop:\n" in verdicts
    assert "garbage collector" in Path("o/report.html").read_text()
    assert "asyncio.to_thread" in Path("o/report.html").read_text()


def inputs_in(output):
    return re.search(r"^Inputs of .*?: (.*)$", output, re.M)[1]


def relu_model(path, **shapes):
    nodes = [helper.make_node("Relu", [name], [f"{name}_out"]) for name in shapes]
    inputs = {name: ("FLOAT", shape) for name, shape in shapes.items()}
    return save_model(path, nodes, inputs, {f"{name}_out": ("FLOAT", None) for name in shapes})


def test_it_prints_the_shapes_that_it_used_and_says_which_it_guessed(tmp_path, profile):
    model = relu_model(tmp_path / "m.onnx", x=[None, None, 8], scalar=[], any_rank=None)
    result = cli("profile", model, "--runs", 1)
    assert "Inputs of m: x float32[1, 1, 8], scalar float32[], any_rank float32[]" in result.stdout
    assert "a guess at the shape of x and any_rank (see --shape)" in result.stderr
    output = profile(model, "--shape", "x=2x16x8", "--shape", "any_rank=[3, 5]")
    assert inputs_in(output) == "x float32[2, 16, 8], scalar float32[], any_rank float32[3, 5]"


@pytest.mark.parametrize("kind", ["BFLOAT16", "FLOAT"])
def test_bfloat16_is_fed_and_may_come_back(tmp_path, profile, kind):
    to = getattr(TensorProto, kind)
    nodes = [
        helper.make_node("Cast", ["x"], ["wide"], to=TensorProto.FLOAT),
        helper.make_node("Cast", ["wide"], ["index"], to=TensorProto.INT64),
        helper.make_node("Gather", ["wide", "index"], ["found"], "look_up"),
        helper.make_node("Cast", ["found"], ["y"], to=to),
    ]
    model = save_model(tmp_path / "m.onnx", nodes, {"x": ("BFLOAT16", [3])}, {"y": (kind, [3])})
    assert inputs_in(profile(model)) == "x bfloat16[3]"
    np.save("x.npy", np.array([0, 2, 96], np.float32))
    with pytest.raises(oi.OtelInferError, match="idx=96"):
        profile(model, "--input", "x=x.npy")


def test_a_sequence_is_fed_with_its_length_first(tmp_path, http, profile):
    parts = helper.make_tensor_sequence_value_info("parts", TensorProto.FLOAT, [2, 4])
    node = helper.make_node("ConcatFromSequence", ["parts"], ["y"], "join", axis=0)
    graph = helper.make_graph([node], "g", [parts], [helper.make_empty_tensor_value_info("y")])
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (model := tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    assert inputs_in(profile(model)) == "parts float32[1, 2, 4]"
    profile(model, "--shape", "parts=3,2,4", "--runs", 1, "--otlp-endpoint", http.endpoint)
    assert named(http.spans, "join").attributes["infer.output.shapes"] == "float[6,4]"


def test_reading_the_inputs_is_no_part_of_the_load(tmp_path, monkeypatch, profile):
    """It can import the onnx package, and parse the whole model again."""
    input_specs, began = loader._input_specs, []

    def noting_when(*arguments):
        began.append(time.time_ns())
        yield from input_specs(*arguments)

    monkeypatch.setattr(loader, "_input_specs", noting_when)
    profile(relu_model(tmp_path / "m.onnx", x=[2]), "--out", tmp_path)
    (load,) = (record for record in ProfileFile(tmp_path).records() if record.is_load)
    assert load.end_ns + load.wall_offset_ns <= began[0]


def test_a_sweep_shows_latency_against_the_dimension(tmp_path, http, profile):
    model = relu_model(tmp_path / "m.onnx", x=["batch", "length"], mask=["batch", "length + 1"])
    options = "--sweep", "length=4,64", "--dim", "batch=2", "--otlp-endpoint", http.endpoint
    output = profile(model, "--runs", 3, *options)
    assert "Inputs of m (length=64): x float32[2, 64], mask float32[2, 65]" in output
    for size in (4, 64):
        times = sorted(s.end - s.start for s in http.spans if s.name == f"infer m (length={size})")
        cells = " +".join(re.escape(duration(times[at])) for at in (1, 0, 2))
        assert re.search(rf"^ *{size} +{cells} +#+$", output, re.M), output


def test_a_custom_operator_library_is_loaded(model):
    need(shutil.which("cc"), "a C compiler")
    shutil.copy(PROGRAMS / "commands" / "onnxruntime_operators.c", "ops.c")
    run("cc", "-shared", "-fPIC", "ops.c", "-o", "ops.so")
    assert "registered" in cli("profile", model, "--custom-ops", "ops.so", "--runs", 1).stdout
    assert "ops.c" in error_line("profile", model, "--custom-ops", "ops.c")
