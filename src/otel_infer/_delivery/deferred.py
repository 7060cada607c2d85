"""The runs and stages that have returned to their caller, and end once a device has caught up."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Final, Protocol

from otel_infer._util.log import warn
from otel_infer._util.threads import rest_if_due

_MAX_WAITING: Final = 1024
_MAX_WAIT_SECONDS: Final = 60.0
_POLL_SECONDS: Final = 0.002  # during a flush


class Deferred(Protocol):
    def _try_to_end(self, must_end: bool) -> bool:
        """End if what it waits for is over, or if it must. Return whether it has, at once."""


class DeferredEnds:
    """Holds what is waiting to end, oldest first. One that is stuck holds up no other."""

    def __init__(self) -> None:
        self._deadlines: dict[Deferred, float] = {}
        self._polling = threading.Lock()
        self._poller: int | None = None  # the thread that holds that
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._deadlines)

    @property
    def has_room(self) -> bool:
        return len(self._deadlines) < _MAX_WAITING and not self._is_closed

    def add(self, deferred: Deferred) -> None:
        self._deadlines[deferred] = time.monotonic() + _MAX_WAIT_SECONDS
        if self._is_closed:
            self.poll(overdue=[deferred])

    def poll(self, overdue: Iterable[Deferred] = ()) -> None:
        """End all that can end, and those that are overdue, unless another thread is doing so."""
        if not (self._deadlines and self._polling.acquire(blocking=False)):
            return
        try:
            overdue, self._poller = set(overdue), threading.get_ident()
            for deferred, deadline in self._deadlines.copy().items():
                rest_if_due()
                try:
                    must_end = deferred in overdue or self._is_closed or time.monotonic() > deadline
                    if not deferred._try_to_end(must_end):
                        continue
                except Exception:
                    warn("a run that waited for its device could not be traced", traceback=True)
                del self._deadlines[deferred]
        finally:
            self._poller = None
            self._polling.release()

    def settle(self, deadline: float, wake_worker: Callable[[], None]) -> bool:
        """End all that is waiting now, and return whether that was done by the deadline.

        The devices get half of the time, so that the rest is left for delivering.
        """
        if self._poller == threading.get_ident():
            return True  # A span processor is flushing as one of them ends.
        waiting, patience = list(self._deadlines.copy()), (time.monotonic() + deadline) / 2
        if waiting:
            wake_worker()  # It may be resting in the middle of a poll.
        while waiting:
            self.poll(overdue=waiting if time.monotonic() >= patience else ())
            if waiting := [one for one in waiting if one in self._deadlines]:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_POLL_SECONDS)
        return True

    def close(self) -> None:
        self._is_closed = True
        self.poll()
