"""What counts as slow, on a clock that the tests move."""

import gc
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import otel_infer as oi
from otel_infer import testing
from otel_infer._model.records import ENTRY, NO_PARENT, Record, self_times
from otel_infer._verdict import judge
from support.clock import take_over_upkeep

MS = 1e-3
JOBS = [oi.Job(name) for name in "abcd"]


@pytest.fixture
def serve(configure, clock):
    """Returns the run's verdict as attributes. `times` are those of four jobs, or of all alike."""
    telemetry = configure(detail=oi.Detail(ratio=0))
    maintain = take_over_upkeep(telemetry)

    def run(*times, tokens=16, model="m", jobs=JOBS, profiled=False, is_a_round=True, **counts):
        clock.counts = counts
        with telemetry.run(model, input_shapes=[(1, tokens)]) as one:
            for job, seconds in zip(
                jobs, times if len(times) > 1 else [times[0] / 4] * 4, strict=True
            ):
                start = clock.now
                clock.advance(seconds)
                one.record(job, start, clock.now)
            if profiled:
                one.mark_profiled()
        if is_a_round:
            maintain()
        found = one._mutable_annotations().attributes
        return {k.removeprefix("infer.slow."): v for k, v in found.items() if ".slow." in k}

    run.telemetry = telemetry
    return run


def warm(serve, runs=20, **keywords):
    return [serve(8 * MS, **keywords).get("cause") for _ in range(runs)]


def test_it_is_usable_after_twenty_runs_of_which_some_were_outliers(serve):
    early = [
        serve(seconds).get("cause") for seconds in (2, 1, 0.5, *[8 * MS] * 8, 0.3, *[8 * MS] * 8)
    ]
    assert early == ["first_run", *[None] * 19]
    verdict = serve(24 * MS)
    assert verdict["typical_ns"] == 8_000_000
    assert verdict["excess_ns"] == 16_000_000
    assert verdict["explanation"].startswith("24.0 ms against a typical 8.00 ms: ")


def test_a_run_far_over_the_few_before_it_needs_no_baseline(serve, native):
    warm(serve, 4)
    assert not serve(30 * MS)
    verdict = serve(2 * MS, 2 * MS, 200 * MS, 2 * MS)
    assert verdict["job"] == "c"
    assert verdict["explanation"].startswith("206 ms against 8.00 ms in the 4 runs before it: ")


def test_a_second_run_far_over_the_first_is_judged(serve):
    assert serve(8 * MS)["cause"] == "first_run"
    assert serve(240 * MS)["typical_ns"] == 8_000_000


def test_an_early_run_that_is_only_longer_is_not_slow(serve):
    warm(serve, 4)
    assert not serve(500 * MS, tokens=128)


def test_a_collection_before_the_jobs_does_not_excuse_a_slow_job(serve, clock, native):
    warm(serve)
    clock.counts = {"gc": 300_000_000, "own_gc": 300_000_000}
    with serve.telemetry.run("m", input_shapes=[(1, 16)]) as run:
        clock.collections = [(clock.now, clock.now + 300_000_000)]
        clock.advance(300 * MS)
        for job, seconds in zip(JOBS, (2 * MS, 2 * MS, 500 * MS, 2 * MS), strict=True):
            start = clock.now
            clock.advance(seconds)
            run.record(job, start, clock.now)
    found = run._mutable_annotations().attributes
    assert found["infer.slow.job"] == "c"
    assert "garbage collector held it up for 300 ms" in found["infer.slow.explanation"]


def test_the_top_of_a_tight_distribution_and_a_tiny_excess_are_not_slow(serve):
    warm(serve)
    assert not serve(12 * MS)
    for _ in range(20):
        serve(0.05 * MS, model="tiny")
    assert not serve(0.9 * MS, model="tiny")
    assert serve(2 * MS, model="tiny")


def test_a_burst_of_slow_runs_is_flagged_throughout_and_a_lasting_shift_is_followed(serve):
    warm(serve, 200)
    flagged = [bool(serve(40 * MS)) for _ in range(200)]
    assert all(flagged[:20])
    assert not any(flagged[32:])
    assert serve(120 * MS)["typical_ns"] == 40_000_000
    warm(serve, 200)
    assert serve(24 * MS)["typical_ns"] == 8_000_000


