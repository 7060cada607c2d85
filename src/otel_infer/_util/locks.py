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


def new_lock() -> _thread.RLock:
    lock = threading.RLock()  # Under gevent this is its own kind, which must stay.
    return _GuardedRLock() if _LOCKS_ARE_EXPOSED and type(lock) is _thread.RLock else lock
