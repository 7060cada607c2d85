"""A run's events, and the dependencies of an executor's jobs, as Perfetto reads them."""

import json

import otel_infer as oi
from support.perfetto import load_slices, query

A, B = oi.Job("a"), oi.Job("b")
tokenize, decode = oi.register_event("tokenize"), oi.register_event("decode")


def test_timed_events_are_slices_even_where_they_cross_jobs_and_each_other(configure, tmp_path):
    telemetry = configure(chrome_trace=tmp_path / "t.json")
    with telemetry.run("m") as run:
        with run.job(A), tokenize:
            tokenize.add(7)
            decode.start()
        with run.job(B):
            decode.end()
            decode.add(1)
    assert telemetry.flush()
    slices = {row["name"]: row for row in load_slices(tmp_path / "t.json")}
    assert list(slices) == ["infer m", "a", "tokenize", "decode", "b"]
    assert slices["tokenize"]["track"] == "MainThread events"
    assert slices["decode"]["parent_span_id"] == slices["b"]["span_id"]
    written = {
        event["name"]: event["args"] for event in json.loads((tmp_path / "t.json").read_text())
    }
    assert written["tokenize"]["value"] == written["a"]["infer.event.tokenize.value"] == 7


def test_dependencies_are_arrows_in_perfetto(configure, tmp_path):
    jobs = [
        oi.CallableJob("merge", max, after=["image", "text"]),
        oi.CallableJob("preprocess", int),
        oi.CallableJob("image", int, after="preprocess", backend="gpu"),
        oi.CallableJob("text", int, after="preprocess", backend="npu"),
    ]
    telemetry = configure(chrome_trace=tmp_path / "t.json")
    for executor_type in (oi.LinearExecutor, oi.DataflowExecutor, oi.ParallelExecutor):
        with executor_type(telemetry, "search", jobs) as executor:
            executor.run(1)
            executor.run(2)
    assert telemetry.flush()
    assert len(load_slices(tmp_path / "t.json")) == 6 * 5
    sql = """select a.name || ' > ' || b.name as arrow from flow
             join slice a on a.id = slice_out join slice b on b.id = slice_in order by 1"""
    (arrows,) = query(tmp_path / "t.json", [sql])
    expected = ["image > merge", "preprocess > image", "preprocess > text", "text > merge"]
    assert [row["arrow"] for row in arrows] == sorted(expected * 6)
