"""Custom events, their listeners and their statistics."""

import asyncio
import copy
import inspect
import json
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import otel_infer as oi
from otel_infer._run import recording
from support.spans import named

A, B = oi.Job("a"), oi.Job("b")
tokenize, decode = oi.register_event("tokenize"), oi.register_event("decode")


def totals(span, name="tokenize"):
    prefix = f"infer.event.{name}."
    return {k.removeprefix(prefix): v for k, v in span.attributes.items() if k.startswith(prefix)}


class Heard(oi.EventListener):
    def __init__(self):
        self.events = []

    def on_event(self, event, duration_ns, value):
        self.events.append((event.name, duration_ns, value))

    @property
    def names(self):
        return [name for name, _, _ in self.events]


def test_a_name_gives_one_event_from_any_thread_and_keys_turn_back_into_names():
    with ThreadPoolExecutor(8) as pool:
        events = list(pool.map(oi.register_event, [f"raced {n % 50}" for n in range(400)]))
    assert len(set(events)) == len({event.key for event in events}) == 50
    assert all(event.key < 0 and oi.event_name(event.key) == event.name for event in events)
    assert oi.register_event("nn_forward").key == 1
    assert oi.event_name(1) == "nn_forward"
    assert [oi.event_name(key) for key in (-70_000, 0)] == ["undef(-70000)", "undef(0)"]
    assert copy.deepcopy(tokenize) is pickle.loads(pickle.dumps(tokenize)) is tokenize


def test_totals_become_attributes_of_the_innermost_job_or_run_by_every_route(traced):
    with traced.run("m") as run:
        with tokenize:
            time.sleep(0.002)
        with run.job(A):
            for tokens in (3, np.int64(4)):
                with tokenize:
                    tokenize.add(tokens)
            run.begin(B)
            tokenize.start()
            tokenize.end(0.5)
            decode.add(9)
            run.end(B)
    spans = traced.spans()
    of_run, of_a, of_b = (totals(named(spans, name)) for name in ("infer m", "a", "b"))
    assert of_run.pop("duration_ns") >= 2e6
    assert 0 < of_a.pop("duration_ns") < named(spans, "a").end - named(spans, "a").start
    assert of_run == {"count": 1}
    assert of_a == {"count": 2, "value": 7}
    assert of_b["value"] == 0.5
    assert type(of_a["value"]) is int
    assert totals(named(spans, "b"), "decode") == {"count": 1, "value": 9}


def test_a_run_without_job_spans_takes_its_jobs_events_even_from_a_bare_thread(http, configure):
    def work():
        with run.job(A), tokenize:
            pass

    telemetry = configure(**http.settings, detail=oi.Detail(ratio=0))
    with telemetry.run("m") as run, ThreadPoolExecutor(1) as pool:
        work()
        pool.submit(work).result()
    assert telemetry.flush()
    assert [totals(span)["count"] for span in http.spans] == [2]


def test_outside_a_run_they_go_to_the_current_span(captured):
    with tokenize, captured.tracer.start_as_current_span("request"):
        for _ in range(2):
            with tokenize:
                tokenize.add(5)
        with captured.telemetry.run("m"), decode:
            pass
    assert captured.tree("infer.event.tokenize.value", "infer.event.decode.count") == (
        "request infer.event.tokenize.value=10\n  infer m infer.event.decode.count=1"
    )


def test_it_is_reentrant():
    with Heard().subscribe(tokenize) as heard, tokenize:
        tokenize.add(1)
        time.sleep(0.002)
        with tokenize:
            tokenize.add(2)
    (_, inner, two), (_, outer, one) = heard.events
    assert one == 1
    assert two == 2
    assert outer >= inner + 2e6


def test_it_decorates_functions_and_coroutines_and_tasks_do_not_cross(captured):
    @tokenize
    async def wait(seconds):
        tokenize.add(seconds)
        await asyncio.sleep(seconds)

    @decode
    def fail():
        """Its docstring."""
        raise KeyError

    async def serve():
        await asyncio.gather(wait(0.01), wait(0.03), wait(0.02))

    with Heard().subscribe(tokenize) as heard, captured.telemetry.run("m"):
        asyncio.run(serve())
        with pytest.raises(KeyError):
            fail()
    assert sorted(value for _, _, value in heard.events) == [0.01, 0.02, 0.03]
    assert all(duration >= value * 0.9e9 for _, duration, value in heard.events)
    assert totals(captured.span("infer m"), "decode")["count"] == 1
    assert inspect.iscoroutinefunction(wait)
    assert fail.__doc__ == "Its docstring."


def test_decorating_a_generator_is_refused():
    with pytest.raises(TypeError, match="use `with` inside it"):
        tokenize(lambda: (yield))


def test_threads_lose_no_count(traced):
    together = threading.Barrier(4)

    def work(number):
        with run.job(oi.Job(f"t{number}")):
            together.wait()
            for _ in range(1000):
                with tokenize:
                    pass
                with decode:
                    decode.add(number)

    with traced.run("m") as run, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    spans = traced.spans()
    for n in range(4):
        span = named(spans, f"t{n}")
        assert totals(span)["count"] == 1000
        assert totals(span, "decode")["value"] == 1000 * n


