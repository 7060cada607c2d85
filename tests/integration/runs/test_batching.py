"""Tickets tie requests to the batch that serves them, wherever the batcher runs."""

import asyncio
import contextvars
import json
import pickle
import threading
import time

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import sampling

import otel_infer as oi
from support.inference import infer
from support.processes import cli, python
from support.spans import links_of, named, tree


def remote(number, sampled=True):
    """Makes a caller's span current, as a server does with `traceparent`."""
    context = trace.SpanContext(number, number, True, trace.TraceFlags(int(sampled)))
    return trace.use_span(trace.NonRecordingSpan(context))


def ticket_of(telemetry, number, sampled=True):
    with remote(number, sampled):
        return telemetry.ticket()


def place(number):
    return f"{number:032x}", f"{number:016x}"


def serve(telemetry, tickets):
    with telemetry.batch(tickets):
        infer(telemetry)


def batched(spans):
    return {int(s.trace_id, 16): s for s in spans if s.name.startswith("batched")}


def check(spans, numbers):
    run, batch = named(spans, "infer m"), named(spans, "batch m")
    own = [span for span in spans if span.trace_id == run.trace_id]
    assert tree(own) == ["batch m", "  infer m", "    a"]
    assert sorted(links_of(run)) == [place(number) for number in numbers]
    assert run.attributes["infer.batch.size"] == len(numbers)
    assert sorted(batched(spans)) == numbers
    for number, span in batched(spans).items():
        assert (span.name, span.parent_id, span.end) == ("batched m", place(number)[1], batch.end)
        assert links_of(span) == [(run.trace_id, run.span_id)]
        assert span.attributes["infer.batch.size"] == len(numbers)
        assert span.attributes["infer.queue.duration_ns"] == batch.start - span.start > 0
        assert span.attributes["infer.slow.cause"] == "first_run"


def test_a_thread_that_a_request_started_does_not_join_its_trace(traced):
    tickets = [ticket_of(traced.telemetry, number) for number in (1, 2, 3)]
    with remote(1):
        context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(serve, traced.telemetry, tickets))
    thread.start()
    thread.join()
    check(traced.spans(), [1, 2, 3])


def test_a_task_that_a_request_started_does_not_join_its_trace(traced):
    async def batcher(queue):
        serve(traced.telemetry, [await queue.get() for _ in range(3)])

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
    check(traced.spans(), [1, 2, 3])


def test_tickets_cross_to_another_process(configure, http):
    telemetry = configure()
    pickled = pickle.dumps([ticket_of(telemetry, number) for number in (1, 2)])
    assert len(pickled) < 300
    program = """
        import pickle, sys, otel_infer as oi
        with oi.configure(otlp_endpoint=sys.argv[1]) as telemetry:
            with telemetry.batch(pickle.loads(bytes.fromhex(sys.argv[2]))):
                with telemetry.run("m") as run, run.job(oi.Job("a")):
                    pass
    """
    python(program, http.endpoint, pickled.hex())
    check(http.spans, [1, 2])


def test_a_sampled_request_gets_its_span_when_nothing_else_is(configure, make_application):
    app = make_application(sampler=sampling.ParentBased(sampling.ALWAYS_OFF))
    telemetry = configure(tracer_provider=app.provider)
    serve(telemetry, [ticket_of(telemetry, number, number == 2) for number in (1, 2, 3)])
    assert telemetry.flush()
    (span,) = app.spans
    assert (span.name, span.trace_id) == ("batched m", place(2)[0])
    assert span.attributes["infer.batch.size"] == 3


def test_a_ticket_from_no_trace_or_given_twice_does_no_harm(traced, caplog):
    telemetry = traced.telemetry
    ticket = ticket_of(telemetry, 1)
    serve(telemetry, [telemetry.ticket(), ticket, pickle.loads(pickle.dumps(ticket))])
    spans = traced.spans()
    run = named(spans, "infer m")
    assert (run.attributes["infer.batch.size"], links_of(run)) == (2, [place(1)])
    assert (named(spans, "batched m").trace_id, caplog.text) == (place(1)[0], "")


def test_a_request_that_is_retried_has_a_span_for_each_batch(traced):
    ticket = ticket_of(traced.telemetry, 1)
    with pytest.raises(KeyError), traced.telemetry.batch([ticket]), traced.run("m"):
        raise KeyError
    serve(traced.telemetry, [ticket])
    spans = sorted((s for s in traced.spans() if s.name == "batched m"), key=lambda s: s.end)
    assert [span.attributes.get("error.type") for span in spans] == ["KeyError", None]


def test_a_batch_without_tickets_or_runs_is_still_whole(traced, caplog):
    serve(traced.telemetry, [])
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
    serve(traced.telemetry, [ticket])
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


def test_switched_off_it_runs_the_block_and_sends_nothing(configure, http, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    telemetry = configure(**http.settings)
    serve(telemetry, [ticket_of(telemetry, 1)])
    assert (telemetry.flush(), http.spans) == (True, [])


def test_the_files_count_only_the_run_as_a_run(tmp_path):
    files = {name: tmp_path / name for name in ("chrome_trace", "summary", "exec_time")}
    with oi.configure(**files) as telemetry:
        serve(telemetry, [ticket_of(telemetry, 1)])
    assert "batched m" in files["chrome_trace"].read_text()
    assert "batch" not in files["summary"].read_text()
    report = cli("report", files["chrome_trace"], "--format", "json").stdout
    assert "batch " not in report
    assert "batched" not in json.dumps(json.loads(report))
