"""Adds up custom events, as the attributes of a span."""

from dataclasses import dataclass
from typing import Any, Final, Protocol

from otel_infer._core import core
from otel_infer._model import attributes as names
from otel_infer._model.records import NO_PARENT, EventSlice
from otel_infer._util.log import warn

_MOST_VALUES: Final = 2**18


class Named(Protocol):
    @property
    def name(self) -> str: ...


@dataclass(slots=True)
class Total:
    count: int = 0
    duration_ns: int | None = None
    value: float | None = None

    def add(self, count: int, duration_ns: int | None, value: float | None) -> None:
        self.count += count
        if duration_ns is not None:
            self.duration_ns = (self.duration_ns or 0) + duration_ns
        if value is not None:
            self.value = value if self.value is None else self.value + value

    def attributes(self, name: str) -> dict[str, Any]:
        parts = {"duration_ns": self.duration_ns, "count": self.count, "value": self.value}
        return {f"{names.EVENT_PREFIX}{name}.{k}": v for k, v in parts.items() if v is not None}


class RunEvents:
    """One run's events. The recorder holds their times, and this their values."""

    __slots__ = ("_recorder", "_row_values", "_untimed")

    def __init__(self, recorder: core.Recorder) -> None:
        self._recorder = recorder
        # Keyed by thread as well, so that no two threads add to one total.
        self._row_values: dict[tuple[int, int], float] = {}
        self._untimed: dict[tuple[str, int, int], Total] = {}

    def add(
        self, event: Named, start_ns: int | None, end_ns: int, value: float | None, thread: int
    ) -> None:
        if start_ns is not None:
            row, _ = self._recorder.tally(event, start_ns, end_ns)
            if row >= 0:
                if value is not None:
                    self._row_values[row, thread] = self._row_values.get((row, thread), 0) + value
                return
        elif len(self._untimed) < _MOST_VALUES:
            key = (event.name, self._recorder.innermost(), thread)
            self._untimed.setdefault(key, Total()).add(1, None, value)
            return
        warn("event %r was dropped: its run has ended, or holds too many", event.name)

    def finish(self, by_job: bool) -> tuple[dict[int, dict[str, Any]], list[EventSlice]]:
        """Attributes by the entry that owns them; slices. Unless `by_job`, the run owns all."""
        timings = self._recorder.timings()
        if not timings and not self._untimed:
            return {}, []
        totals: dict[tuple[int, str], Total] = {}

        def total_of(owner: int, name: str) -> Total:
            key = (owner if by_job else NO_PARENT, name)
            return totals.get(key) or totals.setdefault(key, Total())

        values: dict[int, float] = {}
        for (row, _), value in self._row_values.copy().items():
            values[row] = values.get(row, 0) + value
        slices: list[EventSlice] = []
        for row, (event, owner, thread, start, duration, count) in enumerate(timings):
            total_of(owner, event.name).add(count, duration, values.get(row))
            if start is not None:
                slices.append(
                    EventSlice(event.name, start, start + duration, thread, owner, values.get(row))
                )
        for (name, owner, _), untimed in self._untimed.copy().items():
            total_of(owner, name).add(untimed.count, None, untimed.value)
        by_owner: dict[int, dict[str, Any]] = {}
        for (owner, name), total in totals.items():
            by_owner.setdefault(owner, {}).update(total.attributes(name))
        return by_owner, slices
