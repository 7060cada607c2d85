"""What a report shows first, and what it leaves out."""

from otel_infer import analysis
from otel_infer._tools.reports.blocks import Chart, Listing, Section
from support.traces import write_runs

SVG = '<svg viewBox="0 0 9 9"><circle r="4"/></svg>'
ADVICE = Section("Advice", "", [Chart("Roofline", SVG), Listing("Try", [("<b>", ["int8"])])])


def test_a_profiles_sections_end_the_text_and_follow_the_flame_graph(tmp_path):
    report = analysis.analyze(write_runs(tmp_path / "t.json", [{"conv": 100}] * 3))
    for format in ("table", "markdown"):
        text = analysis.render(report, format, profile=[ADVICE])
        assert text.rstrip().endswith("int8")
        assert "Roofline" not in text
    page = analysis.render(report, "html", profile=[ADVICE])
    places = [page.index(part) for part in ('class="flame"', SVG, "&lt;b&gt;", "Runs over time<")]
    assert places == sorted(places)


def test_a_brief_report_takes_half_a_screen(tmp_path):
    runs = [{f"job{n}": 100 + n for n in range(50)}] * 30
    text = analysis.render(analysis.analyze(write_runs(tmp_path / "t.json", runs)), brief=True)
    assert "job49" in text
    assert text.count("\n") <= 30
