"""The ring of runs that have ended, and the thread that turns them into records."""

import math
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Final

from otel_infer._core import core, native
from otel_infer._delivery.channel import Exporter
from otel_infer._delivery.deferred import Deferred, DeferredEnds
from otel_infer._model.jobs import Job
from otel_infer._util import forks, process, threads
from otel_infer._util.interrupts import new_lock
from otel_infer._util.log import warn
from otel_infer._util.threads import Wakeups, WeakMembers

_MAX_RUNS: Final = 4096
_MAX_JOBS: Final = 500_000
_MAX_NEW_JOBS: Final = 32_768  # An entry is 24 bytes, but a `Job` that is not reused has hundreds.
_BACKLOG_RUNS: Final = 320  # So many are delivered at the next tick, with shorter rests.
_BACKLOG_RECORDS: Final = 128  # So many, or as many deferred ends, shorten the rests too.
_URGENT_RUNS: Final = 512  # So many wake the worker, which then takes no rest.
_PLANNED_RUNS: Final = (_BACKLOG_RUNS + _URGENT_RUNS) // 2
_TICK_SECONDS: Final = 0.2
_ROUND_SECONDS: Final = 1.0
_TICKS_PER_ROUND: Final = round(_ROUND_SECONDS / _TICK_SECONDS)
_DELIVERY_SECONDS: Final = 0.8  # that are allowed for a delivery and its rests
_MAX_GROUP_SIZE: Final = 128

_are_buffers_scarce: Final[Callable[[], bool]] = getattr(native, "are_buffers_scarce", bool)


class Deliverable:
    """Something that has ended, and waits in the ring to become a record."""

    def _group_key(self) -> Hashable:
        """Return a key, such that those with equal keys can share one record, or None."""
        return None

    def _deliver(self, *others: Any) -> None:
        """Make its record, with the `others` of its group, and submit that. It does so once."""


class _Barrier(Deliverable):
    """Tells a waiter that all before it in the ring has been delivered."""

    def __init__(self) -> None:
        self.is_reached, self.changed = False, Wakeups()

    def _deliver(self, *others: Any) -> None:
        self.is_reached = True
        self.changed.notify()


