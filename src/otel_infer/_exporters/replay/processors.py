"""What can be seen of the application's span processors. We only look, and never add one.

A provider may take a new processor as the signal to end its own, as Phoenix's does. The attributes
read here are private, so any may be absent.
"""

from collections.abc import Iterator
from typing import Any

from opentelemetry.sdk.trace import SpanProcessor


def within(processor: object) -> Iterator[Any]:
    """It and every processor that it holds, however deep, as one that redacts holds another."""
    seen, waiting = {id(processor)}, [processor]
    while waiting:
        yield (outer := waiting.pop())
        for member in list(getattr(outer, "__dict__", {}).values()):
            for inner in member if isinstance(member, list | tuple) else (member,):
                if isinstance(inner, SpanProcessor) and id(inner) not in seen:
                    seen.add(id(inner))
                    waiting.append(inner)


class ShutdownSigns:
    """A provider tells only its processors that it has shut down, but that leaves marks."""

    def __init__(self, provider: object) -> None:
        self._provider = provider
        self._had_exit_handler = self._has_exit_handler()
        self._senders: list[tuple[object, ...]] = []

    def _has_exit_handler(self) -> bool:
        return getattr(self._provider, "_atexit_handler", None) is not None

    def look_at(self, processor: object) -> None:
        """Call for each run, since processors can be added and removed at any time."""
        self._senders = [
            (each, getattr(each, "_batch_processor", None), each.span_exporter)
            for each in within(processor)
            if hasattr(each, "span_exporter")
        ]

    def seen(self) -> bool:
        if self._had_exit_handler and not self._has_exit_handler():
            return True
        for parts in self._senders:
            if not any(map(_has_stopped, parts)):
                return False
        return bool(self._senders)


def _has_stopped(part: object) -> bool:
    return getattr(part, "_shutdown", None) is True or getattr(part, "_stopped", None) is True
