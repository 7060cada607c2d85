"""An ordinary run is started and ended by the C core, and is just like one that Python handles."""

import asyncio
import contextlib
import contextvars
import gc
import sys
import threading
import time
import weakref
from array import array
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import sampling

import otel_infer as oi
from otel_infer._delivery import worker
from otel_infer._run import run as run_module
from otel_infer._run.generation import Generation
from otel_infer._run.stage import Stage
from otel_infer._util.interrupts import ENTERING_IS_EXPOSED
from otel_infer._verdict import baseline, calls
from otel_infer._verdict.baseline import Fit
from otel_infer.adapters import TracedEngine, TracedModel
from support.native_calls import our_calls_in, warm
from support.providers import stock_provider
from support.spans import tree, unchanging

pytestmark = pytest.mark.usefixtures("native")

JOB = oi.Job("a")


@pytest.fixture(autouse=True)
def _no_run_is_slow_by_accident(monkeypatch):
    """Otherwise a busy machine would send some down the Python path."""
    monkeypatch.setattr(baseline, "MIN_EXCESS_NS", 10**12)


def test_telemetry_run_only_finds_its_model_in_python(http, configure):
    telemetry = configure(**http.settings)
    warm(telemetry)

    def serve():
        with telemetry.run("m"):
            pass

    guarded = ["Run.__enter__"] * ENTERING_IS_EXPOSED
    assert our_calls_in(serve) == ["Telemetry.run", "Telemetry._spec", *guarded]


def annotate(run, tracer):
    assert trace.get_current_span() is run.span
    run.span.set_attribute("mine", 1)
    run.span.add_event("seen")
    run.span.update_name("renamed")


def start_a_span(run, tracer):
    assert baggage.get_baggage("tenant") == "a"
    tracer.start_span("inside").end()


def time_jobs(run, tracer):
    with run.job(JOB) as span:
        span.set_attribute("mine", 2)
        run.begin(JOB)
        run.end(JOB)
        tracer.start_span("inside").end()


def time_jobs_in_a_loop(run, tracer):
    for _ in range(3):
        run.begin(JOB)
        run.begin(JOB)
        run.end(JOB)
        run.end(JOB)


def count_events(run, tracer):
    oi.register_event("tokens").add(3)


def leave_a_job_open(run, tracer):
    run.begin(JOB)


def fail(run, tracer):
    run.begin(JOB)
    raise KeyError("k")


@pytest.mark.parametrize("ratio", [0, 1])
@pytest.mark.parametrize(
    "inside",
    [
        *(lambda *_: None, annotate, start_a_span, time_jobs, time_jobs_in_a_loop),
        *(count_events, leave_a_job_open, fail),
    ],
)
def test_its_spans_are_those_of_the_python_path(http, configure, inside, ratio, monkeypatch):
    def serve(is_native):
        with stock_provider(http) as provider:
            telemetry = configure(tracer_provider=provider, detail=oi.Detail(ratio))
            tracer = provider.get_tracer("app")
            warm(telemetry)
            http.bodies.clear()
            token = context.attach(baggage.set_baggage("tenant", "a"))
            with tracer.start_as_current_span("request") as request:
                run = telemetry.run("m", attributes={"given": 1}, input_shapes=[(1,)])
                with contextlib.suppress(KeyError), run:
                    inside(run, tracer)
                assert trace.get_current_span() is request
            context.detach(token)
            assert (run._plan is not None) == is_native
        spans = sorted(http.spans, key=lambda span: span.start)
        return tree(spans), [
            (unchanging(s.attributes), s.raw.flags, [e.name for e in s.raw.events]) for s in spans
        ]

    natively = serve(True)
    monkeypatch.setattr(run_module, "make_plan", lambda spec, route: None)
    assert natively == serve(False)


