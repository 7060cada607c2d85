"""Profiles that the installed runtimes write."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from otel_infer import analysis
from otel_infer._model.records import self_times
from support.models import need_onnx, reshape_model, save_model
from support.needs import need_module
from support.processes import cli
from support.processes import run as run_command
from support.profiles import OPENVINO_AVERAGE, TORCH_STEP, outline, read_records
from support.slices import Read, event, memory_of, write_trace


def test_a_real_profile_of_concurrent_runs(tmp_path):
    onnxruntime = need_module("onnxruntime", "ONNX Runtime")
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "tiny")
    session = onnxruntime.InferenceSession(str(reshape_model(tmp_path / "m.onnx")), options)
    sizes = range(200_000, 200_040)
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda n: session.run(None, {"x": np.ones(n, "f"), "shape": np.array([n])}), sizes
            )
        )
    path = session.end_profiling()
    _, *runs = read_records(tmp_path / path)
    assert outline(runs) == ["infer m", "  ok", "  boom"] * 40
    assert all(
        run.jobs[0].attributes["infer.output.shapes"]
        in run.jobs[1].attributes["infer.input.shapes"]
        for run in runs
    )
    assert analysis.analyze(path).models[0].name == "tiny"


def test_a_real_torch_profile_has_a_run_for_each_step(tmp_path):
    torch = need_module("torch", "PyTorch")
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], schedule=schedule
    ) as profile:
        for _ in range(4):
            torch.ones(2).relu()
            profile.step()
    profile.export_chrome_trace(str(tmp_path / "t.json"))
    lines = outline(read_records(tmp_path / "t.json"))
    assert lines.count("infer m") == 3
    assert lines.count("  aten::relu") == 3


@pytest.mark.parametrize("with_stack", [False, True])
@pytest.mark.parametrize("marks", ["steps", "annotations", "none"])
def test_real_torch_calls_are_runs_whose_jobs_add_up(tmp_path, marks, with_stack):
    torch = need_module("torch", "PyTorch")
    nn, profiler = torch.nn, torch.profiler
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), torch.ones(2, 4)
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU],
        schedule=(lambda step: profiler.ProfilerAction.RECORD) if marks == "steps" else None,
        with_stack=with_stack,
    ) as profile:
        for _ in range(4):
            if marks == "annotations":
                with profiler.record_function("predict"):
                    model(x)
            else:
                model(x)
            profile.step()
    profile.export_chrome_trace(str(tmp_path / "t.json"))
    read = Read(tmp_path / "t.json")
    assert [jobs.count("aten::linear") for jobs in read.jobs] == [2] * 4
    assert [sum(self_times(run)) for run in read.runs] == [r.end_ns - r.start_ns for r in read.runs]
    guessed = any("--run whole-file" in warning for warning in read.warnings)
    assert guessed == (marks == "none" and not with_stack)
    assert len(Read(tmp_path / "t.json", "whole-file").runs) == 1


def test_every_activity_type_of_the_installed_kineto_is_used_or_counted(tmp_path):
    header = Path(need_module("torch", "PyTorch").__file__).parent / "include/kineto/ActivityType.h"
    kinds = re.findall(r'\{"([a-z_0-9]+)", ActivityType', header.read_text())
    if not kinds:
        pytest.skip("this PyTorch's header does not list the names")
    for kind in kinds:
        read = Read(write_trace(tmp_path, [*TORCH_STEP, event("x", 50, 5, kind)]))
        counted = read.warnings == [f"left out events with a duration: {kind} (1)"]
        assert counted != ("x" in read.jobs[0]), kind


@pytest.mark.once
def test_memory_from_the_real_pytorch(tmp_path):
    torch = need_module("torch", "PyTorch")
    model = torch.nn.Sequential(torch.nn.Linear(8, 1000), torch.nn.ReLU())
    batch = torch.ones(50, 8)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.no_grad(), torch.profiler.profile(activities=activities, profile_memory=True) as on:
        model(batch)
    on.export_chrome_trace(str(tmp_path / "trace.json"))
    size = 50 * 1000 * 4
    assert memory_of(tmp_path / "trace.json") == (
        {"cpu": 2 * size},
        [("aten::linear", "cpu", size), ("aten::relu", "cpu", size)],
    )


def test_memory_from_the_real_onnxruntime(tmp_path):
    onnx, ort, np = (need_module(name, name) for name in ("onnx", "onnxruntime", "numpy"))
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 17]>
        g (float[1000] x) => (float[1] y) <int64[1] times = {100}> {
            [tile] tiled = Tile(x, times)
            [sum] y = ReduceSum(tiled)
        }"""
    )
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "m")
    session = ort.InferenceSession(model.SerializeToString(), options)
    for _ in range(3):
        session.run(None, {"x": np.ones(1000, np.float32)})
    session.end_profiling()
    (path,) = tmp_path.glob("m_*.json")
    if "mem_in_use_peak" not in path.read_text():
        pytest.skip("this ONNX Runtime does not tell of memory")
    peaks, jobs = memory_of(path)
    assert jobs == [("tile", "cpu", 400_000), ("sum", "cpu", 4)]
    assert 400_004 <= peaks["cpu"] < 2**21


@pytest.mark.once
def test_what_the_installed_benchmark_app_writes(tmp_path):
    need_module("openvino", "OpenVINO")
    node = need_onnx().helper.make_node("MatMul", ["x", "w"], ["y"], "product")
    square = ("FLOAT", [256, 256])
    model = save_model(tmp_path / "m.onnx", [node], {"x": square, "w": square}, {"y": square})
    report = ("-report_type", "average_counters", "-report_folder", tmp_path)
    options = ("-m", model, "-niter", 4, "-infer_precision", "f32")
    run_command(Path(sys.executable).with_name("benchmark_app"), *options, *report)
    path = tmp_path / OPENVINO_AVERAGE.name
    (found,) = json.loads(cli("report", path, "--format", "json").stdout)["models"]
    total_ms = float(re.search(r"Total;;;;([\d.]+)", path.read_text())[1])
    assert found["totals"]["mean_ns"] == pytest.approx(total_ms * 1e6, abs=5000)
    assert "MatMul" in [row["name"] for row in found["totals"]["operation_types"]]
