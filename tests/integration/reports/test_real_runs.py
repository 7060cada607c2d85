"""Reports of what really ran."""

import gc
import json

import pytest

import otel_infer as oi
from otel_infer import analysis
from support.needs import need_module
from support.processes import cli


@pytest.mark.alone
def test_a_real_collection_is_not_blamed_on_the_job_that_it_landed_in(native, configure, tmp_path):
    telemetry, job = configure(chrome_trace=tmp_path / "trace.json"), oi.Job("innocent")
    garbage = [[number] for number in range(1_000_000)]
    for number in range(41):
        with telemetry.run("m") as run, run.job(job):
            if number == 40:
                gc.collect()
    del garbage
    assert telemetry.shutdown()
    found = analysis.explain(tmp_path, trace_id=run.span.get_span_context().trace_id)
    assert found.run.cause == "gc"
    assert found.jobs[0].name == job.name
    assert found.jobs[0].pause_cause == "gc"
    assert found.shares_by_cause["gc"] > found.jobs[0].share_of_gap


@pytest.mark.once
def test_minilm_against_its_quantised_form(tmp_path, minilm_onnx):
    need_module("onnxruntime.quantization", "ONNX Runtime's quantiser").quantize_dynamic(
        minilm_onnx, tmp_path / "int8.onnx"
    )
    for model, length, out in ((minilm_onnx, 16, "a"), (tmp_path / "int8.onnx", 24, "b")):
        cli("profile", model, "--dim", f"sequence_length={length}", "--out", tmp_path / out)
    result = cli("diff", tmp_path / "a", tmp_path / "b", "--format", "json")
    assert all(text in result.stderr for text in ("shapes differ", "[1,16]", "[1,24]"))
    (model,) = json.loads(result.stdout)["models"]

    def matched(changes):
        both = [change for change in changes if change["verdict"] not in ("new", "gone")]
        return sum(change["after_ns"] for change in both) / sum(
            change["after_ns"] for change in changes
        )

    assert matched(model["jobs"]) < matched(model["kinds_of_work"]) == 1
    types = {change["name"]: change for change in model["operation_types"]}
    kinds = {change["name"]: change for change in model["kinds_of_work"]}
    assert types["DynamicQuantizeMatMul"]["verdict"] == "new"
    assert kinds["matrix multiplication"]["after_ns"] > types["DynamicQuantizeMatMul"]["after_ns"]
    assert kinds["matrix multiplication"]["before_ns"] > types["MatMul"]["before_ns"]
    assert "other" not in kinds
