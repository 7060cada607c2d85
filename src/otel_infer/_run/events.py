"""Custom events: timing them, adding them up on spans, and telling their listeners."""

import functools
import inspect
import math
import numbers
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Final, ParamSpec, Self, TypeVar, cast

from opentelemetry import trace

from otel_infer._core import core
from otel_infer._model import attributes as names
from otel_infer._model.jobs import checked_count, checked_name
from otel_infer._model.records import NO_PARENT, EventSlice
from otel_infer._run.context import current_run
from otel_infer._util import forks
from otel_infer._util.histogram import Histogram
from otel_infer._util.interrupts import new_lock
from otel_infer._util.log import warn
from otel_infer._util.text import printable

P = ParamSpec("P")
R = TypeVar("R")
_MAX_UNTIMED_TOTALS: Final = 2**18  # in one run
_START, _VALUE = 0, 3  # of an `OpenTiming`
_COLUMNS: Final = ("key", "count", "avg", "min", "max", "p50", "p95", "p99", "sum", "pct", "value")


class Event(core.Stopwatch):
    """A named thing to time or to give a value. Get one from `register_event`.

    It is a context manager and a decorator, is re-entrant, and is safe across threads and tasks.
    """

    def __init__(self, name: str, key: int) -> None:
        super().__init__(ContextVar(f"otel_infer.event.{name}"), current_run)
        self._name = name
        self._key = key

    @property
    def name(self) -> str:
        return self._name

    @property
    def key(self) -> int:
        """Negative for a custom event, and positive for a reserved one."""
        return self._key

    def __repr__(self) -> str:
        return f"<Event {self._name!r}, key {self._key}>"

    def __reduce__(self) -> tuple[Callable[[str], "Event"], tuple[str]]:
        return register_event, (self._name,)

    def start(self) -> None:
        self.__enter__()

    def end(self, value: float | None = None) -> None:
        """End the innermost timing that this thread or task has open."""
        if value is not None and self._innermost() is not None:
            self.add(value)
        self.__exit__(None, None, None)

    def add(self, value: float) -> None:
        """Add to the value of the open timing. With none open, it counts as an untimed event."""
        if type(value) is not int:
            if not isinstance(value, numbers.Real) or not math.isfinite(value):
                # Converting anything else, such as a tensor, could stall a device.
                warn("event %r ignored a %s that is not a finite number", self._name, type(value))
                return
            value = int(value) if isinstance(value, numbers.Integral) else float(value)
        with _registry.lock:
            if (timing := self._innermost()) is not None:
                timing[_VALUE] = value + (timing[_VALUE] or 0)
                return
        self._record(None, 0, value)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"event {self._name!r} would time only the making of a generator:"
                " use `with` inside it"
            )

        async def timed_coroutine(*arguments: P.args, **keywords: P.kwargs) -> Any:
            with self:
                return await cast(Any, function(*arguments, **keywords))

        def timed(*arguments: P.args, **keywords: P.kwargs) -> R:
            with self:
                return function(*arguments, **keywords)

        wrapper = timed_coroutine if inspect.iscoroutinefunction(function) else timed
        return cast(Callable[P, R], functools.wraps(function)(wrapper))

    def _stop(self, end_ns: int) -> None:
        """End the innermost timing. The stopwatch calls this, unless it can do that itself."""
        if (timing := self._innermost()) is None:
            warn("event %r was ended, but this thread or task had not started it", self._name)
        else:
            start_ns, timing[_START] = timing[_START], None
            self._record(start_ns, end_ns, timing[_VALUE])

    def _record(self, start_ns: int | None, end_ns: int, value: float | None) -> None:
        """Add an occurrence to the current run, or else span, and tell the listeners."""
        duration_ns = None if start_ns is None else end_ns - start_ns
        try:
            run = current_run.get()
            if run is not None and run._is_open:
                run._is_notable = True
                run._get_recording().events.add(
                    self, start_ns, end_ns, value, threading.get_ident()
                )
            elif (span := trace.get_current_span()).is_recording():
                with _registry.lock:
                    total = _totals_by_span.setdefault(span, {}).setdefault(
                        self._name, EventTotal()
                    )
                    total.add(1, duration_ns, value)
                    span.set_attributes(total.attributes(self._name))
        except Exception:
            warn("event %r could not be recorded", self._name, traceback=True)
        if self._listeners:
            self._notify(duration_ns, value)

    def _notify(self, duration_ns: int | None, value: float | None) -> None:
        for listener in self._listeners:
            try:
                listener.on_event(self, duration_ns, value)
            except Exception:
                culprit = type(listener).__qualname__
                warn("listener %s raised", culprit, topic=culprit, traceback=True)


