"""Locks that a signal handler's exception cannot leave held."""

import _thread
import sys
import threading
from collections.abc import Callable
from typing import Any, Final, TypeVar

T = TypeVar("T")
LOCKS_ARE_EXPOSED: Final = sys.version_info[:2] == (3, 14)


class _GuardedRLock(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 can run a handler between a C `__enter__` and the block that it guards.

    It runs none after one written in Python. See python/cpython#148874.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        taken: list[bool] = []
        try:
            # One call into C takes the lock and notes that, so no handler runs between the two.
            taken.extend(map(self.acquire, (True,)))
            return True
        except BaseException:
            if taken:
                self.release()
            raise


def new_lock() -> _thread.RLock:
    lock = threading.RLock()  # Under gevent this is its own kind, which must stay.
    return _GuardedRLock() if LOCKS_ARE_EXPOSED and type(lock) is _thread.RLock else lock


def guard_locks_of(*owners: Any) -> None:
    """For new objects of another library's, which keep their lock in `_lock`."""
    for owner in owners:
        if type(getattr(owner, "_lock", None)) in (_thread.LockType, _thread.RLock):
            owner._lock = new_lock()


def call_threading(function: Callable[[], T]) -> T:
    """For a function that takes `threading`'s own lock. No thread can start while that is held."""
    lock: Any = LOCKS_ARE_EXPOSED and threading._active_limbo_lock  # type: ignore[attr-defined]
    if type(lock) is not _thread.RLock:
        return function()
    depth = lock._recursion_count()  # type: ignore[attr-defined]
    try:
        return function()
    except BaseException:
        if lock._recursion_count() > depth:  # type: ignore[attr-defined]
            lock.release()
        raise
