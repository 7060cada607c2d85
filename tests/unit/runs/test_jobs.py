"""A run's jobs become its spans, however and wherever they are timed."""

import asyncio
import contextvars
import copy
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from opentelemetry import trace

import otel_infer as oi
from support.spans import named, tree, unchanging

A, B, C = (oi.Job(name) for name in "abc")


def test_a_span_says_which_operations_on_what_backend_of_what_size(traced):
    operations = [oi.Operation("Conv2D", size=4096, quantized=True), oi.Operation("ReLU", 1024)]
    fused = oi.Job("conv1+relu", backend="npu", operations=operations, attributes={"layer": 1})
    before = time.time_ns()
    with traced.run("mobilenet", runtime="mine") as run, run.job(fused):
        pass
    spans = traced.spans()

    assert tree(spans) == ["infer mobilenet", "  conv1+relu"]
    assert named(spans, "conv1+relu").attributes == {
        "infer.model.name": "mobilenet",
        "infer.backend": "npu",
        "infer.operation.type": "Conv2D+ReLU",
        "infer.operation.size": 5120,
        "infer.operation.types": ["Conv2D", "ReLU"],
        "infer.operation.sizes": [4096, 1024],
        "infer.operation.quantized": True,
        "thread.id": threading.get_native_id(),
        "infer.time.kind": "host",
        "layer": 1,
    }
    run_span = named(spans, "infer mobilenet")
    assert unchanging(run_span.attributes) == {
        "infer.model.name": "mobilenet",
        "infer.runtime.name": "mine",
        "infer.detailed": True,
    }
    assert before <= run_span.start <= run_span.end <= time.time_ns()


def test_jobs_nest_however_they_are_begun(traced):
    with traced.run("m") as run:
        run.begin(A)
        with run.job(B):
            run.begin(A)
            now = time.monotonic_ns()
            run.record(C, now, now)
            run.end(A)
        run.end(A)
        with run.job(C):
            pass
    assert tree(traced.spans()) == ["infer m", "  a", "    b", "      a", "        c", "  c"]


def test_runs_nest(traced):
    with traced.run("outer") as outer, outer.job(A):
        with traced.run("inner") as inner, inner.job(B):
            pass
        with outer.job(C):
            pass
    assert tree(traced.spans()) == ["infer outer", "  a", "    infer inner", "      b", "    c"]


def test_a_runs_jobs_overlap_on_several_threads(traced):
    together = threading.Barrier(4)

    def work(run, number):
        job = oi.Job(f"t{number}")
        run.begin(job)
        together.wait()
        with run.job(B):
            together.wait()
        run.end(job)

    with ThreadPoolExecutor(4) as pool, traced.run("m") as run, run.job(A):
        futures = [pool.submit(contextvars.copy_context().run, work, run, n) for n in range(4)]
        for future in futures:
            future.result()
    spans = traced.spans()

    lines = tree(spans)
    assert sorted(lines[2::2]) == [f"    t{n}" for n in range(4)]
    assert lines[3::2] == ["      b"] * 4
    assert len({named(spans, f"t{n}").attributes["thread.id"] for n in range(4)}) == 4


def test_a_job_may_end_on_another_thread(traced):
    with traced.run("m") as run, ThreadPoolExecutor(1) as pool:
        run.begin(A)
        pool.submit(run.end, A).result()
        run.begin(B)
        run.end(B)
    assert tree(traced.spans()) == ["infer m", "  a", "  b"]
    assert traced.telemetry.stats()["recorder"].dropped == 0


def assert_each_trace_has_its_own_jobs(spans, count):
    for n in range(count):
        trace_id = named(spans, f"infer m{n}").trace_id
        own = [span for span in spans if span.trace_id == trace_id]
        assert tree(own) == [f"infer m{n}", f"  job{n}", "    a"]


def test_runs_go_on_concurrently_in_threads(traced):
    together = threading.Barrier(8)

    def infer(n):
        with traced.run(f"m{n}") as run, run.job(oi.Job(f"job{n}")):
            run.begin(A)
            together.wait()
            run.end(A)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(infer, range(8)))
    assert_each_trace_has_its_own_jobs(traced.spans(), 8)


def test_runs_go_on_concurrently_in_tasks(traced):
    async def infer(n):
        with traced.run(f"m{n}") as run, run.job(oi.Job(f"job{n}")):
            await asyncio.sleep(0)
            run.begin(A)
            await asyncio.sleep(0)
            run.end(A)

    async def serve():
        await asyncio.gather(*map(infer, range(8)))

    asyncio.run(serve())
    assert_each_trace_has_its_own_jobs(traced.spans(), 8)