LENGTHS = {
    "uniform": lambda chance: chance.randint(4, 256),
    "heavy-tailed": lambda chance: max(1, round(chance.lognormvariate(3.5, 0.8))),
    "two kinds": lambda chance: 512 if chance.random() < 0.1 else chance.randint(8, 12),
}


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("lengths", LENGTHS)
def test_mixed_lengths_are_ordinary_and_hide_no_collection(serve, lengths, power):
    chance = random.Random(0)

    def cost(tokens):
        return (3 + 3 * (tokens / 16) ** power) * MS * chance.uniform(0.9, 1.1)

    drawn = [LENGTHS[lengths](chance) for _ in range(1000)]
    assert sum(bool(serve(cost(tokens), tokens=tokens)) for tokens in drawn) < 20
    collected = round(2 * cost(10) * 1e9)
    assert serve(3 * cost(10), tokens=10, own_gc=collected, gc=collected)["cause"] == "gc"


def test_a_time_that_varies_for_no_reason_that_we_see_widens_the_limit(serve):
    chance = random.Random(0)
    assert sum(bool(serve(chance.lognormvariate(-4, 0.7))) for _ in range(2000)) < 50
    assert serve(2)


def test_collections_that_keep_coming_are_never_ordinary(serve):
    warm(serve)
    for _ in range(100):
        warm(serve, 3)
        assert serve(24 * MS, own_gc=16e6, gc=16e6)["cause"] == "gc"


def test_when_all_jobs_slow_alike_the_largest_is_not_blamed(serve, native):
    for _ in range(20):
        serve(7 * MS, MS, MS, MS)
    assert serve(21 * MS, 3 * MS, 3 * MS, 3 * MS)["cause"] == "unknown"
    assert serve(27 * MS, MS, MS, MS)["job"] == "a"


def test_a_job_is_known_by_its_name_and_a_new_name_may_stand_in_for_an_old(serve, native):
    for number in range(20):
        serve(8 * MS, jobs=[oi.Job(name) for name in ("a", "b", "c", f"step {number}")])
    renamed = [*JOBS[:3], oi.Job("step 99")]
    assert serve(2 * MS, 40 * MS, 2 * MS, 2 * MS, jobs=renamed)["job"] == "b"
    assert "against 2.00 ms" in serve(2 * MS, 2 * MS, 2 * MS, 40 * MS, jobs=renamed)["explanation"]


def test_new_shapes_and_pauses_explain_nothing_where_they_are_harmless(serve, clock, native):
    warm(serve)
    for tokens in range(10, 15):
        serve(8 * MS, tokens=tokens)
        clock.advance(60)
        warm(serve, 40)
    clock.advance(60)
    assert serve(2 * MS, 40 * MS, 2 * MS, 2 * MS, tokens=15)["cause"] == "job"
    clock.advance(60)
    assert serve(40 * MS)["cause"] == "unknown"


def test_without_the_run_queues_counter_time_off_the_core_is_unknown(serve):
    warm(serve, queue_wait=None)
    verdict = serve(2 * MS, 40 * MS, 2 * MS, 2 * MS, queue_wait=None, cpu=8e6, voluntary=3)
    assert verdict["cause"] == "unknown"
    assert "off its core" in verdict["explanation"]


def test_under_gvisors_counters_a_sleep_is_unknown(serve):
    counters = {"queue_wait": None, "voluntary": 0, "involuntary": 0}
    warm(serve, **counters)
    assert serve(2 * MS, 60 * MS, 2 * MS, 2 * MS, cpu=10e6, **counters)["cause"] == "unknown"


def test_a_pause_before_the_run_does_not_hide_a_job_that_is_most_of_it(serve, clock, native):
    for _ in range(20):
        serve(7 * MS, 0, 0, MS)
    clock.advance(5)
    assert serve(700 * MS, 0, 0, MS)["job"] == "a"
    clock.advance(5)
    assert serve(18 * MS, 0, 0, MS)["cause"] == "after_idle"


def test_a_job_that_ordinary_runs_lack_is_not_set_against_no_time(serve, clock, native):
    warm(serve)
    verdict = serve(*[2 * MS] * 4, 40 * MS, jobs=[*JOBS, oi.Job("fallback")])
    assert verdict["explanation"].endswith("'fallback' took 40.0 ms, and is not in ordinary runs.")


