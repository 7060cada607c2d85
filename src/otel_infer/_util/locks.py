"""Locks that a signal handler's exception cannot leave held."""

import _thread
import sys
import threading
from typing import Final

_LOCKS_ARE_EXPOSED: Final = sys.version_info[:2] == (3, 14)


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


def new_lock(*, held_while_waiting: bool = False) -> _thread.RLock:
    """Make a reentrant lock.

    gevent's locks can deadlock when real threads contend for them. They are used only for a holder
    that waits, since only then can another greenlet of the same thread come between.
    """
    if held_while_waiting and type(lock := threading.RLock()) is not _thread.RLock:
        return lock
    return _GuardedRLock() if _LOCKS_ARE_EXPOSED else _thread.RLock()
