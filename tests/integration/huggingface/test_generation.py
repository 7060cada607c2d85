"""One call of `generate` is one span, with its steps beneath it."""

import copy
import gc
import inspect
import itertools
import pickle
import threading
import tracemalloc
import types
import weakref

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import otel_infer as oi
from otel_infer import testing
from otel_infer._adapters import calls, open_run
from otel_infer._model import symptoms
from otel_infer._model.shapes import InputShapes, input_shapes
from otel_infer._run.generation import Generation
from otel_infer._runtimes.huggingface import adapter
from otel_infer._verdict import baseline
from support.generations import check_generation, steps_of, tiny_gpt2
from support.native_calls import our_calls_in, warm
from support.needs import need_module
from support.pretrained import GPT2, T5, WHISPER, downloaded, pretrained
from support.spans import named, tree

try:
    import torch
    import transformers
except ImportError:
    torch = transformers = None

PROMPT = [464, 3290, 318, 257]
GREEDY = {"do_sample": False, "min_new_tokens": 5, "max_new_tokens": 5, "pad_token_id": 0}
DECODING = ["prefill"] + ["decode"] * 4


@pytest.fixture(autouse=True)
def _transformers():
    need_module("transformers", "transformers")


@pytest.fixture(scope="module")
def shared_gpt2():
    return pretrained("AutoModelForCausalLM", GPT2)


@pytest.fixture
def gpt2(shared_gpt2, captured):
    yield shared_gpt2
    captured.telemetry.uninstrument(shared_gpt2)


@pytest.fixture
def tiny():
    return tiny_gpt2()


def ids(sequences=1):
    return torch.tensor([PROMPT] * sequences)


def generate(model, **settings):
    return model.generate(torch.tensor([[1, 2, 3, 4]]), **GREEDY | settings)


@pytest.mark.parametrize(
    ("sequences", "settings", "outputs"),
    [
        (1, {}, 5),
        (3, {}, 15),
        (1, {"num_beams": 3}, 5),
        (1, {"num_beams": 3, "num_return_sequences": 2}, 10),
        (1, {"use_cache": False}, 5),
    ],
    ids=["greedy", "batch", "beams", "two beams returned", "no cache"],
)
def test_distilgpt2(captured, gpt2, sequences, settings, outputs):
    settings = GREEDY | settings | {"return_dict_in_generate": True, "output_logits": True}
    expected = gpt2.generate(ids(sequences), **settings)
    captured.telemetry.instrument(gpt2, depth=1)
    with captured.tracer.start_as_current_span("request"):
        output = gpt2.generate(ids(sequences), **settings)
    assert torch.equal(output.sequences, expected.sequences)
    assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))
    step = "\n    infer GPT2LMHeadModel\n      transformer\n      lm_head"
    assert captured.tree() == f"request\n  generate {GPT2}" + step * 5
    found = check_generation(captured, GPT2, DECODING, 4 * sequences, outputs)
    assert found.get("infer.generation.counts_padding", False) == (outputs > 5)


def test_t5_needs_no_second_instrument_for_its_encoder(captured):
    t5 = pretrained("AutoModelForSeq2SeqLM", T5)
    expected = t5.generate(ids(), **GREEDY)
    for _ in range(2):
        captured.telemetry.instrument(t5, name="t5")
    assert torch.equal(t5.generate(ids(), **GREEDY), expected)
    check_generation(captured, "t5", ["encode", *DECODING], 4, 5)
    assert captured.tree().startswith("generate t5\n  infer t5/encoder\n    embed_tokens")
    captured.clear()
    t5(input_ids=ids(), decoder_input_ids=ids())
    assert captured.tree().startswith("infer t5\n  encoder\n")
    captured.clear()
    captured.telemetry.uninstrument(t5).generate(ids(), **GREEDY)
    assert captured.spans == []


@pytest.mark.parametrize("prompt", [[644, 4598], [0, 644]], ids=["no start token", "start token"])
def test_a_decoders_own_prompt_is_no_output(captured, prompt):
    t5 = captured.telemetry.instrument(pretrained("AutoModelForSeq2SeqLM", T5), depth=0)
    t5.generate(ids(), decoder_input_ids=torch.tensor([prompt]), **GREEDY)
    check_generation(captured, T5, ["encode", *DECODING], 4, 5)


def test_an_encoder_that_is_instrumented_by_hand_keeps_its_name(captured):
    t5 = pretrained("AutoModelForSeq2SeqLM", T5)
    captured.telemetry.instrument(t5.get_encoder(), name="mine", depth=0)
    captured.telemetry.instrument(t5, depth=0).generate(ids(), **GREEDY)
    assert captured.span("infer mine").attributes["infer.step.kind"] == "encode"


