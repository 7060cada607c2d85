"""Where a request's time went, and a report's generations."""

import json
import re

import pytest

import otel_infer as oi
from otel_infer import analysis
from otel_infer._model.ids import job_span_id
from otel_infer._tools.importers.files import ProfileFile
from support.request_traces import MS, Spans, parts, verdict
from support.verdicts import write_records


@pytest.fixture
def spans():
    return Spans()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "spans.json"


@pytest.mark.parametrize("as_chrome", [False, True])
def test_a_generation_is_split_by_its_own_figures_though_steps_were_dropped(spans, path, as_chrome):
    spans.generation(tokens=51, kept=3, attributes=verdict("output_length", 900))
    spans.write(path)
    if as_chrome:
        path = write_records(path.with_name("chrome.json"), ProfileFile(path).records())
    found = analysis.explain(path)
    assert parts(found) == [
        ("before the model", 40),
        ("prefill", 100),
        ("decode", 1000),
        ("after the model", 5),
    ]
    details = [part.detail for part in found.request.parts]
    assert details == ["SELECT 30.0 ms", "8 tokens", "50 tokens, 20.0 ms each", ""]
    assert [(job.name, job.self_ns) for job in found.request.jobs[:1]] == [("head", 40 * MS)]
    assert found.warnings == []
    lines = analysis.render(found).splitlines()
    assert lines[0].startswith("GET /chat: a request of 1.15 s")
    assert lines[3:6] == [
        "Slow part: decode, 1.00 s or 87% of the request.",
        "First token: after 140 ms.",
        "Verdict on generate m: output_length. It was output_length.",
    ]
    assert len(lines) < 30
    assert json.loads(analysis.render(found, "json"))["request"]["slow_part"] == "decode"


def test_the_slow_part_is_the_one_that_grew_and_not_the_largest(spans, path):
    for _ in range(3):
        spans.generation(tokens=30)
    spans.generation(prompt=500, prefill=400, tokens=30)
    found = analysis.explain(spans.write(path))
    assert (found.request.slow_part, found.request.typical_requests) == ("prefill", 3)
    assert found.run.input_shapes == "input_ids[1,500]"
    text = analysis.render(found)
    assert "prefill, 400 ms or 39% of the request, against a typical 100 ms." in text
    assert "\nattention " in text


def test_a_span_id_picks_a_call_or_a_run(spans, path):
    spans.generation()
    call, step = spans.all[2], spans.all[5]
    found = analysis.explain(spans.write(path), span_id=call["spanId"])
    assert parts(found) == [("prefill", 100), ("decode", 60)]
    found = analysis.explain(path, span_id=step["spanId"])
    assert (found.run.span_id, found.request.span.model) == (step["spanId"], "GET /chat")
    assert "Jobs against the baseline" in analysis.render(found)


@pytest.mark.parametrize("has_span", [True, False])
def test_time_before_an_encodes_first_run_is_tokenising(spans, path, has_span):
    call = spans.add(None, "encode m", 0, 380, verdict("processing", 290))
    if has_span:
        spans.add(call, "preprocess m", 0, 300)
    spans.run(call, 300, 375, {"infer.input.shapes": "input_ids[1,9]"})
    found = analysis.explain(spans.write(path))
    assert parts(found) == [("tokenising", 300), ("in the model", 75), ("rest of the call", 5)]
    assert (found.request.slow_part, found.request.slow_part_rule) == ("tokenising", "verdict")
    report = analysis.analyze(path)
    assert report.warnings == []
    assert re.search(r"\nprocessing +1 +290 ms +380 ms +0+1\n", analysis.render(report))
    assert "\nm,slow_call," in analysis.render(report, "csv")


def test_an_applications_span_is_not_taken_for_a_stage(spans, path):
    request = spans.add(None, "generate report", 0, 100)
    spans.add(request, "preprocess image", 0, 40)
    spans.run(request, 40, 50)
    spans.add(request, "encode json", 50, 70)
    spans.run(request, 70, 90)
    spans.add(None, "GET /health", 0, 500)
    found = analysis.explain(spans.write(path))
    assert [(part.name, part.detail) for part in found.request.parts] == [
        ("before the model", "preprocess image 40.0 ms"),
        ("in the model", "2 runs"),
        ("between calls", "encode json 20.0 ms"),
        ("after the model", ""),
    ]
    assert found.warnings[0].endswith("such as 'GET /health': 1")


