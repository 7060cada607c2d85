"""Notices when other processes take the cores from a measurement. Only Linux can tell."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

import psutil

_MIN_WAITING: Final = 0.1
_MIN_OTHERS: Final = 0.1  # of the cores
_MIN_OTHER_CORES: Final = 0.25
_MIN_SECONDS: Final = 0.3  # The machine's CPU time is counted in ticks of 10 ms.


def usable_cores() -> set[int]:
    """Return the numbers of the logical cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


class Contention(NamedTuple):
    waiting: float  # the share of the time in which a thread was ready, but had no core
    other_cores: float  # that other processes used, or that the hypervisor took
    cores: int

    @property
    def is_busy(self) -> bool:
        """Require both signs, since a model's own threads can also keep one another waiting."""
        least = max(_MIN_OTHER_CORES, _MIN_OTHERS * self.cores)
        return self.waiting >= _MIN_WAITING and self.other_cores >= least

    def describe(self) -> str:
        return (
            f"Other processes used {self.other_cores:.1f} of {self.cores} cores, and the model's"
            f" threads had no core for {self.waiting:.0%} of the time."
        )


class _Counters(NamedTuple):
    """Totals in seconds, at one moment."""

    at: float
    running: dict[str, float]  # by thread
    waiting: dict[str, float]
    others: float
    stolen: float


def _read_counters(pids: Sequence[int], cores: set[int]) -> _Counters:
    running, waiting = {}, {}
    for pid in pids:
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):  # It has ended, or the kernel keeps no such figures.
                ran, waited, *_ = (thread / "schedstat").read_text().split()
                running[thread.name], waiting[thread.name] = int(ran) / 1e9, int(waited) / 1e9
    times = [one for core, one in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
    used = sum(t.user + t.nice + t.system + t.irq + t.softirq + t.steal for t in times)
    own = sum(sum(psutil.Process(pid).cpu_times()[:4]) for pid in pids)
    return _Counters(time.monotonic(), running, waiting, used - own, sum(t.steal for t in times))


def _growth(before: dict[str, float], after: dict[str, float]) -> float:
    return sum(total - before.get(thread, 0) for thread, total in after.items())


class ContentionMeter:
    """Measures, from its creation on, how much this process and its `helpers` lose to others."""

    def __init__(self, helpers: Sequence[int] = ()) -> None:
        self._pids = [os.getpid(), *helpers]
        self._cores = usable_cores()
        self._start = self._read()

    def _read(self) -> _Counters | None:
        try:
            return _read_counters(self._pids, self._cores)
        except (OSError, psutil.Error):
            return None

    def busy(self) -> Contention | None:
        """Return the figures if the machine has been busy. It may take a moment to make sure."""
        if (start := self._start) is None or (end := self._read()) is None:
            return None
        ran, stolen = _growth(start.running, end.running), end.stolen - start.stolen
        waited = _growth(start.waiting, end.waiting) + stolen
        if (waiting := waited / (ran + waited or 1)) < _MIN_WAITING:
            return None
        if (missing := start.at + _MIN_SECONDS - end.at) > 0:
            time.sleep(missing)
            end = self._read() or end
        others = (end.others - start.others) / (end.at - start.at)
        found = Contention(waiting, min(others, len(self._cores)), len(self._cores))
        return found if found.is_busy else None
