"""Spreads a worker's work over time, since one that holds the GIL stalls inference."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Final

_WORK_SECONDS: Final = 0.0004
_REST_SECONDS: Final = 0.01


class _Pace(threading.local):
    rest_at = math.inf  # Any other thread never rests.
    rest: Callable[[float], object]


_pace: Final = _Pace()
# When each recent spell of work ended, on which thread, and that thread's CPU time by then.
_spells: Final[deque[tuple[int, int, int]]] = deque(maxlen=256)


def begin_work(rest: Callable[[float], object]) -> None:
    """Begin a spell of work on this thread. `rest` waits so many seconds, unless it must hurry."""
    _pace.rest, _pace.rest_at = rest, time.monotonic() + _WORK_SECONDS


def rest_if_due() -> None:
    """Call it often in any long work that a worker may be doing."""
    if time.monotonic() > _pace.rest_at:
        end_work()
        _pace.rest(_REST_SECONDS)
        _pace.rest_at = time.monotonic() + _WORK_SECONDS


def end_work() -> None:
    _spells.append((time.monotonic_ns(), threading.get_native_id(), time.thread_time_ns()))


def cpu_used_before(moment_ns: int) -> dict[int, int]:
    """Return CPU time that each worker is known to have used by then, by its thread's id."""
    return {thread: cpu_ns for at_ns, thread, cpu_ns in _spells.copy() if at_ns <= moment_ns}