def test_one_runs_jobs_overlap_in_tasks(traced):
    async def branch(run, job):
        with run.job(job):
            await asyncio.sleep(0)
            with run.job(C):
                await asyncio.sleep(0)

    async def infer():
        with traced.run("m") as run:
            await asyncio.gather(branch(run, A), branch(run, B))

    asyncio.run(infer())
    assert tree(traced.spans()) == ["infer m", "  a", "    c", "  b", "    c"]


def test_a_job_that_outlives_its_parent_keeps_its_time_and_moves_up(traced):
    with traced.run("m") as run:
        run.begin(A)
        run.begin(B)
        run.end(A)
        run.begin(C)
        run.end(C)
        run.end(B)
    spans = traced.spans()
    assert tree(spans) == ["infer m", "  a", "  b", "  c"]
    assert named(spans, "b").end >= named(spans, "c").end


def test_recorded_jobs_keep_their_times_and_nest_by_handle(traced):
    with traced.run("m") as run:
        start = time.monotonic_ns()
        time.sleep(0.001)
        outer = run.record(A, start, np.int64(start + 900))
        run.record(B, start + 100, start + 350, parent=outer, error=OSError("device lost"))
    spans = traced.spans()
    assert tree(spans) == ["infer m", "  a", "    b !OSError"]
    a, b = named(spans, "a"), named(spans, "b")
    assert a.end - a.start == 900
    assert b.start - a.start == 100
    assert b.end - b.start == 250


def test_a_job_on_the_wrong_clock_is_clipped_and_says_so(traced, caplog):
    with traced.run("m") as run:
        run.record(A, time.time_ns(), time.time_ns())
    spans = traced.spans()
    assert tree(spans) == ["infer m", "  a"]
    assert named(spans, "a").attributes["infer.time.clipped"] is True
    assert "monotonic_ns" in caplog.text


def test_the_current_span_is_the_run_then_the_job_and_takes_what_any_span_does(traced):
    with traced.run("m") as run:
        assert trace.get_current_span() is run.span
        with run.job(A) as span:
            assert trace.get_current_span() is span
            span.set_attributes({"tokens": 7, "infer.backend": "gpu", "thread.id": 1})
            span.add_event("cache miss", {"key": "k"})
            span.add_link(run.span.get_span_context())
            span.update_name("renamed")
            span_id = span.get_span_context().span_id
        span.set_attribute("late", True)
    assert trace.get_current_span() is trace.INVALID_SPAN

    exported = named(traced.spans(), "renamed")
    assert exported.span_id == f"{span_id:016x}"
    assert exported.attributes["tokens"] == 7
    assert exported.attributes["infer.backend"] == "gpu"
    assert "late" not in exported.attributes
    assert [event.name for event in exported.raw.events] == ["cache miss"]
    assert [link.span_id.hex() for link in exported.raw.links] == [exported.parent_id]


def test_names_that_utf8_cannot_hold_are_spelled_out(traced):
    with traced.run("m\udc80") as run, run.job(oi.Job("j\ud800", backend="b\udfff")):
        pass
    assert tree(traced.spans()) == ["infer m\\udc80", "  j\\ud800"]


def test_a_spans_other_texts_that_utf8_cannot_hold_are_spelled_out(http, configure):
    error = type("Bad", (Exception,), {"__qualname__": "Bad\udc80", "__module__": "builtins"})
    telemetry = configure(**http.settings, error_messages=True)
    with pytest.raises(error), telemetry.run("m") as run:
        run.span.update_name("name\udc80")
        run.span.add_event("event\udc80")
        raise error("message\udc80")
    assert telemetry.flush()
    (span,) = http.spans
    assert span.name == "name\\udc80"
    assert span.raw.events[0].name == "event\\udc80"
    assert span.attributes["error.type"] == "Bad\\udc80"
    assert span.message == "Bad: message\\udc80"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: oi.Job(""), "name must not be empty"),
        (lambda: oi.Job(7), "name must be a string"),
        (lambda: oi.Job("j", operations=["Conv"]), "'Conv' is not an Operation"),
        (lambda: oi.Operation("Conv", size=-1), "size must be between 0"),
        (lambda: oi.Operation("Conv", size=1.5), "size must be an integer"),
    ],
)
def test_a_bad_job_is_refused_when_it_is_made(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_job_can_be_copied_and_pickled_with_the_runtime_that_holds_it():
    job = oi.Job("j", "npu", [oi.Operation("Add", np.int64(8))], {"k": 1})
    for twin in (copy.deepcopy(job), pickle.loads(pickle.dumps(job))):
        assert twin.name == "j"
        assert twin.backend == "npu"
        assert twin.size == 8
        assert dict(twin.attributes) == {"k": 1}
