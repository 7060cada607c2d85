"""An engine's requests and steps, on a clock that the tests move."""

from types import SimpleNamespace

import pytest
from opentelemetry import context as context_api

import otel_infer as oi
from otel_infer import testing
from otel_infer._adapters import Generation, TracedModel
from otel_infer._adapters import engine as steps
from otel_infer._run import engine as requests
from otel_infer._run import spans
from otel_infer._util.otel_compat import SUPPRESS_KEY
from otel_infer._verdict.sampler import ProcessSampler
from support.engines import MS, Engine

CAUSE, EXPLANATION = "infer.slow.cause", "infer.slow.explanation"


@pytest.fixture
def start(clock, monkeypatch):
    """Return what starts an engine. Only its slow and failed steps are detailed."""
    faked = SimpleNamespace(monotonic_ns=lambda: clock.now, time_ns=lambda: clock.now + 10**18)
    for module in (steps, requests, spans):
        monkeypatch.setattr(module, "time", faked)
    monkeypatch.setattr(ProcessSampler, "cores", lambda self: 2)
    detail = oi.Detail(ratio=0, keep_if_slow="auto", keep_if_failed=True)
    with testing.capture(detail=detail) as captured:
        yield lambda **options: Engine(captured, clock, **options)


@pytest.fixture
def engine(start):
    made = start()
    made.serve(40)
    return made


def steps_of(engine):
    return [span for span in engine.captured.spans if span.name == "infer m"]


def test_a_request_that_is_open_at_shutdown_gets_an_unfinished_span(http):
    with oi.configure(**http.settings) as telemetry:
        engine = steps.TracedEngine(TracedModel(telemetry._host, "m", "toy"), "toy")
        engine.add_request("a", 4)
        with engine.step({"a": 4}, 0, admitted={"a": (0, 4)}):
            pass
    engine.end_request("a", 1, "stop")
    (request,) = [span.attributes for span in http.spans if span.name == "generate m"]
    assert request["infer.time.unfinished"]
    assert "gen_ai.usage.output_tokens" not in request


def test_a_request_has_one_span_in_its_own_trace_with_its_totals(start):
    engine = start(noise=0, budget=100)
    id = engine.add(prompt=250, output=3, cached=50, arrived_ns=engine.clock.now - 7 * MS)
    engine.drain()
    span = engine.spans()[id]
    assert span.parent.span_id == 1
    assert {key: value for key, value in span.attributes.items() if "slow" not in key} == {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.provider.name": "toy",
        "gen_ai.request.model": "m",
        "gen_ai.response.finish_reasons": ("length",),
        "gen_ai.usage.input_tokens": 250,
        "gen_ai.usage.output_tokens": 3,
        "infer.runtime.name": "toy",
        "infer.model.version": "1",
        "infer.queue.duration_ns": 7 * MS,
        "infer.generation.cached_tokens": 50,
        "infer.generation.preemptions": 0,
        "infer.generation.first_token_ns": 67_100_000,  # the wait, and two steps of 100 tokens
    }
    assert span.attributes[CAUSE] == "first_run"


@pytest.mark.once
@pytest.mark.parametrize("per_second", [2, 8, 16])
def test_healthy_traffic_has_few_verdicts_and_few_spans(start, per_second):
    engine = start()
    engine.serve(400, per_second)
    assert len(engine.spans()) == 400
    assert sum(CAUSE in span.attributes for span in engine.spans().values()) < 8
    assert len(steps_of(engine)) < engine.steps / 100
    assert engine.captured.telemetry.findings() == []


def test_a_request_that_waited_for_a_slot_says_queue(engine):
    for _ in range(engine.slots):
        engine.add(8, 40)
    id = engine.add()
    engine.drain()
    assert engine.spans()[id].attributes[CAUSE] == "queue"


def test_a_late_first_token_is_slow_however_long_the_output(start):
    engine = start(slots=1)
    for _ in range(5):
        engine.add(output=100)
        engine.drain()
    engine.add(output=30)
    id = engine.add(output=100)
    engine.drain()
    assert engine.spans()[id].attributes[EXPLANATION].startswith("Its first token took 3")


def test_a_request_that_was_put_aside_says_preempted(engine):
    id, other = engine.add(), engine.add(output=50)
    for _ in range(5):
        engine.step()
    request = engine.preempt(id)
    engine.drain()
    engine.waiting.append(request)
    engine.drain()
    spans = engine.spans()
    assert spans[id].attributes[CAUSE] == "preempted"
    assert spans[id].attributes["infer.generation.preemptions"] == 1
    assert CAUSE not in spans[other].attributes


