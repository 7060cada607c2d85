"""Counters that cost too much to read for every run: other threads' CPU time, and throttling.

They are read now and then, before a run starts, and again after one that was slow.
"""

import math
import os
import sys
import threading
import time
from pathlib import Path
from typing import Final, NamedTuple

from otel_infer._core import native
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.locks import call_threading

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

_IS_READABLE: Final = native is not None and sys.platform == "linux"
_FRESH_NS: Final = 50_000_000
_FRESH_NS_A_THREAD: Final = 1_000_000  # So the cost stays a fixed small share of the time.
_MOST_THREADS: Final = 512  # gevent lists every greenlet.
_THROTTLING_FRESH_NS: Final = 1_000_000_000


def _words(path: Path) -> list[bytes]:
    return bytes(native.read_counters(os.fsencode(path))).split()


def _quota_files() -> list[Path]:
    """The `cpu.stat` of each cgroup above the process that has a quota, in version 1 or 2."""
    found = []
    for line in _words(OWN_CGROUPS):
        controllers, _, own = os.fsdecode(line).partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = CGROUP_ROOT / "cpu" if controllers else CGROUP_ROOT
        # A container may see its own cgroup as the root, and then the path leads nowhere.
        for group in (Path(own), *Path(own).parents):
            folder = mount / str(group).lstrip("/")
            quota = _words(folder / ("cpu.cfs_quota_us" if controllers else "cpu.max"))
            if quota and quota[0].isdigit():
                found.append(folder / "cpu.stat")
    return found


def _throttled_ns(file: Path) -> int:
    words = _words(file)
    counts = dict(zip(words[::2], words[1::2], strict=False))
    return int(counts.get(b"throttled_time", 0)) + 1000 * int(counts.get(b"throttled_usec", 0))


def _cpu_of_threads() -> dict[int, tuple[str, int]]:
    """Those that Python's `threading` knows, by the system's id."""
    found = {}
    for thread in call_threading(threading.enumerate)[:_MOST_THREADS]:
        if (number := thread.native_id) and number not in found:
            try:
                # Linux's id for its clock. pthread_getcpuclockid can crash on a dead thread.
                found[number] = thread.name, time.clock_gettime_ns(~number << 3 | 6)
            except OSError:
                pass_on_interruption()
    return found


class Reading(NamedTuple):
    threads: dict[int, tuple[str, int]]
    throttled_ns: int | None

    def busy_threads(self, others_cpu_ns: float) -> dict[str, float]:
        """The CPU time of the other Python threads since this reading, by their names.

        `others_cpu_ns`, of all other threads, stands in for that of any which have ended.
        """
        now, busy = _cpu_of_threads(), dict[str, float]()
        for number, (name, cpu_ns) in now.items():
            if number != threading.get_native_id():
                busy[name] = busy.get(name, 0) + cpu_ns - self.threads.get(number, ("", 0))[1]
        if ended := self.threads.keys() - now.keys():
            busy[self.threads[min(ended)][0]] = max(0, others_cpu_ns - sum(busy.values()))
        return busy


class Surroundings:
    def __init__(self) -> None:
        self._files = _quota_files() if _IS_READABLE else []
        self._reading = Reading({}, None)
        self._due_ns = self._throttling_due_ns = 0

    def reading(self, now_ns: int) -> Reading:
        if now_ns >= self._due_ns and _IS_READABLE:
            threads, throttled_ns = _cpu_of_threads(), self._reading.throttled_ns
            self._due_ns = now_ns + _FRESH_NS + _FRESH_NS_A_THREAD * len(threads)
            if now_ns >= self._throttling_due_ns:
                self._throttling_due_ns = now_ns + _THROTTLING_FRESH_NS
                throttled_ns = self._throttled_ns()
            self._reading = Reading(threads, throttled_ns)
        return self._reading

    def throttled_since(self, before: Reading) -> int | None:
        """None where there is no quota."""
        now_ns = self._throttled_ns()
        return (
            None if now_ns is None or before.throttled_ns is None else now_ns - before.throttled_ns
        )

    def cores(self) -> float:
        return len(os.sched_getaffinity(0)) if _IS_READABLE else math.inf

    def expire(self) -> None:
        """What slowed one run must not be held against the next."""
        self._due_ns = self._throttling_due_ns = 0

    def _throttled_ns(self) -> int | None:
        return sum(map(_throttled_ns, self._files)) if self._files else None
