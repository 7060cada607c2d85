"""Exceptions, misuse and excess within a run are reported, and harm nothing."""

import asyncio
import contextlib
import contextvars
import gc
import time
import weakref

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import sampling

import otel_infer as oi
from otel_infer._run import recording
from support.spans import attributes_of, named, tree

A, B, C = (oi.Job(name) for name in "abc")


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (ValueError("bad shape"), "ValueError"),
        (KeyboardInterrupt("bad shape"), "KeyboardInterrupt"),
        (asyncio.CancelledError("bad shape"), "asyncio.exceptions.CancelledError"),
    ],
)
def test_an_exception_fails_the_open_jobs_and_the_run_and_reaches_the_caller(traced, error, kind):
    with pytest.raises(type(error)) as caught, traced.run("m") as run:
        with run.job(C):
            pass
        run.begin(A)
        with run.job(B):
            run.begin(A)
            raise error
    assert caught.value is error
    assert error.__context__ is None
    spans = traced.spans()
    assert tree(spans) == [
        f"infer m !{kind}",
        "  c",
        f"  a !{kind}",
        f"    b !{kind}",
        f"      a !{kind}",
    ]
    assert named(spans, "b").message.endswith(": bad shape")
    assert trace.get_current_span() is trace.INVALID_SPAN


def test_a_run_goes_on_after_a_failure_that_it_handles(traced):
    with traced.run("m") as run:
        with pytest.raises(KeyError), run.job(A):
            run.begin(B)
            raise KeyError
        run.begin(B)
        run.fail(B, OSError())
        with run.job(C):
            pass
    assert tree(traced.spans()) == [
        "infer m",
        "  a !KeyError",
        "    b !KeyError",
        "  b !OSError",
        "  c",
    ]


def test_an_exception_that_cannot_be_printed_is_still_reported(traced):
    class UnprintableError(Exception):
        def __str__(self):
            raise RuntimeError

    with pytest.raises(UnprintableError), traced.run("m") as run, run.job(A):
        raise UnprintableError
    assert [span.failed for span in traced.spans()] == [True, True]


def test_a_queued_record_does_not_keep_a_failed_runs_tensors_alive(http, configure):
    class Tensor:
        pass

    def infer(tensor):
        with telemetry.run("m") as run, run.job(A):
            raise ValueError

    http.open.clear()
    telemetry, tensor = configure(**http.settings), Tensor()
    alive = weakref.ref(tensor)
    with pytest.raises(ValueError):  # noqa: PT011
        infer(tensor)
    del tensor
    gc.collect()
    assert alive() is None
    assert telemetry.stats()["otlp"].pending == 2
    http.open.set()


def test_an_end_without_a_begin_is_counted_and_logged_once(traced, caplog):
    with traced.run("m") as run:
        run.begin(A)
        for _ in range(100):
            run.end(B)
        run.end(A)
    assert tree(traced.spans()) == ["infer m", "  a"]
    assert traced.telemetry.stats()["recorder"].dropped == 100
    assert caplog.messages == ["end() was called for job 'b', which no begin() has left open"]


def test_other_misuse_is_counted_too(traced):
    now = time.monotonic_ns()
    with traced.run("m") as run:
        run.begin("a")
        run.end(None)
        with run.job(7):
            pass
        run.record(A, now, now - 1)
        run.record(A, "soon", None)
        run.record(A, 0, 2**70)
        run.record(A, now, now, parent=5)
    run.begin(A)
    with run.job(A):
        pass
    assert tree(traced.spans()) == ["infer m"]
    assert traced.telemetry.stats()["recorder"].dropped == 9


def test_a_job_left_open_ends_with_its_run_and_says_so(traced, caplog):
    with traced.run("m") as run:
        run.begin(A)
    spans = traced.spans()
    assert tree(spans) == ["infer m", "  a"]
    assert named(spans, "a").attributes["infer.time.unfinished"] is True
    assert "job 'a' was still open" in caplog.text


def test_a_run_entered_twice_is_one_span(traced):
    run = traced.run("m")
    with run, run, run.job(A):
        pass
    with run:
        pass
    assert tree(traced.spans()) == ["infer m", "  a"]


def test_a_generator_closed_from_another_context_ends_its_run_quietly(traced, caplog):
    def stream():
        with traced.run("m") as run, run.job(A):
            yield

    tokens = stream()
    contextvars.copy_context().run(next, tokens)
    tokens.close()
    assert [span.name for span in traced.spans()].count("a") == 1
    assert caplog.messages == []


