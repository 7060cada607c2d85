"""Keeps an exception from a signal handler from being swallowed, or from leaving a lock held."""

import _thread
import signal
import sys
import threading
from itertools import pairwise
from traceback import walk_tb
from types import FrameType
from typing import Final

# Whether a handler can run between a C `__enter__` and its block. See python/cpython#148874.
ENTERING_IS_EXPOSED: Final = sys.version_info[:2] == (3, 14)


def _code_of(handler: object) -> object:
    function = getattr(handler, "func", handler)  # A partial has it.
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType, caller: FrameType) -> bool:
    """Say whether a function got its caller's frame as an argument, as a signal handler does.

    This finds a handler that has since been replaced, or that another one called.
    """
    for value in list(frame.f_locals.values()):
        if value is caller or (type(value) is tuple and len(value) > 1 and value[-1] is caller):
            return True
    return False


def reraise_signal_exception() -> None:
    """Raise the exception that is being handled, if a signal handler raised it.

    Call it first in an `except` block that would swallow the exception.
    """
    error = sys.exception()
    if error is None:
        return
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [_code_of(handler) for handler in handlers if callable(handler)]
    for caller, frame in pairwise(frames):
        if frame.f_code in codes or _was_given_its_caller(frame, caller):
            raise error


class _GuardedRLock(_thread.RLock):  # type: ignore[misc]
    """A lock that a signal handler's exception cannot leave held as it is entered.

    Python runs no handler after an `__enter__` that is written in Python.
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
    return _GuardedRLock() if ENTERING_IS_EXPOSED else _thread.RLock()