def test_misuse_is_logged_and_never_raised(captured, caplog):
    with captured.telemetry.run("m"):
        tokenize.end(3)
        with decode:
            for value in ("seven", float("nan"), np.ones(2)):
                decode.add(value)
    assert totals(captured.span("infer m")) == {}
    assert "value" not in totals(captured.span("infer m"), "decode")
    assert "had not started it" in caplog.text
    assert "not a finite number" in caplog.text


def test_totals_stay_true_past_the_limit_on_slices(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_MAX_EVENT_SLICES", 5)
    telemetry = configure(chrome_trace=tmp_path / "t.json")
    with telemetry.run("m"):
        for _ in range(100):
            with tokenize:
                tokenize.add(2)
    assert telemetry.flush()
    run, *slices = [e for e in json.loads((tmp_path / "t.json").read_text()) if e["ph"] == "X"]
    assert run["args"]["infer.event.tokenize.count"] == 100
    assert run["args"]["infer.event.tokenize.value"] == 200
    assert [timing["args"]["value"] for timing in slices] == [2] * 5


def test_listeners_subscribe_to_all_or_some_and_unsubscribe(captured):
    with Heard() as everything, Heard().subscribe(tokenize, "decode") as some:
        some.subscribe(tokenize)
        with captured.telemetry.run("m"), oi.register_event("made later"), tokenize:
            pass
        some.unsubscribe(tokenize)
        tokenize.add(1)
        decode.add(1)
    decode.add(1)
    assert everything.names == ["tokenize", "made later", "nn_forward", "tokenize", "decode"]
    assert some.names == ["tokenize", "decode"]


def test_a_listener_that_raises_harms_nothing(caplog):
    class Broken(oi.EventListener):
        def on_event(self, *_):
            raise RuntimeError("listener bug")

    with Broken(), Heard() as heard, tokenize:
        pass
    assert heard.names == ["tokenize"]
    assert "listener bug" in caplog.text


def test_statistics_skip_each_events_warmups_and_print_the_report():
    statistics, long_name = oi.EventStatistics(warmups=2), oi.register_event("a rather long name")
    for microseconds in (900, 900, 10, 30):
        statistics.on_event(tokenize, microseconds * 1000, 5)
    for microseconds in (900, 900, 120):
        statistics.on_event(decode, microseconds * 1000, None)
    statistics.on_event(long_name, 1, None)
    assert statistics.report().splitlines() == [
        "key                 count    avg    min    max    p50    p95    p99    sum    pct  value",
        "----------------------------------------------------------------------------------------",
        "tokenize                2   20.0   10.0   30.0   10.0   30.0   30.0   40.0  25.0%     10",
        "decode                  1  120.0  120.0  120.0  120.0  120.0  120.0  120.0  75.0%",
        "a rather long name  no more samples (1) than warm-ups (2)",
        "(times in µs)",
    ]
    assert statistics.result(tokenize.key) == statistics.result("tokenize")
    with pytest.raises(LookupError, match="'a rather long name' has no more samples"):
        statistics.result(long_name)

    statistics.reset(tokenize)
    assert statistics.result(decode).count == 1
    statistics.reset()
    with pytest.raises(LookupError, match="'decode' has never been recorded"):
        statistics.result(decode)


def test_percentiles_are_within_one_percent_from_a_bounded_histogram():
    durations = np.random.default_rng(0).lognormal(10, 2, 50_000).astype(int)
    statistics = oi.EventStatistics()
    for duration in durations.tolist():
        statistics.on_event(tokenize, duration, None)
    result = statistics.result(tokenize)
    expected = np.percentile(durations, [50, 95, 99])
    assert [result.p50_ns, result.p95_ns, result.p99_ns] == pytest.approx(expected, rel=0.01)
    assert len(statistics._samples["tokenize"].durations._buckets) < 2000


def test_tasks_and_workers_add_to_the_timing_that_started_them(captured):
    async def count(tokens):
        tokenize.add(tokens)

    async def serve():
        with tokenize:
            await asyncio.gather(count(1), asyncio.to_thread(tokenize.add, 2))
        with decode:
            late = asyncio.create_task(asyncio.to_thread(decode.add, 4))
        await late

    with captured.telemetry.run("m"):
        asyncio.run(serve())
    span = captured.span("infer m")
    assert totals(span, "tokenize")["count"] == 1
    assert totals(span, "tokenize")["value"] == 3
    assert totals(span, "decode")["count"] == 2
    assert totals(span, "decode")["value"] == 4


def test_past_the_limit_on_job_totals_events_count_toward_the_run(http, configure):
    telemetry = configure(**http.settings, max_spans_per_run=1)
    with telemetry.run("m") as run:
        for _ in range(16384 + 10):
            run.begin(A)
            with tokenize:
                pass
            run.end(A)
    assert telemetry.flush()
    assert totals(named(http.spans, "infer m"))["count"] == 10