def test_the_rest_of_a_prompt_that_was_put_aside_is_not_called_repeated_work(start):
    engine = start(noise=0, budget=100)
    engine.serve(5, per_second=0.01, make=lambda: (1000, 2))
    id = engine.add(1000, 2)
    engine.step()
    request = engine.preempt(id)
    engine.step()
    engine.waiting.append(request)
    engine.drain()
    attributes = engine.spans()[id].attributes
    assert attributes["infer.generation.preemptions"] == 1
    assert CAUSE not in attributes


def test_a_first_token_that_a_preemption_delayed_is_slow_however_long_the_output(start):
    engine = start(noise=0, budget=50)
    engine.serve(4, per_second=0.01, make=lambda: (100, 100))
    id = engine.add(100, 100)
    engine.step()
    request = engine.preempt(id)
    engine.step(extra_ms=300)
    engine.waiting.append(request)
    engine.drain()
    attributes = engine.spans()[id].attributes
    assert attributes[CAUSE] == "preempted"
    assert attributes[EXPLANATION].startswith("Its first token took 3")


def test_the_prompt_of_a_request_that_was_aborted_in_flight_still_holds_up_others(engine):
    engine.budget, id = 5000, engine.add()
    engine.step()
    engine.traced.end_request(engine.add(prompt=4000), 0, "abort")
    engine.drain()
    assert engine.spans()[id].attributes[CAUSE] == "other_prefill"


def test_a_prompt_that_is_wholly_cached_has_a_first_token(engine):
    engine.traced.add_request("a", 8)
    with engine.traced.step({"a": 0}, 8, admitted={"a": (8, 8)}):
        engine.clock.now += MS
    engine.captured.clear()
    engine.traced.end_request("a", 1, "length")
    assert engine.captured.span("generate m").attributes["infer.generation.first_token_ns"] == MS


def test_sequences_that_are_written_side_by_side_are_no_long_output(engine):
    id = engine.add(output=20)
    for _ in range(19):
        engine.step()
    engine.traced.end_request(id, 19 * 32, "stop", sequences=32)
    attributes = engine.spans()[id].attributes
    assert attributes["gen_ai.usage.output_tokens"] == 19 * 32
    assert CAUSE not in attributes


def test_a_request_whose_own_context_is_suppressed_has_no_span(start):
    engine = start()
    engine.traced.add_request("a", 8, context=context_api.set_value(SUPPRESS_KEY, True))
    with engine.traced.step({"a": 8}, 0, admitted={"a": (0, 8)}):
        pass
    engine.traced.end_request("a", 1, "length")
    assert not engine.captured.spans
    assert not context_api.get_value(SUPPRESS_KEY)


def test_a_long_prompt_is_blamed_by_those_that_it_held_up(engine):
    id = engine.add()
    engine.step()
    engine.add(prompt=100)
    culprit = engine.add(prompt=4000)
    engine.drain()
    spans = engine.spans()
    assert spans[id].attributes[CAUSE] == "other_prefill"
    assert "one of 4000 tokens" in spans[id].attributes[EXPLANATION]
    assert [link.context.span_id for link in spans[id].links] == [spans[culprit].context.span_id]
    assert spans[culprit].attributes[CAUSE] == "input_size"


def test_a_usual_prompt_that_is_not_in_the_cache_says_cache_miss(start):
    engine = start()
    engine.serve(20, make=lambda: (2000, 16, 1950))
    id = engine.add(2000, 16, cached=3)
    engine.drain()
    attributes = engine.spans()[id].attributes
    assert attributes[CAUSE] == "cache_miss"
    assert "had 3 of its prompt's 2000 tokens, against the usual 98%" in attributes[EXPLANATION]


def test_a_long_output_says_output_length(engine):
    id = engine.add(output=400)
    engine.drain()
    assert engine.spans()[id].attributes[CAUSE] == "output_length"


@pytest.mark.usefixtures("native")
def test_a_slow_step_gives_its_cause_to_each_of_its_requests_which_link_to_it(engine):
    ids = engine.add(), engine.add()
    for _ in range(5):
        engine.step()
    engine.captured.clear()
    engine.step(extra_ms=900, gc=900 * MS, own_gc=900 * MS)
    engine.drain()
    (step,) = steps_of(engine)
    assert step.parent is None
    assert step.attributes["infer.input.shapes"] == "prompt[0], decodes[2], context[136]"
    assert step.attributes["infer.step.kind"] == "decode"
    for span in map(engine.spans().get, ids):
        assert span.attributes[CAUSE] == "gc"
        assert [link.context.span_id for link in span.links] == [step.context.span_id]