def test_a_batched_request_is_followed_into_its_batch(spans, path):
    request = spans.add(None, "POST /rank", 0, 460)
    waited = {"infer.batch.size": 4, "infer.queue.duration_ns": 400 * MS}
    batched = spans.add(request, "batched m", 10, 455, waited | verdict("queue", 390))
    batch = spans.add(None, "batch m", 410, 455, {"infer.batch.size": 4}, link=request)
    run = spans.run(batch, 415, 455)
    batched["links"] = [{key: run[key] for key in ("traceId", "spanId")}]
    found = analysis.explain(spans.write(path))
    assert parts(found)[1:4] == [("in the queue", 400), ("in the batch", 5), ("in the model", 40)]
    assert found.request.picked == "It is the only request in the files."
    assert (found.request.slow_part, found.run.span_id) == ("in the queue", run["spanId"])

    alone = analysis.explain(spans.write(path, without=spans.all[2:]))
    assert parts(alone)[1:3] == [("in the queue", 400), ("in the batch", 45)]
    assert alone.request.notes == ["The trace of its batch is not in the files."]


@pytest.mark.parametrize("spell", [int, float, str])
def test_an_engines_request_has_only_attributes(spans, path, spell):
    for queue, said in ((5000, {}), (10, {}), (700, verdict("queue", 690))):
        figures = {
            "gen_ai.usage.input_tokens": 64,
            "gen_ai.usage.output_tokens": 11,
            "infer.queue.duration_ns": queue * MS,
            "infer.generation.first_token_ns": (queue + 50) * MS,
        }
        figures = {key: spell(value) for key, value in figures.items()}
        spans.add(None, "generate llm", 0, queue + 250, figures | said)
    found = analysis.explain(spans.write(path), warmup=1)
    assert parts(found) == [("in the queue", 700), ("prefill", 50), ("decode", 200)]
    assert (found.run.cause, found.request.has_run, found.warnings) == ("queue", False, [])
    assert "Verdict on generate llm: queue" in analysis.render(found, "markdown")

    report = analysis.analyze(path, warmup=1)
    (model,) = report.models
    means = {row.name: row.mean_ns / MS for row in model.generations.latencies}
    assert means == {"generation": 605, "queue": 355, "first token": 405, "later token": 20}
    for format in ("table", "json", "markdown", "csv"):
        assert "first token" in analysis.render(report, format)
    assert "llm" in analysis.render(report, "html")
    with pytest.raises(oi.ProfileError, match="no run is left after 3 warm-ups"):
        analysis.explain(path, warmup=3)


@pytest.mark.parametrize("wrong", [-1, 10**15, "soon", "inf"])
def test_figures_that_cannot_be_true_leave_the_parts_adding_up(spans, path, wrong):
    keys = "infer.queue.duration_ns", "infer.generation.first_token_ns"
    spans.generation(attributes=dict.fromkeys(keys, wrong))
    found = analysis.explain(spans.write(path))
    assert sum(time for _, time in parts(found)) == 205
    assert dict(parts(found))["prefill"] == 100


def test_a_request_that_holds_a_first_run_gives_way_to_one_judged_slow(spans, path):
    spans.generation(prefill=3000, attributes=verdict("first_run"))
    slow = spans.generation(tokens=9, attributes=verdict("output_length", 100))
    assert analysis.explain(spans.write(path)).run.trace_id == slow["traceId"]
    assert "only request" in analysis.explain(path, warmup=1).request.picked


def test_runs_at_once_and_runs_within_jobs_count_once(spans, path):
    request = spans.add(None, "GET /", 0, 100)
    outer = spans.run(request, 0, 60, job=None)
    job = {**outer, "spanId": f"{job_span_id(int(outer['spanId'], 16), 3):016x}"}
    spans.run(job, 10, 20, job=None, model="inner")
    spans.run(request, 40, 100)
    found = analysis.explain(spans.write(path))
    assert parts(found) == [("in the model", 100)]
    assert found.request.picked == "It is the only request in the files."
    assert found.request.notes == ["Some runs overlapped. Their common time counts once."]


