"""Delivers what is queued when SIGTERM is about to end the process, which runs no exit handler."""

import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, Final

from otel_infer._core import native
from otel_infer._util import process
from otel_infer._util.log import warn

LastFlush = Callable[[float], object]  # takes a deadline

_MARGIN_SECONDS: Final = 0.1  # for saying what was lost
_SERVER_SECONDS: Final = 5.0

_catch_sigterm: Final[Callable[[Any], int]] = getattr(native, "catch_sigterm", lambda _: 0)
_flushes: Final[dict[LastFlush, None]] = {}
_patched_servers: Final[set[type]] = set()


def watch(flush: LastFlush) -> None:
    """Have `flush` called before the process dies. Call it again whenever a worker wakes."""
    _flushes[flush] = None
    _patch_uvicorn()
    _catch_sigterm(_flush_and_die)


def forget(flush: LastFlush) -> None:
    if _flushes.keys() <= {flush} and _catch_sigterm(None):
        _flush_and_die()  # It came just as the program was ending anyway.
    _flushes.pop(flush, None)


def _flush_all(deadline: float) -> None:
    for flush in list(_flushes):
        try:
            flush(deadline)
        except Exception:
            warn("the last spans could not be sent", traceback=True)


def _flush_and_die() -> None:
    if process.is_on_foreign_hub():  # From here, gevent would wake no worker.
        process.start_worker("last flush", _flush_and_die)
        return
    _flush_all(_catch_sigterm(None) / 1e9 - _MARGIN_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def _patch_uvicorn() -> None:
    """Flush as uvicorn stops. It handles SIGTERM itself, then raises it with the default action."""
    server = getattr(sys.modules.get("uvicorn.server"), "Server", None)
    if server is None or server in _patched_servers or not hasattr(server, "shutdown"):
        return
    import wrapt

    async def shut_down(shutdown: Any, _: object, args: Any, kwargs: Any) -> None:
        try:
            await shutdown(*args, **kwargs)
        finally:
            _flush_all(time.monotonic() + _SERVER_SECONDS)

    _patched_servers.add(server)
    wrapt.wrap_function_wrapper(server, "shutdown", shut_down)
