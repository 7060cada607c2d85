"""Custom events, their listeners, and a listener that keeps statistics."""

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
from otel_infer._model.jobs import checked_count, checked_name
from otel_infer._run.context import current_run
from otel_infer._run.event_totals import Total
from otel_infer._util import forks
from otel_infer._util.histogram import Histogram
from otel_infer._util.interrupts import new_lock
from otel_infer._util.log import warn
from otel_infer._util.text import printable

P = ParamSpec("P")
R = TypeVar("R")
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
        with registry.lock:
            if (timing := self._innermost()) is not None:
                timing[3] = value + (timing[3] or 0)
                return
        self._occurred(None, 0, value)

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
        if (timing := self._innermost()) is None:
            warn("event %r was ended, but this thread or task had not started it", self._name)
        else:
            start_ns, timing[0] = timing[0], None
            self._occurred(start_ns, end_ns, timing[3])

    def _occurred(self, start_ns: int | None, end_ns: int, value: float | None) -> None:
        duration_ns = None if start_ns is None else end_ns - start_ns
        try:
            run = current_run.get()
            if run is not None and run._is_open:
                run._is_notable = True
                run._record_jobs().events.add(self, start_ns, end_ns, value, threading.get_ident())
            elif (span := trace.get_current_span()).is_recording():
                with registry.lock:
                    total = _totals_by_span.setdefault(span, {}).setdefault(self._name, Total())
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


# A span's attributes cannot be read back through the API, so running totals are kept here.
_totals_by_span: "weakref.WeakKeyDictionary[trace.Span, dict[str, Total]]"
_totals_by_span = weakref.WeakKeyDictionary()

FORWARD: Final = Event("nn_forward", 1)
LOAD: Final = Event("nn_load", 2)


class _Registry:
    def __init__(self, *reserved: Event) -> None:
        self.by_name = {event.name: event for event in reserved}
        self.by_key = {event.key: event for event in reserved}
        self.listeners_to_all: tuple[object, ...] = ()
        self._reserved = len(reserved)
        self.renew_lock()

    def renew_lock(self) -> None:
        self.lock = new_lock()

    def register(self, name: str) -> Event:
        with self.lock:
            if name not in self.by_name:
                event = Event(name, self._reserved - len(self.by_key) - 1)
                event._listeners = self.listeners_to_all
                self.by_name[name] = self.by_key[event.key] = event
            return self.by_name[name]


registry: Final = _Registry(FORWARD, LOAD)
forks.call_in_child(registry.renew_lock)


def register_event(name: str) -> Event:
    """The event of this name, made if it is new. Call it at any time, from any thread."""
    name = checked_name(name, "an event's name")
    return registry.by_name.get(name) or registry.register(name)


def event_name(key: int) -> str:
    """The name of a key, or `undef(-7)` if no event has it."""
    event = registry.by_key.get(key)
    return f"undef({key})" if event is None else event.name


class EventListener:
    """Subscribed while in a `with` block, or between `subscribe` and `unsubscribe`."""

    def on_event(self, event: Event, duration_ns: int | None, value: float | None) -> None:
        """Called on the event's thread. `duration_ns` is None for an untimed event."""

    def reset(self) -> None:
        """Forget what has been heard."""

    def subscribe(self, *events: Event | str) -> Self:
        """To these events or, with none given, to all, those registered later included."""
        self._set_subscribed(events, True)
        return self

    def unsubscribe(self, *events: Event | str) -> None:
        """From these events or, with none given, from all."""
        self._set_subscribed(events, False)

    def __enter__(self) -> Self:
        """Subscribes to all, unless it has chosen some already."""
        with registry.lock:
            events = registry.by_name.values()
            chosen = any(other is self for event in events for other in event._listeners)
        return self if chosen else self.subscribe()

    def __exit__(self, *exception: object) -> None:
        self.unsubscribe()

    def _set_subscribed(self, events: tuple[Event | str, ...], subscribed: bool) -> None:
        def changed(listeners: tuple[object, ...]) -> tuple[object, ...]:
            return (*(other for other in listeners if other is not self), *[self] * subscribed)

        chosen = [one if isinstance(one, Event) else register_event(one) for one in events]
        with registry.lock:
            if not chosen:
                registry.listeners_to_all = changed(registry.listeners_to_all)
            for event in chosen or list(registry.by_name.values()):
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
        forks.call_in_child(self._after_fork)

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
