"""Samples what costs too much to read for every run: other threads, throttling and stolen time.

The worker reads them now and then, and a slow run reads them again as it ends.
"""

import heapq
import math
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Final, NamedTuple

from otel_infer._core import native
from otel_infer._util.threads import cpu_used_before, rest_if_due

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
MACHINE_COUNTERS = Path("/proc/stat")

_IS_READABLE: Final = native is not None and sys.platform == "linux"
_INTERVAL_NS: Final = 50_000_000
_INTERVAL_NS_PER_THREAD: Final = 1_000_000  # So the cost stays a fixed small share of the time.
_TICK_NS: Final = 1_000_000  # The process's CPU time lags behind its running threads'.
_STEAL_TICK_NS: Final = 10_000_000
_STEAL: Final = re.compile(rb"^cpu\d+(?: \d+){7} (\d+)", re.M)
_MAX_THREADS: Final = 512  # gevent lists every greenlet.
_MAX_POOL_THREADS: Final = 16  # that a slow run reads
_MAX_PROBED_THREADS: Final = 64
_HANDOVER_NS: Final = 50_000  # more than a thread needs to give up the GIL and go to sleep
_MAX_TOTALS: Final = 256


def _read(path: Path | str) -> bytes:
    return native.read_counters(os.fsencode(path))


def _find_quota() -> tuple[list[Path], float]:
    """Find the files that count the process's throttling, and its tightest quota in cores."""
    files, cores, hidden = [], math.inf, []
    for line in _read(OWN_CGROUPS).splitlines():
        controllers, _, path = os.fsdecode(line).partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = CGROUP_ROOT / "cpu" if controllers else CGROUP_ROOT
        limits = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # A container may see its own cgroup as the root, and then the path leads nowhere.
        for group in (Path(path), *Path(path).parents):
            folder = mount / str(group).lstrip("/")
            quota = b" ".join(_read(folder / name) for name in limits).split()
            if quota and quota[0].isdigit():
                files.append(folder / "cpu.stat")
                cores = min(cores, int(quota[0]) / int(quota[-1]) if quota[1:] else math.inf)
            if b"throttled" in _read(folder / "cpu.stat.local"):
                hidden.append(folder / "cpu.stat.local")
    # That file counts throttling by any ancestor, even one above what the container can see.
    return hidden[:1] or files, cores


def _throttled_ns(file: Path) -> int:
    words = _read(file).split()
    counts = dict(zip(words[::2], words[1::2], strict=False))
    return int(counts.get(b"throttled_time", 0)) + 1000 * int(counts.get(b"throttled_usec", 0))


class ThreadTime(NamedTuple):
    """A Python thread's name and CPU time."""

    name: str
    cpu_ns: float
    in_runs_ns: float = 0

    @property
    def outside_runs_ns(self) -> float:
        return self.cpu_ns - self.in_runs_ns


def _cpu_of_threads() -> dict[int, ThreadTime]:
    """Return the time of each thread that `threading` knows, by the system's id."""
    threads = {one.native_id: one for one in reversed(threading.enumerate()[:_MAX_THREADS])}
    found = {id: ThreadTime(one.name, *native.thread_cpu(id)) for id, one in threads.items() if id}
    return {id: used for id, used in found.items() if used.cpu_ns}


def _times_of(numbers: Iterable[int]) -> dict[int, tuple[int, int]]:
    """Return each thread's time on a core, and its time in the run queue."""
    found = {}
    for number in numbers:
        rest_if_due()
        if len(words := _read(f"/proc/self/task/{number}/schedstat").split()) == 3:
            found[number] = int(words[0]), int(words[1])
    return found


