"""Device work in other programs' traces is read once, and what is not read is counted."""

import json
import re
from pathlib import Path

import pytest

from otel_infer import analysis
from support.needs import need_module
from support.slices import TRACES, Read, event, label, write

STEP = [event("ProfilerStep#1", 0, 100, "user_annotation"), event("mm", 5, 30, "cpu_op")]


@pytest.mark.parametrize(
    ("file", "work", "warnings"),
    [
        (
            "ort_gpu_kernels",
            [("proj", "big_gemm", "gpu", 900), ("act", "relu_kernel", "gpu", 20)],
            [],
        ),
        ("torch_kernel_outlasts_run", [("aten::mm", "sgemm", "gpu:0", 950)], []),
        ("torch_other_accelerator", [("aten::mm", "npu_matmul", "mtia:0", 700)], []),
        (
            "tensorflow_timeline",
            [("dense/MatMul", "dense/MatMul (kernel)", "gpu:0", 950)],
            ["left out events with a duration: stream:all (1)"],
        ),
    ],
)
def test_device_work_is_beneath_its_launcher(file, work, warnings):
    read = Read(TRACES / f"{file}.json")
    assert (read.device, read.warnings) == ([work], warnings)
    assert all(row.share <= 1 for row in analysis.analyze(TRACES / f"{file}.json").models[0].jobs)


@pytest.mark.parametrize(
    ("launch", "work", "backend"),
    [
        ("cuda_driver", "gpu_memcpy", "gpu:3"),
        ("xpu_runtime", "kernel", "xpu:3"),
        ("xpu_driver", "gpu_memset", "xpu:3"),
        ("privateuse1_runtime", "kernel", "privateuse1:3"),
        ("hpu_op", "hpu_op", "hpu:3"),
        ("mtia_runtime", "collective_comm", "mtia:3"),
        ("gcu_runtime", "GCU_MEMCPY", "gpu:3"),
    ],
)
def test_each_accelerator_of_pytorch(tmp_path, launch, work, backend):
    events = [event("go", 6, 2, launch, correlation=9), event("k", 9, 7, work, 7, 3)]
    events[1]["args"] = {"correlation": 9.0, "device": 3.0}
    read = Read(write(tmp_path, STEP + events))
    assert (read.device, read.warnings) == ([[("mm", "k", backend, 7)]], [])


def test_every_activity_type_of_the_installed_kineto_is_used_or_counted(tmp_path):
    header = Path(need_module("torch", "PyTorch").__file__).parent / "include/kineto/ActivityType.h"
    kinds = re.findall(r'\{"([a-z_0-9]+)", ActivityType', header.read_text())
    if not kinds:
        pytest.skip("this PyTorch's header does not list the names")
    for kind in kinds:
        read = Read(write(tmp_path, [*STEP, event("x", 50, 5, kind)]))
        counted = read.warnings == [f"left out events with a duration: {kind} (1)"]
        assert counted != ("x" in read.jobs[0]), kind


def test_a_kernel_without_a_launch_follows_its_external_id_or_its_time(tmp_path):
    events = [
        event("add", 40, 5, "cpu_op", **{"External id": 4}),
        event("linked", 200, 7, "kernel", 7, 0, **{"External id": 4}),
        event("alone", 50, 300, "kernel", 8, 0, **{"External id": 0}),
    ]
    read = Read(write(tmp_path, STEP + events))
    assert read.device == [[("add", "linked", "gpu:0", 7), (None, "alone", "gpu:0", 300)]]
    assert read.durations == [350]


def test_asynchronous_events_are_counted_by_category(tmp_path):
    read = Read(write(tmp_path, [*STEP, {"ph": "b", "cat": "net", "ts": 1}, {"dur": 4}]))
    assert read.warnings == [
        "left out asynchronous or unknown events: 1",
        "left out asynchronous or unknown events of the category net: 1",
    ]


