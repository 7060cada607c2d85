"""Which cause is named for which counters, on a clock that the tests move."""

import gc
import math
import time

import pytest

import otel_infer as oi
from otel_infer import testing
from otel_infer._verdict.sampler import GilProbe, ProcessSampler, Reading, ThreadTime
from support.clock import take_over_upkeep

MS = 1e-3
JOBS = [oi.Job(name) for name in ("first", "culprit", "last")]
OTHER = 2**22 + 1  # above any real thread's id
EXTRA_NS = 40_000_000  # what each cause adds to a run of 6 ms
BLOCKED_BY_THE_GIL = {"cpu": 6_000_000, "process_cpu": 6_000_000 + EXTRA_NS, "voluntary": 8}
WITHOUT_A_CORE = {
    "cpu": 6_000_000,
    "process_cpu": 6_000_000,
    "queue_wait": EXTRA_NS,
    "involuntary": 9,
    "process_involuntary": 9,
}


class Service:
    """Serves a model of three jobs of 2 ms each, in a process whose other threads it makes up."""

    def __init__(self, captured, clock):
        self.captured, self.clock = captured, clock
        self.reading = Reading({}, 0)
        self.jobs, self._maintain = JOBS, take_over_upkeep(captured.telemetry)

    def call(self, culprit_ns=0, *, before_ns=0, rows=16, collects=False, **counts):
        """Make one run, whose culprit takes so much longer, and return its attributes."""
        self.captured.clear()
        self.clock.counts = counts
        with self.captured.telemetry.run("m", input_shapes={"x": (rows, 512)}) as run:
            self.clock.now += before_ns
            for job in self.jobs:
                start = self.clock.now
                if job.name == "culprit":
                    self.clock.now += culprit_ns
                    self.clock.collections = [(start, self.clock.now)] * collects
                self.clock.advance(2 * MS)
                run.record(job, start, self.clock.now)
        self._maintain()
        return self.captured.span("infer m").attributes

    def other_thread_runs(self, name, nanoseconds, in_runs=0):
        self.reading = Reading({OTHER: ThreadTime(name, nanoseconds, in_runs)}, 0)

    def job(self, name):
        return self.captured.span(name).attributes


@pytest.fixture
def service(native, clock, monkeypatch):
    with testing.capture(oi.Detail(keep_if_slow="auto")) as captured:
        made = Service(captured, clock)
        sampler = captured.telemetry._route.judge.sampler
        monkeypatch.setattr(ProcessSampler, "refresh", lambda self, pools: made.reading)
        monkeypatch.setattr(ProcessSampler, "survey_if_due", lambda self: None)
        monkeypatch.setattr(ProcessSampler, "cores", lambda self: math.inf)
        sampler.reading = made.reading
        for _ in range(25):
            made.call()
        yield made


def assert_cause(run, cause, *words):
    sentence = run.get("infer.slow.explanation")
    assert run.get("infer.slow.cause") == cause, sentence
    for word in words:
        assert word in sentence
    assert ("infer.slow.job" in run) == (cause == "job")


def test_a_slow_job(service):
    run = service.call(EXTRA_NS)
    assert_cause(run, "job", "the job 'culprit' took 42.0 ms against 2.00 ms")
    assert run["infer.slow.job"] == "culprit"
    assert run["infer.slow.typical_ns"] == 6_000_000
    assert run["infer.slow.excess_ns"] == EXTRA_NS
    assert service.job("culprit")["infer.job.typical_ns"] == pytest.approx(2_000_000, rel=0.01)


def test_time_before_the_jobs(service):
    assert_cause(service.call(before_ns=EXTRA_NS), "outside_jobs")


def test_a_long_input(service):
    for _ in range(2):  # The second time, its shape is not new.
        run = service.call(EXTRA_NS, rows=2048)
        assert_cause(run, "input_size", "x[2048,512] against the usual x[16,512]")


def test_a_new_shape_explains_only_its_first_run(service):
    assert_cause(service.call(EXTRA_NS, rows=17), "new_shape", "x[17,512]")
    assert_cause(service.call(EXTRA_NS, rows=17), "job")


def test_the_first_run_after_a_pause(service, clock):
    clock.advance(1)
    run = service.call(before_ns=EXTRA_NS)
    assert_cause(run, "after_idle")
    assert run["infer.run.idle_ns"] == 10**9


def test_a_collection_is_not_blamed_on_the_job_that_it_lands_in(service):
    assert_cause(service.call(EXTRA_NS, collects=True, gc=EXTRA_NS, own_gc=EXTRA_NS), "gc")
    assert service.job("culprit")["infer.job.pause.cause"] == "gc"
    assert service.job("culprit")["infer.job.pause.duration_ns"] == EXTRA_NS


