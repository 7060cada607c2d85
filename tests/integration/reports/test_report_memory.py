"""Memory by job, from the profiles that tell of it."""

import csv
import io
import json

import pytest

from otel_infer import analysis
from support.needs import need_module
from support.processes import cli
from support.slices import event, write


def allocation(ts, size, in_use, gpu=None, tid=1):
    args = {"Bytes": size, "Total Allocated": in_use}
    args |= {"Device Type": int(gpu is not None), "Device Id": -1 if gpu is None else gpu}
    return {"ph": "i", "name": "[memory]", "pid": 1, "tid": tid, "ts": ts, "args": args}


def memory_of(path, **options):
    memory = analysis.analyze(path, **options).models[0].memory
    return memory.peak_bytes, [(row.name, row.device, row.allocated_bytes) for row in memory.jobs]


STEP = [
    event("ProfilerStep#1", 0, 100, "user_annotation"),
    event("aten::conv2d", 10, 40, "cpu_op"),
    event("aten::empty", 11, 2, "cpu_op"),
    allocation(12, 1000, 6000, gpu=0),
    allocation(20, 4000, 10_000, gpu=0),
    allocation(30, -4000, 6000, gpu=0),
    allocation(35, 2000, 8000, gpu=0),
    allocation(40, 64, 64),
    event("aten::relu", 60, 10, "cpu_op"),
    allocation(61, 1000, 9000, gpu=0),
    allocation(80, 16, 80),
]
OF_THE_STEP = (
    {"cpu": 80, "gpu:0": 10_000},
    [
        ("aten::conv2d", "gpu:0", 5000),
        ("aten::relu", "gpu:0", 1000),
        ("aten::conv2d", "cpu", 64),
        ("(in no job)", "cpu", 16),
    ],
)


def test_an_operator_is_charged_the_most_that_it_held_on_each_device(tmp_path):
    assert memory_of(write(tmp_path, STEP[::-1])) == OF_THE_STEP


@pytest.mark.parametrize("format", ["chrome", "otlp-json"])
def test_it_survives_a_conversion(format, tmp_path):
    cli("convert", write(tmp_path, STEP), "--to", format, "-o", tmp_path / "converted.json")
    assert memory_of(tmp_path / "converted.json") == OF_THE_STEP


def test_allocations_that_cannot_be_used_are_counted(tmp_path):
    strays = [allocation(500, 8, 8), allocation(12, 8, 8, tid=9), allocation(12, "much", 8)]
    path = write(tmp_path, STEP + strays)
    assert memory_of(path) == OF_THE_STEP
    assert [warning.partition(": ")[2] for warning in analysis.analyze(path).warnings] == [
        "left out allocations that are in no slice: 2",
        "left out memory events without a time or a size: 1",
    ]


def test_every_format_shows_it_and_only_where_there_is_any(tmp_path):
    report = analysis.analyze(write(tmp_path, STEP))
    for format in ("table", "markdown", "html"):
        text = analysis.render(report, format)
        assert all(part in text for part in ("Memory by job", "5.0 kB", "Peak memory", "10.0 kB"))
    memory = json.loads(analysis.render(report, "json"))["models"][0]["memory"]
    assert (memory["peak_bytes"]["gpu:0"], memory["jobs"][0]["allocated_bytes"]) == (10_000, 5000)
    rows = csv.DictReader(io.StringIO(analysis.render(report, "csv")))
    found = {(r["section"], r["device"], r["allocated_bytes"], r["peak_bytes"]) for r in rows}
    assert {("memory", "gpu:0", "5000", ""), ("memory_peak", "gpu:0", "", "10000")} <= found
    assert "emory" not in analysis.render(analysis.analyze(write(tmp_path, STEP[:3])))


@pytest.mark.once
def test_the_real_pytorch(tmp_path):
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


def test_the_real_onnxruntime(tmp_path):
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


@pytest.mark.parametrize("shared_by", ["runs", "nodes"])
def test_onnxruntimes_figure_is_left_out_where_others_used_the_arena(shared_by, tmp_path):
    def node(name, ts, size, tid=1):
        args = {"op_name": "Add", "provider": "CPUExecutionProvider", "mem_in_use_peak": str(size)}
        args["mem_requested_in_use_delta"] = str(size)
        return event(f"{name}_kernel_time", ts, 30, "Node", tid, **args)

    events = [node("a", 10, 100), event("model_run", 0, 50, "Session")]
    events += [node("a", 110, 900), node("b", 120, 800, 2), event("model_run", 100, 70, "Session")]
    events += [event("model_run", 115, 50, "Session", 2)] * (shared_by == "runs")
    path = write(tmp_path, events)
    assert memory_of(path) == ({"cpu": 900}, [("a", "cpu", 100)])
    (warning,) = analysis.analyze(path).warnings
    assert warning.endswith(f"at the same time: {2 if shared_by == 'runs' else 1}")