def ort_run(start):
    node = event("proj_kernel_time", start + 1, 5, "Node", op_name="MatMul")
    return [event("model_run", start, 10, "Session"), node]


def kernel(name, ts, dur, parent=None):
    return event(name, ts, dur, "Kernel", -1, -1, **({"parent_name": parent} if parent else {}))


def test_an_onnx_runtime_kernel_stays_with_its_run_when_the_device_is_behind(tmp_path):
    events = [*ort_run(0), kernel("first", 50, 40, "proj_kernel_time")]
    events += [*ort_run(20), kernel("second", 90, 30, "proj_kernel_time")]
    read = Read(write(tmp_path, events))
    assert read.device == [[("proj", "first", "gpu", 40)], [("proj", "second", "gpu", 30)]]
    assert read.durations == [90, 100]


def test_onnx_runtime_kernels_out_of_order_or_without_a_node(tmp_path):
    events = [kernel("early", 103, 2, "proj_kernel_time"), *ort_run(100)]
    events += [kernel("MemcpyHostToDevice", 100, 1), kernel("weights", 5, 9)]
    events += [kernel("other clock", 17 * 10**14, 9, "proj_kernel_time"), event("x", 1, 2, "Api")]
    read = Read(write(tmp_path, events))
    assert read.device == [[(None, "MemcpyHostToDevice", "gpu", 1), ("proj", "early", "gpu", 2)]]
    assert read.warnings == ["left out events with a duration: Kernel (2), Api (1)"]


def test_tensorflows_summaries_count_only_where_no_stream_has_the_work(tmp_path):
    events = json.loads((TRACES / "tensorflow_timeline.json").read_text())["traceEvents"]
    events += [label("process", "/device:GPU:0/memcpy Compute", 3)]
    events += [label("process", "/host:CPU Compute", 4), event("MatMul", 1000, 30, "Op", 0, 4)]
    events += [event("MEMCPYHtoD", 1001, 9, "Op", 0, pid) for pid in (1, 2, 3)]
    events += [event("Relu", 1980, 5, "Op", 0, 1)]
    read = Read(write(tmp_path, events))
    assert sorted(work[3] for work in read.device[0]) == [5, 9, 950]
    assert read.warnings == [
        "left out events with a duration: stream:all (2), /host:CPU (1), memcpy (1)"
    ]


def test_xlas_gpu_streams_count_and_the_lines_derived_from_them_do_not(tmp_path):
    events = [label("process", "/host:CPU", 1), label("process", "/device:GPU:0", 2)]
    events += [label("thread", "Stream #7(Compute)", 2, 7), label("thread", "XLA Ops", 2, 8)]
    for ts in (0, 20):
        events += [
            event("PjitFunction(f)", ts, 10),
            event("launch", ts + 1, 2, correlation_id=ts),
            event("gemm", 50 + 2 * ts, 40, "", 7, 2, correlation_id=ts),
            event("dot.1", 50 + 2 * ts, 40, "", 8, 2),
        ]
    read = Read(write(tmp_path, events))
    assert (read.device, read.durations) == ([[("launch", "gemm", "gpu:0", 40)]] * 2, [90, 110])
    assert read.warnings == ["left out events with a duration: XLA Ops (2)"]


def test_a_tpus_operators_follow_their_module_and_a_loop_is_not_counted_twice(tmp_path):
    events = [label("process", "/host:CPU", 1), label("process", "/device:TPU:0", 2)]
    events += [label("thread", "XLA Modules", 2, 2), label("thread", "XLA Ops", 2, 3)]
    for call, ts in ((0, 50), (20, 100)):
        events += [event("PjitFunction(f)", call, 10), event("jit_f(123)", ts, 40, "", 2, 2)]
        events += [event("while.1", ts, 30, "", 3, 2), event("fusion.2", ts + 1, 20, "", 3, 2)]
    read = Read(write(tmp_path, events))
    assert (read.device, read.durations) == ([[(None, "fusion.2", "tpu:0", 20)]] * 2, [71, 101])