def test_a_collection_on_another_thread(service):
    run = service.call(EXTRA_NS, gc=EXTRA_NS, **BLOCKED_BY_THE_GIL)
    assert_cause(run, "gc", "on another thread")


def test_a_collection_that_takes_the_only_core(service, monkeypatch):
    monkeypatch.setattr(ProcessSampler, "cores", lambda self: 1)
    assert_cause(service.call(EXTRA_NS, gc=EXTRA_NS, **WITHOUT_A_CORE), "gc", "on another thread")


def test_no_job_is_blamed_once_collections_cannot_be_seen(service):
    callbacks = list(gc.callbacks)
    gc.callbacks.clear()
    try:
        run = service.call(EXTRA_NS)
    finally:
        gc.callbacks.extend(callbacks)
    assert_cause(run, "unknown", "could not be measured")


def test_a_busy_python_thread(service):
    service.other_thread_runs("neighbour", EXTRA_NS)
    run = service.call(EXTRA_NS, **BLOCKED_BY_THE_GIL)
    assert_cause(run, "gil", "'neighbour'")
    assert "infer.slow.own_work" not in run


def test_a_busy_thread_that_comes_and_goes_within_the_run(service):
    assert_cause(service.call(EXTRA_NS, **BLOCKED_BY_THE_GIL), "gil", "another thread")


def test_a_thread_that_ends_in_the_run_is_still_named(service):
    service.captured.telemetry._route.judge.sampler.reading = Reading(
        {OTHER: ThreadTime("brief", 0)}, 0
    )
    assert_cause(service.call(EXTRA_NS, **BLOCKED_BY_THE_GIL), "gil", "'brief'")


def test_our_own_worker_is_named_and_its_work_causes_no_more(service):
    service.other_thread_runs("otel-infer runs", EXTRA_NS)
    run = service.call(EXTRA_NS, **BLOCKED_BY_THE_GIL)
    assert_cause(run, "gil", "otel-infer's own worker")
    assert run["infer.slow.own_work"]
    assert "infer.detailed" not in run


def test_a_job_that_sleeps_beside_a_busy_thread_did_not_wait_for_the_gil(service):
    service.other_thread_runs("neighbour", EXTRA_NS)
    assert_cause(service.call(EXTRA_NS, **BLOCKED_BY_THE_GIL | {"voluntary": 1}), "job")


def test_a_thread_that_is_seen_to_run_without_the_gil_did_not_hold_it(service, monkeypatch):
    monkeypatch.setattr(GilProbe, "has_run", lambda self, id: id == OTHER)
    service.other_thread_runs("hasher", EXTRA_NS)
    assert_cause(service.call(EXTRA_NS, **BLOCKED_BY_THE_GIL), "job")


def test_a_wait_for_a_core_beside_a_busy_python_thread_is_not_for_the_gil(service, monkeypatch):
    monkeypatch.setattr(ProcessSampler, "cores", lambda self: 1)
    service.other_thread_runs("neighbour", EXTRA_NS)
    counts = WITHOUT_A_CORE | {"process_cpu": 6_000_000 + EXTRA_NS, "voluntary": 1}
    assert_cause(
        service.call(EXTRA_NS, **counts), "cpu_wait", "while the Python thread 'neighbour'"
    )


@pytest.fixture
def crowded(service, monkeypatch):
    """The counters of a run that has 7 others beside it, on 2 cores that they keep busy."""
    monkeypatch.setattr(ProcessSampler, "cores", lambda self: 2)
    service.other_thread_runs("request", EXTRA_NS, in_runs=EXTRA_NS)
    return {"process_cpu": 92e6, "overlap": 7 * 46e6}


@pytest.mark.parametrize("held_up", [WITHOUT_A_CORE, BLOCKED_BY_THE_GIL])
def test_other_runs_that_fill_the_cores_are_overload(service, crowded, held_up):
    run = service.call(EXTRA_NS, **held_up | crowded)
    assert_cause(run, "overload", "an average of 7.0 shared its 2 cores")
    assert run["infer.run.concurrency"] == 8


def test_other_runs_are_not_blamed_for_cores_that_other_processes_have(service, crowded):
    run = service.call(EXTRA_NS, **WITHOUT_A_CORE | crowded | {"process_cpu": 20e6})
    assert_cause(run, "cpu_wait")


def test_other_runs_do_not_hide_a_thread_that_holds_the_gil(service, crowded):
    service.other_thread_runs("parser", EXTRA_NS)
    assert_cause(service.call(EXTRA_NS, **BLOCKED_BY_THE_GIL | crowded), "gil", "'parser'")


