"""Which runs get job spans: those picked at random, and those kept as slow or failed."""

import contextlib
import random
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import sampling

import otel_infer as oi
from otel_infer import testing
from otel_infer._delivery import detail
from otel_infer._delivery.detail import DetailPolicy
from support import inference

A = oi.Job("a", "npu")


@pytest.fixture
def infer(clock):
    """Runs that take as long as they are told to, by moving the clock that ends them."""

    def run_for(telemetry, seconds, error=None, model="m"):
        clock.advance(1)  # Runs that began together would be in no fixed order.
        with contextlib.suppress(KeyError), telemetry.run(model) as run, run.job(A):
            clock.advance(seconds)
            if error:
                raise error
        return run.detailed

    return run_for


def test_slow_and_failed_runs_are_kept_after_the_fact(infer):
    with testing.capture(oi.Detail(keep_if_slow=10, keep_if_failed=True)) as captured:
        for seconds, error in [(0, None), (11, None), (0, KeyError()), (0, None)]:
            infer(captured.telemetry, seconds, error)
    assert captured.tree("infer.detailed").splitlines() == [
        "infer m",
        "infer m infer.detailed=True",
        "  a",
        "infer m infer.detailed=True !KeyError",
        "  a !KeyError",
        "infer m",
    ]


@pytest.mark.parametrize(("ratio", "kept"), [(0, "jobs"), (1, None)])
def test_a_slow_run_says_that_it_was_kept_unless_it_was_picked(infer, ratio, kept):
    with testing.capture(oi.Detail(ratio, keep_if_slow=10)) as captured:
        infer(captured.telemetry, 11)
    assert captured.span("infer m").attributes.get("infer.run.kept") == kept


def test_a_failure_alone_is_not_kept_unless_asked(infer):
    with testing.capture(oi.Detail(keep_if_slow=10)) as captured:
        assert [infer(captured.telemetry, s, KeyError()) for s in (0, 11)] == [False, True]


def test_p99_is_each_models_own_and_follows_a_change(infer):
    with testing.capture(oi.Detail(keep_if_slow="p99")) as captured:
        telemetry = captured.telemetry
        assert not any(infer(telemetry, 1 + n) for n in range(100))
        assert [infer(telemetry, seconds) for seconds in (90, 120)] == [False, True]
        assert not infer(telemetry, 500, model="new")
        for n in range(3900):
            infer(telemetry, 1 + n % 10)
        assert [infer(telemetry, seconds) for seconds in (9, 20)] == [False, True]


@pytest.mark.parametrize("order", [(0, 11), (11, 0)])
def test_picked_and_kept_runs_have_a_budget_each_so_neither_starves_the_other(infer, order):
    with testing.capture(oi.Detail(ratio=1, per_second=1e-6, keep_if_slow=10)) as captured:
        counts = [sum(infer(captured.telemetry, seconds) for _ in range(30)) for seconds in order]
    # A run is picked before it is known to be slow.
    assert counts == ([10, 10] if order[0] == 0 else [20, 0])


