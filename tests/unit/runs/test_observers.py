"""What an `ExecutionObserver` is told, and that it can harm nothing."""

import time

import pytest
from opentelemetry import trace

import otel_infer as oi
from support.spans import named, tree

A, B = oi.Job("a"), oi.Job("b")


class Log(oi.ExecutionObserver):
    def __init__(self):
        self.calls = []
        self.outcomes = {}

    def on_run_begin(self, run):
        self.calls.append(f"begin {run.model}")

    def on_job_begin(self, run, job):
        self.calls.append(f"begin {job.name}")

    def on_job_end(self, run, job, outcome):
        self.calls.append(f"end {job.name}")
        self.outcomes[job.name] = outcome

    def on_run_end(self, run, outcome):
        self.calls.append(f"end {run.model}")
        self.outcomes[run.model] = outcome


def observed(telemetry):
    log = Log()
    telemetry.add_observer(log)
    return log


def test_an_observer_hears_everything_in_order_with_the_spans_own_times(traced):
    log = observed(traced.telemetry)
    with traced.run("m") as run:
        with run.job(A):
            run.begin(B)
            run.end(B)
        run.record(oi.Job("device"), time.monotonic_ns(), time.monotonic_ns())
    assert log.calls == ["begin m", "begin a", "begin b", "end b", "end a", "end device", "end m"]
    spans = traced.spans()
    assert tree(spans) == ["infer m", "  a", "    b", "  device"]
    assert log.outcomes["b"].duration_ns == named(spans, "b").end - named(spans, "b").start


def test_an_observer_gets_the_exception_for_each_open_job(configure):
    telemetry = configure()
    log, error = observed(telemetry), KeyError()
    with pytest.raises(KeyError), telemetry.run("m") as run:
        run.begin(A)
        run.begin(B)
        raise error
    assert log.calls[3:] == ["end b", "end a", "end m"]
    assert [outcome.error for outcome in log.outcomes.values()] == [error] * 3


def test_an_observer_hears_runs_that_get_no_job_spans(configure, app):
    telemetry = configure(tracer_provider=app.provider, detail=oi.Detail(ratio=0))
    log = observed(telemetry)
    with telemetry.run("m") as run, run.job(A), app.tracer.start_as_current_span("inside"):
        pass
    assert telemetry.flush()
    assert log.calls == ["begin m", "begin a", "end a", "end m"]
    assert tree(app.spans) == ["infer m", "  inside"]


def test_an_observer_that_raises_is_logged_and_harms_nothing_else(traced, caplog):
    class Broken(oi.ExecutionObserver):
        def fail(self, *_):
            raise RuntimeError("observer bug")

        on_run_begin = on_job_begin = on_job_end = on_run_end = fail

    traced.telemetry.add_observer(Broken())
    log = observed(traced.telemetry)
    for _ in range(3):
        with traced.run("m") as run, run.job(A):
            pass
    assert log.calls == ["begin m", "begin a", "end a", "end m"] * 3
    assert tree(traced.spans()) == ["infer m", "  a"] * 3
    assert len(caplog.records) == 4
    assert "Broken.on_job_end" in caplog.text
    assert "observer bug" in caplog.text


def test_an_observer_can_add_to_the_runs_span(traced):
    class Tag(oi.ExecutionObserver):
        def on_run_end(self, run, outcome):
            trace.get_current_span().set_attribute("tagged", True)

    traced.telemetry.add_observer(Tag())
    with traced.run("m"):
        pass
    assert named(traced.spans(), "infer m").attributes["tagged"] is True


def test_an_observer_hears_all_of_a_run_or_none_and_never_twice(configure):
    telemetry = configure()
    with telemetry.run("before") as run:
        log = observed(telemetry)
        telemetry.add_observer(log)
        with run.job(A):
            pass
    with telemetry.run("during"):
        telemetry.remove_observer(log)
    with telemetry.run("after"):
        pass
    assert log.calls == ["begin during", "end during"]


def test_a_class_is_refused_in_place_of_an_observer(configure):
    with pytest.raises(TypeError, match="instance of ExecutionObserver"):
        configure().add_observer(Log)


def test_without_observers_begin_and_end_are_the_cores_own(http, configure, native):
    with configure(**http.settings).run("m") as run:
        assert type(run.begin) is type(run.end) is type(len)
