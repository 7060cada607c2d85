"""The recorder, which holds the times of the jobs and events that Python begins and ends."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from itertools import starmap
from time import monotonic_ns
from typing import Any, Final

from otel_infer._model.jobs import Job
from otel_infer._model.records import ENTRY, NO_PARENT
from otel_infer._util.interrupts import new_lock
from otel_infer._util.threads import Thread

_STILL_OPEN: Final = -(2**63)
_START, _END, _PARENT, _THREAD = range(4)
# How an open entry takes part in choosing parents.
_STACKED: Final = 0  # the parent of what its thread begins next
_DETACHED: Final = 1  # outlived the job around it: can be ended, but is nobody's parent
_SCOPED: Final = 2  # a parent through `scope`, and closed by index alone
_TOTALS_SEARCHED: Final = 64
_MAX_JOB_TOTALS: Final = 16384  # Each becomes attributes, at 1 KB. Later ones go to the run.


class _ThreadLocals(threading.local):
    thread = -1  # its index, once it has begun a job


class Recorder:
    """One run's entries. Misuse is reported to `on_misuse` and never raised."""

    def __init__(
        self,
        job_type: type[Job],
        capacity: int,
        slice_capacity: int,
        current_thread: Callable[[], Thread],
        on_misuse: Callable[[str, object], None],
        /,
    ) -> None:
        self._job_type = job_type
        self._capacity = capacity
        self._slice_capacity = slice_capacity
        self._timings: list[list[Any]] = []
        self._earliest_start, self._latest_end = 2**63 - 1, _STILL_OPEN
        self.scope: ContextVar[int] = ContextVar("otel_infer.job")  # the innermost scoped entry
        self._current_thread = current_thread
        self._on_misuse = on_misuse
        self._lock = new_lock()
        self._local = _ThreadLocals()
        self._jobs: list[Job] = []
        self._entries: list[list[int]] = []
        self._open: dict[int, int] = {}  # index to kind, oldest first
        self._threads: dict[Thread, int] = {}
        self._dropped = self._dropped_open = 0
        self._is_nested = True
        self._finished = False

    # `begin` is `open`, and `end` is `find` and `close`, each with its usual case written out.
    # A signal handler can raise after any call, so none comes between changes that belong together.

    def begin(self, job: Job, /) -> None:
        with self._lock:
            index, thread = len(self._jobs), self._local.thread
            if type(job) is not self._job_type or thread < 0 or index >= self._capacity:
                self.open(job, False)
            else:
                parent = self._innermost(thread) if self._open else NO_PARENT
                self._entries += ([monotonic_ns(), _STILL_OPEN, parent, thread],)
                self._open[index] = _STACKED
                self._jobs.append(job)

    def end(self, job: Job, /) -> None:
        with self._lock:
            index = len(self._jobs) - 1
            if index not in self._open and self._open:
                index = next(reversed(self._open))
            if index in self._open and self._open[index] != _SCOPED:
                entry = self._entries[index]
                if self._jobs[index] is job and entry[_THREAD] == self._local.thread:
                    entry[_END] = now = monotonic_ns()
                    del self._open[index]
                    if now > self._latest_end:
                        self._latest_end = now
                    return
            self.close(self.find(job))

    def jobs(self) -> tuple[Job, ...]:
        return tuple(self._jobs)

    def has_room(self) -> bool:
        return not self._finished and len(self._jobs) < self._capacity

    def open(self, job: Job, scoped: bool, /) -> int:
        """Begin an entry now and return its index, or -1 if it is not recorded."""
        with self._lock:
            if not self._can_record(job):
                return -1
            index = len(self._jobs)
            if index >= self._capacity:
                self._dropped += 1
                self._dropped_open += not scoped
                return -1
            thread = self._local.thread = self._thread_index(self._current_thread())
            parent = self._innermost(thread)
            self._entries += ([monotonic_ns(), _STILL_OPEN, parent, thread],)
            self._open[index] = _SCOPED if scoped else _STACKED
            self._jobs.append(job)
            return index

    def find(self, job: Job, /) -> int:
        """Return the entry that `end(job)` would close: this thread's, else any, else -1."""
        with self._lock:
            if not self._can_record(job):
                return -1
            thread = self._threads.get(self._current_thread())
            elsewhere = -1
            for index in reversed(self._open):
                if self._jobs[index] is job and self._open[index] != _SCOPED:
                    if self._entries[index][_THREAD] == thread:
                        return index
                    elsewhere = max(elsewhere, index)
            if elsewhere < 0:
                if self._dropped_open:
                    self._dropped_open -= 1
                else:
                    self._on_misuse("unmatched", job)
            return elsewhere

    def close(self, index: int, /) -> bool:
        """End an entry now, and return whether it was open."""
        with self._lock:
            if index not in self._open:
                return False
            entry = self._entries[index]
            entry[_END] = now = monotonic_ns()
            if now > self._latest_end:
                self._latest_end = now
            for later in reversed(self._open):
                if later == index:
                    break
                _, _, parent, thread = self._entries[later]
                if parent == index:
                    self._is_nested = False
                if parent >= index and thread == entry[_THREAD] and self._open[later] == _STACKED:
                    self._open[later] = _DETACHED
            del self._open[index]
            return True

    def add(self, job: Job, start_ns: int, end_ns: int, parent: int | None, /) -> int:
        """Append an entry that was timed elsewhere. Return its index, or -1."""
        with self._lock:
            if not self._can_record(job):
                return -1
            index = len(self._jobs)
            if not _STILL_OPEN < start_ns <= end_ns < 2**63:
                self._on_misuse("times", job)
                return -1
            if parent is not None and not NO_PARENT <= parent < index:
                self._on_misuse("parent", job)
                return -1
            if index >= self._capacity:
                self._dropped += 1
                return -1
            thread = self._thread_index(self._current_thread())
            parent = self._innermost(thread) if parent is None else parent
            self._append(job, start_ns, end_ns, parent, thread)
            return index

    def extend(
        self, jobs: tuple[Job, ...], entries: bytes, threads: tuple[Thread, ...], dropped: int, /
    ) -> tuple[int, int]:
        """Append packed entries, whose parents and threads are indexes into these arguments.

        `dropped` more were lost before. Returns the index of the first, and how many fitted.
        """
        rows = list(ENTRY.iter_unpack(entries)) if len(entries) == len(jobs) * ENTRY.size else None
        if rows is None or not all(
            isinstance(jobs[at], self._job_type)
            and _STILL_OPEN < start <= end
            and NO_PARENT <= parent < at
            and thread < len(threads)
            for at, (start, end, parent, thread) in enumerate(rows)
        ):
            raise ValueError("the entries do not match their jobs and threads")
        with self._lock:
            indexes, first = list(map(self._thread_index, threads)), len(self._jobs)
            count = 0 if self._finished else min(len(jobs), self._capacity - first)
            for job, (start, end, parent, thread) in zip(jobs[:count], rows, strict=False):
                moved_parent = NO_PARENT if parent == NO_PARENT else first + parent
                self._append(job, start, end, moved_parent, indexes[thread])
            self._dropped += dropped + len(jobs) - count
            return first, count

    def _append(self, job: Job, start_ns: int, end_ns: int, parent: int, thread: int) -> None:
        if parent >= 0:
            earliest, latest = self._entries[parent][:2]
            if latest == _STILL_OPEN:
                latest = monotonic_ns()
            if start_ns < earliest or end_ns > latest:
                self._is_nested = False
        self._earliest_start = min(self._earliest_start, start_ns)
        self._latest_end = max(self._latest_end, end_ns)
        self._entries += ([start_ns, end_ns, parent, thread],)
        self._jobs.append(job)

    def innermost(self) -> int:
        """Return the entry that would be the parent of a job that the caller began now."""
        with self._lock:
            return self._innermost(self._thread_index(self._current_thread()))

    def entry(self, index: int, /) -> tuple[Job, int, int, int]:
        """Return an entry's job, start, end and parent."""
        if not 0 <= index < len(self._entries):
            raise IndexError("no such entry")
        start, end, parent, _ = self._entries[index]
        return self._jobs[index], start, end, parent

    def stacked_within(self, index: int, /) -> list[int]:
        """Return the open entries that `begin` started inside an open entry, on its thread."""
        with self._lock:
            if index not in self._open:
                return []
            return [
                later
                for later, kind in self._open.items()
                if kind == _STACKED
                and self._entries[later][_PARENT] >= index
                and self._entries[later][_THREAD] == self._entries[index][_THREAD]
            ]

    def open_entries(self) -> list[int]:
        with self._lock:
            return list(self._open)

    def tally(self, event: object, start_ns: int, end_ns: int, /) -> tuple[int, int]:
        """Charge an event's time to the innermost entry. Returns the timing's index and its owner.

        The first `slice_capacity` timings are kept apart; later ones are added to a total. The
        index is -1 if it was not recorded.
        """
        with self._lock:
            thread = self._thread_index(self._current_thread())
            owner, timings = self._innermost(thread), self._timings
            count = len(timings)
            if self._finished:
                return -1, owner
            if count >= self._slice_capacity + _MAX_JOB_TOTALS:
                owner = NO_PARENT
            first = max(self._slice_capacity, count - _TOTALS_SEARCHED)
            for index in range(count - 1, first - 1, -1):
                timing = timings[index]
                if timing[0] is event and timing[1] == owner:
                    timing[4] += end_ns - start_ns
                    timing[5] += 1
                    return index, owner
            if count >= self._slice_capacity + self._capacity:
                return -1, owner
            start = start_ns if count < self._slice_capacity else None
            timings.append([event, owner, thread, start, end_ns - start_ns, 1])
            return count, owner

    def timings(self) -> list[tuple[Any, ...]]:
        """List each timing: event, owner, thread, start (None in a total), duration and count."""
        with self._lock:
            return [tuple(timing) for timing in self._timings]

    def finish(
        self, start_ns: int, end_ns: int, /
    ) -> tuple[list[Job], bytes, tuple[Thread, ...], int, bool]:
        """Stop recording, and end open entries at `end_ns`.

        Returns the jobs, the packed entries, the threads, the number of jobs that did not fit,
        and whether each entry is known to lie within its parent.
        """
        with self._lock:
            self._finished, self._local = True, _ThreadLocals()
            if self._open or self._earliest_start < start_ns or self._latest_end > end_ns:
                self._is_nested = False
            for index in self._open:
                self._entries[index][_END] = end_ns
            self._open.clear()
            packed = b"".join(starmap(ENTRY.pack, self._entries))
            return self._jobs, packed, tuple(self._threads), self._dropped, self._is_nested

    def _can_record(self, job: object) -> bool:
        if not issubclass(type(job), self._job_type):
            self._on_misuse("type", job)
            return False
        if self._finished:
            self._on_misuse("late", job)
            return False
        return True

    def _thread_index(self, thread: Thread) -> int:
        return self._threads.setdefault(thread, len(self._threads))

    def _innermost(self, thread: int) -> int:
        scoped = self.scope.get(NO_PARENT)
        # A task can outlive the job that started it.
        while scoped >= 0 and scoped not in self._open:
            scoped = self._entries[scoped][_PARENT]
        for index in reversed(self._open):
            if index <= scoped:
                break
            if self._open[index] == _STACKED and self._entries[index][_THREAD] == thread:
                return index
        return scoped