def test_slow_runs_leave_the_ordinary_run_of_each_second(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(detail, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    policy, picked = DetailPolicy(oi.Detail(1, 1, "auto", True)), 0
    for _ in range(10_000):
        now.seconds += 0.01
        policy.take_keep_token("m", True)
        picked += policy.pick("m", True)
    assert picked in (109, 110)


def test_a_run_that_detail_slowed_does_not_enter_the_p99(infer):
    with testing.capture(oi.Detail(keep_if_slow="p99")) as captured:
        telemetry = captured.telemetry
        telemetry.add_backend(oi.Backend("npu", synchronize=int))
        for n in range(100):
            infer(telemetry, 100 - n)
        for _ in range(100):
            # Were the slowed runs counted, 200 would soon be no longer slow.
            assert not infer(telemetry, 200)
            assert [infer(telemetry, 1000) for _ in range(3)] == [True] * 3


def test_a_span_inside_a_job_that_may_be_discarded_is_no_orphan():
    with testing.capture(oi.Detail(keep_if_failed=True)) as captured:
        with captured.telemetry.run("m") as run, run.job(A):
            captured.tracer.start_span("inside").end()
    assert captured.tree() == "infer m\n  inside"


def test_the_run_span_follows_the_sampler_whatever_detail_says(configure, make_application, infer):
    app = make_application(sampler=sampling.ALWAYS_OFF)
    telemetry = configure(tracer_provider=app.provider, detail=oi.Detail(1, None, 0, True))
    infer(telemetry, 1, KeyError())
    assert telemetry.flush()
    assert app.spans == []


@pytest.mark.parametrize("slow", ["p95", -1, True])
def test_a_bad_threshold_is_refused(slow):
    with pytest.raises(oi.ConfigurationError, match='keep_if_slow must be seconds, or "p99"'):
        oi.Detail(keep_if_slow=slow)


def test_a_profiled_run_is_judged_but_stays_out_of_the_p99(infer):
    class Profiling(oi.ExecutionObserver):
        def on_run_begin(self, run):
            run.mark_profiled()

    with testing.capture(oi.Detail(keep_if_slow="p99")) as captured:
        telemetry, profiling = captured.telemetry, Profiling()
        for n in range(100):
            infer(telemetry, 100 - n)
        telemetry.add_observer(profiling)
        assert all(infer(telemetry, 1000) for _ in range(300))
        telemetry.remove_observer(profiling)
        assert infer(telemetry, 200)


def test_a_backend_changes_nothing_for_a_model_that_has_no_job_on_it(infer):
    with testing.capture(oi.Detail(keep_if_slow=10)) as captured:
        captured.telemetry.add_backend(oi.Backend("gpu", synchronize=int))
        assert [infer(captured.telemetry, s) for s in (0, 11, 0)] == [False, True, False]


@pytest.mark.parametrize("typical_ns", [5_000_000 + 11_000 * step for step in range(5)])
def test_p99_keeps_few_of_a_steady_model_wherever_it_falls_in_a_bucket(typical_ns):
    policy, chance = DetailPolicy(oi.Detail(keep_if_slow="p99")), random.Random(0)
    durations = [typical_ns + chance.randrange(5000) for _ in range(2000)]
    kept = 0
    for duration_ns in durations:
        kept += policy.should_keep("m", duration_ns, failed=False, has_verdict=False)
        policy.learn("m", duration_ns)
    assert kept <= 40


def test_a_service_picks_ten_runs_and_still_keeps_the_slow_and_the_failed(
    configure, app, infer, monkeypatch
):
    monkeypatch.setattr(detail, "time", SimpleNamespace(monotonic=lambda: 0))
    telemetry = configure(tracer_provider=app.provider)
    assert [infer(telemetry, 0.01) for _ in range(40)] == [True] * 10 + [False] * 30
    assert infer(telemetry, 0.01, KeyError())
    assert [infer(telemetry, 1) for _ in range(11)] == [True] * 9 + [False] * 2


def test_auto_is_a_variable_too(http, configure, infer, monkeypatch):
    monkeypatch.setenv("OTEL_INFER_DETAIL_KEEP_IF_SLOW", "Auto")
    telemetry = configure(**http.settings)
    kept = [infer(telemetry, seconds) for seconds in (*[0.01] * 30, 0.012, 0.1)]
    assert kept == [True, *[False] * 30, True]


def test_the_budget_counts_spans_and_a_large_model_leaves_the_slow_runs_theirs(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(detail, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    policy, picked = DetailPolicy(detail.BUDGETED), 0
    for _ in range(4000):
        now.seconds += 0.1
        if policy.pick("m", True):
            policy.charge("m", True, 10_000, kept=False)
            picked += 1
    assert picked in (20, 21)  # 500 spans a second
    assert policy.take_keep_token("m", True)
    policy.charge("m", True, 10_000, kept=True)
    assert not policy.take_keep_token("m", True)


def test_a_run_is_charged_for_its_jobs(http, configure):
    telemetry = configure(**http.settings, detail=oi.Detail(per_second=1e-9))
    assert [inference.infer(telemetry, jobs=2500).detailed for _ in range(3)] == [True, True, False]


def test_by_default_a_large_model_has_few_spans_replayed_and_keeps_those_that_matter(
    configure, app, clock, native, monkeypatch, caplog
):
    def serve(slow_job=None):
        with telemetry.run("m") as run:
            for index, job in enumerate(jobs):
                start = clock.now
                clock.advance(0.001 * (1000 if index == slow_job else 10 if index < 50 else 1))
                run.record(job, start, clock.now)
        return run.detailed

    monkeypatch.setattr(detail, "time", SimpleNamespace(monotonic=lambda: 0))
    telemetry, jobs = configure(tracer_provider=app.provider), [oi.Job(str(n)) for n in range(200)]
    assert [serve() for _ in range(30)] == [True] + [False] * 29
    assert telemetry.flush()
    assert len(app.spans) == 30 + 200
    app.exporter.clear()
    assert serve(slow_job=199)
    assert telemetry.flush()
    run, *kept = app.spans
    assert run.attributes["infer.slow.job"] == "199"
    assert run.attributes["infer.jobs.dropped"] == 184
    assert len(kept) == 16
    assert kept[-1].name == "199"
    assert telemetry.stats()["provider"].dropped == 184
    assert caplog.text == ""


def test_a_detail_that_is_given_gets_every_job_replayed(configure, app):
    telemetry = configure(tracer_provider=app.provider, detail=oi.Detail(keep_if_slow=0))
    inference.infer(telemetry, jobs=200)
    assert telemetry.flush()
    assert len(app.spans) == 201


def test_runs_that_the_sampler_drops_spend_no_budget_of_those_that_it_keeps(configure, app):
    meters = MeterProvider(shutdown_on_exit=False)  # Its operators' metrics take any detailed run.
    budget = oi.Detail(1, 1e-3, keep_if_failed=True)
    telemetry = configure(tracer_provider=app.provider, meter_provider=meters, detail=budget)

    def is_detailed(sampled, fails):
        parent = trace.SpanContext(1, 1, True, trace.TraceFlags(sampled))
        with (
            trace.use_span(trace.NonRecordingSpan(parent)),
            contextlib.suppress(KeyError),
            telemetry.run("m") as run,
        ):
            if fails:
                raise KeyError
        return run.detailed

    for sampled in (False, True):
        counts = [sum(is_detailed(sampled, fails) for _ in range(30)) for fails in (False, True)]
        assert counts == [10, 10]
