"""What a report shows first, and what it leaves out."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from otel_infer import analysis
from otel_infer._tools.reports import formats
from otel_infer._tools.reports.blocks import Chart, Listing, Section, Table, count_cell
from support.request_traces import MS, Spans, verdict
from support.traces import write_runs
from support.verdicts import collection, ordinary, slow, slow_head, trace_id, write_verdicts

SVG = '<svg viewBox="0 0 9 9"><circle r="4"/></svg>'
ADVICE = Section(
    "Advice", "Use int8.", [Chart("Roofline", SVG), Listing("Try", [("<b>", ["int8"])])]
)


def test_a_profiles_sections_end_the_text_and_follow_the_flame_graph(tmp_path):
    report = analysis.analyze(write_runs(tmp_path / "t.json", [{"conv": 100}] * 3))
    for format in ("table", "markdown"):
        text = analysis.render(report, format, profile=[ADVICE])
        assert text.rstrip().endswith("int8")
        assert "Roofline" not in text
    page = analysis.render(report, "html", profile=[ADVICE])
    places = [
        page.index(part)
        for part in ("Use int8.", 'class="flame"', SVG, "&lt;b&gt;", "Runs over time<")
    ]
    assert places == sorted(places)


def test_a_sweeps_sections_come_before_its_models_and_are_in_none(tmp_path):
    report = report_of(tmp_path, [ordinary(model="one"), ordinary(model="two")])
    before, _, models = analysis.render(report, "html", profile=[ADVICE]).partition("<article")
    assert "Use int8." in before
    assert "<code>int8</code>" in before
    assert "int8" not in models


def test_a_brief_report_takes_half_a_screen(tmp_path):
    runs = [{f"job{n}": 100 + n for n in range(50)}] * 30
    text = analysis.render(analysis.analyze(write_runs(tmp_path / "t.json", runs)), brief=True)
    assert "job49" in text
    assert text.count("\n") <= 30


def report_of(tmp_path, runs):
    return analysis.analyze(write_verdicts(tmp_path / "t.json", runs))


def test_a_screen_has_the_slowest_run_of_each_cause_and_fits(tmp_path):
    runs = [ordinary(f"ids[1,{n}]", 1 + n / 100) for n in range(1, 90)]
    runs += [collection(30_000), collection(40_000), slow_head(failed=True)]
    runs += [slow(cause, {"norm": 900}) for cause in ("gil", "compile", "cpu_wait", "after_idle")]
    runs[90].attributes["infer.slow.explanation"] = "A long sentence. " * 12
    report = report_of(tmp_path, runs)
    text = analysis.render(report, width=100)
    assert f"gc: 2 runs, 70.0 ms lost; the slowest is in trace {trace_id(90)}\n" in text
    assert "It was job. It failed with KeyError." in text
    assert "Other causes: cpu_wait (1), after_idle (1)" in text
    assert len(text.splitlines()) <= 45
    assert max(map(len, text.splitlines())) <= 100
    assert "By backend" not in text
    assert "By backend" in analysis.render(report, full=True)


def test_layers_share_a_row_but_for_one_that_is_far_slower(tmp_path):
    run = {f"/encoder/layer.{n}/MatMul": 900 if n == 2 else 100 for n in range(6)}
    paused = run | {"/encoder/layer.4/MatMul": 1000}
    text = analysis.render(analysis.analyze(write_runs(tmp_path / "t.json", [run, run, paused])))
    assert re.search(r"\n/encoder/layer\.2/MatMul +900 µs", text)
    assert re.search(r"\n/encoder/layer\.\*/MatMul ×5 +800 µs", text)


def test_shares_of_a_few_detailed_runs_say_so(tmp_path):
    report = report_of(tmp_path, [*[ordinary(detailed=False)] * 5, slow_head()])
    assert "In the 1 run with jobs, the time goes to head (80%)" in analysis.render(report)


def test_many_shapes_become_ranges_that_count_every_run(tmp_path):
    runs = [ordinary(f"flag[1], ids[1,{n}], mask[1,{n}]", n) for n in range(1, 65)]
    text = analysis.render(report_of(tmp_path, [*runs, ordinary("image[3,8]")]), "markdown")
    table = text.partition("Latency by input size")[2].partition("###")[0].replace("\\", "")
    assert [line.split(" | ")[:3] for line in table.strip().splitlines()] == [
        ["| n in ids[1,n]", "runs", "mean"],
        ["| ---", "--:", "--:"],
        ["| 1 to 2", "2", "9.00 ms"],
        ["| 3 to 8", "6", "33.0 ms"],
        ["| 9 to 32", "24", "123 ms"],
        ["| 33 to 64", "32", "291 ms"],
        ["| other shapes", "1", "6.00 ms"],
    ]


def test_ranges_count_the_shapes_that_the_table_of_shapes_pools(tmp_path):
    report = report_of(
        tmp_path, [ordinary(f"ids[1,{n}]", n, detailed=False) for n in range(1, 257)]
    )
    text = analysis.render(report)
    assert re.search(r"\n3 to 8 +6 +33.0 ms .*\n9 to 32 +24 +123 ms ", text)
    assert "other shapes" not in text
    assert "every_shape" not in analysis.render(report, "json")


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.text("a[語\x1b", max_size=40), st.integers(0, 10**9)), min_size=1, max_size=4
    )
)
def test_a_table_looks_the_same_whether_or_not_rich_lays_it_out(rows):
    cells = [[name, count_cell(number), name[:3]] for name, number in rows]
    sections = [Section("m", "", [Table("Jobs", ("job", "runs", "type"), cells)])]
    padded = formats._terminal_text(sections, 90)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "_padded_table", lambda table, width: None)
        assert padded == formats._terminal_text(sections, 90)


def test_a_size_is_the_product_of_the_dimensions_that_vary(tmp_path):
    report = report_of(tmp_path, [ordinary("x[1,3,8]"), ordinary("x[4,3,16]", 5)] * 3)
    sentence = "A run of x[a,3,b] averages 6.00 ms where a×b is 8, and 30.0 ms where it is 64."
    assert sentence in analysis.render(report, brief=True)


@pytest.mark.parametrize(
    "shape", ["[red]\x1b<img src=x>|[{}]", "x[{}" + ",999999999999" * 15 + "]", "x[{},0]", "{}"]
)
def test_odd_shapes_stay_text(tmp_path, shape):
    report = report_of(tmp_path, [ordinary(shape.format(n)) for n in range(9)])
    text, markdown, page = (analysis.render(report, f) for f in ("table", "markdown", "html"))
    assert "\x1b" not in text + markdown + page
    assert "<img" not in page
    tokens = MarkdownIt().enable("table").parse(markdown)
    assert {part.type for token in tokens for part in token.children or ()} == {"text"}


def test_many_models_open_with_an_overview_of_those_that_need_a_look(tmp_path):
    runs = [ordinary(scale=2 + n, model=f"m{n}") for n in range(60)]
    troubled = ordinary(model="small")
    troubled.attributes["infer.findings"] = ["padding"]
    report = report_of(tmp_path, [*runs, troubled])
    text = analysis.render(report, width=100)
    assert re.match(r"61 models\n\nOverview\n.*\n─+\nsmall .* padding\nm59 ", text)
    assert len(text.splitlines()) <= 45
    assert "\nm0: 1 run" in analysis.render(report, full=True)


def test_the_sizes_of_prefill_are_apart_from_decode(tmp_path):
    spans = Spans()
    for prompt in (8, 64) * 3:
        spans.generation(prompt, prefill=5 * prompt)
    for length in range(20):  # With a mask, each decode step has a shape of its own.
        step = {"infer.step.kind": "decode", "infer.input.shapes": f"ids[1,1], mask[1,{length}]"}
        spans.run(None, 0, 20, step)
    page = analysis.render(analysis.analyze(spans.write(tmp_path / "t.json")), "html")
    assert "input_ids[1,n] (prefill) averages 40.0 ms where n is 8, and 320 ms where" in page
    assert page.count('r="2.5"') == 6


def test_a_generation_leads_with_its_tokens_and_its_slow_calls(tmp_path):
    spans = Spans()
    spans.generation(attributes=verdict("queue_wait", 50))
    report = analysis.analyze(spans.write(tmp_path / "t.json"))
    for format in ("table", "html"):
        text = analysis.render(report, format, brief=True)
        assert "the first token takes 100 ms, and each later one 20.0 ms." in text
        assert "1 whole call was judged slow, and lost time to queue_wait (50.0 ms)." in text
    assert text.index("time to first token") < text.index("Where the time goes")


def test_an_engines_model_is_summed_up_and_ranked_by_its_generations(tmp_path):
    spans = Spans()
    spans.run(None, 0, 10, model="embedder")
    for _ in range(3):
        spans.add(None, "generate llm", 0, 900, {"infer.generation.first_token_ns": 70 * MS})
    text = analysis.render(analysis.analyze(spans.write(tmp_path / "t.json")))
    assert re.search(r" generations  first token p50 .*\n─+\nllm +3 +70.0 ms\nembedder ", text)
    assert "\nllm: 3 generations, mean 900 ms, p50 900 ms," in text
    spans.run(None, 0, 500, model="llm")  # Of an engine's steps, only a slow one has a span.
    text = analysis.render(analysis.analyze(spans.write(tmp_path / "t.json")))
    assert "\nllm: 3 generations; 1 run, mean 500 ms," in text
