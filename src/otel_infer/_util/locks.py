"""A reentrant lock that a signal handler's exception cannot leave held."""

import _thread
import sys


class _GuardedRLock(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 can run a handler between a C `__enter__` and the block that it guards.

    It runs none after one written in Python. See python/cpython#148874.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            return self.acquire()
        except BaseException:
            if self._is_owned():  # type: ignore[attr-defined]
                self.release()
            raise


def new_lock() -> _thread.RLock:
    return _GuardedRLock() if sys.version_info[:2] == (3, 14) else _thread.RLock()
