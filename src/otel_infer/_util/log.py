"""Warnings that cannot flood the log."""

import logging
import time

from otel_infer._util.interrupts import reraise_signal_exception

logger = logging.getLogger("otel_infer")

_QUIET_SECONDS = 60.0
_last_logged: dict[tuple[str, str], float] = {}
_held_back: dict[tuple[str, str], int] = {}


def warn(message: str, *args: object, topic: str = "", traceback: bool = False) -> None:
    """Log at most one warning a minute for each message template and topic.

    `traceback` is for an exception that is being swallowed. One from a signal handler is no fault
    of ours, and is raised again.
    """
    if traceback:
        reraise_signal_exception()
    key = (message, topic)
    now = time.monotonic()
    if key in _last_logged and now - _last_logged[key] < _QUIET_SECONDS:
        _held_back[key] = _held_back.get(key, 0) + 1
        return
    _last_logged[key] = now
    if repeats := _held_back.pop(key, 0):
        message += f" ({repeats} more like this since the last report)"
    logger.warning(message, *args, exc_info=traceback)
