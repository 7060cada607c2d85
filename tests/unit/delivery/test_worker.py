"""The worker lets runs wait for as long as the destinations allow, on a clock of its own sleeps."""

import threading
import time
from types import SimpleNamespace

import pytest

from otel_infer._delivery.worker import Deliverable, Worker
from otel_infer._tools.telemetry import CallbackExporter
from otel_infer._util import threads
from support.inference import infer


def waits_of(worker, monkeypatch, runs_per_second, seconds=30, seconds_per_run=0):
    """Return how long each run waited, and when they were delivered."""
    now, made, waits, deliveries = 0.0, 0, [], set()

    class Ended(Deliverable):
        def __init__(self, at):
            self.at = at

        def _deliver(self):
            nonlocal now
            waits.append(now - self.at)
            deliveries.add(round(now, 1))
            now += seconds_per_run

    def sleep(duration):
        nonlocal now, made
        now += duration
        while made < now * runs_per_second:
            worker.ring.append(Ended(made / runs_per_second))
            made += 1
        worker._is_closed = now >= seconds

    monkeypatch.setattr(worker, "_sleep", sleep)
    monkeypatch.setattr("otel_infer._util.threads.begin_work", lambda *_: None)
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("otel_infer._delivery.worker.time", clock)
    worker._work()
    return waits, sorted(deliveries)


@pytest.mark.parametrize(("allowed", "longest"), [(600, 4), (5, 4), (3, 2), (1, 1), (0.5, 0.2)])
def test_runs_wait_for_the_most_whole_rounds_that_leave_time_to_export(
    monkeypatch, allowed, longest
):
    worker = Worker()
    worker.deliver_within(allowed)
    worker.deliver_within(60)  # The least patient destination decides.
    assert max(waits_of(worker, monkeypatch, 20)[0]) == pytest.approx(longest)


@pytest.mark.parametrize("runs_per_second", [*range(100, 300, 15), 900, 2000])
def test_a_steady_stream_is_delivered_before_it_would_have_to_be_without_rests(
    monkeypatch, runs_per_second
):
    waits, _ = waits_of(Worker(), monkeypatch, runs_per_second)
    assert max(waits) * runs_per_second <= 512


def test_the_callbacks_are_called_every_two_seconds_even_so(monkeypatch):
    worker, rounds = Worker(), []
    worker.round_callbacks.append(rounds.append)
    _, deliveries = waits_of(worker, monkeypatch, 20, seconds=11.9)
    assert (len(rounds), deliveries) == (6, [4, 8, 12])


def test_the_time_that_a_delivery_takes_is_not_added_to_the_next_wait(monkeypatch):
    waits, _ = waits_of(Worker(), monkeypatch, 20, seconds_per_run=0.02)
    assert 3.5 < max(waits) < 5


def test_once_a_run_has_found_no_room_the_ring_is_delivered_in_each_round(monkeypatch):
    worker = Worker()
    worker.put(Deliverable())
    assert max(waits_of(worker, monkeypatch, 20)[0]) == pytest.approx(1)


@pytest.fixture
def task(monkeypatch):
    """Does a task on this thread, by a made-up clock, and gives its rests."""
    clock = SimpleNamespace(now=0.0, monotonic_ns=time.monotonic_ns, thread_time_ns=int)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(threads, "time", clock)
    monkeypatch.setattr(threads, "_throttle", threads._Throttle())

    def run(slices, leisure=1000, is_bad_moment=bool, overruns=(), work=0.001):
        rests, left = [], iter(overruns)

        def rest(seconds):
            rests.append(seconds)
            clock.now += seconds + next(left, 0)

        threads.begin_work(rest, clock.now + leisure, is_bad_moment)
        for _ in range(slices):
            clock.now += work
            threads.rest_if_due()
        return rests

    return run


def test_a_task_begins_with_longer_rests_which_delay_it_by_a_third_of_a_second(task):
    for _ in range(2):
        rests = task(100)
        assert rests == sorted(rests, reverse=True)
        assert (rests[0], rests[-1], sum(rests)) == pytest.approx((0.04, 0.01, 1.315))


def test_a_slice_waits_for_a_large_run_to_end(task):
    answers = iter([False, True, True, False])
    assert task(1, is_bad_moment=lambda: next(answers)) == pytest.approx([0.04, 0.01, 0.01])


def test_so_does_the_first_of_a_task(task):
    answers = iter([True, False])
    assert (task(1, work=1e-6), task(1, 1000, lambda: next(answers), work=1e-6)) == ([], [0.04])


def test_a_slice_waits_while_the_gil_is_hard_to_get(task):
    assert task(1, overruns=[0.005, 0.005, 0.001]) == pytest.approx([0.04, 0.01, 0.01])


def test_a_task_is_put_off_for_a_fifth_of_a_second_at_most(task):
    assert sum(task(100, 1000, lambda: True)) - sum(task(100)) == pytest.approx(0.2, abs=0.011)
    assert len(task(100, overruns=[0.09] * 200)) <= 103


@pytest.mark.parametrize("leisure", [0, 0.1, 0.3])
def test_once_its_leisure_has_ended_a_task_takes_only_the_usual_rests(task, leisure):
    assert sum(task(100, leisure, lambda: True)) == pytest.approx(1 + leisure * 0.85, abs=0.05)


def test_each_worker_stops_taking_its_time_before_a_run_is_due(http, configure, monkeypatch):
    ends, begin_work = {}, threads.begin_work

    def note(rest, leisure_ends, is_bad_moment):
        ends.setdefault(threading.current_thread().name.split()[-1], leisure_ends)
        begin_work(rest, leisure_ends, is_bad_moment)

    monkeypatch.setattr(threads, "begin_work", note)
    telemetry, before = configure(**http.settings), time.monotonic()
    infer(telemetry)
    assert telemetry.flush(60)
    assert before + 2.3 <= ends["runs"] <= time.monotonic() + 2.3
    assert before + 2.6 <= ends["otlp"] <= time.monotonic() + 2.6


@pytest.mark.parametrize(("linger", "first_rest"), [(0.5, 0.01), (3, 0.04)])
def test_a_destination_that_cannot_wait_has_only_short_rests(
    configure, monkeypatch, linger, first_rest
):
    rests, begin_work = {}, threads.begin_work
    monkeypatch.setattr(threads, "_WORK_SECONDS", -1)

    def note(seconds):
        rests.setdefault(threading.current_thread().name.split()[-1], seconds)

    monkeypatch.setattr(threads, "begin_work", lambda _, *how: begin_work(note, *how))
    telemetry, exporter = configure(), CallbackExporter(lambda record: None)
    exporter.linger_seconds = linger
    telemetry._destinations.add_local("mine", exporter)
    infer(telemetry)
    assert telemetry.flush(60)
    assert (rests["runs"], rests["mine"]) == pytest.approx((first_rest, first_rest))
