"""The traces of JAX and XLA."""

import gzip
import json

import pytest

from support.slices import TRACES, Read, event, label, write_trace


@pytest.mark.parametrize(
    ("file", "model", "rule"),
    [
        ("jax_calls", "predict", "each call of a compiled function"),
        ("jax_queued", "predict", "each call of a compiled function"),
        ("jax_steps", "jax_steps", "each step"),
    ],
)
def test_each_call_in_a_real_jax_trace_has_its_own_execution(file, model, rule):
    path = TRACES / f"{file}.json.gz"
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    fusions = sorted((e["ts"], e["dur"]) for e in events if e.get("name") == "ynn_fusion")
    read = Read(path, model=None)
    assert {run.model for run in read.runs} == {model}
    assert read.rules == {rule}
    assert read.device == [
        [("PjitFunction(predict)", "ynn_fusion", "cpu:0", int(duration))] for _, duration in fusions
    ]
    assert all(whole >= part for whole, (_, part) in zip(read.durations, fusions, strict=True))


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
    read = Read(write_trace(tmp_path, events))
    assert read.device == [[("launch", "gemm", "gpu:0", 40)]] * 2
    assert read.durations == [90, 110]
    assert read.warnings == ["left out events with a duration: XLA Ops (2)"]


def test_a_tpus_operators_follow_their_module_and_a_loop_is_not_counted_twice(tmp_path):
    events = [label("process", "/host:CPU", 1), label("process", "/device:TPU:0", 2)]
    events += [label("thread", "XLA Modules", 2, 2), label("thread", "XLA Ops", 2, 3)]
    for call, ts in ((0, 50), (20, 100)):
        events += [event("PjitFunction(f)", call, 10), event("jit_f(123)", ts, 40, "", 2, 2)]
        events += [event("while.1", ts, 30, "", 3, 2), event("fusion.2", ts + 1, 20, "", 3, 2)]
    read = Read(write_trace(tmp_path, events))
    assert read.device == [[(None, "fusion.2", "tpu:0", 20)]] * 2
    assert read.durations == [71, 101]
