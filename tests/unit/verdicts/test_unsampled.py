"""What is left of a slow or failed run whose request the sampler dropped."""

import logging
import time
from contextlib import suppress

import pytest
from opentelemetry import trace

import otel_infer as oi
from support.batches import ids_of, remote
from support.providers import stock_provider
from support.spans import links_of, named, tree

JOB, KEEP = oi.Job("a"), oi.Detail(keep_unsampled=True)


@pytest.fixture(params=["private", "stock", "replay", "direct"])
def start(request, configure, http, app):
    """Sets up telemetry on each route, and returns it with a function that gives its spans."""

    def make(detail=None):
        arguments = {
            "private": lambda: http.settings,
            "stock": lambda: {"tracer_provider": stock},
            "replay": lambda: {"tracer_provider": app.provider},
            "direct": lambda: {"tracer_provider": app.provider, **http.settings},
        }[request.param]()
        telemetry = configure(**arguments, detail=detail)
        return telemetry, lambda: telemetry.flush() and http.spans + app.spans

    with stock_provider(http) as stock:
        yield make


def serve(telemetry, number=1, compiles=False, fails=False):
    with remote(number, sampled=False), suppress(KeyError), telemetry.run("m") as run, run.job(JOB):
        if compiles:
            time.sleep(0.002)
            run.note_compilation(10**10)
        if fails:
            raise KeyError("absent")


def verdicts(caplog):
    return [record for record in caplog.records if record.name == "otel_infer.verdicts"]


def test_by_default_its_verdict_is_a_log_record_in_the_requests_trace(start, caplog):
    telemetry, spans = start()
    contexts = []
    logger = logging.getLogger("otel_infer.verdicts")
    logger.addFilter(
        note := lambda _: not contexts.append(trace.get_current_span().get_span_context())
    )
    serve(telemetry)
    serve(telemetry, 7, compiles=True)
    assert spans() == []
    logger.removeFilter(note)
    (record,) = verdicts(caplog)
    assert f"{7:032x} was slow, with the cause compile" in record.getMessage()
    assert vars(record)["infer.slow.cause"] == "compile"
    assert [context.trace_id for context in contexts] == [7]


def test_the_log_records_are_limited(configure, http, caplog):
    telemetry = configure(**http.settings)
    for number in range(80):
        serve(telemetry, compiles=number >= 64)
    telemetry.flush()
    assert 10 <= sum("cause compile" in record.message for record in verdicts(caplog)) < 15


def test_a_sampled_run_is_not_logged(traced, caplog):
    for _ in range(2):
        with traced.run("m") as run:
            time.sleep(0.002)
            run.note_compilation(10**10)
    assert traced.spans()[-1].attributes["infer.slow.cause"] == "compile"
    assert verdicts(caplog) == []


def test_a_kept_run_is_a_trace_of_its_own_that_links_to_the_request(start, caplog):
    telemetry, spans = start(KEEP)
    serve(telemetry)
    serve(telemetry, 7, compiles=True)
    found = spans()
    assert tree(found) == ["infer m", "  a"]
    run = named(found, "infer m")
    assert run.trace_id != ids_of(7)[0]
    assert links_of(run) == [ids_of(7)]
    assert run.attributes["infer.slow.cause"] == "compile"
    assert run.attributes["infer.run.unsampled"]
    assert verdicts(caplog) == []


def test_a_failed_run_is_kept_with_its_exception(start):
    telemetry, spans = start(KEEP)
    serve(telemetry, fails=True)
    found = spans()
    assert tree(found) == ["infer m !KeyError", "  a !KeyError"]
    assert [event.name for event in named(found, "infer m").raw.events] == ["exception"]


def test_a_run_is_kept_though_it_has_no_jobs_to_show(start):
    telemetry, spans = start(KEEP)
    with remote(1, sampled=False), suppress(KeyError), telemetry.load("m"):
        raise KeyError("absent")
    assert tree(spans()) == ["load m !KeyError"]


def test_kept_runs_have_a_budget(start):
    telemetry, spans = start(oi.Detail(per_second=0.001, keep_unsampled=True))
    for _ in range(30):
        serve(telemetry, fails=True)
    assert sum(span.name == "infer m" for span in spans()) == 10


def test_alone_it_leaves_the_default_budget_for_sampled_runs(configure, app, monkeypatch):
    monkeypatch.setenv("OTEL_INFER_DETAIL_KEEP_UNSAMPLED", "true")
    telemetry = configure(tracer_provider=app.provider)
    serve(telemetry, fails=True)
    for _ in range(100):
        with telemetry.run("m") as run, run.job(JOB):
            pass
    telemetry.flush()
    assert sum(span.failed for span in app.spans) == 2
    assert sum(span.name == "a" for span in app.spans) < 50
