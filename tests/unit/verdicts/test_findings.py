"""When each finding begins and ends, and what it says, on a clock that the tests move."""

import itertools
import logging
import random
from types import SimpleNamespace

import pytest

import otel_infer as oi
from otel_infer import testing
from otel_infer._model import symptoms
from otel_infer._model.shapes import input_shapes
from otel_infer._verdict import judge, monitor
from otel_infer._verdict.baseline import DurationWindow
from otel_infer._verdict.sampler import ProcessSampler, Totals
from otel_infer.adapters import TracedModel
from support.clock import take_over_upkeep

pytestmark = pytest.mark.once

MS = 1_000_000
JOBS = [oi.Job(name, operations=[oi.Operation("MatMul", 4096)]) for name in "abcd"]


class Service:
    """Serves a model of four jobs of 2 ms each, on two cores."""

    def __init__(self, captured, clock):
        self.captured, self.telemetry, self.clock = captured, captured.telemetry, clock
        self.totals = Totals()
        self.deploy()

    def deploy(self, version="1", threads=1, **more):
        host = self.telemetry._host
        self.model = TracedModel(host, "m", "onnxruntime", version=version, threads=threads, **more)

    def call(self, times=(2, 2, 2, 2), tokens=16, before=0, symptom=None, **counts):
        """Times are milliseconds, and `counts` are multiples of the run's duration."""
        duration = (sum(times) + before) * MS
        flags = {key: counts.pop(key) for key in ("denormals", "blocks_loop") if key in counts}
        self.clock.counts = {key: share * duration for key, share in counts.items()} | flags
        if symptom:
            self.model.symptoms.note(*symptom)
        with self.model.run(lambda: {"ids": (1, tokens)}) as run:
            self.clock.now += round(before * MS)
            for job, milliseconds in zip(JOBS, times, strict=True):
                run.record(job, self.clock.now, self.clock.now + round(milliseconds * MS))
                self.clock.now += round(milliseconds * MS)
        self.clock.now += MS

    def serve(self, count, *arguments, vary=dict, **keywords):
        """Return the findings after so many runs, by their kind."""
        for number in range(count):
            self.call(*arguments, **keywords, **vary())
            if number % 40 == 39:
                self.telemetry.flush()
                self.captured.clear()
        self.telemetry.flush()
        return {finding.kind: finding for finding in self.telemetry.findings()}


@pytest.fixture
def service(native, clock, monkeypatch):
    faked = SimpleNamespace(monotonic_ns=lambda: clock.now, monotonic=lambda: clock.now / 1e9)
    monkeypatch.setattr(symptoms, "time", faked)
    monkeypatch.setattr(monitor, "time", faked)
    monkeypatch.setattr(ProcessSampler, "cores", lambda self: 2)
    monkeypatch.setattr(ProcessSampler, "growth_since", lambda self, start_ns: made.totals)
    with testing.capture() as captured:
        yield (made := Service(captured, clock))


def mixed_lengths(slowdown=1):
    chance = random.Random(0)

    def vary():
        tokens = max(1, round(chance.lognormvariate(3, 0.6)))
        cost = (1 + tokens / 16) * slowdown * chance.lognormvariate(0, 0.15)
        return {"times": [cost] * 4, "tokens": tokens}

    return vary


def test_healthy_traffic_of_mixed_lengths_has_no_finding(service, caplog):
    service.serve(1000, vary=mixed_lengths())
    assert "finding" not in caplog.text


def test_longer_inputs_are_not_slower(service):
    service.serve(300)
    assert not service.serve(250, (8, 8, 8, 8), tokens=64)


def test_slower_names_the_job_that_moved_and_ends_when_it_is_back(service, caplog):
    service.serve(300)
    found = service.serve(200, (2, 2, 6, 2))["slower"]
    assert found.model == "m"
    assert found.explanation == (
        "Runs take 1.50 times as long as they did at the same input sizes, 12.0 ms against"
        " 8.00 ms: the job 'c' takes 6.00 ms against 2.00 ms."
    )
    assert "slower" in service.serve(400, (2, 2, 6, 2))
    assert not service.serve(200)
    assert [record.getMessage()[:32] for record in caplog.records] == [
        "'m' has the finding slower. Runs",
        "'m' no longer has the finding sl",
    ]
    assert {record.levelno for record in caplog.records} == {logging.WARNING}


