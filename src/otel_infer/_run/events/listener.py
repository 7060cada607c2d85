"""Listeners hear each occurrence of the events that they subscribe to."""

from typing import Self

from otel_infer._run.events.event import Event, register_event, registry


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
