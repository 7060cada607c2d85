"""Servers are stopped by SIGTERM, which by default skips all that is done at exit."""

import _imp
import functools
import logging
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any


def _lend_global_locks() -> ExitStack:
    """Exporters import and log on their own threads, and the signal may have interrupted either.

    Leaving the result takes the locks back, since a container's first process outlives SIGTERM.
    """
    lent, log_lock = ExitStack(), logging._lock  # type: ignore[attr-defined]
    locks = (_imp.release_lock, _imp.acquire_lock), (log_lock.release, log_lock.acquire)
    for release, acquire in locks:
        with suppress(RuntimeError):  # This thread does not hold it, or no longer does.
            while True:
                release()
                lent.callback(acquire)
    return lent


@functools.cache  # Once is enough.
def call_before_sigterm_kills(finish: Callable[[], None]) -> None:
    """Stand in for the default action, and leave the program's own handlers alone.

    The program still sees the default. Otherwise a handler of its own that calls the one before it
    would kill the process.
    """
    set_handler, get_handler = signal.signal, signal.getsignal

    def finish_and_die(number: int, frame: FrameType | None) -> None:
        set_handler(number, signal.SIG_DFL)
        with _lend_global_locks():
            try:
                finish()
            finally:
                os.kill(os.getpid(), number)

    def as_seen(handler: Any) -> Any:
        return signal.SIG_DFL if handler is finish_and_die else handler

    @functools.wraps(set_handler)
    def set_ours_for_the_default(signalnum: int, handler: Any) -> Any:
        # A uvicorn worker serves under its own handler, then restores the default and raises.
        restores = signalnum == signal.SIGTERM and handler is signal.SIG_DFL
        return as_seen(set_handler(signalnum, finish_and_die if restores else handler))

    @functools.wraps(get_handler)
    def get_the_default_for_ours(signalnum: int) -> Any:
        return as_seen(get_handler(signalnum))

    signal.signal, signal.getsignal = set_ours_for_the_default, get_the_default_for_ours
    if get_handler(signal.SIGTERM) is signal.SIG_DFL:
        with suppress(ValueError):  # Only the main thread may set a handler.
            set_handler(signal.SIGTERM, finish_and_die)
