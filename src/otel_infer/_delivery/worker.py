"""The ring of runs that have ended, and the thread that does their work that can wait."""

import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Final

from otel_infer._core import native
from otel_infer._util import forks, process, threads
from otel_infer._util.interrupts import new_lock
from otel_infer._util.log import warn
from otel_infer._util.threads import Wakeups

_MOST_RUNS: Final = 4096
_MOST_JOBS: Final = 500_000
_FALLING_BEHIND: Final = 256  # runs
_TICK_SECONDS: Final = 0.2
_MOST_ALIKE: Final = 128

_are_buffers_scarce: Final[Callable[[], bool]] = getattr(native, "are_buffers_scarce", bool)


class Deliverable:
    """What the ring holds."""

    def _likeness(self) -> Hashable:
        """Return a key that is shared by all that can be delivered as one, or None."""
        return None

    def _deliver(self, *alike: Any) -> None:
        """Make its record and hand that to the channels. Only the first call does anything."""


class _Marker(Deliverable):
    """Tells a waiter that all before it in the ring has been delivered."""

    def __init__(self) -> None:
        self.is_reached, self.changed = False, Wakeups()

    def _deliver(self, *alike: Any) -> None:
        self.is_reached = True
        self.changed.notify()


class Worker:
    """The C core appends to `ring` while it is shorter than `room`, and calls `wake` as it fills.

    A run that finds no room is delivered by its own thread, so only a channel ever drops one.
    """

    def __init__(self) -> None:
        # Inference leaves the caches cold, so a round's cost depends little on how much it does.
        self.ticks_a_round = 5
        self.chores: list[Callable[[], None]] = []  # done in each round
        self.checks: list[Callable[[], None]] = []  # done at each tick
        self._is_closed = self._is_held = False
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        """The parent delivers what was in the ring."""
        self.ring: deque[Deliverable] = deque()
        self._groups: deque[list[Deliverable]] = (
            deque()
        )  # taken from the ring, and not yet delivered
        # For each call under way whose end nobody may report, what ends it if it is over.
        self.polls: dict[object, Callable[[], None]] = {}
        self.room = self._jobs_waiting = 0
        self._lock = new_lock()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.wake = partial(self._bell.put, None)
        self._thread: threading.Thread | None = None
        self._has_thread = self._is_hurried = False

    @property
    def has_started(self) -> bool:
        return self._thread is not None

    def start(self) -> None:
        """Call it at a run, so that a server that configures and then forks has no thread yet."""
        if self._thread is None and not self._is_closed:
            with self._lock:
                if self._thread is None and (thread := process.start_worker("runs", self._work)):
                    self.room, self._thread = _MOST_RUNS, thread
                    _call_each([*self.checks, *self.chores])  # This run may end before a tick.

    def put(self, ended: Deliverable, jobs: int = 0) -> None:
        self._jobs_waiting += jobs
        is_heavy = self._jobs_waiting > _MOST_JOBS or _are_buffers_scarce()
        if self._is_held or (len(self.ring) < self.room and not (jobs and is_heavy and self.ring)):
            self.ring.append(ended)
            if len(self.ring) == 2 * _FALLING_BEHIND:
                self.wake()
        else:
            _deliver(ended)

    def wait(self, deadline: float) -> bool:
        """Wait until the runs that have ended so far are with their channels."""
        _call_each([*self.polls.copy().values()])
        if self._is_held or self._is_closed or self._thread in (None, threading.current_thread()):
            return True
        self.ring.append(marker := _Marker())
        self.wake()
        return marker.changed.wait_for(lambda: marker.is_reached, deadline - time.monotonic())

    @contextmanager
    def held(self) -> Iterator[None]:
        """Deliver nothing until the block ends, so that no export competes with a measurement."""
        self.start()
        self.wait(time.monotonic() + threading.TIMEOUT_MAX / 2)
        room, self.room, self._is_held = self.room, sys.maxsize, True
        try:
            yield
        finally:
            self._deliver_all()
            self.room, self._is_held = room, False

    def close(self) -> None:
        """Call it once the channels are closed, which then count what is left as dropped."""
        self._is_closed, self.room = True, 0
        self.chores, self.checks = [], []  # The thread must not keep their owners alive.
        self.wake()
        self._deliver_all()

    def _work(self) -> None:
        with self._lock:
            if self._has_thread:
                return  # A signal cut the first one's start short, so a second was started.
            self._has_thread, self._thread = True, threading.current_thread()
        ticks = 0
        while not self._is_closed:
            self._is_hurried = self._sleep(_TICK_SECONDS)
            threads.begin_work(self._rest)
            _call_each([*self.checks, *self.polls.copy().values()])
            ticks += 1
            if (self._is_hurried or ticks >= self.ticks_a_round) and not self._is_held:
                ticks = 0
                _call_each(self.chores)
                self._deliver_all()
            threads.end_work()

    def _rest(self, seconds: float) -> None:
        if not self._is_hurried and len(self.ring) + len(self._groups) < _FALLING_BEHIND:
            self._is_hurried = self._sleep(seconds)

    def _sleep(self, seconds: float) -> bool:
        """Return whether it was woken."""
        try:
            self._bell.get(timeout=seconds)
        except queue.Empty:
            return False
        return True

    def _deliver_all(self) -> None:
        """Deliver those that are there now, so that steady traffic cannot starve the chores."""
        alike: dict[Hashable, list[Deliverable]] = {}
        self._jobs_waiting = 0
        with suppress(IndexError):  # Another thread may take the last one.
            for _ in range(len(self.ring)):
                if (key := (ended := self.ring.popleft())._likeness()) in alike:
                    alike[key].append(ended)
                    if len(alike[key]) == _MOST_ALIKE:
                        del alike[key]
                else:
                    self._groups.append(group := [ended])
                    alike |= {} if key is None else {key: group}
        with suppress(IndexError):
            while self._groups:
                threads.rest_if_due()
                _deliver(*self._groups.popleft())
        if self.ring and self._is_hurried:
            self.wake()  # A rest may have used up the call of a waiter that came meanwhile.


def _call_each(functions: list[Callable[[], None]]) -> None:
    for function in functions:
        try:
            function()
        except Exception:
            warn("the worker's upkeep failed", traceback=True)


def _deliver(ended: Deliverable, *alike: Deliverable) -> None:
    try:
        ended._deliver(*alike)
    except Exception:
        warn("a run could not be exported", traceback=True)
