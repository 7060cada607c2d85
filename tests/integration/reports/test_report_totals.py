"""The per-layer totals of trtexec and benchmark_app."""

import csv
import gzip
import io
import json
import re
import sys
from pathlib import Path

import pytest

import otel_infer as oi
from otel_infer import analysis
from otel_infer._tools.importers import totals as importer
from support.models import need_onnx, save_model
from support.needs import need_module
from support.processes import DATA, cli, error_line, run
from support.traces import write_runs

# The Python benchmark_app of OpenVINO 2026 wrote these.
OPENVINO = DATA / "openvino"
AVERAGE = OPENVINO / "benchmark_average_counters_report.csv"
HEADER = "layerName;execStatus;layerType;execType;realTime (ms);cpuTime (ms)"


def trtexec(path, layers, count=200):
    """As trtexec does, it escapes nothing. A layer has its name, total and average."""
    lines = [
        f', {{ "name" : "{name}", "timeMs" : {total}, "averageMs" : {mean}, '
        f'"medianMs" : {mean}, "percentage" : 50 }}'
        for name, total, mean in layers
    ]
    path.write_text("\n".join(["[", f'  {{ "count" : {count} }}', *lines, "]", ""]))
    return path


def layers_of(path):
    (model,) = analysis.analyze(path).models
    return {layer.name: round(layer.mean_ns / 1000) for layer in model.totals.layers}


def saved(tmp_path, data):
    (tmp_path / "file").write_bytes(data if isinstance(data, bytes) else data.encode())
    return tmp_path / "file"


def test_totals_are_shown_without_runs_percentiles_or_a_timeline(tmp_path):
    path = trtexec(tmp_path / "engine.json", [("relu", 50, 0.25), ("<b>conv + a", 150, 0.75)])
    report = analysis.analyze(path)
    (model,) = report.models
    assert (model.name, model.runs, model.jobs, model.timeline) == ("engine", None, [], None)
    top = model.totals.layers[0]
    assert (top.mean_ns, top.total_ns, top.median_ns, top.share) == (75e4, 15e7, 75e4, 0.75)
    for format in ("table", "markdown", "html"):
        text = analysis.render(report, format)
        assert "over 200 iterations, 2 layers that add up to 1.00 ms" in text
        assert "75.0%" in text
        assert not re.search("p50|p99|Runs over time|no successful run", text)
    assert "&lt;b&gt;conv" in text
    rows = csv.DictReader(io.StringIO(analysis.render(report, "csv")))
    assert [(r["name"], r["mean_ns"], r["p50_ns"]) for r in rows if r["section"] == "layer"] == [
        ("<b>conv + a", "750000.0", ""),
        ("relu", "250000.0", ""),
    ]


def test_trtexecs_unescaped_names_and_layers_in_loops(tmp_path):
    path = trtexec(tmp_path / "t.json", [('a "b" C:\\x\x1f', 20, 0.1), ("in a loop", 200, 0.1)])
    assert layers_of(path) == {"in a loop": 1000, 'a "b" C:\\x\x1f': 100}


def test_what_needs_runs_refuses_totals(tmp_path):
    path = trtexec(tmp_path / "t.json", [("a", 20, 0.1)])
    assert "only report and diff can read it" in error_line("explain", path)
    assert "no runs or timeline" in error_line(
        "convert", path, "--to", "chrome", "-o", tmp_path / "o"
    )
    assert "--fail-over needs runs" in error_line("diff", path, path, "--fail-over", "5%")
    assert "no warm-up runs to skip" in analysis.analyze(path, warmup=1).warnings[0]


@pytest.mark.parametrize(
    ("file", "microseconds"),
    [
        (AVERAGE.name, 722),
        ("benchmark_detailed_counters_report.csv", 690),
        ("benchmark_detailed_counters_report.json", 165),
        ("benchmark_sorted_report.csv", 139),
    ],
)
def test_the_python_benchmark_apps_reports(file, microseconds):
    layers = layers_of(OPENVINO / file)
    assert (len(layers), layers["/fc/MatMul"]) == (11, microseconds)


def test_the_python_tools_average_json_lacks_layers_and_is_refused():
    with pytest.raises(oi.ProfileError, match="writes only the first layer"):
        analysis.analyze(OPENVINO / "benchmark_average_counters_report.json")


