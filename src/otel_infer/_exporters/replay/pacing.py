"""Keeps replayed spans from evicting the application's own from a full batch queue."""

from collections.abc import Callable, Iterator, Sized
from typing import Any, Final, NamedTuple

from otel_infer._delivery.exporter import Delivery
from otel_infer._util.otel_compat import batch_queue, nested_processors, processors_in

# An eighth of a default BatchSpanProcessor's queue.
_SPANS_BETWEEN_FLUSHES: Final = 256
_POLL_SECONDS: Final = 0.005


class _Queue(NamedTuple):
    spans: Sized
    most: int  # how far we may fill it
    flush: Callable[[], object] | None


def _batch_queues(processor: object) -> Iterator[_Queue]:
    for queue in filter(None, map(batch_queue, nested_processors(processor))):
        most = max(1, min(max(queue.batch_size, queue.capacity // 4), queue.capacity // 2))
        # Only a whole batch wakes its worker.
        yield _Queue(queue.spans, most, None if most >= queue.batch_size else queue.flush)


class Pacer:
    """Waits on the queues that it can see, and flushes the processors that show none.

    Flushing is the second choice: it lasts until the queue is empty, which under steady traffic
    can be never.
    """

    def __init__(self) -> None:
        self._since_flush = 0
        self._queues: list[_Queue] = []
        self._opaque: list[Any] = []

    def look_at(self, container: object) -> None:
        """Call for each run, since processors can be added and removed at any time."""
        processors = processors_in(container)
        found = [(processor, list(_batch_queues(processor))) for processor in processors]
        self._queues = [queue for _, queues in found for queue in queues]
        self._opaque = [processor for processor, queues in found if not queues]

    def wait_for_room(self, delivery: Delivery) -> None:
        """Call before each span."""
        self._since_flush += 1
        if self._since_flush >= _SPANS_BETWEEN_FLUSHES:
            self._since_flush = 0
            for processor in self._opaque:
                if force_flush := getattr(processor, "force_flush", None):
                    force_flush(30_000)
        for queue, most, flush in self._queues:
            while len(queue) >= most and delivery.pause(_POLL_SECONDS, firm=True):
                if flush is not None:
                    flush()