@pytest.mark.parametrize("ratio", [0, 1])
@pytest.mark.parametrize("cap", [8000, 10], ids=["with room", "in a full trace"])
@pytest.mark.parametrize("inside", [lambda *_: None, annotate, time_jobs, fail])
def test_a_generations_steps_are_those_of_the_python_path(
    http, configure, inside, cap, ratio, monkeypatch
):
    def generate(telemetry, model, tracer):
        runs = [model.run(lambda: {"ids": (1, 1)}, target=model) for _ in range(12)]
        with Generation("m", "toy", telemetry._host.route, None, [], [id(model)]) as whole:
            whole.count_input(1, 5)
            whole.begin_decoding(1)
            for run in runs:
                with contextlib.suppress(KeyError), run:
                    if run is runs[4]:
                        inside(run, tracer)
        return runs

    def serve():
        with stock_provider(http) as provider:
            settings = {"detail": oi.Detail(ratio), "max_spans_per_trace": cap}
            telemetry = configure(tracer_provider=provider, **settings)
            given = telemetry, TracedModel(telemetry._host, "m", "toy"), provider.get_tracer("app")
            warm(telemetry, lambda: generate(*given))
            provider.force_flush()
            http.bodies.clear()
            runs = generate(*given)
        spans = sorted(http.spans, key=lambda span: span.start)
        described = [unchanging(span.attributes) for span in spans if span.name != "generate m"]
        return runs[3], tree(spans), described

    monkeypatch.setattr(calls, "MIN_EXCESS_NS", 10**12)
    step, *natively = serve()
    assert (step._plan is not None, step._is_judged) == (True, bool(ratio))
    monkeypatch.setattr(run_module, "make_plan", lambda spec, route: None)
    assert natively == [*serve()[1:]]


def test_each_of_many_steps_is_in_the_totals_of_its_generation_and_its_call(http, configure):
    def generate():
        with Stage("call m", route, None, "m") as call:
            with Generation("m", "toy", route, None, [], [id(model)]) as whole:
                whole.begin_decoding(1)
                for _ in range(150):
                    with model.run(lambda: {"ids": (1, 1)}, target=model) as run:
                        pass
                    runs.append(run)
                    assert len(whole._noted_runs) <= 64
            stages[:] = call, whole

    telemetry, runs, stages = configure(**http.settings, detail=oi.Detail(ratio=0)), [], []
    model, route = TracedModel(telemetry._host, "m", "toy"), telemetry._host.route
    warm(telemetry, generate)
    assert our_calls_in(generate).count("Run._leave_stage") < 50
    runs_ns = sum(run.end_ns - run.start_ns for run in runs[-150:])
    assert [(one._totals.runs, one._totals.runs_ns) for one in stages] == [(150, runs_ns)] * 2


def test_a_large_run_pays_for_its_jobs_before_the_next_is_picked(http, configure):
    def infer(jobs):
        with telemetry.run("m") as run:
            for _ in range(jobs):
                run.begin(JOB)
                run.end(JOB)
        return run

    telemetry = configure(**http.settings, detail=oi.Detail(per_second=0.001))
    warm(telemetry)
    telemetry._route.policy.budget("m").picked.fields[1] = -1e12  # a full bucket
    runs = [infer(5000) for _ in range(5)]
    assert all(run._plan is not None for run in runs)
    assert [run.detailed for run in runs] == [True, False, False, False, False]


