"""Finishes, off the inference thread, the runs whose jobs are known only afterwards."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Final

from otel_infer._util import process
from otel_infer._util.locks import new_lock
from otel_infer._util.log import warn
from otel_infer._util.wakeups import Wakeups

_TIDYING_SECONDS: Final = 0.2  # past the deadline, so that temporary files can be removed
# Its argument says whether there is time to do it properly. It is always called, once.
Completion = Callable[[bool], None]


class Backlog:
    def __init__(self) -> None:
        self._closed = False
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = new_lock()
        self._changed = Wakeups(self._lock)
        self._has_worker = False
        self._waiting: deque[Completion] = deque()
        self._submitted = self._done = 0
        self._worker: threading.Thread | None = None

    def has_room(self, most_waiting: int) -> bool:
        """Ask before a run, since a completion is never refused."""
        return not self._closed and len(self._waiting) < most_waiting

    def submit(self, completion: Completion) -> None:
        with self._lock:
            if not self._closed:
                self._worker = self._worker or process.start_worker("profiles", self._work)
            if not self._closed and self._worker is not None:
                self._submitted += 1
                self._waiting.append(completion)
                self._changed.notify()
                return
        _call(completion, False)

    def wait(self, deadline: float) -> bool:
        """For what has been submitted so far."""
        mark = self._submitted
        self._changed.notify()
        return self._changed.wait_for(lambda: self._done >= mark, deadline - time.monotonic())

    def close(self, deadline: float) -> None:
        """Even a hurried completion ends a span, and the application's processors may be slow."""
        with self._lock:
            self._closed = True
            abandoned, self._waiting = self._waiting, deque()
            self._done += len(abandoned)
            self._changed.notify()

        def hurry() -> None:
            for completion in abandoned:
                _call(completion, False)

        # Not on the worker, which may be stuck.
        if abandoned and (thread := process.start_worker("closing", hurry)):
            thread.join(max(deadline - time.monotonic(), _TIDYING_SECONDS))
        elif abandoned:
            hurry()

    def _work(self) -> None:
        with self._lock:
            if self._has_worker:
                return  # A signal cut the first one's start short, so a second was started.
            self._has_worker = True
        while self._complete_next():
            pass

    def _complete_next(self) -> bool:
        self._changed.wait_for(lambda: self._waiting or self._closed)
        with self._lock:
            if not self._waiting:
                return False
            completion = self._waiting.popleft()
        _call(completion, True)
        with self._lock:
            self._done += 1
            self._changed.notify()
        return True


def _call(completion: Completion, properly: bool) -> None:
    try:
        completion(properly)
    except Exception:
        warn("a run's jobs could not be read", traceback=True)