def test_a_run_that_never_ends_is_bounded(http, configure, monkeypatch):
    monkeypatch.setattr(recording, "MAX_JOBS_PER_RUN", 10)
    telemetry = configure(**http.settings)
    with telemetry.run("m") as run:
        run.begin(A)
        for _ in range(100):
            run.begin(B)
            run.end(B)
        run.end(A)
    assert not telemetry.flush()
    assert tree(http.spans) == ["infer m", "  a"] + ["    b"] * 9
    assert named(http.spans, "infer m").attributes["infer.jobs.dropped"] == 91
    assert telemetry.stats() == {"otlp": oi.Stats(11, 0, 91), "recorder": oi.Stats()}


def test_a_sampler_that_raises_does_not_reach_the_caller(configure, make_application, caplog):
    class Broken(sampling.StaticSampler):
        def should_sample(self, *_):
            raise RuntimeError("broken sampler")

    app = make_application(sampler=Broken(sampling.Decision.DROP))
    with configure(tracer_provider=app.provider).run("m") as run, run.job(A):
        result = 42
    assert result == 42
    assert "broken sampler" in caplog.text


def test_a_consumer_that_stops_a_generator_early_fails_nothing(traced):
    def stream():
        with traced.run("m") as run, run.job(A):
            yield from range(5)

    for _ in stream():
        break
    assert tree(traced.spans()) == ["infer m", "  a"]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda span: span.add_event(None, timestamp=time.time() * 1e9),
        lambda span: span.update_name(5),
        lambda span: span.set_status("error"),
    ],
)
def test_odd_calls_on_one_span_cost_no_other(http, configure, tmp_path, misuse):
    telemetry = configure(**http.settings, chrome_trace=tmp_path / "t.json")
    with telemetry.run("m") as run, run.job(A) as span:
        misuse(run.span)
        misuse(span)
        span.add_link(None)
        span.set_attributes([1])
    assert telemetry.flush()
    assert len(http.spans) == 2


def test_large_attributes_count_against_the_queue(http, configure):
    http.open.clear()
    telemetry = configure(**http.settings)
    for _ in range(50):
        with telemetry.run("m") as run, run.job(A) as span:
            span.set_attribute("large", ["x" * 2**20])
    stats = telemetry.stats()["otlp"]
    assert stats.pending == 2 * 31
    assert stats.dropped == 2 * 19


def test_an_endless_supply_of_new_jobs_is_bounded_everywhere(
    http, configure, tmp_path, monkeypatch
):
    monkeypatch.setattr("otel_infer._exporters.exec_time._MAX_ENTRIES", 50)
    http.open.clear()
    telemetry = configure(**http.settings, exec_time=tmp_path / "e.json")
    for number in range(600):
        with telemetry.run("m") as run, run.job(oi.Job(f"{number}" + "x" * 50_000)):
            pass
        telemetry._destinations.wait_for_files()
    assert 200 < telemetry.stats()["otlp"].pending / 2 < 400
    telemetry.flush(1)
    assert (tmp_path / "e.json").read_text().count("[[") == 50


def failed_run(traced, fail):
    with contextlib.suppress(Exception), traced.run("m"):
        fail()
    (run,) = traced.spans()
    return run, attributes_of(run.raw.events[0])["exception.stacktrace"]


@pytest.mark.parametrize("padding", [0, 5000])
def test_a_stack_trace_has_its_exception_line_its_causes_and_its_frames(traced, padding):
    def load_weights():
        try:
            raise OSError("no disk" + "." * padding)
        except OSError as error:
            raise ValueError("no weights" + "." * padding) from error

    _, stack = failed_run(traced, load_weights)
    wanted = ["OSError: no disk", "direct cause", "in load_weights", "ValueError: no weights"]
    assert [part for part in wanted if part in stack] == wanted
    assert len(stack) <= 2048


@pytest.mark.parametrize(
    ("message", "status"), [("", ""), ("bad", "ValueError: bad"), ("ValueError: bad",) * 2]
)
def test_a_status_does_not_repeat_the_type(traced, message, status):
    def fail():
        raise ValueError(message)

    run, _ = failed_run(traced, fail)
    assert run.failed
    assert run.message == status
    assert run.attributes["error.type"] == "ValueError"