def test_the_cpp_benchmark_apps_reports_and_a_request_that_never_ran(tmp_path):
    def rows(time):
        layer = f'"a;b;EXECUTED;Convolution;jit;{time:f};{time:f};'
        return f"{HEADER};\n{layer}\nTotal;;;;{time};{time};\n\n"

    def nodes(time):
        node = {"name": "a", "node_type": "Add", "exec_type": f"jit{time}", "real_time": time}
        return {"nodes": [node], "total_real_time": time}

    assert layers_of(saved(tmp_path, rows(1) + rows(2) + rows(0))) == {'"a;b': 1500}
    detailed = {"detailed_performance": [nodes(1), nodes(2), nodes(0)], "report_type": "detailed"}
    average = {"avg_performance": nodes(1.5), "report_type": "average"}
    for report in (detailed, average):
        assert layers_of(saved(tmp_path, json.dumps(report, indent=4))) == {"a": 1500}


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
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, resaved):
    assert layers_of(saved(tmp_path, resaved(AVERAGE.read_text()))) == layers_of(AVERAGE)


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
def test_broken_totals_are_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(oi.ProfileError, match=cause):
        analysis.analyze(saved(tmp_path, text))


def test_totals_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(importer, "MAX_BYTES", 100)
    with pytest.raises(oi.ProfileError, match="larger than the limit"):
        analysis.analyze(AVERAGE)


def test_totals_are_not_pooled_with_each_other_or_with_runs(tmp_path):
    files = [trtexec(tmp_path / f"{n}.json", [("a", 200 * n, n)]) for n in (1, 2)]
    models = analysis.analyze(*files, write_runs(tmp_path / "t.json", [{"a": 1}]), model="m").models
    assert [(m.name, m.totals and m.totals.mean_ns) for m in models] == [
        ("m", None),
        (f"m ({files[0]})", 1e6),
        (f"m ({files[1]})", 2e6),
    ]


def test_a_diff_of_totals_gives_differences_and_no_significance(tmp_path):
    before = trtexec(tmp_path / "a.json", [("/a/Conv + /a/Relu", 200, 1), ("b", 200, 1)])
    after = trtexec(tmp_path / "b.json", [("/a/Conv + /a/Relu", 600, 3), ("c", 100, 0.5)])
    found = analysis.compare(before, after)
    (model,) = found.models
    assert [(c.name, c.verdict, c.effect_ns, c.p_value) for c in (model.run, *model.jobs)] == [
        ("(all jobs)", "untested", 1.5e6, None),
        ("/a/Conv + /a/Relu", "untested", 2e6, None),
        ("b", "gone", -1e6, None),
        ("c", "new", 0.5e6, None),
    ]
    assert "no change can be told from noise" in found.warnings[0]

    runs = write_runs(tmp_path / "t.json", [{"Conv": 400, "Relu": 100}] * 3)
    for other, convolution_ns in ((runs, 400_000), (AVERAGE, 633_000)):
        found = analysis.compare(other, after)
        kinds = {c.name: (c.before_ns, c.after_ns) for c in found.models[0].kinds_of_work}
        assert kinds["convolution"] == (convolution_ns, 3e6)
        assert "(in no job)" not in kinds
        assert "guessed from their names" in analysis.render(found)


@pytest.mark.once
def test_what_the_installed_benchmark_app_writes(tmp_path):
    need_module("openvino", "OpenVINO")
    node = need_onnx().helper.make_node("MatMul", ["x", "w"], ["y"], "product")
    square = ("FLOAT", [256, 256])
    model = save_model(tmp_path / "m.onnx", [node], {"x": square, "w": square}, {"y": square})
    report = ("-report_type", "average_counters", "-report_folder", tmp_path)
    options = ("-m", model, "-niter", 4, "-infer_precision", "f32")
    run(Path(sys.executable).with_name("benchmark_app"), *options, *report)
    path = tmp_path / AVERAGE.name
    (found,) = json.loads(cli("report", path, "--format", "json").stdout)["models"]
    total_ms = float(re.search(r"Total;;;;([\d.]+)", path.read_text())[1])
    assert found["totals"]["mean_ns"] == pytest.approx(total_ms * 1e6, abs=5000)
    assert "MatMul" in [row["name"] for row in found["totals"]["operation_types"]]
