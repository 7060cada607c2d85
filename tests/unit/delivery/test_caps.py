"""The caps on the spans of a run and of a trace, and which jobs they keep."""

import json
import time

import pytest

import otel_infer as oi
from support.spans import named, tree

A = oi.Job("a")


@pytest.fixture(params=["replay", "direct"])
def capped(request, http, app, configure):
    def make(**caps):
        direct = http.settings if request.param == "direct" else {}
        return configure(tracer_provider=app.provider, detail=oi.Detail(), **direct, **caps)

    return make


def test_the_outermost_and_longest_are_kept_and_the_rest_counted(capped, app, http, tmp_path):
    telemetry = capped(max_spans_per_run=4, chrome_trace=tmp_path / "t.json")
    with telemetry.run("m") as run:
        origin = time.monotonic_ns()
        time.sleep(0.001)

        def record(name, start, end, parent=None, error=None):
            return run.record(
                oi.Job(name), origin + start, origin + end, parent=parent, error=error
            )

        record("brief", 0, 5)
        block = record("block", 10, 500)
        record("short", 10, 20, block)
        record("long", 20, 400, block)
        record("middling", 500, 600)
        record("failed", 600, 601, error=OSError())
    assert telemetry.flush()
    spans = app.spans + http.spans
    assert tree(spans) == ["infer m", "  block", "    long", "  middling", "  failed !OSError"]
    assert named(spans, "infer m").attributes["infer.jobs.dropped"] == 2
    assert oi.Stats(exported=4, dropped=2) in telemetry.stats().values()
    assert sum(e["ph"] == "X" for e in json.loads((tmp_path / "t.json").read_text())) == 7


def test_the_runs_of_one_trace_share_a_cap(capped, app, http):
    telemetry = capped(max_spans_per_trace=25)
    for _ in range(2):
        with app.tracer.start_as_current_span("generate"):
            for _ in range(4):
                with telemetry.run("step") as run:
                    for _ in range(10):
                        run.begin(A)
                        run.end(A)
    assert telemetry.flush()
    assert tree(app.spans + http.spans).count("    a") == 2 * 25
    dropped = [s.attributes.get("infer.jobs.dropped") for s in app.spans if s.name == "infer step"]
    assert dropped == [None, None, 5, 10] * 2


def test_spans_started_inside_jobs_are_never_orphaned(capped, app, http):
    telemetry = capped(max_spans_per_run=2)
    with telemetry.run("m") as run:
        for number in range(4):
            with run.job(oi.Job(f"job{number}")):
                app.tracer.start_span("inside").end()
                time.sleep(0.001 * number)
    assert telemetry.flush()
    lines = tree(app.spans + http.spans)
    assert lines == [
        "infer m",
        "  job0",
        "    inside",
        "  job1",
        "    inside",
        "  inside",
        "  inside",
    ]


def test_an_executors_links_do_not_crowd_out_its_failed_and_longest_jobs(capped, app, http):
    telemetry = capped(max_spans_per_run=2)
    jobs = [oi.CallableJob(f"brief{n}", int) for n in range(3)]
    jobs += [oi.CallableJob("long", lambda: time.sleep(0.2)), oi.CallableJob("bad", lambda: 1 / 0)]
    with pytest.raises(ZeroDivisionError):
        oi.LinearExecutor(telemetry, "m", jobs).run()
    assert telemetry.flush()
    assert tree(app.spans + http.spans)[1:] == ["  long", "  bad !ZeroDivisionError"]


def test_runs_that_are_open_together_share_the_cap(capped, app, http):
    telemetry = capped(max_spans_per_trace=5)
    with telemetry.run("outer") as outer, telemetry.run("inner") as inner:
        for run in (outer, inner) * 5:
            with run.job(A):
                app.tracer.start_span("inside").end()
    assert telemetry.flush()
    assert [line.strip() for line in tree(app.spans + http.spans)].count("a") == 5