def test_one_time_slice_without_a_core_is_not_slow(serve):
    for _ in range(20):
        serve(2 * MS)
    assert not serve(6 * MS, cpu=2e6, queue_wait=4e6)
    assert serve(10 * MS, cpu=2e6, queue_wait=8e6)["cause"] == "cpu_wait"


def test_runs_that_overlapped_neither_move_the_baseline_nor_widen_it(serve, native):
    chance = random.Random(0)
    warm(serve, 60)
    for _ in range(60):
        serve(chance.uniform(10, 80) * MS, overlap=1e8)
    verdict = serve(2 * MS, 2 * MS, 20 * MS, 2 * MS)
    assert verdict["typical_ns"] == 8_000_000


def test_new_shapes_that_set_the_baseline_are_found_out_when_they_come_again(serve, native):
    for seconds in (50 * MS, 8 * MS, 8 * MS, 8 * MS):
        for tokens in range(100, 160, 2):
            serve(seconds, tokens=tokens)
    warm(serve, 130, tokens=130)
    assert serve(50 * MS, tokens=131)["cause"] == "new_shape"


def test_a_run_that_our_profiler_slowed_says_so_and_stays_out_of_the_baseline(serve):
    warm(serve)
    assert not serve(16 * MS, profiled=True)
    verdict = serve(80 * MS, profiled=True)
    assert verdict["cause"] == "unknown"
    assert verdict["own_work"]
    assert "otel-infer slowed it" in verdict["explanation"]
    # Where every run is profiled, they are compared with one another.
    assert not [serve(80 * MS, profiled=True) for _ in range(100)][-1]
    assert serve(24 * MS)["typical_ns"] == 8_000_000


def test_the_run_after_a_load_is_a_first_run(serve):
    warm(serve)
    with serve.telemetry.load("m"):
        pass
    assert warm(serve, 2) == ["first_run", None]


def test_a_model_whose_baseline_was_forgotten_has_no_second_first_run(serve, caplog):
    warm(serve)
    for number in range(judge._MAX_MODELS + 1):
        serve(MS, model=f"other {number}")
    assert not serve(1)
    assert "baselines are kept for" in caplog.text


@pytest.mark.once
def test_memory_is_bounded_under_endless_shapes_names_and_models(serve, monkeypatch):
    monkeypatch.setattr(judge, "_MAX_EVICTED", 100)
    monkeypatch.setattr(judge, "_MAX_MODELS", 16)
    numbers = iter(range(1, 10**9))

    def used_after(runs):
        for number in range(1, runs + 1):
            jobs = [oi.Job(str(next(numbers))) for _ in range(4)]
            serve(MS, tokens=next(numbers), jobs=jobs, is_a_round=False)
            serve(MS, model=str(next(numbers)), is_a_round=number % 32 == 0)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    used_after(1100)
    tracemalloc.start()
    try:
        # What comes and goes is the tables of jobs, and a quarter of the models.
        before = used_after(1536)
        assert used_after(4096) - before < 1_500_000
    finally:
        tracemalloc.stop()


@given(
    st.lists(
        st.tuples(st.integers(0, 99), st.integers(0, 99), st.integers(-1, 7)),
        min_size=1,
        max_size=8,
    )
)
def test_the_c_core_finds_the_same_self_times_as_python(native, entries):
    with testing.capture() as captured, captured.telemetry.run("m") as run:
        recorder, start = run._get_recording().recorder, run.start_ns
        for index, (one, other, parent) in enumerate(entries):
            times = start + min(one, other), start + max(one, other)
            recorder.add(oi.Job(str(index)), *times, parent if parent < index else NO_PARENT)
        shares = native.JobShares()
        shares.fold(recorder, start, start + 100)
        outside, _, suspects = shares.compare(recorder, start, start + 100, 100.0)
        packed = b"".join(ENTRY.pack(*recorder.entry(n)[1:], 0) for n in range(len(entries)))
    record = Record("", "", None, None, None, None, start, start + 100, 0, None, entries=packed)
    found = [*(one[0] for one in sorted(suspects, key=lambda one: one[2])), outside[0]]
    assert found == self_times(record)
    assert [one[1] for one in suspects] == pytest.approx([one[0] / 100 for one in suspects])