@pytest.mark.parametrize("most_jobs", [10**6, 8], ids=["with room", "in a full ring"])
def test_detailed_runs_that_share_a_record_keep_their_own_jobs(
    http, configure, monkeypatch, most_jobs
):
    monkeypatch.setattr(worker, "_MAX_JOBS", most_jobs)
    telemetry, runs = configure(**http.settings, detail=oi.Detail()), []
    warm(telemetry)
    http.bodies.clear()
    for count in range(8):
        with telemetry.run("m") as run:
            for _ in range(count):
                run.begin(job := oi.Job(f"of {count}"))
                run.end(job)
        run.begin(JOB)  # It is too late.
        run.record(JOB, 0, 1)
        runs.append(run)
    assert telemetry.flush()
    assert any(run._is_judged for run in runs) == (most_jobs == 8)
    for count, run in enumerate(runs):
        jobs = [span.name for span in http.spans if span.parent_id == f"{run._span_id:016x}"]
        assert jobs == [f"of {count}"] * count


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_decode_like_the_last_takes_no_python_and_is_like_any_other(
    http, configure, in_flight, is_remote
):
    def decode(context, tokens=2):
        steps.append(engine.step({"a": tokens - 1, "b": 1}, context))
        steps[-1].begin()
        if len(steps) >= in_flight:
            steps[-in_flight].end()

    telemetry, steps = configure(**http.settings, detail=oi.Detail(ratio=0)), []
    model = TracedModel(telemetry._host, "m", "toy")
    engine = TracedEngine(model, "toy", why_no_jobs="none", is_remote=is_remote)
    warm(telemetry, lambda: decode(1000))
    decode(1000), decode(1000)
    busy_ns, ended = engine._ledger.busy_ns, len(steps) - in_flight + 1
    called = set(our_calls_in(lambda: [decode(1001), decode(1002)]))
    assert called == {"TracedEngine.step"}
    assert not trace.get_current_span().get_span_context().is_valid
    runs = [step.run for step in steps[ended : ended + 2]]
    assert engine._ledger.busy_ns - busy_ns == sum(run.end_ns - run.start_ns for run in runs)
    assert bool(engine._ledger.step_began_ns) == (in_flight > 1)
    with engine.step({"a": 1, "b": 1}, runs[-1]._shapes[-1][1][0]) as in_python:
        pass
    for name in ("_spec", "_shapes", "_size", "_is_remote"):
        assert getattr(runs[-1], name) == getattr(in_python.run, name)
    for unlike in ((999,), (2000,), (2000, 3)):
        assert "Step._estimate" in our_calls_in(lambda given=unlike: [decode(*given) for _ in "12"])


@pytest.mark.parametrize("is_remote", [False, True])
def test_runs_that_share_a_record_keep_their_own_ids_and_state(http, configure, is_remote):
    telemetry = configure(**http.settings, detail=oi.Detail(ratio=0))
    warm(telemetry)
    http.bodies.clear()
    flags, states = trace.TraceFlags(1), ["", "a=1", "a=1", "b=2"]
    with telemetry._destinations.worker.paused():
        for number, state in enumerate(states, 1):
            ids = 2**128 - number, 2**64 - number
            state = trace.TraceState.from_header([state])
            parent = trace.NonRecordingSpan(trace.SpanContext(*ids, is_remote, flags, state))
            with trace.use_span(parent), telemetry.run("m"):
                pass
    assert telemetry.flush()
    sent = [span.raw for span in http.spans]
    assert [(one.trace_id, one.parent_span_id, one.trace_state, one.flags) for one in sent] == [
        ((2**128 - n).to_bytes(16), (2**64 - n).to_bytes(8), state, 0x101 | 0x200 * is_remote)
        for n, state in enumerate(states, 1)
    ]


@contextlib.contextmanager
def on_calling(name, action):
    """Act as a finalizer or a signal's handler would, just as a function of that name begins."""

    def watch(frame, happening, _):
        if happening == "call" and frame.f_code.co_name == name:
            sys.setprofile(None)
            action()

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_the_context_may_be_freed_while_a_run_joins_its_stage(http, configure):
    telemetry = configure(**http.settings)
    warm(telemetry)
    with Stage("whole", telemetry._host.route):
        token = context.attach(baggage.set_baggage("tenant", "a"))
        with on_calling("_join_stage", lambda: context.detach(token)), telemetry.run("m") as run:
            assert baggage.get_baggage("tenant") == "a"
    assert run._plan is not None


def test_a_run_that_is_interrupted_as_it_leaves_its_stage_counts_once(http, configure):
    def interrupt():
        raise KeyboardInterrupt

    telemetry = configure(**http.settings, detail=oi.Detail(ratio=0))
    warm(telemetry)
    with Stage("whole", telemetry._host.route), Stage("part", telemetry._host.route) as stage:
        stage.on_child_end = (heard := []).append
        with pytest.raises(KeyboardInterrupt), on_calling("add_run", interrupt), telemetry.run("m"):
            pass
        assert trace.get_current_span() is stage.span
    assert len(heard) == 1


