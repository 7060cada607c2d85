"""The built-in listener: nntrainer's report, with percentiles."""

from dataclasses import dataclass, field
from typing import Final

from otel_infer._model.jobs import checked_count
from otel_infer._run.events.event import Event, event_name
from otel_infer._run.events.listener import EventListener
from otel_infer._util import process
from otel_infer._util.histogram import Histogram
from otel_infer._util.locks import new_lock
from otel_infer._util.text import printable

_COLUMNS: Final = ("key", "count", "avg", "min", "max", "p50", "p95", "p99", "sum", "pct", "value")


@dataclass(frozen=True, slots=True)
class EventSummary:
    """One event after its warm-ups. Times are nanoseconds, and percentiles are within 1%."""

    count: int
    mean_ns: float
    min_ns: int
    max_ns: int
    p50_ns: int
    p95_ns: int
    p99_ns: int
    total_ns: int
    value: float | None


@dataclass(slots=True)
class _Samples:
    heard: int = 0
    value: float | None = None
    durations: Histogram = field(default_factory=Histogram)


class EventStatistics(EventListener):
    """Skips the first `warmups` occurrences of each event. Its memory does not grow with more."""

    def __init__(self, warmups: int = 0) -> None:
        self._warmups = checked_count(warmups, "warmups", 2**63)
        self._samples: dict[str, _Samples] = {}
        self._after_fork()
        process.watch_forks(self)

    def _after_fork(self) -> None:
        self._lock = new_lock()

    def on_event(self, event: Event, duration_ns: int | None, value: float | None) -> None:
        with self._lock:
            samples = self._samples.get(event.name) or self._samples.setdefault(
                event.name, _Samples()
            )
            samples.heard += 1
            if samples.heard > self._warmups:
                if duration_ns is not None:
                    samples.durations.add(duration_ns)
                if value is not None:
                    samples.value = value + (samples.value or 0)

    def reset(self, *events: Event | str | int) -> None:
        """Forget these events, or all. Their warm-ups are skipped again."""
        with self._lock:
            for name in [_name(event) for event in events] or list(self._samples):
                self._samples.pop(name, None)

    def result(self, event: Event | str | int) -> EventSummary:
        """Raises LookupError for an event never heard, or not yet past its warm-ups."""
        name = _name(event)
        with self._lock:
            if name not in self._samples:
                raise LookupError(f"event {name!r} has never been recorded")
            samples = self._samples[name]
            if samples.heard <= self._warmups:
                raise LookupError(f"event {name!r} has {self._too_few(samples)}")
            times = samples.durations
            return EventSummary(
                samples.heard - self._warmups,
                times.total / (times.count or 1),
                times.least,
                times.most,
                times.percentile(0.5),
                times.percentile(0.95),
                times.percentile(0.99),
                times.total,
                samples.value,
            )

    def report(self) -> str:
        """A table in microseconds. `pct` is each event's share of the sum of all."""
        with self._lock:
            whole = sum(samples.durations.total for samples in self._samples.values()) or 1
            rows = [list(_COLUMNS), *(self._cells(name, whole) for name in self._samples)]
        full = [row for row in rows if len(row) == len(_COLUMNS)]
        widths = [max(map(len, column)) for column in zip(*full, strict=True)]
        widths[0] = max(len(row[0]) for row in rows)
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        return "\n".join([lines[0], "-" * len(lines[0]), *lines[1:], "(times in µs)"])

    __str__ = report

    def _too_few(self, samples: _Samples) -> str:
        return f"no more samples ({samples.heard}) than warm-ups ({self._warmups})"

    def _cells(self, name: str, whole: int) -> list[str]:
        samples = self._samples[name]
        if samples.heard <= self._warmups:
            return [printable(name), self._too_few(samples)]
        one = self.result(name)
        times = (
            one.mean_ns,
            one.min_ns,
            one.max_ns,
            one.p50_ns,
            one.p95_ns,
            one.p99_ns,
            one.total_ns,
        )
        timed = [*(f"{time / 1000:.1f}" for time in times), f"{one.total_ns / whole:.1%}"]
        if not samples.durations.count:
            timed = ["-"] * len(timed)
        value = "" if one.value is None else str(round(one.value, 6))
        return [printable(name), str(one.count), *timed, value]


def _name(event: Event | str | int) -> str:
    if isinstance(event, int):
        return event_name(event)
    return event if isinstance(event, str) else event.name
