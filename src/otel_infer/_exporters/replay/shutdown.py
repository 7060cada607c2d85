"""Learns when the application's tracer provider has shut down."""

import weakref

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor


class ShutdownWatch(SpanProcessor):
    """A provider tells nobody but its processors that it has shut down."""

    shut_down = False

    def shutdown(self) -> None:
        self.shut_down = True

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True


# A processor cannot be removed, so each provider gets one watch, however often it is adopted.
_watches: "weakref.WeakKeyDictionary[object, ShutdownWatch]" = weakref.WeakKeyDictionary()


def watch(provider: trace.TracerProvider) -> ShutdownWatch:
    add_processor = getattr(provider, "add_span_processor", None)
    if add_processor is None:
        return ShutdownWatch()
    if provider not in _watches:
        _watches[provider] = ShutdownWatch()
        add_processor(_watches[provider])
    return _watches[provider]
