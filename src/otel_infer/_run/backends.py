"""Times jobs on an asynchronous backend, whose work goes on after its launch has returned."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, Protocol

from otel_infer._model import attributes as names
from otel_infer._model.jobs import checked_count, checked_name
from otel_infer._util.log import warn

_MAX_NS: Final = 2**61


class Timer(Protocol):
    """A device's own timer, for one execution of one job."""

    def start(self) -> None: ...

    def stop(self) -> int:
        """Wait for the job's work if need be, and return how many nanoseconds it took."""


@dataclass(frozen=True, slots=True)
class Backend:
    """An asynchronous backend. `timer` makes a `Timer`; `synchronize` waits for queued work.

    Both are used only on detailed runs, and the timer if there are both. With neither, its jobs
    say that they hold launch time.
    """

    name: str
    timer: Callable[[], Timer] | None = None
    synchronize: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        checked_name(self.name, "a backend's name")
        for role in ("timer", "synchronize"):
            if (function := getattr(self, role)) is not None and not callable(function):
                raise TypeError(f"backend {self.name!r}: {role} must be callable, not {function!r}")


class DeviceClock:
    """Times one execution. If the backend's code raises, the job falls back to launch time."""

    def __init__(self, backend: Backend) -> None:
        self._name = backend.name
        self._timer: Timer | None = None
        self._synchronize: Callable[[], object] | None = None
        try:
            if backend.timer is not None:
                timer = backend.timer()
                timer.start()
                self._timer = timer
            elif backend.synchronize is not None:
                backend.synchronize()  # Or the job would be charged for work queued before it.
                self._synchronize = backend.synchronize
        except Exception:
            self._warn()

    def stop(self, failed: bool) -> tuple[str, int | None]:
        """Return the kind of time, and any timer's reading. A failed job is not waited for."""
        try:
            if self._timer is not None and not failed:
                reading = checked_count(round(self._timer.stop()), "a timer's reading", _MAX_NS)
                return names.DEVICE_TIME, reading
            if self._synchronize is not None and not failed:
                self._synchronize()
                return names.SYNCHRONIZED_TIME, None
        except Exception:
            self._warn()
        return names.LAUNCH_TIME, None

    def _warn(self) -> None:
        warn("backend %r could not time a job", self._name, topic=self._name, traceback=True)
