"""ONNX Runtime's profile: its runs, its nodes and its kernels."""

import json
import time

import pytest

import otel_infer as oi
from support.processes import DATA
from support.profiles import ORT_SESSION, outline, read_records
from support.slices import Read, event, write_trace


def ort_run(start):
    node = event("proj_kernel_time", start + 1, 5, "Node", op_name="MatMul")
    return [event("model_run", start, 10, "Session"), node]


def kernel(name, ts, dur, parent=None):
    return event(name, ts, dur, "Kernel", -1, -1, **({"parent_name": parent} if parent else {}))


def test_a_sessions_profile_has_its_load_and_runs_and_ends_at_the_present():
    before = time.time_ns()
    load, first, second = read_records(ORT_SESSION)
    assert load.is_load
    assert load.end_ns - load.start_ns == 967_000
    assert outline([first], times=True) == [
        "infer m",
        ("  fused fc/MatMulAddFusion", 9000, 79_000, "CPUExecutionProvider", 80),
        ("  sm", 94_000, 23_000, "CPUExecutionProvider", 64),
    ]
    assert before <= second.end_ns + second.wall_offset_ns <= time.time_ns()


def test_a_last_node_without_outputs_failed():
    assert outline(read_records(DATA / "onnxruntime" / "ort_failed_run.json")) == [
        "infer m !",
        "  ok",
        "  boom !",
    ]


def test_a_negative_duration_from_onnx_runtime_is_refused(save):
    with pytest.raises(oi.ProfileError, match="negative duration"):
        read_records(save(ORT_SESSION.read_bytes().replace(b'"dur" :33', b'"dur" :-1')))


def test_an_onnx_runtime_kernel_stays_with_its_run_when_the_device_is_behind(tmp_path):
    events = [*ort_run(0), kernel("first", 50, 40, "proj_kernel_time")]
    events += [*ort_run(20), kernel("second", 90, 30, "proj_kernel_time")]
    read = Read(write_trace(tmp_path, events))
    assert read.device == [[("proj", "first", "gpu", 40)], [("proj", "second", "gpu", 30)]]
    assert read.durations == [90, 100]


def test_onnx_runtime_kernels_out_of_order_or_without_a_node(tmp_path):
    events = [kernel("early", 103, 2, "proj_kernel_time"), *ort_run(100)]
    events += [kernel("MemcpyHostToDevice", 100, 1), kernel("weights", 5, 9)]
    events += [kernel("other clock", 17 * 10**14, 9, "proj_kernel_time"), event("x", 1, 2, "Api")]
    read = Read(write_trace(tmp_path, events))
    assert read.device == [[(None, "MemcpyHostToDevice", "gpu", 1), ("proj", "early", "gpu", 2)]]
    assert read.warnings == ["left out events with a duration: Kernel (2), Api (1)"]


@pytest.mark.parametrize("args", [{}, {"args": None}, {"args": {}}])
def test_an_onnx_runtime_node_without_args_is_a_job(tmp_path, args):
    node = {"cat": "Node", "name": "proj_kernel_time", "ts": 1, "dur": 5, "tid": 1, **args}
    read = Read(write_trace(tmp_path, json.dumps([node, event("model_run", 0, 9, "Session")])))
    ((job,),) = (run.jobs for run in read.runs)
    assert job.name == "proj"
    assert job.operation_type == "unknown"
    assert dict(job.attributes) == {"infer.operation.size_unknown": True}
    assert read.warnings == ["nodes without args, whose operator type is unknown: 1"]
