"""The part of an event that must be fast."""

from contextvars import ContextVar
from time import monotonic_ns
from typing import Any, Final, Self

# An open timing: its start (None once ended), the one around it, how many are open, and its value.
# Tasks and workers that were started within it share it.
OpenTiming = list[Any]
_DEEPEST: Final = 4096  # so that starts that never end cannot pile up


class Stopwatch:
    """Keeps its open timings in the context, which makes it safe across threads and tasks.

    The C core's `__exit__` itself tallies a timing that has no value and no listeners, in the
    `_recorder` of what `current_run` holds. It leaves the rest to `_stop`, as this one does all.
    """

    def __init__(
        self, open_timing: ContextVar[OpenTiming | None], current_run: ContextVar[Any], /
    ) -> None:
        self._open_timing = open_timing
        self._listeners: tuple[Any, ...] = ()

    def __enter__(self) -> Self:
        outer = self._innermost()
        if outer is None or outer[2] >= _DEEPEST:
            self._open_timing.set([monotonic_ns(), None, 1, None])
        else:
            self._open_timing.set([monotonic_ns(), outer, outer[2] + 1, None])
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop(monotonic_ns())

    def _innermost(self) -> OpenTiming | None:
        """An ended timing is left in the context, since changing that costs more than all else."""
        timing = self._open_timing.get(None)
        while timing is not None and timing[0] is None:
            timing = timing[1]
        return timing

    def _stop(self, end_ns: int) -> None:
        raise NotImplementedError