@dataclass(slots=True)
class EventTotal:
    """The sum of an event's occurrences within one span."""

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
        prefix = f"{names.EVENT_PREFIX}{name}."
        return {prefix + part: total for part, total in parts.items() if total is not None}


class RunEvents:
    """One run's events. The recorder holds their times, and this their values."""

    __slots__ = ("_recorder", "_row_values", "_untimed")

    def __init__(self, recorder: core.Recorder) -> None:
        self._recorder = recorder
        # Keyed by thread as well, so that no two threads add to one total.
        self._row_values: dict[tuple[int, int], float] = {}
        self._untimed: dict[tuple[str, int, int], EventTotal] = {}

    def add(
        self, event: Event, start_ns: int | None, end_ns: int, value: float | None, thread: int
    ) -> None:
        """Record one occurrence, which is untimed if `start_ns` is None."""
        if start_ns is not None:
            row, _ = self._recorder.tally(event, start_ns, end_ns)
            if row >= 0:
                if value is not None:
                    self._row_values[row, thread] = self._row_values.get((row, thread), 0) + value
                return
        elif len(self._untimed) < _MAX_UNTIMED_TOTALS:
            key = (event.name, self._recorder.innermost(), thread)
            self._untimed.setdefault(key, EventTotal()).add(1, None, value)
            return
        warn("event %r was dropped: its run has ended, or holds too many", event.name)

    def finish(self, by_job: bool) -> tuple[dict[int, dict[str, Any]], list[EventSlice]]:
        """Return the totals as attributes by owning entry, and the timings as slices.

        Unless `by_job`, the run itself owns every total.
        """
        timings = self._recorder.timings()
        if not timings and not self._untimed:
            return {}, []
        totals: dict[tuple[int, str], EventTotal] = {}

        def total_of(owner: int, name: str) -> EventTotal:
            key = (owner if by_job else NO_PARENT, name)
            return totals.get(key) or totals.setdefault(key, EventTotal())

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


# A span's attributes cannot be read back through the API, so running totals are kept here.
_totals_by_span: "weakref.WeakKeyDictionary[trace.Span, dict[str, EventTotal]]"
_totals_by_span = weakref.WeakKeyDictionary()

FORWARD: Final = Event("nn_forward", 1)
LOAD: Final = Event("nn_load", 2)


class _EventRegistry:
    """Every event, by name and by key."""

    def __init__(self, *reserved: Event) -> None:
        self.by_name = {event.name: event for event in reserved}
        self.by_key = {event.key: event for event in reserved}
        self.listeners_to_all: tuple[object, ...] = ()
        self._reserved = len(reserved)
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        self.lock = new_lock()

    def register(self, name: str) -> Event:
        with self.lock:
            if name not in self.by_name:
                event = Event(name, self._reserved - len(self.by_key) - 1)
                event._listeners = self.listeners_to_all
                self.by_name[name] = self.by_key[event.key] = event
            return self.by_name[name]


_registry: Final = _EventRegistry(FORWARD, LOAD)


def register_event(name: str) -> Event:
    """Return the event of this name, making it if it is new. Any thread may, at any time."""
    name = checked_name(name, "an event's name")
    return _registry.by_name.get(name) or _registry.register(name)


def event_name(key: int) -> str:
    """Return the name of the event with this key, or one like `undef(-7)` if there is none."""
    event = _registry.by_key.get(key)
    return f"undef({key})" if event is None else event.name