def test_a_step_that_serves_one_request_is_beneath_it(engine):
    id = engine.add()
    for _ in range(5):
        engine.step()
    engine.captured.clear()
    engine.step(extra_ms=900)
    engine.drain()
    (step,) = steps_of(engine)
    assert step.parent.span_id == engine.spans()[id].context.span_id


def test_steps_in_flight_are_timed_from_the_end_of_the_one_before(clock):
    with testing.capture() as captured:
        traced = Engine(captured, clock).traced
        first, empty, second = (traced.step(one, 0) for one in ({1: 1, 2: 1}, {}, {1: 1}))
        for step in (first, empty, second):
            step.begin()
        for step in (first, second, first):
            clock.now += 16 * MS
            step.end()
    assert [span.end_time - span.start_time for span in captured.spans] == [16 * MS] * 2


def test_a_step_whose_end_is_unknown_teaches_the_fit_nothing(engine, monkeypatch):
    lessons = []
    fit = engine.traced._baseline("prefill").step_fit
    monkeypatch.setattr(type(fit), "learn", lambda *lesson: lessons.append(lesson))
    for is_known in (True, False):
        engine.add()
        with engine.schedule()[0] as step:
            if not is_known:
                step.run.mark_end_unknown()
    assert len(lessons) == 1


def test_a_request_that_is_aborted_in_the_queue_has_its_span(engine):
    id = engine.add()
    engine.clock.now += 500 * MS
    engine.traced.end_request(id, 0, "abort")
    attributes = engine.spans()[id].attributes
    assert attributes["gen_ai.response.finish_reasons"] == ("abort",)
    assert attributes["infer.queue.duration_ns"] == 500 * MS
    assert "infer.generation.first_token_ns" not in attributes


def test_a_failure_reaches_the_caller_and_marks_the_step_and_the_request(engine):
    id = engine.add()
    engine.captured.clear()
    with pytest.raises(MemoryError) as raised, engine.schedule()[0]:
        raise MemoryError
    engine.traced.end_request(id, 0, error=raised.value)
    assert [span.attributes["error.type"] for span in engine.captured.spans] == ["MemoryError"] * 2


def test_a_wrong_report_is_logged_and_not_raised(engine, caplog):
    engine.traced.add_request("a", None)
    with engine.traced.step({"a": None}, 0) as step:
        assert step.buffer == 0
    assert "could not be traced" in caplog.text


def test_a_batch_past_the_limit_has_no_request_falsely_aborted(start, monkeypatch, caplog):
    monkeypatch.setattr(steps, "_MAX_REQUESTS", 4)
    engine = start()
    ids = [engine.add() for _ in range(5)]
    engine.drain()
    spans = engine.spans()
    reasons = {id: spans[id].attributes["gen_ai.response.finish_reasons"] for id in ids[:4]}
    assert reasons == dict.fromkeys(spans, ("length",))
    assert "some are not traced" in caplog.text


def test_requests_that_never_end_give_up_their_places(engine, monkeypatch):
    monkeypatch.setattr(steps, "_MAX_REQUESTS", 4)
    first, *_ = (engine.add() for _ in range(4))
    engine.clock.advance(3601)
    engine.add()
    assert engine.spans()[first].attributes["gen_ai.response.finish_reasons"] == ("abort",)


@pytest.mark.once
@pytest.mark.usefixtures("native")
def test_steps_that_stay_slow_are_a_finding(engine):
    engine.serve(200)
    engine.slowdown = 1.6
    engine.serve(150, per_second=5)
    assert [finding.kind for finding in engine.captured.telemetry.findings()] == ["slower"]


def test_a_call_of_generate_is_not_compared_with_an_engines_steps(engine):
    host = engine.captured.telemetry._host
    model = TracedModel(host, "m", "toy")
    engine.captured.clear()
    with Generation("m", "toy", host.route, None, (), [id(model)]) as generation:
        generation.begin_decoding(1)
        for _ in range(3):
            with model.run(lambda: {"ids": (1, 1)}, target=model):
                engine.clock.now += 200 * MS
    assert [span.attributes[CAUSE] for span in steps_of(engine) if CAUSE in span.attributes] == []


def test_a_step_says_that_it_has_a_span_only_for_being_slow(engine):
    engine.add()
    engine.step()
    engine.step(extra_ms=500)
    engine.drain()
    assert {step.attributes["infer.run.kept"] for step in steps_of(engine)} == {"span"}
