"""Samples what costs too much to read for every run: other threads' CPU time, and throttling.

The worker reads them now and then, and a slow run reads them again as it ends.
"""

import math
import os
import sys
import threading
import time
from pathlib import Path
from typing import Final, NamedTuple

from otel_infer._core import native
from otel_infer._util.interrupts import reraise_signal_exception
from otel_infer._util.threads import cpu_used_before

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

_IS_READABLE: Final = native is not None and sys.platform == "linux"
_INTERVAL_NS: Final = 50_000_000
_INTERVAL_NS_PER_THREAD: Final = 1_000_000  # So the cost stays a fixed small share of the time.
_TICK_NS: Final = 1_000_000  # The process's CPU time lags behind its running threads'.
_MAX_THREADS: Final = 512  # gevent lists every greenlet.


def _read_words(path: Path) -> list[bytes]:
    return native.read_counters(os.fsencode(path)).split()


def _quota_files() -> list[Path]:
    """Find the `cpu.stat` of each cgroup (version 1 or 2) above the process that has a quota."""
    found = []
    for line in _read_words(OWN_CGROUPS):
        controllers, _, path = os.fsdecode(line).partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = CGROUP_ROOT / "cpu" if controllers else CGROUP_ROOT
        # A container may see its own cgroup as the root, and then the path leads nowhere.
        for group in (Path(path), *Path(path).parents):
            folder = mount / str(group).lstrip("/")
            quota = _read_words(folder / ("cpu.cfs_quota_us" if controllers else "cpu.max"))
            if quota and quota[0].isdigit():
                found.append(folder / "cpu.stat")
    return found


def _throttled_ns(file: Path) -> int:
    words = _read_words(file)
    counts = dict(zip(words[::2], words[1::2], strict=False))
    return int(counts.get(b"throttled_time", 0)) + 1000 * int(counts.get(b"throttled_usec", 0))


def _cpu_of_threads() -> dict[int, tuple[str, int]]:
    """Return the name and CPU time of each thread that `threading` knows, by the system's id."""
    found = {}
    for thread in threading.enumerate()[:_MAX_THREADS]:
        if (number := thread.native_id) and number not in found:
            try:
                # Linux's id for its clock. pthread_getcpuclockid can crash on a dead thread.
                found[number] = thread.name, time.clock_gettime_ns(~number << 3 | 6)
            except OSError:
                reraise_signal_exception()
    return found


class Reading(NamedTuple):
    """The process's counters at one moment."""

    threads: dict[int, tuple[str, int]]
    throttled_ns: int | None

    def busy_threads(self, before: "Reading", start_ns: int, others_ns: float) -> dict[str, float]:
        """Return the most CPU time that each other Python thread can have used in a run, by name.

        `others_ns`, of all other threads, stands in for that of any which have ended.
        """
        busy: dict[str, float] = {}
        of_workers = cpu_used_before(start_ns)
        for number, (name, cpu_ns) in self.threads.items():
            if number != threading.get_native_id():
                earlier = max(before.threads.get(number, ("", 0))[1], of_workers.get(number, 0))
                busy[name] = min(busy.get(name, 0) + cpu_ns - earlier, others_ns + _TICK_NS)
        if ended := before.threads.keys() - self.threads.keys():
            busy[before.threads[min(ended)][0]] = max(0, others_ns - sum(busy.values()))
        return busy


class ProcessSampler:
    def __init__(self) -> None:
        self._files = _quota_files() if _IS_READABLE else []
        self.reading = Reading({}, None)  # the latest, which each run notes as it begins
        self._due_ns = 0

    def refresh(self) -> Reading:
        if _IS_READABLE:
            throttled_ns = sum(map(_throttled_ns, self._files)) if self._files else None
            self.reading = Reading(threads := _cpu_of_threads(), throttled_ns)
            self._due_ns = (
                time.monotonic_ns() + _INTERVAL_NS + _INTERVAL_NS_PER_THREAD * len(threads)
            )
        return self.reading

    def refresh_if_due(self) -> None:
        if time.monotonic_ns() >= self._due_ns:
            self.refresh()

    def cores(self) -> float:
        return len(os.sched_getaffinity(0)) if _IS_READABLE else math.inf
