"""Stands in for the clock and the counters of runs."""

import time

from otel_infer._core.fallback import Vitals


class Clock:
    def __init__(self):
        self.now = time.monotonic_ns()
        self.counts = {}  # of the next run, where they are not those of undisturbed work
        self.collections = []

    def advance(self, seconds):
        self.now += round(seconds * 1e9)

    def counters(self, kind):
        return _Counters(self)


class _Counters:
    def __init__(self, clock):
        self._clock = clock
        self.start_ns, self.end_ns = clock.now, 0

    def stop(self):
        if self.end_ns:
            return
        self.end_ns = self._clock.now
        busy = dict.fromkeys(("cpu", "process_cpu"), self.end_ns - self.start_ns)
        self._counts = Vitals(**dict.fromkeys(Vitals._fields, 0) | busy | self._clock.counts)
        self._clock.counts = {}

    def figures(self):
        others = (self._counts.overlap or 0) / (self.end_ns - self.start_ns or 1)
        return self._counts.cpu, self._counts.queue_wait, 1 + round(others)

    def stop_elsewhere(self, at_ns):
        pass

    def counts(self):
        return self._counts

    def collections(self):
        return self._clock.collections


def take_over_upkeep(telemetry):
    """Return what the worker does in each round, for a test whose time passes faster."""
    telemetry._destinations.worker.round_callbacks.clear()
    return telemetry._route.judge.maintain