@pytest.mark.parametrize(("peak", "kinds"), [(5, set()), (2.6, {"slower"})])
def test_slower_ends_once_most_of_it_has_gone(service, clock, peak, kinds):
    service.serve(300)
    clock.advance(60)
    assert "slower" in service.serve(200, (2, 2, 4 * peak - 6, 2))
    assert service.serve(200, [2.4] * 4).keys() == kinds


@pytest.mark.parametrize("healthy", [0, 30, 60, 90])
def test_a_steady_model_learns_from_few_runs_and_still_finds_a_slowdown_in_time(service, healthy):
    service.serve(600)
    judge, calls = service.telemetry._route.judge, [(2, 2, 2, 2)] * (100 + healthy)
    with service.telemetry._destinations.worker.paused():
        for number, times in enumerate([*calls, *[(2, 2, 6, 2)] * 200], 1):
            service.call(times)
            if number % 100 == 0:
                judge.maintain()
            if number == 100:
                seen = [run.sample.counters.start_ns for run in judge.monitor("m")._observed]
                assert seen[-40] - seen[-41] == 61 * (seen[-1] - seen[-2])
        judge.maintain()
    assert [finding.kind for finding in judge.findings()] == ["slower"]


@pytest.mark.parametrize(("peak", "kinds"), [(0.8, set()), (0.3, {"short_of_cores"})])
def test_short_of_cores_ends_once_most_of_it_has_gone(service, peak, kinds):
    assert "short_of_cores" in service.serve(280, cpu=1 - peak, queue_wait=peak)
    assert service.serve(200, cpu=0.78, queue_wait=0.22).keys() == kinds


@pytest.mark.parametrize(
    ("runs", "times", "waits"),
    [(150, [2] * 4, True), (150, [2.6] * 4, False), (200, [2] * 4, False)],
)
def test_a_review_waits_only_while_the_model_is_steady(service, runs, times, waits):
    service.serve(600)
    judge = service.telemetry._route.judge
    with service.telemetry._destinations.worker.paused():
        for _ in range(runs):
            service.call(times)
        judge.maintain(is_urgent=False)
        assert len(judge.baseline("m").unlearned) == (runs if waits else 0)


def test_a_review_survives_a_slow_run_that_takes_the_noted_runs_meanwhile(service, monkeypatch):
    service.serve(600)
    baseline = service.telemetry._route.judge.baseline("m")
    as_sample = baseline._as_sample
    with service.telemetry._destinations.worker.paused():
        for _ in range(150):
            service.call()
        take_all = baseline.unlearned.clear
        monkeypatch.setattr(baseline, "_as_sample", lambda noted: take_all() or as_sample(noted))
        assert not baseline.can_wait


def test_a_steady_model_still_learns_each_shape_and_each_pause(service, clock):
    service.serve(600)
    judge = service.telemetry._route.judge
    with service.telemetry._destinations.worker.paused():
        clock.advance(5)
        for tokens in (16, 15, *[16] * 98):
            service.call(tokens=tokens)
        judge.maintain()
    baseline = judge.baseline("m")
    assert baseline.after_idle.ordinary_runs == 1
    assert not baseline.note_shapes(input_shapes((("ids", (1, 15)),)), 0)


def test_slower_names_the_job_though_the_runs_before_were_never_steady(service):
    with service.telemetry._destinations.worker.paused():
        for _ in range(100):
            service.call()
        service.telemetry._route.judge.maintain()  # The first review comes before any job's name.
    service.serve(40, (2.3,) * 4)
    assert "the job 'c' takes" in service.serve(200, (2, 2, 8, 2))["slower"].explanation