def test_steps_within_another_stage_keep_their_kinds(http, configure):
    telemetry = configure(**http.settings, detail=oi.Detail(ratio=0))
    model, route = TracedModel(telemetry._host, "m", "toy"), telemetry._host.route

    def call():
        with model.run(target=model):
            pass

    warm(telemetry, call)
    http.bodies.clear()
    with telemetry._destinations.worker.paused():
        with Generation("g", "toy", route, None, [], [id(model)]) as whole, Stage("part", route):
            whole.begin_decoding(1)
            call()
            call()
        call()
    assert telemetry.flush()
    runs = sorted((span for span in http.spans if span.name == "infer m"), key=lambda s: s.start)
    assert [run.attributes.get("infer.step.kind") for run in runs] == ["prefill", "decode", None]


def test_a_timed_event_reaches_the_span(http, configure):
    telemetry = configure(**http.settings, detail=oi.Detail(ratio=0))
    warm(telemetry)
    with telemetry.run("m") as run:
        run.begin(JOB), run.end(JOB)
        with oi.register_event("e"):
            pass
    assert telemetry.flush()
    assert http.spans[-1].attributes["infer.event.e.count"] == 1


def test_what_begins_to_listen_hears_the_very_next_run(http, configure):
    class Counting(oi.ExecutionObserver):
        runs = 0

        def on_run_end(self, run, outcome):
            self.runs += 1

    telemetry, observer = configure(**http.settings), Counting()
    warm(telemetry)
    with oi.EventStatistics().subscribe("nn_forward") as statistics:
        warm(telemetry)
    warm(telemetry)
    telemetry.add_observer(observer)
    warm(telemetry)
    telemetry.remove_observer(observer)
    warm(telemetry)
    assert statistics.result("nn_forward").count == 20
    assert observer.runs == 20
    assert len(http.spans) == 100


def test_a_slow_run_gets_its_verdict_and_keeps_its_jobs(http, configure, monkeypatch):
    def serve(seconds=0):
        with telemetry.run("m") as run:
            run.begin(JOB)
            time.sleep(seconds)
            run.end(JOB)
        return run

    monkeypatch.setattr(baseline, "MIN_EXCESS_NS", 10**6)
    telemetry = configure(**http.settings, detail=oi.Detail(keep_if_slow="auto"))
    warm(telemetry, serve)
    run = serve(0.5)
    assert run._plan is not None
    assert run.detailed
    assert telemetry.flush()
    assert http.spans[-2].attributes["infer.slow.excess_ns"] > 4e8


@pytest.mark.parametrize("pause", [None, "sleep", "compile"])
def test_a_wide_limit_spares_python_unless_the_run_was_held_up(http, configure, pause):
    telemetry = configure(**http.settings, detail=oi.Detail(ratio=0))
    warm(telemetry)
    with telemetry._destinations.worker.paused():
        # Up to 1,000 times the typical 1 ms is ordinary, with a pause of at most 99 ms.
        limits = array("d", [100, 1000, False, 0, 10, 1, 1e6])
        telemetry._route.judge.baseline("m").limits = limits.tobytes()
        with telemetry.run("m") as run:
            until = time.thread_time() + 0.11
            while pause != "sleep" and time.thread_time() < until:
                pass
            time.sleep(0.11 * (pause == "sleep"))
            run.note_compilation(10**8 * (pause == "compile"))
    off_core_ns = run.end_ns - run.start_ns - run._counters.figures()[0]
    assert run._is_judged == (pause is not None or off_core_ns > 99e6)


