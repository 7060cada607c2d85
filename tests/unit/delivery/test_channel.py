"""A channel's thread rests between records, unless someone waits for them or more pile up."""

import queue
import threading
import time

import pytest

from otel_infer._tools.telemetry import CallbackExporter
from otel_infer._util import threads as pacing
from support.inference import infer


@pytest.fixture
def resting(configure, monkeypatch, request):
    """Telemetry whose worker has taken one run and begun an endless rest, and what it exports."""
    monkeypatch.setattr(pacing, "_WORK_SECONDS", -1)
    monkeypatch.setattr(pacing, "REST_SECONDS", 1000)
    exported, exporting = queue.SimpleQueue(), threading.Event()

    class Announcing(CallbackExporter):
        linger_seconds = getattr(request, "param", 0)

        def export(self, records, delivery):
            exporting.set()
            super().export(records, delivery)

    telemetry = configure()
    telemetry._destinations.add_local("mine", Announcing(exported.put))
    infer(telemetry, 1, "first")
    telemetry.stats()
    telemetry._destinations.channels[-1].stop_lingering()
    assert exporting.wait(60)
    time.sleep(0.05)  # time enough to export it, were there no rest
    assert exported.empty()
    return telemetry, exported


def test_a_flush_ends_the_rest(resting):
    telemetry, exported = resting
    assert telemetry.flush(60)
    assert exported.get_nowait().model == "first"


@pytest.mark.parametrize("resting", [1000], indirect=True)
def test_one_that_is_in_time_rests_until_several_batches_are_behind_it(resting):
    telemetry, exported = resting
    channel = telemetry._destinations.channels[-1]
    infer(telemetry, 20_000)
    telemetry.stats()
    assert not channel._must_hurry()
    infer(telemetry, 60_000)
    telemetry.stats()
    assert exported.get(timeout=60).model == "first"


def test_a_full_batch_behind_it_ends_the_rest_of_one_that_is_overdue(resting):
    telemetry, exported = resting
    infer(telemetry, 20_000)
    telemetry.stats()  # It hurries the run as far as its queue.
    assert exported.get(timeout=60).model == "first"


def test_a_batch_lingers_from_the_end_of_its_oldest_run(configure):
    records, exported = [], queue.SimpleQueue()
    telemetry = configure()
    telemetry._destinations.add_local("mine", CallbackExporter(records.append))
    infer(telemetry)
    assert telemetry.flush(60)
    exporter = CallbackExporter(exported.put)
    exporter.linger_seconds = 1000
    fresh, overdue = (telemetry._destinations.add(name, exporter) for name in ("fresh", "overdue"))
    fresh.put(records[0])
    overdue.put(records[0]._replace(model="old", end_ns=records[0].end_ns - 1000 * 10**9))
    assert exported.get(timeout=60).model == "old"
    assert fresh.stats().pending == 2