class Reading(NamedTuple):
    """The process's counters at one moment."""

    threads: dict[int, ThreadTime]
    throttled_ns: int | None
    pool: Mapping[int, tuple[int, int]] = MappingProxyType({})  # the busiest that are not Python's
    stolen_ticks: tuple[int, ...] = ()  # of each core
    at_ns: int = 0
    busy_shares: Mapping[int, float] = MappingProxyType({})  # of each thread's time, outside runs
    pool_at_ns: int = 0

    def busy_threads(
        self, before: "Reading", start_ns: int, others_ns: float, own_id: int
    ) -> dict[int, ThreadTime]:
        """Estimate the CPU time that each other Python thread has used in a run.

        `others_ns`, of all other threads, stands in for that of any which have ended.
        """
        busy: dict[int, ThreadTime] = {}
        of_workers = cpu_used_before(start_ns)
        earlier_ns = max(0, start_ns - before.at_ns)
        in_run = 1 - earlier_ns / max(earlier_ns + 1, self.at_ns - before.at_ns)
        for id, now in self.threads.items():
            if id not in (own_id, threading.get_native_id()):  # A worker may be judging it.
                earlier = before.threads.get(id) or ThreadTime("", 0)
                used = now.cpu_ns - max(earlier.cpu_ns, of_workers.get(id, 0))
                outside = max(0, used - (now.in_runs_ns - earlier.in_runs_ns))
                if id not in of_workers:  # A server's loop is also busy before the run begins.
                    usual_ns = before.busy_shares.get(id, 0) * earlier_ns
                    too_early = min(usual_ns, outside * (1 - in_run))
                    used, outside = used - too_early, outside - too_early
                used = min(used, others_ns + _TICK_NS)
                busy[id] = ThreadTime(now.name, used, max(0, used - outside))
        if ended := before.threads.keys() - self.threads.keys():
            rest = others_ns - sum(one.cpu_ns for one in busy.values())
            busy[min(ended)] = ThreadTime(before.threads[min(ended)].name, max(0, rest))
        return busy

    def pool_waits(self, before: "Reading") -> dict[int, int]:
        """Return for how long each of the pools' threads has waited for a core since then."""
        pool, earlier = self.pool, before.pool
        return {id: pool[id][1] - earlier[id][1] for id in pool if id in earlier}

    def stolen_ns(self, before: "Reading") -> int:
        """Return the most time that a hypervisor has taken from any one core since then."""
        pairs = zip(self.stolen_ticks, before.stolen_ticks, strict=False)
        return _STEAL_TICK_NS * max((now - earlier for now, earlier in pairs), default=0)


class GilProbe:
    """Tells which threads work without the GIL, since they run while the caller holds it.

    Start it as soon as a run has ended. A thread that comes to need the GIL then stands still.
    """

    def __init__(self, is_needed: bool) -> None:
        self._began = time.monotonic()
        threads = threading.enumerate()[:_MAX_PROBED_THREADS] if is_needed and _IS_READABLE else []
        ids = (thread.native_id for thread in threads)
        self._cpu_ns = {id: native.thread_cpu(id)[0] for id in ids if id}

    def has_run(self, id: int) -> bool:
        """Say whether a thread has run since then, unless it may have been given the GIL."""
        if id not in self._cpu_ns or time.monotonic() - self._began > sys.getswitchinterval() / 2:
            return False
        return native.thread_cpu(id)[0] - self._cpu_ns[id] > _HANDOVER_NS


class Totals(NamedTuple):
    """What the threads that are not Python's, and the quota, have added up to by a moment."""

    at_ns: int = 0
    pool_cpu_ns: int = 0
    pool_wait_ns: int = 0
    throttled_ns: int = 0