def test_slowness_that_became_ordinary_hides_no_collection(serve):
    for number in range(400):
        serve(80 * MS if number % 6 == 0 else 8 * MS)
    assert not serve(80 * MS)
    assert serve(38 * MS, gc=30e6, own_gc=30e6)["cause"] == "gc"


def test_earlier_collections_are_not_taken_out_of_one_in_a_long_input(serve):
    for number in range(100):
        collects = number > 20 and number % 10 == 0
        serve(68 * MS, gc=60e6, own_gc=60e6) if collects else serve(8 * MS)
    assert serve(124 * MS, tokens=128, gc=80e6, own_gc=80e6)["cause"] == "gc"


@pytest.mark.parametrize(
    ("usual", "long", "said"),
    [
        ({"image": (9999,), "ids": (1, 16)}, {"image": (9999,), "ids": (1, 512)}, "ids[1,16]"),
        ({"ids": (32, 16)}, {"ids": (1, 512)}, "ids[32,16]"),
    ],
    ids=["beside a large input", "in a batch of as many tokens"],
)
def test_a_long_input_that_the_total_size_hides(captured, clock, usual, long, said):
    def verdict(shapes, seconds):
        with captured.telemetry.run("m", input_shapes=shapes) as run:
            clock.advance(seconds)
        return run.span.attributes.get("infer.slow.explanation")

    for _ in range(40):
        verdict(usual, 8 * MS)
    for _ in range(2):
        assert verdict(long, 60 * MS).endswith(f"was ids[1,512] against the usual {said}.")


def test_a_compilation_needs_no_baseline(captured, clock):
    for compile_ns in (0, 0, 1000, 400_000_000):
        with captured.telemetry.run("m") as run:
            clock.advance(8 * MS + compile_ns / 1e9)
            run.note_compilation(compile_ns)
    causes = [span.attributes.get("infer.slow.cause") for span in captured.spans]
    assert causes == ["first_run", None, None, "compile"]


def test_the_first_run_is_the_first_to_begin(captured):
    with captured.telemetry.run("m") as cold, captured.telemetry.run("m") as later:
        pass
    assert cold.span.attributes["infer.slow.cause"] == "first_run"
    assert "infer.slow.cause" not in later.span.attributes


def test_an_old_baseline_misses_no_slow_run(serve, native):
    warm(serve, 300)
    for ordinary_before in range(5):
        warm(serve, 40 + ordinary_before)
        verdict = serve(2 * MS, 2 * MS, 20 * MS, 2 * MS)
        assert verdict["job"] == "c"
        assert verdict["typical_ns"] == 8_000_000
        warm(serve, ordinary_before)
        assert serve(26 * MS, cpu=8e6, queue_wait=18e6, involuntary=5)["cause"] == "cpu_wait"


def test_a_long_unused_shape_is_judged_afresh(serve):
    warm(serve, 201)
    for _ in range(300):
        serve(1 * MS, tokens=2)
    assert serve(8 * MS)["cause"] == "input_size"


@pytest.mark.parametrize("backlog", [130, 160])
def test_a_backlog_of_overlapping_runs_hides_no_slow_run_after_it(serve, backlog):
    warm(serve, 200)
    for _ in range(backlog):
        serve(100 * MS, overlap=10**9)
    assert warm(serve, 4) == [None] * 4
    assert serve(60 * MS)


def test_runs_that_always_overlap_become_the_baseline_in_the_end(serve):
    warm(serve, 200)
    for _ in range(600):
        verdict = serve(100 * MS, overlap=10**9)
    assert not verdict


def test_a_lone_slow_run_leaves_the_fit_to_the_worker_but_a_burst_renews_it(serve, native):
    warm(serve, 200)
    window = serve.telemetry._route.judge.baseline("m").plain
    warm(serve, 150, is_a_round=False)
    fit = window.fit
    assert serve(80 * MS, is_a_round=False)
    assert window.fit is fit
    assert all(serve(80 * MS, is_a_round=False) for _ in range(4))
    assert window.fit is not fit