def test_slower_at_mixed_lengths_says_that_all_jobs_moved_alike(service):
    service.serve(400, vary=mixed_lengths())
    found = service.serve(200, vary=mixed_lengths(1.8))["slower"]
    assert found.explanation.endswith(": no job stands out, as all slowed about alike.")


@pytest.mark.parametrize(
    ("deployed", "counts", "change", "remedy"),
    [
        ({"version": "2"}, {}, "version has changed from 1 to 2", "Go back to version 1."),
        ({"threads": 4}, {}, "threads have changed from 1 to 4", "intra_op_num_threads = 1."),
        ({}, {"overlap": 2}, "concurrency has risen from 1.0 to 3.0", "only 1 run at a time"),
        ({}, {"denormals": 1}, "now compute with subnormal numbers", "Flush subnormal"),
    ],
)
def test_slower_says_what_else_changed(service, deployed, counts, change, remedy):
    service.serve(200)
    service.deploy(**deployed)
    found = service.serve(200, (4, 4, 4, 4), **counts)["slower"]
    assert change in found.explanation
    assert remedy in found.remedy


def test_a_slowdown_does_not_outlast_the_sizes_that_had_it(service):
    service.serve(200)
    assert "slower" in service.serve(200, [4] * 4)
    assert not service.serve(200, [1] * 4, tokens=2)


def test_quiet_traffic_may_be_slower_than_a_warm_up_loop(service, clock):
    service.serve(300)
    assert not service.serve(200, [3.5] * 4, vary=lambda: clock.advance(0.1) or {})


def test_a_slight_slowdown_of_all_jobs_alike_must_last_a_minute(service, clock):
    service.serve(300)
    assert not service.serve(200, [2.7] * 4)
    clock.advance(60)
    assert "slower" in service.serve(1, [2.7] * 4)


def test_runs_that_overlap_by_chance_give_no_finding(service, caplog):
    chance = random.Random(0)
    overlapping = {
        "times": [5] * 4,
        "cpu": 0.4,
        "queue_wait": 0.6,
        "process_cpu": 2,
        "overlap": 1.5,
    }
    service.deploy(threads=2)
    service.serve(300)
    service.serve(600, vary=lambda: overlapping if chance.random() < 0.6 else {})
    assert "finding" not in caplog.text


def test_one_hiccup_does_not_make_a_job_stand_out_in_a_slowdown(service):
    service.serve(300)
    service.serve(199, [4] * 4)
    assert "no job stands out" in service.serve(1, (4, 14, 4, 4))["slower"].explanation


def test_slower_names_a_job_though_every_run_since_has_had_a_verdict(service, monkeypatch):
    service.serve(300)
    monkeypatch.setattr(DurationWindow, "refit", lambda self: None)
    assert "the job 'c' takes" in service.serve(200, (2, 2, 40, 2))["slower"].explanation


def test_a_burst_of_slow_runs_is_no_finding(service, caplog):
    service.serve(200)
    service.serve(80, (6, 6, 6, 6), cpu=1 / 3, queue_wait=2 / 3)
    service.serve(200)
    assert "finding" not in caplog.text


def test_a_slowdown_of_next_to_no_time_is_no_finding(service):
    service.serve(200, [0.02] * 4)
    assert not service.serve(200, [0.04] * 4)


def test_a_slowdown_at_the_threshold_does_not_flap(service, caplog):
    chance = random.Random(0)
    service.serve(200)
    service.serve(200, [3.2] * 4)
    service.serve(800, vary=lambda: {"times": [chance.gauss(2.5, 0.3)] * 4})
    assert len(caplog.records) == 1


def test_a_slowdown_is_the_new_normal_after_a_day(service, clock):
    service.serve(200)
    service.serve(200, [4] * 4)
    clock.advance(25 * 3600)
    assert not service.serve(80, [4] * 4)


def test_a_cause_that_comes_and_goes_is_logged_twice_and_not_each_time(service, caplog):
    for _ in range(6):
        service.serve(40, blocks_loop=1)
        service.serve(40)
    assert len(caplog.records) == 3
    service.clock.advance(60)
    assert not service.serve(1)