@given(st.lists(st.tuples(st.integers(1, 999), st.integers(1, 10**7)), min_size=1), st.data())
def test_its_limit_is_that_of_the_fit(native, knots, data):
    sizes, durations = map(list, zip(*sorted(dict(knots).items()), strict=True))
    is_short = data.draw(st.booleans())
    limits = array("d", [2, 3, is_short, 1000, 1500, *chain(*sorted(dict(knots).items()))])
    size = data.draw(st.integers(1, 2000))
    typical = Fit(sizes, durations).typical(size)
    work, pause = (typical + data.draw(st.sampled_from([-1, 1])) for _ in range(2))
    times = 3 if pause < typical or (is_short and work < typical) else 2
    most = max(times * typical, typical + 1000)
    baseline = native.BaselineBase()
    baseline.limits = limits.tobytes()
    answers = [baseline.is_within_limit(size, most + n, work, pause) for n in (-1, 1)]
    assert answers == [size <= 1500, False]


HALF = sampling.TraceIdRatioBased(0.5)


@pytest.mark.parametrize(
    "sampler",
    [
        *(sampling.DEFAULT_ON, sampling.DEFAULT_OFF, sampling.ALWAYS_ON, sampling.ALWAYS_OFF, HALF),
        sampling.ParentBasedTraceIdRatio(0.3),
        sampling.ParentBased(HALF, sampling.ALWAYS_OFF, HALF, HALF, sampling.ALWAYS_ON),
    ],
    ids=lambda sampler: sampler.get_description()[:40],
)
def test_it_samples_as_the_providers_sampler_would(http, configure, sampler):
    kept, state = set(), trace.TraceState([("vendor", "x")])
    with stock_provider(http, sampler=sampler) as provider:
        telemetry = configure(tracer_provider=provider, detail=oi.Detail(ratio=0))
        warm(telemetry)
        http.bodies.clear()
        for number in range(1, 201):
            ids = number * 0x9E3779B97F4A7C15, number
            parent = trace.SpanContext(*ids, number % 4 > 1, trace.TraceFlags(number % 2), state)
            span = trace.NonRecordingSpan(parent) if number % 5 else trace.INVALID_SPAN
            with trace.use_span(span):
                with telemetry.run("m") as run:
                    own = run.span.get_span_context()
                result = sampler.should_sample(None, own.trace_id, "infer m")
            assert run._plan is not None
            assert own.trace_flags.sampled == result.decision.is_sampled()
            assert own.trace_state == (result.trace_state or trace.TraceState())
            if own.trace_flags.sampled:
                kept.add(f"{own.span_id:016x}")
    assert {span.span_id for span in http.spans} == kept


def test_it_keeps_to_the_budget_and_the_ratio(http, configure):
    def detailed(detail, runs):
        telemetry, count = configure(**http.settings, detail=detail), 0
        for _ in range(runs):
            with telemetry.run("m") as run:
                count += run.detailed
        return count

    assert detailed(oi.Detail(ratio=0.1, per_second=1e-9), 2000) == 10
    assert 300 < detailed(oi.Detail(ratio=0.25), 2000) < 700


def test_it_takes_tokens_from_the_same_bucket_as_python(http, configure):
    def is_detailed(in_python):
        with telemetry.run("outer") if in_python else contextlib.nullcontext():
            with telemetry.run("m") as run:
                assert (run._plan is None) == in_python
        return run.detailed

    telemetry = configure(**http.settings, detail=oi.Detail(per_second=1e-9))
    assert is_detailed(in_python=True)
    assert [is_detailed(in_python=n % 2 == 1) for n in range(13)] == [True] * 9 + [False] * 4


def test_a_stream_that_is_left_early_is_the_parent_of_nothing_later(http, configure):
    async def stream():
        with telemetry.run("m") as run:
            yield run

    async def consume():
        async for run in stream():
            assert run._plan is not None
            break
        await asyncio.sleep(0.01)
        return trace.get_current_span()

    telemetry = configure(**http.settings)
    warm(telemetry)
    assert not asyncio.run(consume()).get_span_context().is_valid
    assert telemetry.flush()
    assert len(http.spans) == 21