class ProcessSampler:
    __slots__ = ("__dict__", "reading")  # The C core reads that by its offset.

    def __init__(self) -> None:
        self._files, self.quota = _find_quota() if _IS_READABLE else ([], math.inf)
        self.reading = Reading({}, None)  # the latest, which each run notes as it begins
        self._surveyed = self.reading
        self._native_threads: dict[int, tuple[int, int]] = {}
        self._totals: deque[Totals] = deque(maxlen=_MAX_TOTALS)
        self._steal_rate = 0.0
        self._wait_rates: dict[int, float] = {}  # of the pools' threads, between two surveys
        self._due_ns = 0

    def refresh(self, has_helpers: bool) -> Reading:
        """Read again what a slow run needs. Only one that has helpers needs the pools."""
        if _IS_READABLE:
            threads, earlier = _cpu_of_threads(), self.reading
            now = self._read(threads, self._read_pools(threads) if has_helpers else earlier.pool)
            self.reading = now if has_helpers else now._replace(pool_at_ns=earlier.pool_at_ns)
        return self.reading

    def _read_pools(self, threads: dict[int, ThreadTime]) -> dict[int, tuple[int, int]]:
        # OpenMP starts a pool for each thread that first calls it.
        known, ids = self._native_threads, native.thread_ids()[:_MAX_THREADS]
        new = [id for id in ids if id not in known and id not in threads]
        return _times_of({*self._surveyed.pool, *new[:_MAX_POOL_THREADS]})

    def survey_if_due(self) -> None:
        """Read every thread, to learn which belong to busy pools and how those are faring."""
        if not _IS_READABLE or time.monotonic_ns() < self._due_ns:
            return
        threads, before, earlier = _cpu_of_threads(), self._surveyed, self._native_threads
        times = _times_of(
            number for number in native.thread_ids()[:_MAX_THREADS] if number not in threads
        )
        cpu = {number: own[0] - earlier.get(number, (0, 0))[0] for number, own in times.items()}
        wait_ns = sum(own[1] - earlier.get(number, (0, 0))[1] for number, own in times.items())
        busiest = heapq.nlargest(_MAX_POOL_THREADS, cpu, key=cpu.__getitem__)
        now = self._read(threads, {number: times[number] for number in busiest})
        elapsed_ns = now.at_ns - before.at_ns
        shares = {
            id: (one.outside_runs_ns - before.threads[id].outside_runs_ns) / elapsed_ns
            for id, one in threads.items()
            if id in before.threads
        }
        self.reading = self._surveyed = now = now._replace(busy_shares=shares)
        self._native_threads = times
        self._wait_rates = {id: ns / elapsed_ns for id, ns in now.pool_waits(before).items()}
        last = self._totals[-1] if self._totals else Totals()
        pools = last.pool_cpu_ns + sum(cpu.values()), last.pool_wait_ns + wait_ns
        self._totals.append(Totals(now.at_ns, *pools, now.throttled_ns or 0))
        self._steal_rate += (now.stolen_ns(before) / elapsed_ns - self._steal_rate) / 8
        self._due_ns = now.at_ns + _INTERVAL_NS + _INTERVAL_NS_PER_THREAD * len(threads | times)

    def _read(self, threads: dict[int, ThreadTime], pool: Mapping[int, tuple[int, int]]) -> Reading:
        throttled_ns = sum(map(_throttled_ns, self._files)) if self._files else None
        stolen = tuple(map(int, _STEAL.findall(_read(MACHINE_COUNTERS))))
        shares, now_ns = self._surveyed.busy_shares, time.monotonic_ns()
        return Reading(threads, throttled_ns, pool, stolen, now_ns, shares, now_ns)

    def pool_wait_ns(self, now: Reading, before: Reading, start_ns: int) -> float:
        """Estimate the longest that any of the pools' threads has had no core since that time."""
        waits = now.pool_waits(before)
        for id in now.pool.keys() - waits.keys() - self._native_threads.keys():
            waits[id] = now.pool[id][1]  # It has started since.
        earlier_ns, rates = max(0, start_ns - before.pool_at_ns), self._wait_rates
        return max((ns - rates.get(id, 0) * earlier_ns for id, ns in waits.items()), default=0)

    def unusual_steal_ns(self, now: Reading, before: Reading) -> float:
        """Return the stolen time between two readings, less the usual and less their rounding."""
        usual_ns = self._steal_rate * (now.at_ns - before.at_ns)
        return max(0, now.stolen_ns(before) - usual_ns - _STEAL_TICK_NS)

    def growth_since(self, start_ns: int) -> Totals:
        """Return how much the totals have grown since the first survey after about that time."""
        totals = list(self._totals)
        if len(totals) < 2:
            return Totals()
        first = next((one for one in totals[:-1] if one.at_ns >= start_ns), totals[-2])
        return Totals(*(last - earlier for last, earlier in zip(totals[-1], first, strict=True)))

    def cores(self) -> float:
        return len(os.sched_getaffinity(0)) if _IS_READABLE else math.inf
