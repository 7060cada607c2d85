"""Keeps replayed spans from evicting the application's own from a full batch queue."""

from collections.abc import Callable, Iterator, Sized
from typing import Any, Final, NamedTuple

from opentelemetry.sdk.trace import SpanProcessor

from otel_infer._delivery.exporter import Delivery

# An eighth of a default BatchSpanProcessor's queue.
_SPANS_BETWEEN_LOOKS: Final = 256
_POLL_SECONDS: Final = 0.005


class _Queue(NamedTuple):
    spans: Sized
    most: int  # how far we may fill it
    flush: Callable[[], object] | None


def _batch_queues(processor: object, depth: int = 3) -> Iterator[_Queue]:
    """Each BatchSpanProcessor's queue.

    Looks inside wrappers, such as one that redacts. The attributes are private, so may be absent.
    """
    try:
        batching = processor._batch_processor  # type: ignore[attr-defined]
        queue, batch_size = batching._queue, batching._max_export_batch_size
        most = max(1, min(max(batch_size, queue.maxlen // 4), queue.maxlen // 2))
        # Only a whole batch wakes its worker.
        yield _Queue(queue, most, None if most >= batch_size else batching.force_flush)
    except (AttributeError, TypeError):
        for member in list(getattr(processor, "__dict__", {}).values()) if depth else ():
            for inner in member if isinstance(member, list | tuple) else (member,):
                if isinstance(inner, SpanProcessor):
                    yield from _batch_queues(inner, depth - 1)


class Pacer:
    """Waits on the queues that it can see, and flushes the processors that show none.

    Flushing is the second choice: it lasts until the queue is empty, which under steady traffic
    can be never.
    """

    def __init__(self, provider: Any) -> None:
        self._provider = provider
        self._since_look = 0
        self._look()

    def _look(self) -> None:
        """Repeated, since processors can be added at any time."""
        try:
            processors = self._provider._active_span_processor._span_processors
        except AttributeError:
            processors = (self._provider,)
        found = [(processor, list(_batch_queues(processor))) for processor in processors]
        self._queues = [queue for _, queues in found for queue in queues]
        self._opaque = [processor for processor, queues in found if not queues]

    def wait_for_room(self, delivery: Delivery) -> None:
        """Call before each span."""
        self._since_look += 1
        if self._since_look >= _SPANS_BETWEEN_LOOKS:
            self._since_look = 0
            self._look()
            for processor in self._opaque:
                if force_flush := getattr(processor, "force_flush", None):
                    force_flush(30_000)
        for queue, most, flush in self._queues:
            while len(queue) >= most and delivery.pause(_POLL_SECONDS, firm=True):
                if flush is not None:
                    flush()