@pytest.mark.parametrize("language", ["en", None])
def test_whisper(captured, language):
    whisper = pretrained("WhisperForConditionalGeneration", WHISPER)
    sound = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
    settings = {"min_new_tokens": 5, "max_new_tokens": 5, "language": language}
    expected = whisper.generate(sound, **settings)
    captured.telemetry.instrument(whisper, depth=0)
    assert torch.equal(whisper.generate(sound, **settings), expected)
    encodes = 1 if language else 2  # It listens once more, to tell the language.
    check_generation(captured, WHISPER, ["encode"] * encodes + DECODING, None, 5)


def test_a_streamers_thread_stays_in_the_requests_trace(captured, gpt2):
    tokenizer = downloaded(transformers.AutoTokenizer.from_pretrained, GPT2)
    expected = tokenizer.decode(gpt2.generate(ids(), **GREEDY)[0])
    captured.telemetry.instrument(gpt2, name="m", depth=0)
    with captured.tracer.start_as_current_span("request"):
        streamer = transformers.TextIteratorStreamer(tokenizer, timeout=60)
        settings = GREEDY | {"inputs": ids(), "streamer": streamer}
        (thread := threading.Thread(target=gpt2.generate, kwargs=settings)).start()
        assert "".join(streamer) == expected
    thread.join()
    assert captured.tree() == "request\n  generate m" + "\n    infer m" * 5
    assert not any("dog" in str(dict(span.attributes)) for span in captured.spans)


def test_a_streamer_is_known_by_its_identity_alone(captured, tiny):
    class Keyed(transformers.TextStreamer):
        def __init__(self, key):
            super().__init__(None)
            self.key = key

        def __hash__(self):
            return hash(self.key)

        def __eq__(self, other):
            return self.key == other.key

        put = end = lambda *_: None

    model, streamers = captured.telemetry.instrument(tiny, name="m"), {}
    for name in ("first", "second"):
        with captured.tracer.start_as_current_span(name):
            streamers[name] = Keyed("the same")
    for streamer in streamers.values():
        generate(model, streamer=streamer)
    parents = [span.parent.span_id for span in captured.spans if span.name == "generate m"]
    assert parents == [captured.span(name).context.span_id for name in streamers]


def test_a_streamer_that_cannot_be_hashed(captured, tiny):
    streamer = types.SimpleNamespace(put=lambda tokens: None, end=lambda: None)
    generate(captured.telemetry.instrument(tiny, name="m"), streamer=streamer)
    check_generation(captured, "m", DECODING, 4, 5)


