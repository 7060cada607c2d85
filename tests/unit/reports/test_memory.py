"""Memory by job, from the profiles that tell of it."""

import csv
import io
import json

import pytest

from otel_infer import analysis
from support.slices import MEMORY_OF_STEP, MEMORY_STEP, allocation, event, memory_of, write_trace


def test_an_operator_is_charged_the_most_that_it_held_on_each_device(tmp_path):
    assert memory_of(write_trace(tmp_path, MEMORY_STEP[::-1])) == MEMORY_OF_STEP


def test_allocations_that_cannot_be_used_are_counted(tmp_path):
    strays = [allocation(500, 8, 8), allocation(12, 8, 8, tid=9), allocation(12, "much", 8)]
    path = write_trace(tmp_path, MEMORY_STEP + strays)
    assert memory_of(path) == MEMORY_OF_STEP
    assert [warning.partition(": ")[2] for warning in analysis.analyze(path).warnings] == [
        "left out allocations that are in no slice: 2",
        "left out memory events without a time or a size: 1",
    ]


def test_every_format_shows_it_and_only_where_there_is_any(tmp_path):
    report = analysis.analyze(write_trace(tmp_path, MEMORY_STEP))
    for format in ("table", "markdown", "html"):
        text = analysis.render(report, format, full=True)
        assert all(part in text for part in ("Memory by job", "5.0 kB", "Peak memory", "10.0 kB"))
    memory = json.loads(analysis.render(report, "json"))["models"][0]["memory"]
    assert memory["peak_bytes"]["gpu:0"] == 10_000
    assert memory["jobs"][0]["allocated_bytes"] == 5000
    rows = csv.DictReader(io.StringIO(analysis.render(report, "csv")))
    found = {(r["section"], r["device"], r["allocated_bytes"], r["peak_bytes"]) for r in rows}
    assert {("memory", "gpu:0", "5000", ""), ("memory_peak", "gpu:0", "", "10000")} <= found
    without = analysis.analyze(write_trace(tmp_path, MEMORY_STEP[:3]))
    assert "emory" not in analysis.render(without, full=True)


@pytest.mark.parametrize("shared_by", ["runs", "nodes"])
def test_onnxruntimes_figure_is_left_out_where_others_used_the_arena(shared_by, tmp_path):
    def node(name, ts, size, tid=1):
        args = {"op_name": "Add", "provider": "CPUExecutionProvider", "mem_in_use_peak": str(size)}
        args["mem_requested_in_use_delta"] = str(size)
        return event(f"{name}_kernel_time", ts, 30, "Node", tid, **args)

    events = [node("a", 10, 100), event("model_run", 0, 50, "Session")]
    events += [node("a", 110, 900), node("b", 120, 800, 2), event("model_run", 100, 70, "Session")]
    events += [event("model_run", 115, 50, "Session", 2)] * (shared_by == "runs")
    path = write_trace(tmp_path, events)
    assert memory_of(path) == ({"cpu": 900}, [("a", "cpu", 100)])
    (warning,) = analysis.analyze(path).warnings
    assert warning.endswith(f"at the same time: {2 if shared_by == 'runs' else 1}")
