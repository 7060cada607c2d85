"""Loads, resident memory, and the summary that `profile` writes of them."""

import gc
import json
import mmap
import time

import pytest

import otel_infer as oi
from support.spans import named

A = oi.Job("a", "npu")
BEFORE, AFTER = "infer.memory.resident.before", "infer.memory.resident.after"


def rows(path):
    return [line.split("|") for line in path.read_text().splitlines()[2:]]


def test_a_load_is_a_span_with_memory_and_a_run_has_memory_on_request(captured):
    gc.collect()  # Or earlier tests' garbage could be freed during the load.
    with captured.telemetry.load("m", runtime="mine"):
        # Mapped afresh, since the heap may have free pages that are already resident.
        weights = mmap.mmap(-1, 50_000_000)
        for at in range(0, len(weights), mmap.PAGESIZE):
            weights[at] = 1
    for model, memory in (("plain", False), ("measured", True)):
        with captured.telemetry.run(model, memory=memory):
            pass
    load = captured.span("load m").attributes
    assert load[AFTER] - load[BEFORE] > 0.9 * len(weights)
    assert BEFORE not in captured.span("infer plain").attributes
    assert captured.span("infer measured").attributes[AFTER] > len(weights)


def test_the_summary_is_tizens_table_and_counts_every_run(configure, tmp_path):
    path = tmp_path / "summary.md"
    telemetry = configure(summary=path, detail=oi.Detail(ratio=0))
    with telemetry.load("a|b <i>", runtime="mine", attributes={"infer.backend": "npu"}):
        pass
    for _ in range(3):
        with telemetry.run("a|b <i>"):
            pass
    assert not path.exists()
    assert telemetry.flush()
    header, rule, load, run = path.read_text().splitlines()
    assert header.startswith("backend|target devices|model name|Function name|Latency(ms)|")
    assert rule.startswith("--|--|--|--|--|")
    assert load.startswith(r"mine|npu|a\|b \<i\>|Load|")
    assert run.endswith("|-|-|3|ok")


def test_failure_keeps_its_rows_and_its_zeros_enter_nothing(configure, http, tmp_path):
    files = {"summary": tmp_path / "s.md", "exec_time": tmp_path / "e.json"}
    telemetry = configure(**http.settings, **files)
    with pytest.raises(OSError, match="no weights"), telemetry.load("broken"):
        time.sleep(0.002)
        raise OSError("no weights")
    with pytest.raises(KeyError), telemetry.run("m", memory=True) as run, run.job(A):
        raise KeyError
    assert telemetry.flush()
    assert [row[2:] for row in rows(files["summary"])] == [
        ["broken", "Load", "0", "0", "0", "1", "failed"],
        ["broken", "Run", "0", "0", "0", "1", "failed"],
        ["m", "Run", "0", "0", "0", "1", "failed"],
    ]
    assert json.loads(files["exec_time"].read_text()) == {}
    load = named(http.spans, "load broken")
    assert load.end - load.start >= 2e6
    assert load.attributes["error.type"] == "OSError"

    with oi.EventStatistics() as statistics:
        with telemetry.run("m", memory=True) as run, run.job(A):
            time.sleep(0.002)
        with pytest.raises(KeyError), telemetry.run("m"):
            raise KeyError
    assert telemetry.flush()
    good = next(span for span in http.spans if span.name == "infer m" and not span.failed)
    ok, failed = rows(files["summary"])[2:]
    assert ok[1] == "npu"
    assert ok[4] == f"{(good.end - good.start) / 1e6:.3f}"
    assert ok[6:] == [f"{good.attributes[AFTER] / 2**20:.1f}", "1", "ok"]
    assert failed[-2:] == ["2", "failed"]
    assert statistics.result("nn_forward").total_ns == good.end - good.start
    assert oi.ExecTimeTable(files["exec_time"]).lookup("npu", "a", False, 0) >= 2000