class EventListener:
    """Is told of events within its `with` block, or between `subscribe` and `unsubscribe`."""

    def on_event(self, event: Event, duration_ns: int | None, value: float | None) -> None:
        """Called on the event's thread. `duration_ns` is None for an untimed event."""

    def reset(self) -> None:
        """Forget what has been heard."""

    def subscribe(self, *events: Event | str) -> Self:
        """Listen to these events or, with none given, to all, even those registered later."""
        self._set_subscribed(events, True)
        return self

    def unsubscribe(self, *events: Event | str) -> None:
        """Stop listening to these events or, with none given, to any."""
        self._set_subscribed(events, False)

    def __enter__(self) -> Self:
        """Subscribe to all events, unless it is subscribed to some already."""
        with _registry.lock:
            events = _registry.by_name.values()
            chosen = any(other is self for event in events for other in event._listeners)
        return self if chosen else self.subscribe()

    def __exit__(self, *exception: object) -> None:
        self.unsubscribe()

    def _set_subscribed(self, events: tuple[Event | str, ...], subscribed: bool) -> None:
        def changed(listeners: tuple[object, ...]) -> tuple[object, ...]:
            others = tuple(other for other in listeners if other is not self)
            return (*others, self) if subscribed else others

        chosen = [event if isinstance(event, Event) else register_event(event) for event in events]
        with _registry.lock:
            if not chosen:
                _registry.listeners_to_all = changed(_registry.listeners_to_all)
            for event in chosen or list(_registry.by_name.values()):
                event._listeners = changed(event._listeners)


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
class _EventSamples:
    occurrences: int = 0
    value: float | None = None
    durations: Histogram = field(default_factory=Histogram)


class EventStatistics(EventListener):
    """A listener that keeps statistics in bounded memory, after each event's first `warmups`."""

    def __init__(self, warmups: int = 0) -> None:
        self._warmups = checked_count(warmups, "warmups", 2**63)
        self._samples: dict[str, _EventSamples] = {}
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = new_lock()

    def on_event(self, event: Event, duration_ns: int | None, value: float | None) -> None:
        with self._lock:
            if (samples := self._samples.get(event.name)) is None:
                samples = self._samples[event.name] = _EventSamples()
            samples.occurrences += 1
            if samples.occurrences > self._warmups:
                if duration_ns is not None:
                    samples.durations.add(duration_ns)
                if value is not None:
                    samples.value = value + (samples.value or 0)

    def reset(self, *events: Event | str | int) -> None:
        """Forget these events, or all. Their warm-ups are skipped again."""
        with self._lock:
            for name in [_name_of(event) for event in events] or list(self._samples):
                self._samples.pop(name, None)

    def result(self, event: Event | str | int) -> EventSummary:
        """Summarize an event. Raises LookupError unless it has occurred past its warm-ups."""
        name = _name_of(event)
        with self._lock:
            if name not in self._samples:
                raise LookupError(f"event {name!r} has never been recorded")
            samples = self._samples[name]
            if samples.occurrences <= self._warmups:
                raise LookupError(f"event {name!r} has {self._describe_shortfall(samples)}")
            times = samples.durations
            return EventSummary(
                samples.occurrences - self._warmups,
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
        """Return a table in microseconds. `pct` is each event's share of the sum of all."""
        with self._lock:
            whole = sum(samples.durations.total for samples in self._samples.values()) or 1
            rows = [list(_COLUMNS), *(self._row(name, whole) for name in self._samples)]
        full = [row for row in rows if len(row) == len(_COLUMNS)]
        widths = [max(map(len, column)) for column in zip(*full, strict=True)]
        widths[0] = max(len(row[0]) for row in rows)
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        return "\n".join([lines[0], "-" * len(lines[0]), *lines[1:], "(times in µs)"])

    __str__ = report

    def _describe_shortfall(self, samples: _EventSamples) -> str:
        return f"no more samples ({samples.occurrences}) than warm-ups ({self._warmups})"

    def _row(self, name: str, whole: int) -> list[str]:
        samples = self._samples[name]
        if samples.occurrences <= self._warmups:
            return [printable(name), self._describe_shortfall(samples)]
        summary = self.result(name)
        percentiles = summary.p50_ns, summary.p95_ns, summary.p99_ns
        times = summary.mean_ns, summary.min_ns, summary.max_ns, *percentiles, summary.total_ns
        timed = [*(f"{time / 1000:.1f}" for time in times), f"{summary.total_ns / whole:.1%}"]
        if not samples.durations.count:
            timed = ["-"] * len(timed)
        value = "" if summary.value is None else str(round(summary.value, 6))
        return [printable(name), str(summary.count), *timed, value]


def _name_of(event: Event | str | int) -> str:
    if isinstance(event, int):
        return event_name(event)
    return event if isinstance(event, str) else event.name
