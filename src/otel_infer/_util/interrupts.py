"""Tells a fault of ours from an exception that a signal handler raised while our code ran."""

import signal
import sys
from itertools import pairwise
from traceback import walk_tb
from types import FrameType


def _code_of(handler: object) -> object:
    function = getattr(handler, "func", handler)  # A partial has it.
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType, caller: FrameType) -> bool:
    """As a handler is. This finds one that has since been replaced, or that another called."""
    for value in list(frame.f_locals.values()):
        if value is caller or (type(value) is tuple and len(value) > 1 and value[-1] is caller):
            return True
    return False


def pass_on_interruption() -> None:
    """Call it first in an `except` block that would swallow the exception."""
    error = sys.exception()
    if error is None:
        return
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [_code_of(handler) for handler in handlers if callable(handler)]
    for caller, frame in pairwise(frames):
        if frame.f_code in codes or _was_given_its_caller(frame, caller):
            raise error
