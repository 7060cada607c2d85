"""A run or a job that has ended is nobody's parent by accident, and keeps no request alive."""

import asyncio
import contextvars
import gc
import weakref

import pytest
from opentelemetry import baggage, context

import otel_infer as oi
from support.inference import infer

JOB, INNER = oi.Job("step"), oi.Job("inner")


async def stream(telemetry, nested=False):
    with telemetry.run("m") as run, run.job(JOB):
        if nested:
            with run.job(INNER), telemetry.run("within"):
                yield
        yield


@pytest.mark.parametrize("nested", [False, True])
def test_a_stream_that_is_left_early_is_the_parent_of_nothing_later(captured, nested):
    async def consume():
        with captured.tracer.start_as_current_span("request"):
            for _ in range(3):
                async for _ in stream(captured.telemetry, nested):
                    break
                await asyncio.sleep(0.01)
                captured.tracer.start_span("the application's").end()

    asyncio.run(consume())
    within = ["      inner", "        infer within"] * nested
    each = ["  infer m", "    step", *within, "  the application's"]
    assert captured.tree().splitlines() == ["request", *each * 3]


def test_a_job_that_is_left_early_is_the_parent_of_nothing_later(captured):
    async def steps(run):
        with run.job(JOB), run.job(INNER):
            yield

    async def consume():
        with captured.telemetry.run("m") as run:
            async for _ in steps(run):
                break
            await asyncio.sleep(0.01)
            captured.tracer.start_span("later").end()

    asyncio.run(consume())
    assert captured.tree() == "infer m\n  step\n    inner\n  later"


def test_generators_that_end_out_of_turn_are_the_parents_of_nothing_later(captured):
    def generate(model):
        with captured.telemetry.run(model):
            yield

    def consume():
        first, second = generate("first"), generate("second")
        next(first), next(second), first.close(), second.close()
        infer(captured.telemetry, 0, "later")

    contextvars.copy_context().run(consume)
    assert captured.tree() == "infer first\n  infer second\ninfer later"


def test_a_task_that_a_run_started_is_still_its_child_afterwards(captured):
    with captured.telemetry.run("m"):
        task = contextvars.copy_context()
    task.run(infer, captured.telemetry, 0, "started within")
    assert captured.tree() == "infer m\n  infer started within"


@pytest.mark.parametrize("has_provider", [True, False])
def test_a_waiting_record_does_not_keep_the_requests_span(http, app, configure, has_provider):
    http.open.clear()
    app.provider._active_span_processor._span_processors = ()
    telemetry = configure(**http.settings, tracer_provider=app.provider if has_provider else None)
    token = context.attach(baggage.set_baggage("tenant", "a"))
    with app.tracer.start_as_current_span("request") as request:
        infer(telemetry)
    context.detach(token)
    alive = weakref.ref(request)
    del request
    gc.collect()
    assert alive() is None
    assert telemetry.stats()["otlp"].pending > 0
    http.open.set()