def test_each_of_several_models_is_a_part(spans, path):
    request = spans.add(None, "GET /", 0, 100)
    spans.run(request, 0, 30, model="embed")
    spans.run(request, 30, 100, model="rank")
    assert parts(analysis.explain(spans.write(path))) == [("infer embed", 30), ("infer rank", 70)]


def test_a_run_tells_when_a_request_that_is_not_in_the_file_began(spans, path):
    request = spans.add(None, "GET /", 0, 100)
    spans.run(request, 70, 90, {"infer.run.request_age_ns": 70 * MS} | verdict("gc", 9))
    found = analysis.explain(spans.write(path, without=[request]))
    assert parts(found) == [("before the model", 70), ("in the model", 20)]
    assert "Cause: gc" in analysis.render(found)


def test_spans_that_are_their_own_ancestors_hide_no_run(spans, path):
    request = spans.add(None, "GET /", 0, 100)
    run = spans.run(request, 70, 90)
    request["parentSpanId"] = run["spanId"]
    assert analysis.explain(spans.write(path)).run.span_id == run["spanId"]


def test_names_stay_text_in_markdown(spans, path):
    request = spans.add(None, "GET <b>", 0, 100)
    spans.add(request, "<i>", 0, 60)
    spans.run(request, 70, 90, model="<u>")
    spans.run(request, 90, 95)
    text = analysis.render(analysis.explain(spans.write(path)), "markdown")
    assert text.count("<") == text.count("\\<") > 3


def test_a_report_keeps_prefill_apart_from_decode(spans, path):
    spans.generation(prompt=1, tokens=5, kept=3)
    spans.generation(prompt=1, prefill=200)
    report = analysis.analyze(spans.write(path))
    assert re.search(r"\ntime to first token +2 +150 ms", analysis.render(report))
    assert "\nm,step_operation_type,decode," in analysis.render(report, "csv")
    (model,) = report.models
    found = model.generations
    steps = [(row.name, row.count, row.mean_ns / MS) for row in found.steps]
    assert steps == [("prefill", 2, 150), ("decode", 5, 20)]
    assert {row.name: row.mean_ns / MS for row in found.latencies}["first token"] == 150
    shares = {(row.step, row.operation_type): row.share for row in found.operation_types}
    assert shares == {("prefill", "Attention"): 1, ("decode", "Head"): 1}
    assert (found.input_tokens, found.output_tokens, found.steps_left_out) == (2, 9, 2)
    shapes = [row.name for row in model.input_shapes]
    assert shapes == ["decode: input_ids[1,1]", "prefill: input_ids[1,1]"]


def outliers(path):
    return analysis.analyze(path).models[0].timeline.outliers


def test_decodes_after_a_long_prompt_are_ordinary(spans, path):
    for _ in range(10):
        spans.generation()
    spans.generation(prompt=900, prefill=1000, step=45)
    spans.generation(prompt=900, prefill=1400, step=45)
    assert outliers(spans.write(path)) == []
    spans.generation(tokens=2, step=45)
    assert len(outliers(spans.write(path))) == 1


def test_a_long_input_is_ordinary_where_only_jobs_have_shapes(spans, path):
    for length in [8] * 12 + [512]:
        run = spans.run(None, 0, length, job=None)
        shapes = {"infer.operation.type": "Gather", "infer.input.shapes": f"int64[1,{length}]"}
        spans.add(run, "embed", 0, length, shapes)
    assert outliers(spans.write(path)) == []


def test_arrays_that_a_backend_wrote_as_text_are_read(spans, path):
    run = spans.run(None, 0, 9, job=None)
    fused = {
        "infer.operation.type": "Conv+Relu",
        "infer.operation.types": '["Conv","Relu"]',
        "infer.operation.sizes": "[4096,64]",
    }
    spans.add(run, "fused", 0, 9, fused)
    (record,) = ProfileFile(spans.write(path)).records()
    operations = [(op.type, op.size) for op in record.jobs[0].operations]
    assert operations == [("Conv", 4096), ("Relu", 64)]