def test_threads_that_share_crowded_cores_alike_did_not_hold_the_gil(service, crowded):
    """Each works outside any run, as in a tokenizer, and has no core as the run ends."""
    service.reading = Reading({OTHER + n: ThreadTime(f"pool {n}", 15e6) for n in range(4)}, 0)
    assert_cause(service.call(EXTRA_NS, **BLOCKED_BY_THE_GIL | crowded), "overload")


def test_other_runs_do_not_hide_a_slow_job(service, crowded):
    assert_cause(service.call(EXTRA_NS, **crowded), "job")


def test_a_slow_job_is_named_though_other_runs_more_than_doubled_its_time(service, crowded):
    counts = {"cpu": 36e6, "queue_wait": 40e6, "involuntary": 9, "process_involuntary": 9}
    run = service.call(70_000_000, **crowded | counts | {"process_cpu": 150e6})
    assert_cause(run, "job", "'culprit'", "to other runs of this process")


@pytest.mark.parametrize(("waited_ns", "cause"), [(11_000_000, None), (13_000_000, "cpu_wait")])
def test_a_few_turns_of_other_threads_get_no_verdict(service, waited_ns, cause):
    run = service.call(waited_ns, **WITHOUT_A_CORE | {"queue_wait": waited_ns})
    assert run.get("infer.slow.cause") == cause


@pytest.mark.parametrize(("loop_ns", "cause"), [(104_000_000, "job"), (140_000_000, "gil")])
def test_a_loop_that_was_busy_before_the_run_has_not_held_its_gil(service, loop_ns, cause):
    """It always works for a tenth of the time, and was last read a second before the run."""
    now, shares = service.clock.now, {OTHER: 0.1}
    before = Reading({OTHER: ThreadTime("loop", 0)}, 0, {}, (), now - 10**9, shares)
    service.captured.telemetry._route.judge.sampler.reading = before
    threads = {OTHER: ThreadTime("loop", loop_ns)}
    service.reading = before._replace(threads=threads, at_ns=now + 46_000_000)
    counts = {"process_cpu": 46e6, "voluntary": 30}
    assert_cause(service.call(EXTRA_NS, **BLOCKED_BY_THE_GIL | counts), cause)


def test_a_thread_that_held_the_gil_throughout_is_named_in_a_model_that_often_sleeps(service):
    for _ in range(130):
        service.call(voluntary=15)
    service.other_thread_runs("parser", EXTRA_NS)
    assert_cause(service.call(EXTRA_NS, **BLOCKED_BY_THE_GIL | {"voluntary": 15}), "gil")


def test_other_runs_that_hold_the_gil_on_idle_cores_are_gil(service, crowded, monkeypatch):
    monkeypatch.setattr(ProcessSampler, "cores", lambda self: 16)
    assert_cause(service.call(EXTRA_NS, **BLOCKED_BY_THE_GIL | {"overlap": 46e6}), "gil")


def test_no_job_is_blamed_for_a_helper_whose_core_another_pool_took(service):
    service.reading = service.captured.telemetry._route.judge.sampler.reading = Reading(
        {}, 0, {7: (0, 0)}
    )
    for _ in range(130):
        service.call(process_cpu=12e6)
    spinning = {"process_cpu": 36e6, "process_involuntary": 3}
    assert_cause(service.call(12_000_000, **spinning), "job")
    service.reading = Reading({}, 0, {7: (0, 12_000_000)})
    assert_cause(service.call(12_000_000, **spinning), "cpu_wait", "threads lost their cores")


@pytest.mark.usefixtures("native")
def test_a_pools_usual_wait_is_allowed_for_since_the_pool_was_last_read():
    sampler, read_ns = ProcessSampler(), time.monotonic_ns() - 10**9
    sampler.reading = Reading({}, 0, {7: (0, 0)}, at_ns=read_ns, pool_at_ns=read_ns)
    sampler._wait_rates = {7: 0.1}
    before = sampler.refresh(has_helpers=False)
    assert sampler.pool_wait_ns(Reading({}, 0, {7: (0, 10**8)}), before, before.at_ns) <= 0


def test_helpers_that_lose_their_cores_meanwhile_do_not_hide_page_faults(service):
    for _ in range(130):
        service.call(process_cpu=12e6)
    service.reading = Reading({}, 0, {7: (0, EXTRA_NS)})
    faults = {"minor_faults": 20_000, "system": EXTRA_NS}
    assert_cause(service.call(EXTRA_NS, process_involuntary=30, **faults), "page_faults")


def test_no_job_is_blamed_for_a_sleep_until_a_helper_has_a_core(service):
    for _ in range(130):
        service.call(process_cpu=12e6)
    service.reading = Reading({}, 0, {7: (0, EXTRA_NS)})
    assert_cause(service.call(EXTRA_NS, cpu=6e6, process_cpu=12e6, voluntary=9), "cpu_wait")


