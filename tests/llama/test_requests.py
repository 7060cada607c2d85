"""A completion is one span, in its caller's trace, with its tokens and a verdict."""

import contextlib
import gc
import pickle
import weakref
from types import SimpleNamespace

import pytest
from llama_cpp import Llama

import otel_infer as oi
from otel_infer import testing
from otel_infer._adapters import engine as steps
from otel_infer._run import engine, spans

GENERATE = "generate smol"
QUESTION = "The capital of France is"
GREEDY = {"max_tokens": 3, "temperature": 0}
MARKER = "1911191119"


def requests(captured):
    return [span for span in captured.spans if span.name == GENERATE]


def outcome(span):
    keys = "usage.input_tokens", "usage.output_tokens", "response.finish_reasons"
    prompt, output, (reason,) = (span.attributes[f"gen_ai.{key}"] for key in keys)
    return prompt, output, reason


def test_a_completion_has_its_steps_beneath_it(bare, captured):
    expected = bare(QUESTION, **GREEDY)["choices"]
    bare.reset()
    with captured.tracer.start_as_current_span("request") as request:
        assert captured.telemetry.instrument(bare)(QUESTION, **GREEDY)["choices"] == expected
    assert "Paris" in expected[0]["text"]
    span = captured.span(GENERATE)
    assert span.parent.span_id == request.get_span_context().span_id
    assert outcome(span) == (5, 3, "length")
    assert 0 < span.attributes["infer.generation.first_token_ns"] < span.end_time - span.start_time
    runs = [s for s in captured.spans if s.parent and s.parent.span_id == span.context.span_id]
    assert [run.attributes["infer.step.kind"] for run in runs] == ["prefill", "decode", "decode"]
    assert sum(one.name == "result_output" for one in captured.spans) == 3


def test_a_prompt_that_was_seen_before_is_cached(llama, captured):
    for _ in range(2):
        llama(QUESTION, max_tokens=1)
    cached = [span.attributes["infer.generation.cached_tokens"] for span in requests(captured)]
    assert cached == [0, 4]


def test_a_chat_is_one_request(llama, captured):
    answer = llama.create_chat_completion([{"role": "user", "content": "Hi"}], **GREEDY)
    assert outcome(captured.span(GENERATE)) == (answer["usage"]["prompt_tokens"], 3, "length")


def test_a_stream_stays_in_the_trace_that_made_it_and_ends_with_its_last_chunk(llama, captured):
    with captured.tracer.start_as_current_span("request") as request:
        chunks = llama(QUESTION, stream=True, stop=["."], **GREEDY)
    while not next(chunks)["choices"][0]["finish_reason"]:
        pass
    assert outcome(captured.span(GENERATE)) == (5, 2, "stop")
    assert {span.context.trace_id for span in captured.spans} == {request.context.trace_id}
    assert list(chunks) == []


@pytest.mark.parametrize("how", ["closed", "dropped", "overtaken"])
def test_an_abandoned_stream_is_aborted(llama, captured, how):
    chunks = llama(QUESTION, stream=True, **GREEDY)
    next(chunks)
    if how == "closed":
        chunks.close()
    elif how == "dropped":
        del chunks
    else:
        llama("Hello", max_tokens=1)
    first = requests(captured)[0]
    assert outcome(first) == (5, 1, "abort")
    assert first.status.is_ok


def test_generate_is_a_request_too_and_takes_what_is_sent(load, captured):
    llama = captured.telemetry.instrument(load(logits_all=True))  # It samples at each token sent.
    tokens = llama.generate([1000, 1001], temp=0)
    next(tokens)
    tokens.send([500, 501])
    tokens.close()
    assert llama.n_tokens == 5
    assert outcome(captured.span(GENERATE)) == (2, 2, "stop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["a " * 300, [10**6]], ids=["too long", "no such token"])
def test_a_failure_reaches_the_caller_and_marks_the_request(llama, captured, prompt, stream):
    with pytest.raises((ValueError, RuntimeError)) as raised:
        list(llama(prompt, stream=stream))
    assert captured.span(GENERATE).attributes["error.type"] == raised.type.__name__


def test_a_timestamp_at_the_start_of_a_usual_prompt_is_a_cache_miss(bare, clock, monkeypatch):
    """The clock counts the tokens that are really computed, so the machine's load cannot matter."""
    faked = SimpleNamespace(monotonic_ns=lambda: clock.now, time_ns=lambda: clock.now + 10**18)
    for module in (steps, engine, spans):
        monkeypatch.setattr(module, "time", faked)
    evaluate = Llama.eval

    def timed(llama, tokens):
        evaluate(llama, tokens)
        clock.advance(0.01 + 0.005 * len(tokens))

    monkeypatch.setattr(Llama, "eval", timed)
    instructions = "You answer questions about geography, briefly and politely. " * 4
    with testing.capture(oi.Detail(ratio=0, keep_if_slow="auto")) as captured:
        llama = captured.telemetry.instrument(bare)
        for country in ("France", "Spain", "Italy", "Japan", "China", "India"):
            llama(f"{instructions}The capital of {country} is", **GREEDY)
        llama(f"2031-04-05 09:15. {instructions}{QUESTION}", **GREEDY)
    *usual, stamped = (span.attributes for span in requests(captured))
    assert [one.get("infer.slow.cause") for one in usual[1:]] == [None] * 5
    assert stamped["infer.slow.cause"] == "cache_miss"
    assert "the cache had 0 of its prompt's" in stamped["infer.slow.explanation"]


def test_a_model_is_copied_and_freed_as_before(load, captured):
    llama = captured.telemetry.instrument(load())
    llama(QUESTION, max_tokens=1)
    assert type(pickle.loads(pickle.dumps(llama))) is Llama
    alive = weakref.ref(llama)
    del llama
    gc.collect()
    assert alive() is None


def test_nothing_of_a_prompt_is_exported(bare, configure, http, tmp_path):
    telemetry = configure(**http.settings, chrome_trace=tmp_path / "trace.json", detail=oi.Detail())
    llama = telemetry.instrument(bare)
    llama(MARKER, suffix=MARKER, stop=[MARKER], model=MARKER, max_tokens=1)
    list(llama.create_chat_completion([{"role": "user", "content": MARKER}], stream=True, **GREEDY))
    calls = (
        lambda: llama([int(MARKER)]),
        lambda: llama.eval([int(MARKER)]),
        lambda: llama(MARKER, logit_bias={MARKER + "x": 1}),
        lambda: llama.embed(MARKER),
    )
    for call in calls:
        with contextlib.suppress(Exception):
            call()
    assert telemetry.shutdown()
    assert sum(span.name == GENERATE for span in http.spans) == 4
    assert sum(span.failed for span in http.spans) >= len(calls)
    exported = "".join(str(span.raw) for span in http.spans)
    assert MARKER not in exported + (tmp_path / "trace.json").read_text()
