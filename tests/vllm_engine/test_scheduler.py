"""vLLM's real schedulers, on a clock that the stand-in worker moves."""

import signal

import pytest
from opentelemetry import context as context_api

from otel_infer._runtimes.vllm import compat
from otel_infer._runtimes.vllm.scheduler import tracer_of
from support.vllm_engines import scheduler_of

CAUSE, REASONS = "infer.slow.cause", "gen_ai.response.finish_reasons"
MS = 1_000_000


def causes(traffic, *ids):
    spans = traffic.spans()
    return [spans[id].attributes.get(CAUSE) for id in ids]


def generate(traffic):
    """Serve one request that brings no headers, and return its tokens."""
    from vllm import SamplingParams

    prompt = {"type": "token", "prompt_token_ids": [5, 6, 7]}
    options = {"arrival_time": traffic.clock.now / 1e9}
    traffic.engine.add_request("0", prompt, SamplingParams(max_tokens=4), **options)
    traffic.drain()
    return list(traffic.outputs[0].token_ids)


def test_a_request_is_one_span_with_its_totals(traffic):
    prompt = traffic.tokens(100)
    traffic.add(prompt, 5)
    traffic.drain()
    again = traffic.add(prompt, 5, arrived_ns=traffic.clock.now - 50 * MS)
    traffic.drain()
    span = traffic.spans()[again]
    assert span.parent.span_id == 1
    assert span.attributes["gen_ai.usage.input_tokens"] == 100
    assert span.attributes["gen_ai.usage.output_tokens"] == 5
    assert span.attributes["infer.generation.cached_tokens"] == 96
    assert span.attributes["infer.queue.duration_ns"] == pytest.approx(50 * MS, rel=0.01)
    assert span.attributes[REASONS] == ("length",)
    # Five steps of 10 ms, even where two are in flight.
    assert span.end_time - span.start_time == pytest.approx(102 * MS, rel=0.1)


def test_queue(traffic):
    traffic.serve(40)
    taken = [traffic.add(8, 30) for _ in range(16)]
    late = traffic.add(64, 8)
    traffic.drain()
    assert causes(traffic, late, *taken) == ["queue"] + [None] * 16


def test_preempted(traffic):
    traffic.serve(8, per_second=0.1, make=lambda: (800, 60))
    ids = []
    # Their prompts fit the cache together, and their outputs do not.
    for lengths in [(2400, 300)] * 3 + [(800, 60)]:
        ids.append(traffic.add(*lengths))
        traffic.step(2)
    traffic.drain()
    spans = traffic.spans()
    preemptions = [spans[id].attributes["infer.generation.preemptions"] for id in ids]
    assert preemptions == [0, 0, 0, 1]
    assert [cause == "preempted" for cause in causes(traffic, *ids)] == [False] * 3 + [True]


def test_other_prefill(traffic):
    traffic.serve(40)
    held = traffic.add(64, 16)
    traffic.step(4)
    long = traffic.add(3500, 16)
    traffic.drain()
    assert causes(traffic, held, long) == ["other_prefill", "input_size"]
    assert [link.context.trace_id for link in traffic.spans()[held].links] == [long]


def test_cache_miss(traffic):
    system = traffic.tokens(2000)
    traffic.serve(20, per_second=1, make=lambda: (system + traffic.tokens(40), 8))
    ids = []
    for timestamp in ([], traffic.tokens(4)):
        ids.append(traffic.add(timestamp + system + traffic.tokens(40), 8))
        traffic.drain()
    assert causes(traffic, *ids) == [None, "cache_miss"]


def test_an_aborted_request_ends_whether_it_runs_or_waits(traffic):
    running = traffic.add(64, 100)
    traffic.step(4)
    waiting = traffic.add()
    traffic.engine.abort_request([str(running), str(waiting)])
    spans = traffic.spans()
    assert [spans[id].attributes[REASONS] for id in (running, waiting)] == [("abort",)] * 2
    assert spans[running].attributes["gen_ai.usage.output_tokens"] in (3, 4)
    assert spans[waiting].attributes["gen_ai.usage.output_tokens"] == 0


def test_a_stop_string_is_not_taken_for_an_abort(traffic):
    id = traffic.add(10, 100, stop=["w14"])
    traffic.drain()
    assert traffic.outputs[id].finish_reason == "stop"
    assert REASONS not in traffic.spans()[id].attributes


def test_an_offline_request_joins_the_current_span(traffic):
    with traffic.captured.tracer.start_as_current_span("request") as parent:
        generate(traffic)
    assert traffic.captured.span("generate stand-in").parent.span_id == parent.context.span_id


def test_outputs_are_unchanged_and_detaching_undoes_it(traffic):
    traced, scheduler = generate(traffic), scheduler_of(traffic.engine)
    tracer_of(scheduler).detach()
    assert generate(traffic) == traced == [4, 5, 6, 7]
    assert len(traffic.spans()) == 1
    assert not vars(scheduler).keys() & set(compat.SCHEDULER_METHODS)


def test_nothing_is_traced_while_instrumentation_is_suppressed(traffic):
    key = context_api._SUPPRESS_INSTRUMENTATION_KEY
    token = context_api.attach(context_api.set_value(key, True))
    try:
        assert len(generate(traffic)) == 4
    finally:
        context_api.detach(token)
    assert not traffic.captured.spans


def test_a_scheduler_that_cannot_be_read_is_left_with_one_warning(traffic, monkeypatch, caplog):
    monkeypatch.setattr(compat, "read_step", lambda scheduler, output: output.renamed)
    assert len(generate(traffic)) == 4
    assert caplog.text.count("stopped tracing vLLM") == 1
    assert [span.attributes["infer.time.unfinished"] for span in traffic.captured.spans] == [True]


def test_a_signal_handlers_exception_is_not_taken_for_a_new_scheduler(traffic, monkeypatch, caplog):
    def time_out(number, frame):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, time_out)
    monkeypatch.setattr(compat, "read_arrival", lambda _: signal.raise_signal(signal.SIGUSR1))
    try:
        with pytest.raises(TimeoutError):
            scheduler_of(traffic.engine).add_request(None)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert "stopped tracing vLLM" not in caplog.text


def test_a_failure_reaches_the_caller_and_marks_the_step_and_its_request(tmp_path, captured):
    from support.vllm_engines import start_engine, traced_traffic
    from support.vllm_stand_in import Worker

    with traced_traffic(start_engine(tmp_path, is_async=True), captured) as traffic:
        traffic.add()
        Worker.spend = lambda milliseconds: 1 / 0
        before = context_api.get_current()
        with pytest.raises(ZeroDivisionError):
            traffic.drain()
        assert context_api.get_current() is before
    assert captured.tree().startswith(
        "generate stand-in !ZeroDivisionError\n  infer stand-in !ZeroDivisionError"
    )