class Worker:
    """Calls the periodic callbacks, and delivers the ring, on a thread of its own.

    Inference leaves the caches cold, so the cost of a delivery depends little on how many runs it
    has. They therefore wait for as long as the destinations allow.

    The C core appends to `ring` while that is shorter than `room`, and calls `wake` as it fills. A
    run that finds no room is delivered by its own thread, so only a channel ever drops one.
    """

    __slots__ = ("__dict__", "__weakref__", "room")  # The C core reads that by its offset.

    def __init__(self) -> None:
        self._wait_seconds = Exporter.linger_seconds
        self.round_callbacks: list[Callable[[bool], None]] = []  # told if somebody waits
        self.tick_callbacks: list[Callable[[], None]] = []
        self._is_closed = self._is_paused = self._keeps_ticking = False
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        """Start with an empty ring. After a fork, the parent delivers what was in it."""
        self.ring: deque[Deliverable] = deque()
        self._groups: deque[list[Deliverable]] = deque()  # out of the ring, and not yet delivered
        # By call: a function that ends the call if its work is over, which nobody may report.
        self.polls: dict[object, Callable[[], None]] = {}
        self.engines = WeakMembers[Any]()  # that may have requests open
        self.deferred = DeferredEnds()
        self.room = self._jobs_waiting = 0
        self._jobs_made_before = Job._instance_count  # when the ring was last emptied
        self._lock = new_lock()
        self._wake_calls: queue.SimpleQueue[bool] = queue.SimpleQueue()  # whether each is urgent
        self.wake = partial(self._wake_calls.put, True)
        self._thread: threading.Thread | None = None
        self._has_thread = self._is_called = self._skips_rests = False

    @property
    def has_started(self) -> bool:
        return self._thread is not None

    def start(self) -> None:
        """Start the thread. The first run does, so a server can configure and then fork."""
        if self._thread is None and not self._is_closed:
            with self._lock:
                if self._thread is None and (thread := process.start_worker("runs", self._work)):
                    self.room, self._thread = _MAX_RUNS, thread
                    # This run may end before a tick.
                    _call_each(self.tick_callbacks)
                    _call_each(self.round_callbacks, True)

    def deliver_within(self, seconds: float) -> None:
        """Have runs reach their channels within so many seconds, or else at each tick."""
        self._wait_seconds = min(seconds, self._wait_seconds)

    def has_room(self, jobs: int) -> bool:
        """Count the jobs of a run that has ended, and say whether it can wait in the ring."""
        self._jobs_waiting += jobs
        has_many_new = Job._instance_count - self._jobs_made_before > _MAX_NEW_JOBS
        is_heavy = self._jobs_waiting > _MAX_JOBS or has_many_new or _are_buffers_scarce()
        return len(self.ring) < self.room and not (jobs and is_heavy and self.ring)

    def put(self, ended: Deliverable, jobs: int = 0) -> None:
        """Add a run that holds so many jobs to the ring, or deliver it now if there is no room."""
        if self.has_room(jobs) or self._is_paused:
            self.ring.append(ended)
            if len(self.ring) == _URGENT_RUNS:
                self.wake()
        else:
            self.deliver_within(_ROUND_SECONDS)  # The ring cannot hold several rounds of these.
            _deliver(ended)

    def keep_ticking(self) -> None:
        """Stop sleeping through the ticks of a quiet round, since something is to be polled."""
        if not self._keeps_ticking:
            self._keeps_ticking = True
            self.wake()

    def defer(self, deferred: Deferred) -> None:
        """Have a run or a stage ended at the first tick at which it can be."""
        self.keep_ticking()
        self.deferred.add(deferred)
        if len(self.deferred) == _URGENT_RUNS:
            self.wake()

    def wait(self, deadline: float, is_urgent: bool = True) -> bool:
        """Wait until the runs that have ended so far are with their channels.

        Unless it `is_urgent`, the worker still takes its rests.
        """
        _call_each([*self.polls.copy().values()])
        if self._is_paused or self._is_closed or self._thread in (None, threading.current_thread()):
            return True
        barrier = _Barrier()
        self.ring.append(barrier)
        self._wake_calls.put(is_urgent)
        return barrier.changed.wait_for(lambda: barrier.is_reached, deadline - time.monotonic())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Deliver nothing until the block ends, so that no export competes with a measurement."""
        self.start()
        self.wait(time.monotonic() + threading.TIMEOUT_MAX / 2)
        room, self.room, self._is_paused = self.room, sys.maxsize, True
        try:
            yield
        finally:
            self._deliver_all()
            self.room, self._is_paused = room, False

    def end_open_requests(self) -> None:
        """End the engines' requests that nobody else will end in time for the last flush."""
        _call_each([engine.end_open_requests for engine in self.engines])

    def close(self) -> None:
        """Stop. Call it once the channels are closed, which then count the rest as dropped."""
        self._is_closed, self.room = True, 0
        # The thread must not keep their owners alive.
        self.round_callbacks, self.tick_callbacks = [], []
        self.wake()
        self.deferred.close()
        self._deliver_all()

    def _work(self) -> None:
        with self._lock:
            if self._has_thread:
                return  # A signal cut the first one's start short, so a second was started.
            self._has_thread, self._thread = True, threading.current_thread()
        since_round, waiting, per_tick = 0, 0, math.inf
        delivered_at = time.monotonic()
        while not self._is_closed:
            # Waking costs as much as delivering dozens of runs. gevent's queues may wake nobody.
            needs_ticks = self._keeps_ticking or process.patched_gevent()
            ticks_per_round = _TICKS_PER_ROUND if self._wait_seconds >= _ROUND_SECONDS else 1
            spare_seconds = delivered_at + self._wait_seconds - _DELIVERY_SECONDS - time.monotonic()
            rounds = 2 if spare_seconds >= 2 * _ROUND_SECONDS else 1
            # At the latest rate it wakes before the ring is urgent, and so can take its rests.
            until_full = (_PLANNED_RUNS - waiting) / per_tick if per_tick > 0 else math.inf
            wanted = min(rounds * ticks_per_round - since_round, until_full)
            ticks = 1 if needs_ticks else max(1, int(wanted))
            self._is_called = self._skips_rests = False
            self._sleep(ticks * _TICK_SECONDS)
            per_tick = math.inf if self._skips_rests else (len(self.ring) - waiting) / ticks
            leisure_ends = delivered_at + self._wait_seconds - threads.HANDOVER_SECONDS
            threads.begin_work(self._rest, leisure_ends, core.is_large_run_open)
            _call_each([*self.tick_callbacks, *self.polls.copy().values(), self.deferred.poll])
            since_round, is_due = since_round + ticks, len(self.ring) >= _BACKLOG_RUNS
            if (self._is_called or since_round >= ticks_per_round) and not self._is_paused:
                since_round = 0
                _call_each(self.round_callbacks, self._skips_rests)
                if_put_off = time.monotonic() - delivered_at + _ROUND_SECONDS + _DELIVERY_SECONDS
                is_due |= self._is_called or if_put_off > self._wait_seconds
            if is_due and not self._is_paused:
                delivered_at = time.monotonic()
                self._deliver_all()
            waiting = len(self.ring)
            threads.end_work()

    def _rest(self, seconds: float) -> None:
        if not self._skips_rests:
            has_many = len(self._groups) + len(self.deferred) >= _BACKLOG_RECORDS
            is_behind = has_many or len(self.ring) >= _BACKLOG_RUNS
            self._sleep(threads.REST_SECONDS / 10 if is_behind else seconds)

    def _sleep(self, seconds: float) -> None:
        """Sleep, unless somebody calls for a delivery."""
        with suppress(queue.Empty):
            self._skips_rests, self._is_called = self._wake_calls.get(timeout=seconds), True

    def _deliver_all(self) -> None:
        """Deliver only what is in the ring now, so that traffic cannot starve the callbacks."""
        open_groups: dict[Hashable, list[Deliverable]] = {}
        self._jobs_waiting, self._jobs_made_before = 0, Job._instance_count
        with suppress(IndexError):  # Another thread may take the last one.
            for _ in range(len(self.ring)):
                ended = self.ring.popleft()
                key = ended._group_key()
                if key in open_groups:
                    open_groups[key].append(ended)
                    if len(open_groups[key]) == _MAX_GROUP_SIZE:
                        del open_groups[key]
                else:
                    self._groups.append(group := [ended])
                    if key is not None:
                        open_groups[key] = group
        with suppress(IndexError):
            while self._groups:
                threads.rest_if_due()
                _deliver(*self._groups.popleft())
        # A rest may have used up a call that came meanwhile.
        if self._skips_rests and self.ring:
            self.wake()
        elif self._is_called and any(isinstance(ended, _Barrier) for ended in self.ring.copy()):
            self._wake_calls.put(False)


def _call_each(functions: list[Any], *arguments: object) -> None:
    for function in functions:
        try:
            function(*arguments)
        except Exception:
            warn("the worker's upkeep failed", traceback=True)


def _deliver(ended: Deliverable, *others: Deliverable) -> None:
    try:
        ended._deliver(*others)
    except Exception:
        warn("a run could not be exported", traceback=True)