def test_a_job_that_needs_no_helpers_is_blamed_though_they_idle(service):
    for _ in range(130):
        service.call(process_cpu=12e6)
    assert_cause(service.call(EXTRA_NS, process_cpu=52e6, process_involuntary=20), "job")


def test_no_job_is_blamed_for_stolen_time(service):
    service.captured.telemetry._route.judge.sampler.reading = Reading({}, 0, {}, (5, 5))
    service.reading = Reading({}, 0, {}, (5, 6))
    assert_cause(service.call(EXTRA_NS), "job")  # One tick may be rounding.
    service.reading = Reading({}, 0, {}, (9, 6))
    assert_cause(service.call(EXTRA_NS), "cpu_wait", "hypervisor")


def test_subnormal_numbers_explain_a_run_only_if_ordinary_ones_have_none(service):
    assert_cause(service.call(EXTRA_NS, denormals=1), "denormals", "the job 'culprit' took")
    for _ in range(100):
        service.call(denormals=1)
    assert_cause(service.call(EXTRA_NS, denormals=1), "job")


def launched(job):
    return oi.Job(job.name, "cuda", attributes={"infer.time.kind": "launch"})


def test_a_job_that_was_only_launched_is_not_blamed(service):
    service.jobs = list(map(launched, JOBS))
    assert_cause(service.call(EXTRA_NS), "device", "about 40.0 ms longer than usual")
    assert service.job("culprit")["infer.job.pause.cause"] == "device"


@pytest.mark.parametrize(("busy", "cause"), [(0.25, "device"), (1, "gil")])
def test_a_thread_that_runs_during_a_wait_for_the_device_is_not_its_cause(service, busy, cause):
    service.jobs = list(map(launched, JOBS))
    service.other_thread_runs("loop", busy * EXTRA_NS)
    counts = {"cpu": 6e6, "process_cpu": 6e6 + busy * EXTRA_NS, "voluntary": 24}
    assert_cause(service.call(EXTRA_NS, **counts), cause)


def test_time_before_the_first_launch_is_not_the_devices(service):
    service.jobs = list(map(launched, JOBS))
    assert_cause(service.call(before_ns=EXTRA_NS), "outside_jobs")


def test_a_slow_job_on_the_host_is_blamed_beside_launched_ones(service):
    service.jobs = [launched(JOBS[0]), *JOBS[1:]]
    assert_cause(service.call(EXTRA_NS), "job")


def test_a_wait_for_a_core(service):
    assert_cause(service.call(EXTRA_NS, **WITHOUT_A_CORE), "cpu_wait", "had no core for 40.0 ms")


def test_throttling_is_told_from_a_wait_for_a_core(service):
    service.reading = Reading({}, EXTRA_NS)
    run = service.call(EXTRA_NS, **WITHOUT_A_CORE)
    assert_cause(run, "cpu_throttled", "quota ran out for 40.0 ms")


def test_page_faults(service):
    run = service.call(EXTRA_NS, minor_faults=20_000, system=EXTRA_NS)
    assert_cause(run, "page_faults", "20,000 more page faults")


@pytest.mark.parametrize("ticks", [1, 2, 3, 4])
def test_page_faults_whose_time_the_kernels_ticks_sampled_badly(service, ticks):
    run = service.call(16_400_000, minor_faults=4096, system=ticks * 3_995_000)
    assert_cause(run, "page_faults")


def test_a_few_page_faults_do_not_excuse_a_slow_job(service):
    assert_cause(service.call(8_000_000, minor_faults=100), "job")


def test_with_two_causes_the_larger_is_named_and_the_sentence_gives_both(service):
    run = service.call(4 * EXTRA_NS, before_ns=EXTRA_NS, gc=EXTRA_NS, own_gc=EXTRA_NS)
    assert_cause(run, "job", "'culprit'", "garbage collector")
    assert "infer.job.pause.cause" not in service.job("culprit")


def test_a_runtime_of_your_own_can_say_that_it_compiled(service, clock):
    with service.captured.telemetry.run("m") as run:
        clock.advance(250 * MS)
        run.note_compilation(250e6)
        run.note_compilation("long")
    assert_cause(run.span.attributes, "compile", "250 ms compiling")


def test_a_slow_failure_has_a_verdict_too(service, clock):
    with pytest.raises(KeyError):
        with service.captured.telemetry.run("m", input_shapes={"x": (16, 512)}) as run:
            start = clock.now
            clock.advance(250 * MS)
            run.record(JOBS[1], start, clock.now)
            raise KeyError("absent")
    assert_cause(run.span.attributes, "job")
