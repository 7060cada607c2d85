"""The worker lets runs wait for as long as the destinations allow, on a clock of its own sleeps."""

import threading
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


@pytest.mark.parametrize("runs_per_second", [100, 190, 250, 900])
def test_a_steady_stream_is_delivered_before_it_would_have_to_be_without_rests(
    monkeypatch, runs_per_second
):
    waits, _ = waits_of(Worker(), monkeypatch, runs_per_second)
    assert max(waits) * runs_per_second <= 512


def test_the_callbacks_are_called_each_second_even_so(monkeypatch):
    worker, rounds = Worker(), []
    worker.round_callbacks.append(rounds.append)
    _, deliveries = waits_of(worker, monkeypatch, 20, seconds=11.9)
    assert (len(rounds), deliveries) == (12, [4, 8, 12])


def test_the_time_that_a_delivery_takes_is_not_added_to_the_next_wait(monkeypatch):
    waits, _ = waits_of(Worker(), monkeypatch, 20, seconds_per_run=0.02)
    assert 3.5 < max(waits) < 5


def test_once_a_run_has_found_no_room_the_ring_is_delivered_in_each_round(monkeypatch):
    worker = Worker()
    worker.put(Deliverable())
    assert max(waits_of(worker, monkeypatch, 20)[0]) == pytest.approx(1)


def test_a_task_begins_with_longer_rests_which_delay_it_by_a_third_of_a_second(monkeypatch):
    monkeypatch.setattr(threads, "_WORK_SECONDS", -1)
    monkeypatch.setattr(threads, "_throttle", threads._Throttle())
    for _ in range(2):
        rests = []
        threads.begin_work(rests.append, is_leisurely=True)
        for _ in range(100):
            threads.rest_if_due()
        assert rests == sorted(rests, reverse=True)
        assert (rests[0], rests[-1], sum(rests)) == pytest.approx((0.04, 0.01, 1.315))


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