def test_concurrent_generations_keep_their_own_steps(captured, tiny):
    captured.telemetry.instrument(tiny, name="m", depth=0)
    threads = [threading.Thread(target=generate, args=(tiny,)) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    generation = ["generate m", *(f"  infer m infer.step.index={index}" for index in range(5))]
    assert captured.tree("infer.step.index").splitlines() == generation * 6


def test_a_failure_marks_the_step_and_the_generation(captured, tiny):
    captured.telemetry.instrument(tiny, name="m", depth=0)
    with pytest.raises(IndexError):
        tiny.generate(torch.tensor([[10**6]]), **GREEDY)
    assert captured.tree() == "generate m !IndexError\n  infer m !IndexError"
    assert "infer.generation.first_token_ns" not in captured.span("generate m").attributes


def test_a_copy_is_not_traced_and_a_model_is_not_kept_alive(captured):
    model = captured.telemetry.instrument(tiny_gpt2())
    generate(copy.deepcopy(model))
    assert captured.spans == []
    generate(model)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_model_that_holds_a_patched_method_can_be_copied_and_pickled(captured, tiny):
    expected, signature = generate(tiny), inspect.signature(tiny.generate)
    captured.telemetry.instrument(tiny)
    tiny.stored_generate = tiny.generate  # as a library does before it replaces a method
    for twin in (copy.deepcopy(tiny), pickle.loads(pickle.dumps(tiny))):
        assert torch.equal(generate(twin), expected)
        assert inspect.signature(twin.stored_generate) == signature


def test_zero_code_mode_can_begin_after_a_model_was_instrumented_by_hand(captured, tiny):
    captured.telemetry.instrument(tiny_gpt2(), name="by hand")
    undo = adapter.instrument_all(captured.telemetry._host)
    try:
        generate(tiny)
    finally:
        undo()
    assert captured.tree() == "generate GPT2LMHeadModel"


def test_on_every_route(traced, tiny):
    generate(traced.telemetry.instrument(tiny, name="m", depth=1))
    step = ["  infer m", "    transformer", "    lm_head"]
    assert tree(spans := traced.spans()) == ["generate m", *step * 5]
    assert named(spans, "generate m").attributes["gen_ai.usage.output_tokens"] == 5


def test_the_token_metrics_agree_with_the_span(configure, app, tiny):
    reader = InMemoryMetricReader()
    meters = MeterProvider([reader], shutdown_on_exit=False)
    telemetry = configure(tracer_provider=app.provider, meter_provider=meters)
    generate(telemetry.instrument(tiny, name="m"))
    span = named(app.spans, "generate m")
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    metrics = {metric.name: metric for metric in scope.metrics}
    first_ns = span.attributes["infer.generation.first_token_ns"]
    each_ns = (span.end - span.start - first_ns) / 4
    for name, expected in {
        "time_to_first_token": first_ns,
        "time_per_output_token": each_ns,
    }.items():
        metric = metrics[f"gen_ai.server.{name}"]
        (point,) = metric.data.data_points
        assert metric.unit == "s"
        assert point.count == 1
        assert point.sum == pytest.approx(expected / 1e9)
        assert point.attributes == {
            "gen_ai.operation.name": "text_completion",
            "gen_ai.provider.name": "huggingface.transformers",
            "gen_ai.request.model": "m",
        }
    durations = metrics["infer.run.duration"].data.data_points
    counts = {point.attributes["infer.step.kind"]: point.count for point in durations}
    assert counts == {"prefill": 1, "decode": 4}


def test_a_prefill_is_no_slow_decode_and_only_a_far_slower_step_shows_on_the_whole(
    captured, tiny, clock
):
    seconds = []
    tiny.register_forward_hook(lambda *_: clock.advance(seconds.pop(0)))
    captured.telemetry.instrument(tiny, name="m", depth=0)

    def verdicts(*times):
        seconds[:] = times
        captured.clear()
        generate(tiny)
        found = [span for span in captured.spans if "infer.slow.cause" in span.attributes]
        return {span.attributes.get("infer.step.index", "whole"): span for span in found}

    verdicts(0.5, 0.01, 0.01, 0.01, 0.01)
    assert [verdicts(0.5, 0.01, 0.01, 0.01, 0.01) for _ in range(30)] == [{}] * 30
    slow = verdicts(0.5, 0.01, 0.05, 0.2, 0.01)
    assert set(slow) == {2, 3}
    whole = verdicts(0.5, 0.01, 0.05, 2, 0.01)["whole"].attributes
    assert whole["infer.generation.slow_steps"] == 2
    assert whole["infer.slow.excess_ns"] == pytest.approx(2030e6)
    assert "step 3 (decode) took 2.00 s against" in whole["infer.slow.explanation"]


def test_a_decode_after_a_long_prompt_is_slow_for_its_input(captured, tiny, clock):
    seconds = 0.01
    tiny.register_forward_hook(lambda *_: clock.advance(seconds))
    captured.telemetry.instrument(tiny, name="m", depth=0)
    for _ in range(10):
        generate(tiny)
    captured.clear()
    seconds = 0.1
    tiny.generate(torch.ones(1, 1000, dtype=torch.long), **GREEDY)
    assert steps_of(captured.spans)[2].attributes["infer.slow.cause"] == "input_size"


def time_steps(model, clock, seconds_by_step):
    """Have these steps take so long on the fake clock, and any other 10 ms."""
    clock.advance(3600)  # Jobs keep real time, which must not overtake the runs' on a busy machine.
    steps = itertools.count()
    model.register_forward_hook(lambda *_: clock.advance(seconds_by_step.get(next(steps), 0.01)))


@pytest.mark.parametrize("tokens", [4, 5, 20, 21, 45])
def test_a_decode_that_was_reserved_has_its_own_index_context_and_jobs(
    native, configure, http, tiny, monkeypatch, tokens
):
    telemetry = configure(**http.settings, detail=oi.Detail())
    telemetry.instrument(tiny, name="m", depth=1)
    generate(tiny, min_new_tokens=40, max_new_tokens=40)  # It gives the decodes a baseline.
    assert telemetry.flush()
    http.bodies.clear()
    contexts, assigned, assign = [], [], Generation.assign_role
    tiny.register_forward_hook(lambda *_: contexts.append(open_run()._implicit_shapes))
    monkeypatch.setattr(Generation, "assign_role", lambda *a: assigned.append(a) or assign(*a))
    generate(tiny, min_new_tokens=tokens, max_new_tokens=tokens)
    assert telemetry.flush()
    assert len(assigned) == 4 + (tokens - 4) // 17
    assert contexts[1:] == [(("context", (1, 4 + index)),) for index in range(1, tokens)]
    steps = steps_of(http.spans)
    assert sorted(steps, key=lambda index: steps[index].start) == list(range(tokens))
    assert named(http.spans, "generate m").attributes["infer.generation.steps"] == tokens
    parents = [span.parent_id for span in http.spans]
    assert {parents.count(step.span_id) for step in steps.values()} == {2}


def test_a_reserved_decode_executes_no_python_but_any_other_call_is_checked(
    native, configure, http, tiny, monkeypatch
):
    def generate_with(*processors):
        tokens = torch.tensor([[1, 2, 3, 4]] * 4)
        mask = (tokens > 1).long()
        settings = GREEDY | {"min_new_tokens": 40, "max_new_tokens": 40}
        tiny.generate(tokens, attention_mask=mask, logits_processor=list(processors), **settings)

    def mark_a_step(_, scores):
        symptoms.Symptoms()
        return scores

    def capture_a_graph(_, scores):
        with monkeypatch.context() as patch:
            patch.setattr(torch.compiler, "is_compiling", lambda: True)
            other(torch.ones(1))
        return scores

    monkeypatch.setattr(baseline, "MIN_EXCESS_NS", 10**12)
    telemetry = configure(**http.settings, detail=oi.Detail(ratio=0, keep_if_failed=True))
    telemetry.instrument(tiny, name="m")
    other = telemetry.instrument(torch.nn.Linear(1, 1).eval(), name="other")
    with torch.no_grad():
        other(torch.ones(1))
    warm(telemetry, generate_with)
    made = our_calls_in(lambda: generate_with(mark_a_step))
    # PyTorch 2.5 has no native way to read Dynamo's callback.
    steps = " ".join(made).replace("_callback_by_swapping", "").split("Symptoms.__init__")
    assert [at for at, calls in enumerate(steps[:40]) if calls.strip()] == [0, 1, 2, 3, 20, 37]
    generate_with(capture_a_graph)
    assert telemetry.flush()
    assert [span.name for span in http.spans].count("infer other") == 1


def test_spans_that_a_generation_reserved_are_left_for_the_next(configure, http, app, tiny):
    telemetry = configure(**http.settings, detail=oi.Detail(ratio=0), max_spans_per_trace=100)
    telemetry.instrument(tiny, name="m")
    with app.provider.get_tracer("test").start_as_current_span("request"):
        for _ in range(20):
            generate(tiny, min_new_tokens=4, max_new_tokens=4)
    assert telemetry.flush()
    assert sum(span.name == "infer m" for span in http.spans) == 80


def test_the_jobs_of_the_earliest_steps_fill_the_cap_when_all_are_picked(configure, http, tiny):
    telemetry = configure(**http.settings, detail=oi.Detail(), max_spans_per_trace=200)
    telemetry.instrument(tiny, name="m", depth=1)
    for _ in range(2):
        http.bodies.clear()
        generate(tiny, min_new_tokens=300, max_new_tokens=300)
        telemetry.flush()
    steps, whole = steps_of(http.spans), named(http.spans, "generate m").attributes
    assert len(http.spans) <= 201
    assert whole["infer.children.dropped"] == 300 - len(steps)
    parents = {span.parent_id for span in http.spans}
    assert all(steps[index].span_id in parents for index in range(15))


def roots_of(spans):
    """Return the spans that have no parent. `tree` would also compare real times with fake ones."""
    ids = {span.span_id for span in spans}
    return [span.name for span in spans if span.parent_id not in ids]


@pytest.mark.once
def test_2000_steps_fit_tempos_limit_and_a_late_slow_step_keeps_its_jobs(configure, http, clock):
    model = tiny_gpt2(layers=6)
    time_steps(model, clock, {1990: 2, **dict.fromkeys(range(100, 1900, 20), 0.03)})
    telemetry = configure(**http.settings, detail=oi.Detail())
    generate(telemetry.instrument(model, name="m"), min_new_tokens=2000, max_new_tokens=2000)
    telemetry.flush(60)
    spans = http.spans
    assert sum(map(len, http.bodies)) < 5_000_000
    assert roots_of(spans) == ["generate m"]
    steps, parents = steps_of(spans), {span.parent_id for span in spans}
    assert all(steps[index].span_id in parents for index in (0, 1, 1990))
    assert sum("infer.jobs.dropped" in step.attributes for step in steps.values()) > 1000
    whole = named(spans, "generate m").attributes
    assert whole["infer.generation.slow_steps"] > 80
    assert whole["infer.generation.steps"] == 2000
    assert len(steps) + whole.get("infer.children.dropped", 0) == 2000


def test_past_the_cap_routine_steps_are_counted_and_a_slow_one_still_has_a_span(
    configure, http, clock
):
    time_steps(model := tiny_gpt2(), clock, {290: 2})
    telemetry = configure(**http.settings, max_spans_per_trace=200)
    generate(telemetry.instrument(model, name="m"), min_new_tokens=300, max_new_tokens=300)
    telemetry.flush(60)
    steps, whole = steps_of(http.spans), named(http.spans, "generate m").attributes
    assert roots_of(http.spans) == ["generate m"]
    assert len(http.spans) <= 201
    assert {0, 1, 2, 290} <= set(steps)
    assert whole["infer.children.dropped"] == 300 - len(steps) > 100


def test_steps_that_each_are_a_little_slower_leave_room_for_the_slowest(
    configure, http, tiny, clock
):
    seconds = {step: 0.1 + step / 10**4 for step in range(30, 280, 5)} | {290: 2}
    time_steps(tiny, clock, seconds)
    telemetry = configure(**http.settings, max_spans_per_trace=1000)
    generate(telemetry.instrument(tiny, name="m"), min_new_tokens=300, max_new_tokens=300)
    telemetry.flush(60)
    assert "infer.jobs.dropped" in steps_of(http.spans)[275].attributes
    slowest = steps_of(http.spans)[290]
    assert "infer.jobs.dropped" not in slowest.attributes
    assert slowest.span_id in {span.parent_id for span in http.spans}


@pytest.mark.once
def test_a_generation_holds_nothing_for_each_step(tiny, clock):
    time_steps(tiny, clock, {})  # Or what the baseline holds depends on which steps were slow.
    held, steps = {}, itertools.count()

    def clear_caches():
        for cache in (input_shapes, InputShapes.lengths, calls.cached_shapes):
            cache.cache_clear()

    def note(*_):
        if (step := next(steps)) in (600, 1999):  # The bounded caches are full by then.
            captured.clear()
            captured.telemetry._route.judge.maintain()  # Or it depends on the worker's phase.
            clear_caches()
            gc.collect()
            ours = tracemalloc.Filter(True, f"{oi.__path__[0]}/*")
            traces = tracemalloc.take_snapshot().filter_traces([ours]).traces
            held[step] = len(traces)

    with testing.capture(oi.Detail(ratio=0)) as captured:
        tiny.register_forward_pre_hook(note)
        captured.telemetry.instrument(tiny)
        clear_caches()  # Or steps would reuse the objects of earlier tests, which are not counted.
        tracemalloc.start()
        try:
            generate(tiny, min_new_tokens=2000, max_new_tokens=2000)
        finally:
            tracemalloc.stop()
    assert held[1999] - held[600] < 1400  # One object for each step would be too many.


def test_a_generation_in_a_batch_stands_for_its_steps(captured, tiny):
    with captured.tracer.start_as_current_span("request") as request:
        ticket = captured.telemetry.ticket()
    with captured.telemetry.batch([ticket]):
        generate(captured.telemetry.instrument(tiny, name="m", depth=0))
    generation = captured.span("generate m")
    assert [link.context.span_id for link in generation.links] == [request.context.span_id]
    (link,) = captured.span("batched m").links
    assert link.context.span_id == generation.context.span_id


def test_generate_within_a_modules_call_is_that_runs_jobs(captured, tiny):
    class Writer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = captured.telemetry.instrument(tiny)

        def forward(self):
            return generate(self.inner)

    captured.telemetry.instrument(Writer(), depth=1)()
    assert captured.tree() == "infer Writer" + "\n  inner" * 5


def test_a_peft_model(captured, tiny):
    peft = need_module("peft", "PEFT")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(tiny, config).eval()
    expected = generate(model)
    assert torch.equal(generate(captured.telemetry.instrument(model, name="m")), expected)
    check_generation(captured, "m", DECODING, 4, 5)


def test_a_model_that_was_built_in_memory_has_one_name(captured):
    model = captured.telemetry.instrument(tiny_gpt2())
    model.generate(torch.tensor([[1, 2]]), **GREEDY)
    names = {span.attributes.get("infer.model.name") for span in captured.spans}
    assert names - {None} == {"GPT2LMHeadModel"}
