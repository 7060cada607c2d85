"""Reading the per-layer totals of trtexec and benchmark_app."""

import csv
import gzip
import io
import json
import re

import pytest

import otel_infer as oi
from otel_infer import analysis
from otel_infer._tools.importers import totals as importer
from support.profiles import OPENVINO, OPENVINO_AVERAGE, refusal, write_trtexec

HEADER = "layerName;execStatus;layerType;execType;realTime (ms);cpuTime (ms)"


def layers_of(path):
    (model,) = analysis.analyze(path).models
    return {layer.name: round(layer.mean_ns / 1000) for layer in model.totals.layers}


def test_totals_are_refused_to_whoever_needs_runs(save):
    layers = [{"count": 5}, {"name": "conv", "timeMs": 5, "averageMs": 1, "percentage": 100}]
    assert "only report and diff can read it" in refusal(save(layers))


def test_trtexecs_unescaped_names_and_layers_in_loops(tmp_path):
    path = write_trtexec(
        tmp_path / "t.json", [('a "b" C:\\x\x1f', 20, 0.1), ("in a loop", 200, 0.1)]
    )
    assert layers_of(path) == {"in a loop": 1000, 'a "b" C:\\x\x1f': 100}


@pytest.mark.parametrize(
    ("file", "microseconds"),
    [
        (OPENVINO_AVERAGE.name, 722),
        ("benchmark_detailed_counters_report.csv", 690),
        ("benchmark_detailed_counters_report.json", 165),
        ("benchmark_sorted_report.csv", 139),
    ],
)
def test_the_python_benchmark_apps_reports(file, microseconds):
    layers = layers_of(OPENVINO / file)
    assert len(layers) == 11
    assert layers["/fc/MatMul"] == microseconds


def test_the_python_tools_average_json_lacks_layers_and_is_refused():
    with pytest.raises(oi.ProfileError, match="writes only the first layer"):
        analysis.analyze(OPENVINO / "benchmark_average_counters_report.json")


def test_the_cpp_benchmark_apps_reports_and_a_request_that_never_ran(save):
    def rows(time):
        layer = f'"a;b;EXECUTED;Convolution;jit;{time:f};{time:f};'
        return f"{HEADER};\n{layer}\nTotal;;;;{time};{time};\n\n"

    def nodes(time):
        node = {"name": "a", "node_type": "Add", "exec_type": f"jit{time}", "real_time": time}
        return {"nodes": [node], "total_real_time": time}

    assert layers_of(save(rows(1) + rows(2) + rows(0))) == {'"a;b': 1500}
    detailed = {"detailed_performance": [nodes(1), nodes(2), nodes(0)], "report_type": "detailed"}
    average = {"avg_performance": nodes(1.5), "report_type": "average"}
    for report in (detailed, average):
        assert layers_of(save(json.dumps(report, indent=4))) == {"a": 1500}


@pytest.mark.parametrize(
    "resaved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(";", ","),
        lambda text: text.replace(";", "\t").encode("utf-16"),
        lambda text: re.sub(r"(\d)\.(\d)", r"\1,\2", text),
        lambda text: re.sub(r"[^;\n]+", r'"\g<0>"', text),
        lambda text: "Counters of Monday;;\n\n" + text,
        lambda text: re.sub(r"(?m)^([^;\n]*);(.*)$", r"\2;\1", text),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(save, resaved):
    assert layers_of(save(resaved(OPENVINO_AVERAGE.read_text()))) == layers_of(OPENVINO_AVERAGE)


@pytest.mark.parametrize(
    ("separator", "change"),
    [(";", list), (",", reversed), (",", lambda row: [*row, *[""] * (7 - len(row)), "remark"])],
    ids=["semicolons", "columns reversed", "another column"],
)
def test_the_sorted_report_reads_the_same_after_a_spreadsheet(save, separator, change):
    path, text = OPENVINO / "benchmark_sorted_report.csv", io.StringIO()
    rows = filter(None, csv.reader(io.StringIO(path.read_text())))
    csv.writer(text, delimiter=separator).writerows(map(change, rows))
    assert layers_of(save(text.getvalue())) == layers_of(path)


@pytest.mark.parametrize(
    "text",
    [
        '[{"count": 2.0}, {"name": "a,]", "timeMs": 2, "averageMs": 1,},]',
        '{"avg_performance": {"nodes": [{"name": "a,]", "node_type": "A", "real_time": 1},]},}',
    ],
)
def test_trailing_commas_make_no_difference(save, text):
    assert layers_of(save(text)) == {"a,]": 1000}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{HEADER}\na;EXECUTED;Add;jit;1;1\n", "may be cut off"),
        (f"{HEADER}\na;EXECUTED;Add;jit;1;1\nTotal;;;;3;3\n", "add up to 1 ms, but Total is 3"),
        (f"{HEADER}\na;EXECUTED;Add;jit;-1;1\n", "'a' has the time '-1'"),
        (f"{HEADER}\nTotal;;;;0;0\na;EXECUTED;Add;jit;1;1\n", "comes after the Total"),
        ('[{"count": 1}\n, {"name": "a", "averageMs": 0, "percentage" : -nan }]', "timed no layer"),
        (f"{HEADER}\na;EXECUTED\n", "does not fit the header"),
        ("layerName;execStatus;realTime (us)\n", "no column realTime"),
        ("Command line parameters\nniter;20\n", "-report_type detailed_counters"),
        ('[\n  { "count" : 0 }\n]\n', "trtexec timed no layer"),
        ('[{"count": 2}, {"name": "a", "averageMs": 1}, {"na', "cut off"),
        ('[{"count": 2}, {"name": "a", "averageMs": NaN}]', "not milliseconds"),
        ('[{"count": 2}, {"averageMs": 1}]', "'name' is missing"),
        ('{"avg_performance": 3}', "wrong type"),
    ],
)
def test_broken_totals_are_refused_with_the_cause(save, text, cause):
    with pytest.raises(oi.ProfileError, match=cause):
        analysis.analyze(save(text))


def test_totals_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(importer, "MAX_BYTES", 100)
    with pytest.raises(oi.ProfileError, match="larger than the limit"):
        analysis.analyze(OPENVINO_AVERAGE)