def test_a_run_in_the_ring_keeps_nothing_of_the_requests_alive(http, configure):
    variable = contextvars.ContextVar("v")

    def serve():
        variable.set(tensor := set())
        with provider.get_tracer("app").start_as_current_span("request") as request:
            with telemetry.run("m"):
                pass
        return weakref.ref(tensor), weakref.ref(request)

    with stock_provider(http) as provider:
        telemetry = configure(tracer_provider=provider)
        warm(telemetry)
        with telemetry._destinations.worker.paused():
            references = contextvars.Context().run(serve)
            gc.collect()
            assert len(telemetry._destinations.worker.ring) == 1
            assert [reference() for reference in references] == [None, None]


def test_threads_lose_nothing_when_the_ring_is_full_or_after_shutdown(http, monkeypatch):
    monkeypatch.setattr(worker, "_MAX_RUNS", 8)
    telemetry = oi.configure(**http.settings, detail=oi.Detail(ratio=0))

    def serve(_):
        for _ in range(500):
            with telemetry.run("m"):
                pass

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(8)))
    assert telemetry.shutdown(60)
    serve(0)
    assert telemetry.stats()["otlp"] == oi.Stats(exported=4000, dropped=500)
    assert len({span.span_id for span in http.spans}) == 4000


def test_a_run_that_is_open_at_shutdown_is_counted(http):
    telemetry = oi.configure(**http.settings)
    warm(telemetry)
    with telemetry.run("m"):
        telemetry.shutdown()
    assert telemetry.stats()["otlp"] == oi.Stats(exported=20, dropped=1)


def test_without_a_worker_runs_deliver_themselves(http, configure, monkeypatch):
    start = threading.Thread.start

    def refuse_ours(thread):
        if thread.name == "otel-infer runs":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refuse_ours)
    telemetry = configure(**http.settings)
    for _ in range(3):
        warm(telemetry)
    assert len(http.spans) == 60


@pytest.mark.parametrize("detail", [oi.Detail(), oi.Detail(keep_if_failed=True)])
def test_the_ring_does_not_fill_with_jobs_that_are_never_reused(
    http, configure, monkeypatch, detail
):
    monkeypatch.setattr(worker, "_MAX_NEW_JOBS", 100)
    monkeypatch.setattr(worker, "_TICK_SECONDS", 1000)
    telemetry = configure(**http.settings, detail=detail)
    for number in range(50):
        with telemetry.run(f"model {number}") as run:
            for job in [oi.Job(f"job {number} {n}") for n in range(10)]:
                run.begin(job)
                run.end(job)
    assert len(telemetry._destinations.worker.ring) <= 10
    assert telemetry.flush()
    assert sum(span.name.startswith("infer ") for span in http.spans) == 50


def test_an_ordinary_run_that_is_not_detailed_lets_go_of_its_jobs(http, configure):
    telemetry = configure(**http.settings, detail=oi.Detail(keep_if_failed=True))
    warm(telemetry)
    job = oi.Job("job")
    references = sys.getrefcount(job)
    with telemetry.run("m") as run:
        handle = run.record(job, run.start_ns, run.start_ns)
    assert sys.getrefcount(job) == references
    run.record(job, run.start_ns, run.start_ns, parent=handle)  # It is too late, and harmless.
    assert telemetry.flush()
    assert {span.name for span in http.spans} == {"infer m"}


def test_the_workers_can_tell_when_a_large_run_is_open(http, configure, native):
    def is_large(tokens):
        with telemetry.run("m", input_shapes=[(1, tokens)]) as run:
            runs.append(run)
            return native.is_large_run_open()

    telemetry, runs = configure(**http.settings), []
    warm(telemetry, lambda: is_large(10))
    assert list(map(is_large, (10, 20, 21))) == [False, False, True]
    assert not native.is_large_run_open()
    assert telemetry.flush()
    runs.clear()
    gc.collect()
    assert not native.is_large_run_open()  # The sanitizers would see a read of a freed run.
