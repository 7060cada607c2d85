"""A `Telemetry` for the commands, which read its records and decide when it exports."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from otel_infer._adapters import Host
from otel_infer._delivery.channel import Delivery, Exporter
from otel_infer._model.records import Record
from otel_infer._setup.settings import Settings
from otel_infer._setup.telemetry import Telemetry


class CallbackExporter(Exporter):
    """Hands each record to a function."""

    def __init__(self, callback: Callable[[Record], None]) -> None:
        self._callback = callback

    def span_count(self, record: Record) -> int:
        return 1 + len(record.jobs)

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        for record in records:
            self._callback(record)
            delivery.delivered(self.span_count(record))


class CommandTelemetry(Telemetry):
    """Gives each detailed run's record to its `readers`, and touches no file until `open_files`."""

    def __init__(self, settings: Settings, **readers: Callable[[Record], None]) -> None:
        super().__init__(settings, None, open_files=False)
        self._has_files = False
        for name, reader in readers.items():
            self._destinations.add_local(name, CallbackExporter(reader))

    def open_files(self) -> None:
        """Open the files, unless they are open."""
        if not self._has_files:
            self._has_files = True
            self._destinations.open_files(self._settings)

    @property
    def written(self) -> list[Path]:
        return self._destinations.written

    def host(self, attributes: dict[str, Any]) -> Host:
        """Return an adapter's host, whose runs have these attributes and record resident memory."""
        return replace(self._host, memory=True, attributes=attributes)

    def note_warm_up(self, model: str) -> None:
        """Keep the model's next run from being called its first."""
        if judge := self._route.judge:
            judge.baseline(model).is_cold = False

    @contextmanager
    def exports_paused(self) -> Iterator[None]:
        """Export only after the block, so as not to disturb a measurement within it."""
        try:
            with self._destinations.worker.paused():
                yield
        finally:
            self._destinations.wait_for_files()

    def discard_pending(self) -> None:
        """Drop the runs that have been made while exports were paused."""
        self._destinations.worker.ring.clear()

    def shutdown(self, timeout: float | None = 10.0) -> bool:
        self._destinations.wait_for_files()
        return super().shutdown(timeout)