def test_the_findings_of_a_model_that_is_no_longer_run_end(service, clock):
    service.serve(40, blocks_loop=1)
    clock.advance(2 * 3600)
    assert not service.serve(0)


WAITING = {"cpu": 0.5, "queue_wait": 0.5}


@pytest.mark.parametrize(
    ("threads", "counts", "totals", "who", "remedy"),
    [
        (1, WAITING | {"process_cpu": 0.5}, Totals(), "other processes", "cores of its own"),
        (
            2,
            {"cpu": 0.4, "process_cpu": 2, "overlap": 3},
            Totals(),
            "other runs",
            "threads = 1, and allow only 2",
        ),
        (2, WAITING | {"process_cpu": 1}, Totals(100, 0, 0, 50), "CPU quota", "threads = 1."),
        (
            2,
            {"process_cpu": 2, "process_involuntary": 1e-6},
            Totals(100, 100, 100),
            "spins",
            "allow_spinning",
        ),
        (
            8,
            WAITING | {"process_cpu": 2},
            Totals(100, 150, 700),
            "its own 8 threads",
            "threads = 2.",
        ),
    ],
)
def test_short_of_cores_says_who_has_them(service, threads, counts, totals, who, remedy):
    service.deploy(threads=threads)
    service.totals = totals
    found = service.serve(200, **counts)["short_of_cores"]
    assert who in found.explanation
    assert remedy in found.remedy
    service.totals = Totals()
    assert not service.serve(200)


def waiting_for(milliseconds):
    """Return the arguments of a run that has no core for so long, in its third job."""
    cpu = 8 / (8 + milliseconds)
    counts = {"cpu": cpu, "process_cpu": cpu, "queue_wait": 1 - cpu}
    return {"times": (2, 2, 2 + milliseconds, 2), **counts}


def test_while_cores_are_short_only_an_unusual_wait_gets_a_verdict(service):
    def cause(**arguments):
        service.telemetry.flush()
        service.captured.clear()
        service.call(**arguments)
        return service.captured.span("infer m").attributes.get("infer.slow.cause")

    chance = random.Random(0)
    assert "short_of_cores" in service.serve(600, vary=lambda: waiting_for(chance.uniform(2, 26)))
    assert cause(**waiting_for(36)) is None
    assert cause(**waiting_for(90)) == "cpu_wait"
    assert cause(times=(2, 2, 38, 2), gc=0.8, own_gc=0.8) == "gc"


def test_slower_names_no_job_for_the_waits_that_fall_in_it(service):
    service.serve(300)
    assert "job" not in service.serve(200, **waiting_for(8))["slower"].explanation


def test_slower_names_a_job_whose_runs_also_wait_a_little(service):
    service.serve(300)
    found = service.serve(200, (2, 2, 18, 2), cpu=0.8, queue_wait=0.2)["slower"]
    assert "the job 'c' takes" in found.explanation


@pytest.mark.parametrize("lasting", [{"times": (2, 2, 7, 2)}, waiting_for(4)], ids=["job", "wait"])
def test_a_finding_begins_within_200_runs_with_no_flush(service, lasting):
    service.serve(300)
    maintain = take_over_upkeep(service.telemetry)
    for _ in range(6):  # rounds of the worker's
        for _ in range(33):
            service.call(**lasting)
        maintain(False)
    assert service.telemetry.findings()


@pytest.mark.parametrize("process_cpu", [1, 2], ids=["on idle cores", "that only wait"])
def test_other_runs_do_not_make_a_model_short_of_cores(service, process_cpu):
    service.deploy(threads=2)
    assert not service.serve(200, overlap=3, process_cpu=process_cpu)


def test_the_quota_that_a_remedy_names_is_above_the_present_one(service):
    service.telemetry._route.judge.sampler.quota, service.totals = 2, Totals(100, 0, 0, 50)
    assert service.serve(200, **WAITING)["short_of_cores"].remedy == "Raise the quota to 3."


