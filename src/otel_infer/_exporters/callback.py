"""Hands records to a function, for use within the process."""

from collections.abc import Callable, Iterable

from otel_infer._delivery.exporter import Delivery, Exporter
from otel_infer._model.records import Record


class CallbackExporter(Exporter):
    def __init__(self, receive: Callable[[Record], None]) -> None:
        self._receive = receive

    def span_count(self, record: Record) -> int:
        return 1 + len(record.jobs)

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        for record in records:
            self._receive(record)
            delivery.delivered(self.span_count(record))
