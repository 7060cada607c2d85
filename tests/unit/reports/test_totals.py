"""Reports and comparisons of per-layer totals."""

import csv
import io
import re

from otel_infer import analysis
from support.profiles import OPENVINO_AVERAGE, write_trtexec
from support.traces import write_runs


def test_totals_are_shown_without_runs_percentiles_or_a_timeline(tmp_path):
    path = write_trtexec(tmp_path / "engine.json", [("relu", 50, 0.25), ("<b>conv + a", 150, 0.75)])
    report = analysis.analyze(path)
    (model,) = report.models
    assert model.name == "engine"
    assert model.runs is None
    assert model.jobs == []
    assert model.timeline is None
    top = model.totals.layers[0]
    assert top.mean_ns == 75e4
    assert top.total_ns == 15e7
    assert top.median_ns == 75e4
    assert top.share == 0.75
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


def test_totals_are_not_pooled_with_each_other_or_with_runs(tmp_path):
    files = [write_trtexec(tmp_path / f"{n}.json", [("a", 200 * n, n)]) for n in (1, 2)]
    models = analysis.analyze(*files, write_runs(tmp_path / "t.json", [{"a": 1}]), model="m").models
    assert [(m.name, m.totals and m.totals.mean_ns) for m in models] == [
        ("m", None),
        (f"m ({files[0]})", 1e6),
        (f"m ({files[1]})", 2e6),
    ]


def test_a_diff_of_totals_gives_differences_and_no_significance(tmp_path):
    before = write_trtexec(tmp_path / "a.json", [("/a/Conv + /a/Relu", 200, 1), ("b", 200, 1)])
    after = write_trtexec(tmp_path / "b.json", [("/a/Conv + /a/Relu", 600, 3), ("c", 100, 0.5)])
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
    for other, convolution_ns in ((runs, 400_000), (OPENVINO_AVERAGE, 633_000)):
        found = analysis.compare(other, after)
        kinds = {c.name: (c.before_ns, c.after_ns) for c in found.models[0].kinds_of_work}
        assert kinds["convolution"] == (convolution_ns, 3e6)
        assert "(in no job)" not in kinds
        assert "guessed from their names" in analysis.render(found)