def test_blocking_a_loop_matters_only_for_a_long_run(service):
    assert not service.serve(40, [0.2] * 4, blocks_loop=1)
    assert "for 8.00 ms" in service.serve(40, blocks_loop=1)["blocks_event_loop"].explanation


def test_denormals_takes_both_the_flag_and_a_job_slower_than_its_like(service):
    assert not service.serve(40, denormals=1)
    assert not service.serve(80, (2, 50, 2, 2))
    found = service.serve(40, (2, 50, 2, 2), denormals=1)["denormals"]
    assert "the job 'b' takes 50.0 ms where its like take 2.00 ms" in found.explanation
    assert "session.set_denormal_as_zero" in found.remedy
    assert not service.serve(40)


@pytest.mark.parametrize("held_up", [{"queue_wait": 0.85}, {"process_involuntary": 12 / 56e6}])
def test_a_job_that_keeps_losing_its_core_is_not_denormals(service, held_up):
    assert "denormals" not in service.serve(80, (2, 50, 2, 2), denormals=1, **held_up)


@pytest.mark.parametrize(("first_time", "kinds"), [(8, {"new_shapes"}), (2, set())])
def test_new_shapes_holds_only_if_they_are_slower(service, first_time, kinds):
    lengths = random.Random(0).sample(range(500, 900), 180)
    calls = [{"tokens": tokens, "times": [first_time] * 4} for tokens in lengths]
    for at in range(175, 0, -7):
        calls.insert(at, {"tokens": lengths[at - 1]})
    assert service.serve(200, vary=iter(calls).__next__).keys() == kinds
    assert not service.serve(100, tokens=512)


def with_kernel_cache(capacity, first_time=1.7, lengths=(450, 1200), seed=0):
    chance, cache = random.Random(seed), {}

    def vary():
        tokens = chance.randint(*lengths)
        cost = (1 if cache.pop(tokens, None) else first_time) * chance.lognormvariate(0, 0.1)
        cache[tokens] = True
        if len(cache) > capacity:
            del cache[next(iter(cache))]
        return {"tokens": tokens, "times": [cost * (1 + tokens / 800)] * 4}

    return vary


@pytest.mark.parametrize("capacity", [24, 60])
def test_new_shapes_lasts_when_all_have_come_before_but_the_runtime_keeps_few(service, capacity):
    vary = with_kernel_cache(capacity)
    assert "new_shapes" in service.serve(400, vary=vary)
    assert "new to the last 48 runs" in service.serve(2000, vary=vary)["new_shapes"].explanation


def test_new_shapes_ends_once_the_runtime_has_kept_them_all(service):
    vary = with_kernel_cache(1000)
    assert "new_shapes" in service.serve(240, vary=vary)
    assert not service.serve(1500, vary=vary)


def test_new_shapes_ends_when_they_are_no_longer_slower(service):
    assert "new_shapes" in service.serve(400, vary=with_kernel_cache(60))
    assert not service.serve(1200, vary=with_kernel_cache(60, first_time=1, seed=1))


def test_new_shapes_ends_when_kept_shapes_come_in_turn_and_none_soon_repeats(service):
    assert "new_shapes" in service.serve(400, vary=with_kernel_cache(1000))
    lengths = itertools.cycle(range(500, 800))
    assert not service.serve(1400, vary=lambda: {"tokens": next(lengths)})


def test_new_shapes_does_not_begin_again_on_old_evidence(service):
    assert "new_shapes" in service.serve(400, vary=with_kernel_cache(60))
    assert not service.serve(200, tokens=512)
    assert not service.serve(160, vary=with_kernel_cache(60, first_time=1, seed=1))


def test_probes_that_are_simply_cheap_are_no_sign_of_new_shapes(service, caplog):
    lengths = random.Random(0).sample(range(700, 1300), 600)
    calls = [{"tokens": tokens, "times": [4] * 4} for tokens in lengths]
    for at in range(595, 0, -5):
        calls.insert(at, {"tokens": 1300 + at % 6})
    service.serve(len(calls), vary=iter(calls).__next__)
    assert "new_shapes" not in caplog.text


