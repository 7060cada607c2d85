"""Files that version 0.1.0 wrote. They stand for users' files, so are never written again."""

import json
import shutil
from pathlib import Path

import pytest

import otel_infer as oi
from otel_infer import analysis
from support.processes import DATA, cli
from support.spans import named, tree

FORMATS = DATA / "formats"
TOY = [
    "load toy",
    *["infer toy", "  block", "    conv", "  npu to cpu"] * 3,
    *["infer toy !ValueError", "  conv !ValueError", "infer pipeline", "  lower", "  count"],
]
RUN_DURATIONS = {
    "trace-1-toy.json": [423_452, 513_471, 1_208_271],
    "trace-1-toy.json.gz": [438_501, 522_258, 1_219_933],
    "otlp-1-toy.jsonl": [423_452, 513_471, 1_208_271],  # the first of these, converted
}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_is_the_toy(path, durations):
    report = analysis.analyze(path)
    models = {model.name: model for model in report.models}
    toy = models["toy"]
    assert (set(models), report.warnings) == ({"toy", "pipeline"}, [])
    assert (toy.run_durations_ns, toy.failures) == (durations, {"ValueError": 1})
    assert (toy.loads.count, toy.unaccounted.self_ns) == (1, sum(durations) - 1_410_000)
    assert [(j.name, j.backend, j.operation_type, j.total_ns, j.self_ns) for j in toy.jobs] == [
        ("conv", "npu", "Conv2D+ReLU", 1_200_000, 1_200_000),
        ("npu to cpu", "npu", "cpu", 150_000, 150_000),
        ("block", "cpu", "Block", 1_260_000, 60_000),
    ]
    assert [(row.name, row.count) for row in toy.backends] == [("npu", 6), ("cpu", 3)]
    assert [(row.name, row.count, row.value) for row in toy.events] == [("tokenize", 3, 9)]
    cause = toy.slow_runs.causes[0]
    assert (cause.name, cause.slow_ns, cause.median_ns) == ("conv", 900_000, 200_000)
    assert toy.flame.children["block"].children["conv"].total_ns == 1_200_000


@pytest.mark.parametrize("name", RUN_DURATIONS)
def test_a_trace_is_reported_and_converted_whole(name):
    assert_is_the_toy(FORMATS / name, RUN_DURATIONS[name])
    report = json.loads(cli("report", FORMATS / name, "--format", "json").stdout)
    assert report["models"][0]["run_durations_ns"] == RUN_DURATIONS[name]
    for kind in ("chrome", "otlp-json"):
        cli("convert", FORMATS / name, "--to", kind, "-o", kind)
        assert_is_the_toy(kind, RUN_DURATIONS[name])
    assert "resourceSpans" in json.loads(Path("otlp-json").read_text().splitlines()[0])
    assert "X" in {event["ph"] for event in json.loads(Path("chrome").read_text())}


@pytest.mark.parametrize("name", RUN_DURATIONS)
def test_a_trace_is_sent_whole(name, http):
    cli("send", FORMATS / name, env={"OTEL_EXPORTER_OTLP_ENDPOINT": http.endpoint})
    spans = http.spans
    assert (tree(spans), spans[0].resource["service.name"]) == (TOY, "stored")
    assert named(spans, "count").raw.links[0].span_id.hex() == named(spans, "lower").span_id
    (failed,) = [span for span in spans if span.failed and span.name == "conv"]
    assert (failed.message, failed.raw.events[0].name) == ("ValueError: bad shape", "retry")
    assert (failed.attributes["layer"], failed.attributes["infer.operation.size"]) == (1, 5120)
    if not name.endswith(".gz"):
        load = named(spans, "load toy")
        assert (load.trace_id, load.span_id) == (
            "7401092a89cfb86376ef7320f439b649",
            "4e2fe798bc279321",
        )
        assert (load.start, load.end) == (1798275568064603786, 1798275568064705877)
        assert load.attributes["infer.memory.resident.after"] == 22_773_760


def test_a_trace_from_onnx_runtime_opens_whole(http):
    path = FORMATS / "trace-1-onnxruntime.json"
    (model,) = analysis.analyze(path).models
    assert (model.name, model.run_durations_ns) == ("tiny", [623_036, 518_350])
    assert [(job.name, job.total_ns) for job in model.jobs] == [("ok", 88_000), ("boom", 23_000)]
    cli("send", path, "--otlp-endpoint", http.endpoint)
    assert tree(http.spans) == ["infer tiny", "  ok", "  boom"] * 2
    first = min((span for span in http.spans if span.name == "boom"), key=lambda span: span.start)
    assert first.attributes["infer.input.shapes"] == "float[4], int64[1]"


def test_a_table_answers_lookups():
    table = oi.ExecTimeTable(shutil.copy(FORMATS / "exec-time-1.json", "e.json"))
    sizes = (0, 100, 200, 300, 400)
    assert [table.lookup("cpu", "Add", False, size) for size in sizes] == [1, 10, 30, 50, 70]
    assert [table.lookup("npu", "Conv2D+ReLU", q, 1) for q in (True, False)] == [525, None]
    assert table.lookup("gpu", "Add", False, 100) == table.UNSUPPORTED == 2147483647
    assert table.lookup_transfer("npu", "cpu", False, 256) == 50
    assert [table.fastest_backend("Add", False, size) for size in (100, 300)] == ["cpu", "npu"]
    assert table.fastest_backend("Add", False, 100, ["gpu"]) is None


def test_a_table_is_merged_into():
    table = oi.ExecTimeTable(shutil.copy(FORMATS / "exec-time-1.json", "e.json"))
    table.update("cpu", "Add", False, 100, 21)
    table.update_transfer("cpu", "npu", True, 8, 4)
    table.mark_unsupported("npu", "Add", False)
    cli("convert", FORMATS / "trace-1-toy.json", "--to", "exec-time", "-o", "e.json")
    assert table.unflushed
    table.flush()
    assert not table.unflushed
    merged = json.loads(Path("e.json").read_text())
    assert merged["cpu"]["Add"] == {"0": [[100, 15], [300, 50]]}
    assert merged["cpu"]["npu"] == {"1": [[8, 4]]}
    assert merged["gpu"] == {"Add": {"0": [[0, 2147483647]]}}
    # 525, averaged with 100, 200 and 900 in turn.
    assert merged["npu"]["Conv2D+ReLU"] == {"1": [[5120, 578]]}
    assert oi.ExecTimeTable("e.json").lookup("npu", "Add", False, 100) == table.UNSUPPORTED


def test_a_corrupt_table_is_refused_and_kept(configure):
    Path("e.json").write_text("[not a table")
    for open_table in (oi.ExecTimeTable, lambda path: configure(exec_time=path)):
        with pytest.raises(oi.ExecTimeError):
            open_table("e.json")
    assert Path("e.json").read_text() == "[not a table"
