"""Names the calling thread, paces a worker, and has what threads share without a lock."""

import functools
import math
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Final, Generic, NamedTuple, TypeVar

from otel_infer._util import forks
from otel_infer._util.process import is_on_foreign_hub

Member = TypeVar("Member")

_WORK_SECONDS: Final = 0.0008
REST_SECONDS: Final = 0.01
# The first rests are longer, so that a short task takes only a slice or two from any one request.
_FIRST_REST: Final = 4  # times the usual
_LONGER_RESTS: Final = 20
# A slice is put off while it would fall on a request that is already among the slowest.
_PATIENCE_SECONDS: Final = 0.2  # for that, in each task
_LATE_SECONDS: Final = 0.002  # A rest that overruns by so much has waited for the GIL or a core.
# So long before a run is due at its destination, the ring's worker stops taking its time, and the
# channel's thread begins.
HANDOVER_SECONDS: Final = 0.7
_POLL_SECONDS: Final = 0.01  # gevent's queues wake nobody on another thread.


class Thread(NamedTuple):
    id: int  # the operating system's, which fits the 32 bits that Perfetto allows
    name: str


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.thread = Thread(threading.get_native_id(), threading.current_thread().name)


this_thread: Final = _ThisThread()
# After a thread's first call, this executes no Python.
current_thread: Final[Callable[[], Thread]] = functools.partial(getattr, this_thread, "thread")

forks.register(after_in_child=lambda: _ThisThread.__init__(this_thread))


class _Throttle(threading.local):
    rest_at = math.inf  # Any other thread never rests.
    rest: Callable[[float], object]
    is_bad_moment: Callable[[], bool]
    leisure_ends: float
    longer_rests: int  # that are left
    patience: float  # likewise


_throttle: Final = _Throttle()
# When each recent slice of work ended, on which thread, and that thread's CPU time by then.
_slices: Final[deque[tuple[int, int, int]]] = deque(maxlen=256)


def begin_work(
    rest: Callable[[float], object], leisure_ends: float, is_bad_moment: Callable[[], bool]
) -> None:
    """Begin a task on this thread. `rest` waits so many seconds, unless it must hurry.

    From `leisure_ends`, by `time.monotonic`, it takes only the usual rests.
    """
    _throttle.rest, _throttle.is_bad_moment = rest, is_bad_moment
    _throttle.leisure_ends, now = leisure_ends, time.monotonic()
    _throttle.longer_rests, _throttle.patience = _LONGER_RESTS, _PATIENCE_SECONDS
    _throttle.rest_at = now if now < leisure_ends and is_bad_moment() else now + _WORK_SECONDS


def rest_if_due() -> None:
    """On a worker, give up the GIL once the slice is over. Call it often in any long work."""
    if (now := time.monotonic()) > _throttle.rest_at:
        end_work()
        left = _throttle.longer_rests if now < _throttle.leisure_ends else 0
        _throttle.longer_rests = max(0, left - 1)
        overrun = _rest(REST_SECONDS * (1 + (_FIRST_REST - 1) * left / _LONGER_RESTS))
        while _can_wait() and (overrun > _LATE_SECONDS or _throttle.is_bad_moment()):
            overrun = _rest(REST_SECONDS)
            _throttle.patience -= REST_SECONDS + max(0, overrun)
        _throttle.rest_at = time.monotonic() + _WORK_SECONDS


def _can_wait() -> bool:
    return _throttle.patience > 0 and time.monotonic() < _throttle.leisure_ends


def _rest(seconds: float) -> float:
    """Rest, and return by how many seconds that overran."""
    due = time.monotonic() + seconds
    _throttle.rest(seconds)
    return time.monotonic() - due


def end_work() -> None:
    """Note the worker's CPU time, so that a later run is not said to have waited for it."""
    _slices.append((time.monotonic_ns(), threading.get_native_id(), time.thread_time_ns()))


def cpu_used_before(moment_ns: int) -> dict[int, int]:
    """Return CPU time that each worker is known to have used by then, by its thread's id."""
    return {thread: cpu_ns for at_ns, thread, cpu_ns in _slices.copy() if at_ns <= moment_ns}


class WeakMembers(Generic[Member]):
    """A weak set that one thread can go through while another adds to it, as `WeakSet` cannot."""

    def __init__(self) -> None:
        self._by_id = weakref.WeakValueDictionary[int, Member]()

    def add(self, member: Member) -> None:
        if id(member) not in self._by_id:
            self._by_id[id(member)] = member

    def __iter__(self) -> Iterator[Member]:
        return (member for ref in self._by_id.valuerefs() if (member := ref()) is not None)


class Wakeups:
    """A condition variable that has no lock. Change the state, and then call `notify`.

    `threading.Condition` takes and drops its lock in Python, where an exception from a signal
    handler can leave it held.
    """

    def __init__(self) -> None:
        self._waiters: set[queue.SimpleQueue[None]] = set()

    def notify(self) -> None:
        for waiter in self._waiters.copy():
            waiter.put(None)

    def wait_for(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        deadline = None if seconds is None else time.monotonic() + seconds
        waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            self._waiters.add(waiter)
            while not condition():
                left = None if deadline is None else deadline - time.monotonic()
                if left is not None and left <= 0:
                    return False
                if is_on_foreign_hub():
                    left = min(left or math.inf, _POLL_SECONDS)
                with suppress(queue.Empty):
                    waiter.get(timeout=left)
            return True
        finally:
            self._waiters.discard(waiter)