def test_noise_does_not_make_new_shapes_slow(service, caplog):
    chance, level = random.Random(0), [1]

    def vary():
        level[0] = chance.choice((1, 1.6)) if chance.random() < 0.1 else level[0]
        tokens, noise = chance.randint(500, 3000), chance.lognormvariate(0, 0.2)
        return {"tokens": tokens, "times": [tokens / 1000 * level[0] * noise] * 4}

    service.serve(4000, vary=vary)
    assert "new_shapes" not in caplog.text


def test_a_second_call_that_finds_the_processor_warm_is_no_sign_of_new_shapes(service, clock):
    for tokens in random.Random(0).sample(range(500, 900), 200):
        clock.advance(0.1)
        service.call((3,) * 4, tokens)
        found = service.serve(1, tokens=tokens)
        assert "new_shapes" not in found


def test_shapes_that_repeat_after_a_speed_up_were_not_slow_for_being_new(service):
    lengths = random.Random(0).sample(range(500, 900), 180)
    calls = [{"tokens": tokens, "times": [8] * 4} for tokens in lengths[:100]]
    for at in range(80):
        calls += [{"tokens": lengths[100 + at]}, *[{"tokens": lengths[at]}] * (at % 4 == 0)]
    assert not service.serve(200, vary=iter(calls).__next__)


@pytest.mark.parametrize(
    ("symptom", "before", "said"),
    [
        (("training_mode", (True, False)), 0, "in training mode"),
        (("training_mode", (False, True)), 0, "builds an autograd graph"),
        (("no_kv_cache", 200), 0, "about 200 tokens"),
        (("padding", (32, 128)), 0, "75% of the tokens"),
        (("input_copies", "the input 'x' is a list"), 8, "50% of each run of 16.0 ms"),
        (("reloading", 1), 0, "loaded 33 times"),
    ],
)
def test_a_symptom_becomes_a_finding_for_as_long_as_it_is_seen(service, symptom, before, said):
    found = service.serve(40, symptom=symptom, before=before)
    assert found.keys() == {symptom[0]}
    assert said in found[symptom[0]].explanation
    assert not service.serve(40)


@pytest.mark.parametrize(
    "symptom",
    [("no_kv_cache", 0), ("no_kv_cache", 5), ("padding", (100, 128)), ("input_copies", "")],
)
def test_a_symptom_that_costs_little_is_no_finding(service, symptom):
    assert not service.serve(40, symptom=symptom)


@pytest.mark.parametrize(("kept", "kinds"), [(0, {"reloading"}), (40, set())])
def test_a_pool_of_copies_is_not_reloading(service, kept, kinds):
    copies = []
    for _ in range(40):
        copies[kept:] = [oi.ExecutionObserver()]
        service.deploy(loaded=copies[-1])
        service.call()
    assert service.serve(0).keys() == kinds


def test_runs_carry_the_kinds_and_now_and_then_the_words(service):
    (finding,) = service.serve(40, blocks_loop=1).values()
    service.clock.advance(2)
    service.serve(10, blocks_loop=1)
    runs = [span for span in service.captured.spans if span.name == "infer m"]
    assert {span.attributes["infer.findings"] for span in runs} == {("blocks_event_loop",)}
    (event,) = [event for span in runs for event in span.events]
    assert event.name == "infer.finding"
    assert event.attributes["infer.finding.remedy"] == finding.remedy


def test_the_findings_of_a_model_that_is_forgotten_end_in_the_log(service, caplog, monkeypatch):
    assert service.serve(40, blocks_loop=1)
    monkeypatch.setattr(judge, "_MAX_MODELS", 4)
    for number in range(4):
        with service.telemetry.run(f"other {number}"):
            service.clock.advance(0.001)
    assert "'m' no longer has the finding blocks_event_loop" in caplog.text
