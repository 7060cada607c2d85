"""Tickets tie requests to the batch that serves them, wherever the batcher runs."""

import asyncio
import contextvars
import pickle
import threading
import time

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import sampling

from support.batches import assert_linked, ids_of, remote, serve_batch, ticket_of
from support.spans import links_of, named


def test_a_thread_that_a_request_started_does_not_join_its_trace(traced):
    tickets = [ticket_of(traced.telemetry, number) for number in (1, 2, 3)]
    with remote(1):
        context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(serve_batch, traced.telemetry, tickets))
    thread.start()
    thread.join()
    assert_linked(traced.spans(), [1, 2, 3])


def test_a_task_that_a_request_started_does_not_join_its_trace(traced):
    async def batcher(queue):
        serve_batch(traced.telemetry, [await queue.get() for _ in range(3)])

    async def request(number, queue):
        with remote(number):
            task = asyncio.create_task(batcher(queue)) if number == 1 else asyncio.sleep(0)
            await queue.put(traced.telemetry.ticket())
            await task
            assert trace.get_current_span().get_span_context().span_id == number

    async def main():
        queue = asyncio.Queue()
        await asyncio.gather(*(request(number, queue) for number in (1, 2, 3)))

    asyncio.run(main())
    assert_linked(traced.spans(), [1, 2, 3])


def test_a_sampled_request_gets_its_span_when_nothing_else_is(configure, make_application):
    app = make_application(sampler=sampling.ParentBased(sampling.ALWAYS_OFF))
    telemetry = configure(tracer_provider=app.provider)
    serve_batch(telemetry, [ticket_of(telemetry, number, number == 2) for number in (1, 2, 3)])
    assert telemetry.flush()
    (span,) = app.spans
    assert span.name == "batched m"
    assert span.trace_id == ids_of(2)[0]
    assert span.attributes["infer.batch.size"] == 3


def test_a_ticket_from_no_trace_or_given_twice_does_no_harm(traced, caplog):
    telemetry = traced.telemetry
    ticket = ticket_of(telemetry, 1)
    serve_batch(telemetry, [telemetry.ticket(), ticket, pickle.loads(pickle.dumps(ticket))])
    spans = traced.spans()
    run = named(spans, "infer m")
    assert run.attributes["infer.batch.size"] == 2
    assert links_of(run) == [ids_of(1)]
    assert named(spans, "batched m").trace_id == ids_of(1)[0]
    assert caplog.text == ""


def test_a_request_that_is_retried_has_a_span_for_each_batch(traced):
    ticket = ticket_of(traced.telemetry, 1)
    with pytest.raises(KeyError), traced.telemetry.batch([ticket]), traced.run("m"):
        raise KeyError
    serve_batch(traced.telemetry, [ticket])
    spans = sorted((s for s in traced.spans() if s.name == "batched m"), key=lambda s: s.end)
    assert [span.attributes.get("error.type") for span in spans] == ["KeyError", None]


def test_a_batch_without_tickets_or_runs_is_still_whole(traced, caplog):
    serve_batch(traced.telemetry, [])
    with traced.telemetry.batch([ticket_of(traced.telemetry, 1)]):
        pass
    spans = traced.spans()
    batch = named(spans, "batch")
    assert links_of(named(spans, "batched")) == [(batch.trace_id, batch.span_id)]
    assert named(spans, "infer m").attributes["infer.batch.size"] == 0
    assert "a batch held no run" in caplog.text


def test_a_ticket_from_a_clock_that_is_ahead_has_no_wait(traced, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: 2**62)
        ticket = ticket_of(traced.telemetry, 1)
    serve_batch(traced.telemetry, [ticket])
    assert named(traced.spans(), "batched m").attributes["infer.queue.duration_ns"] == 0


def test_requests_get_the_verdict_of_the_slow_run_among_several(captured, clock):
    def run_for(model, seconds):
        with captured.telemetry.run(model):
            clock.advance(seconds)

    for _ in range(30):
        run_for("long", 1)
        run_for("short", 0.01)
    with captured.telemetry.batch([ticket_of(captured.telemetry, 1)]):
        run_for("long", 1)
        run_for("short", 0.1)
    assert captured.span("batched short").attributes["infer.slow.excess_ns"] == 90_000_000


def test_what_is_no_ticket_is_refused(captured):
    with pytest.raises(TypeError, match=r"what ticket\(\) returns, not str"):
        captured.telemetry.batch(["00-01-01-01"])


def test_switched_off_it_runs_the_block_and_sends_nothing(http, configure, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    telemetry = configure(**http.settings)
    serve_batch(telemetry, [ticket_of(telemetry, 1)])
    assert telemetry.flush()
    assert http.spans == []
