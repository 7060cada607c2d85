"""Events, and the one registry of their names and keys."""

import functools
import inspect
import math
import numbers
import os
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Final, ParamSpec, TypeVar, cast

from opentelemetry import trace

from otel_infer._core import core
from otel_infer._model.jobs import checked_name
from otel_infer._run.context import current_run
from otel_infer._run.event_totals import Total
from otel_infer._util.locks import new_lock
from otel_infer._util.log import warn

P = ParamSpec("P")
R = TypeVar("R")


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
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=registry.renew_lock)


def register_event(name: str) -> Event:
    """The event of this name, made if it is new. Call it at any time, from any thread."""
    name = checked_name(name, "an event's name")
    return registry.by_name.get(name) or registry.register(name)


def event_name(key: int) -> str:
    """The name of a key, or `undef(-7)` if no event has it."""
    event = registry.by_key.get(key)
    return f"undef({key})" if event is None else event.name
