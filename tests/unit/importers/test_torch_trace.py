"""The trace of `torch.profiler`: its runs, its frames and its device work."""

import json

import pytest

from otel_infer import analysis
from support.processes import DATA
from support.profiles import TORCH_STEP, outline, read_records
from support.slices import Read, calls, event, write_trace


def torch_events(*slices):
    keys = ("name", "ts", "dur", "pid")
    return [dict(zip(keys, item, strict=True), ph="X", cat="cpu_op") for item in slices]


def test_a_torch_trace_keeps_its_clock_and_shapes():
    (run,) = read_records(DATA / "torch" / "mlp.json")
    base = json.loads((DATA / "torch" / "mlp.json").read_text())["baseTimeNanoseconds"]
    assert run.start_ns + run.wall_offset_ns == base + 7338025544674243
    assert "    aten::addmm" in outline([run])
    assert any("float[2,8]" in job.attributes.get("infer.input.shapes", "") for job in run.jobs)


@pytest.mark.parametrize(
    "categories", [("cpu_op", "cuda_runtime", "kernel"), ("Operator", "Runtime", "Kernel")]
)
def test_a_gpu_kernel_is_beneath_the_operator_that_launched_it(save, tmp_path, categories):
    def event(name, category, start, duration, tid=1, **args):
        time = 1_695_835_542_000_000 + start
        return {
            "ph": "X",
            "name": name,
            "cat": categories[category],
            "ts": time,
            "dur": duration,
            "pid": "1",
            "tid": tid,
            "args": args,
        }

    events = [event("aten::mm", 0, 0, 10), event("cudaLaunchKernel", 1, 2, 3, correlation=7)]
    events += [
        event("aten::add", 0, 20, 10),
        event("sgemm", 2, 22, 50, "stream 7", correlation=7, device=0),
    ]
    (run,) = read_records(save({"traceEvents": events}))
    assert outline([run]) == [
        "infer m",
        "  aten::mm",
        "    cudaLaunchKernel",
        "    sgemm",
        "  aten::add",
    ]
    assert run.wall_offset_ns == 0
    assert run.jobs[2].backend == "gpu:0"
    assert run.annotations[0].attributes == {"infer.time.kind": "launch"}
    self_times = {
        row.name: row.self_ns for row in analysis.analyze(tmp_path / "file").models[0].jobs
    }
    assert self_times["aten::mm"] == 7000
    assert self_times["sgemm"] == 50_000


def test_operators_beside_steps_are_kept_under_an_annotation_and_diff_takes_them(save, tmp_path):
    slices = [
        ("loop", 0, 100),
        ("aten::ones", 1, 2),
        ("ProfilerStep#1", 10, 20),
        ("aten::mm", 11, 5),
    ]
    events = [
        {"ph": "X", "cat": "cpu_op", "name": n, "ts": ts, "dur": dur} for n, ts, dur in slices
    ]
    assert outline(read_records(save(events))) == [
        "infer m (outside any step)",
        "  aten::ones",
        "infer m",
        "  aten::mm",
    ]
    (tmp_path / "other").write_text(json.dumps(events))
    assert len(analysis.compare(tmp_path / "file", tmp_path / "other").models) == 2


def test_the_overlapping_steps_of_two_processes_are_a_run_each(save):
    events = torch_events(
        *(("ProfilerStep#1", 0, 20, 1), ("aten::mm", 1, 5, 1)),
        *(("ProfilerStep#1", 10, 20, 2), ("aten::add", 11, 5, 2)),
    )
    assert outline(read_records(save(events))) == [
        *("infer m", "  aten::mm", "infer m", "  aten::add")
    ]


def test_an_operator_that_ends_as_a_step_begins_is_kept(save):
    events = torch_events(("aten::ones", 5, 5, 1), ("ProfilerStep#1", 10, 20, 1))
    assert outline(read_records(save(events))) == [
        *("infer m (outside any step)", "  aten::ones", "infer m")
    ]


def test_a_closing_step_that_only_waits_for_the_device_is_no_run(tmp_path):
    events = calls(1, name="ProfilerStep#1", cats=("user_annotation", "cpu_op"))
    events += [
        event("ProfilerStep#2", 60, 9, "user_annotation"),
        event("cudaDeviceSynchronize", 61, 5, "cuda_runtime"),
    ]
    read = Read(write_trace(tmp_path, events))
    assert read.durations == [50]
    assert "the profiler's empty closing step (1)" in read.warnings[0]


def test_frames_that_cross_a_step_or_only_wait_are_not_counted_again(tmp_path):
    events = calls(2, name="ProfilerStep#1", cats=("user_annotation", "cpu_op"), start=100)
    frames = [("step", 140, 62, 1), ("forward", 102, 36, 1), ("wait", 101, 40, 2)]
    events += [event(name, ts, dur, "python_function", tid) for name, ts, dur, tid in frames]
    read = Read(write_trace(tmp_path, events))
    assert read.jobs == [["forward", "mm"], ["mm"]]
    assert read.warnings == ["left out events with a duration: python_function (2)"]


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
    read = Read(write_trace(tmp_path, TORCH_STEP + events))
    assert read.device == [[("mm", "k", backend, 7)]]
    assert read.warnings == []


def test_a_kernel_without_a_launch_follows_its_external_id_or_its_time(tmp_path):
    events = [
        event("add", 40, 5, "cpu_op", **{"External id": 4}),
        event("linked", 200, 7, "kernel", 7, 0, **{"External id": 4}),
        event("alone", 50, 300, "kernel", 8, 0, **{"External id": 0}),
    ]
    read = Read(write_trace(tmp_path, TORCH_STEP + events))
    assert read.device == [[("add", "linked", "gpu:0", 7), (None, "alone", "gpu:0", 300)]]
    assert read.durations == [350]
