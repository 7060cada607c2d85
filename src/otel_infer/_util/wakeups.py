"""Waiting for a change, in a way that survives a signal handler's exception.

`threading.Condition` takes and drops its lock in Python, so such an exception can leave it held.
"""

import math
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from otel_infer._util.process import is_on_foreign_hub

_POLL_SECONDS: Final = 0.01  # gevent's queues wake nobody on another thread.


class Wakeups:
    """Change the state, then `notify`. Wait without holding a lock."""

    def __init__(self) -> None:
        self._bells: set[queue.SimpleQueue[None]] = set()

    def notify(self) -> None:
        for bell in self._bells.copy():
            bell.put(None)

    def wait_for(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        deadline = None if seconds is None else time.monotonic() + seconds
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            self._bells.add(bell)
            while not condition():
                left = None if deadline is None else deadline - time.monotonic()
                if left is not None and left <= 0:
                    return False
                if is_on_foreign_hub():
                    left = min(left or math.inf, _POLL_SECONDS)
                with suppress(queue.Empty):
                    bell.get(timeout=left)
            return True
        finally:
            self._bells.discard(bell)
