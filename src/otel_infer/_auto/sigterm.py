"""Servers are stopped by SIGTERM, which by default skips all that is done at exit."""

import functools
import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any


def call_before_sigterm_kills(finish: Callable[[], None]) -> None:
    """Stand in for the default action, and leave the program's own handlers alone."""
    set_handler = signal.signal

    def finish_and_die(number: int, frame: FrameType | None) -> None:
        set_handler(number, signal.SIG_DFL)
        finish()
        os.kill(os.getpid(), number)

    @functools.wraps(set_handler)
    def set_ours_for_the_default(signalnum: int, handler: Any) -> Any:
        restores = signalnum == signal.SIGTERM and handler is signal.SIG_DFL
        return set_handler(signalnum, finish_and_die if restores else handler)

    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        try:
            set_handler(signal.SIGTERM, finish_and_die)
            return
        except ValueError:
            pass  # Only the main thread may set a handler.
    # A uvicorn worker loads its model under its own handler, then restores the default and raises.
    signal.signal = set_ours_for_the_default
