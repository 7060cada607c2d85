"""The channels of one `Telemetry`, and the files that are written only on a flush."""

import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Final

from otel_infer._delivery.channel import Channel, Exporter, Flush, Stats
from otel_infer._delivery.worker import Worker
from otel_infer._exporters.exec_time import ExecTimeTable
from otel_infer._exporters.otlp.settings import OtlpSettings
from otel_infer._model.limits import Limits
from otel_infer._setup.settings import Settings
from otel_infer._util.errors import OtelInferError
from otel_infer._util.log import logger, warn

if TYPE_CHECKING:
    from otel_infer._exporters.chrome.exporter import ChromeExporter
    from otel_infer._exporters.summary import SummaryExporter

LONGEST_WAIT_SECONDS: Final = 1e6  # locks refuse an infinite timeout
_STATS_SECONDS: Final = 1.0
_LONGEST_BATCH_SECONDS: Final = 4.0
_ROUND_SECONDS: Final = 1.0  # for which a run may wait for the worker


class Destinations:
    """Each exporter is imported only if it is wanted."""

    def __init__(self, settings: Settings, limits: Limits) -> None:
        self.channels: tuple[Channel, ...] = ()
        self.otlp: Channel | None = None
        self._of_provider: dict[object, Channel] = {}  # by the exporter that each stands in for
        self.local: list[Channel] = []
        self.every: list[Channel] = []
        self.worker = Worker()
        self.closed = False
        self._lossless, self._max_request_bytes = settings.lossless, settings.max_request_bytes
        self._chrome: ChromeExporter | None = None
        self._table: ExecTimeTable | None = None
        self._summary: SummaryExporter | None = None
        self._otlp = None
        if settings.otlp:
            from otel_infer._exporters.otlp.exporter import OtlpExporter

            self._otlp = OtlpExporter(settings.otlp, limits)
            self.otlp = self.add("otlp", self._otlp)

    def set_limits(self, limits: Limits) -> None:
        if self._otlp is not None:
            self._otlp.set_limits(limits)

    def open_files(self, settings: Settings) -> None:
        if settings.exec_time:
            from otel_infer._exporters.exec_time import ExecTimeExporter

            self._table = ExecTimeTable(settings.exec_time)
            self.add_local("exec_time", ExecTimeExporter(self._table))
        if settings.summary:
            from otel_infer._exporters.summary import SummaryExporter

            self._summary = SummaryExporter(settings.summary)
            self.every.append(self.add("summary", self._summary))
        # Last, because opening it replaces a file, and the others may yet refuse.
        if settings.chrome_trace:
            from otel_infer._exporters.chrome.exporter import ChromeExporter

            limits = settings.chrome_trace_max_bytes, settings.chrome_trace_max_files
            self._chrome = ChromeExporter(settings.chrome_trace, *limits)
            self.add_local("chrome_trace", self._chrome)
            self.worker.ticks_a_round = 1  # Somebody may be watching the file.

    @property
    def written(self) -> list[Path]:
        """The files that are up to date, traces first."""
        tables = [file.path for file in (self._table, self._summary) if file and not file.unflushed]
        return [*(self._chrome.files if self._chrome else ()), *tables]

    def add(self, name: str, exporter: Exporter) -> Channel:
        if self._lossless:
            exporter.queue_bytes = exporter.queue_spans = sys.maxsize
        channel = Channel(name, exporter)
        # Replaced, not changed: another thread may be going through it.
        self.channels = (*self.channels, channel)
        if self.closed:
            channel.close(0)
        return channel

    def add_local(self, name: str, exporter: Exporter) -> None:
        self.local.append(self.add(name, exporter))

    def of_provider(self, key: object, make: Callable[[], Exporter]) -> Channel:
        if key not in self._of_provider:
            self._of_provider = {**self._of_provider, key: self.add("provider", make())}
        return self._of_provider[key]

    def like_exporters(
        self, targets: Mapping[object, tuple[OtlpSettings, float]], limits: Limits
    ) -> list[Channel]:
        """Return a channel that sends where each of a provider's exporters does."""
        from otel_infer._exporters.otlp.exporter import OtlpExporter

        def make(target: OtlpSettings, delay: float) -> Exporter:
            if delay < _ROUND_SECONDS:
                self.worker.ticks_a_round = 1
            most = min(target.max_request_bytes, self._max_request_bytes)
            linger = min(max(0.0, delay - _ROUND_SECONDS), _LONGEST_BATCH_SECONDS)
            return OtlpExporter(replace(target, max_request_bytes=most), limits, linger)

        return [self.of_provider(key, partial(make, *to)) for key, to in targets.items()]

    def flush_for_provider(self, exporter: object, deadline: float) -> bool:
        """Deliver what would have been in the queue of the processor that has this exporter."""
        channel = self._of_provider.get(exporter)
        return channel is None or self._wait_for([channel], deadline)

    def stats(self) -> dict[str, Stats]:
        self.worker.wait(time.monotonic() + _STATS_SECONDS)
        totals: dict[str, Stats] = {}
        for channel in self.channels:
            own, others = channel.stats(), totals.get(channel.name, Stats())
            totals[channel.name] = Stats(
                own.exported + others.exported,
                own.pending + others.pending,
                own.dropped + others.dropped,
            )
        return totals

    def drain(self, deadline: float) -> bool:
        return self._wait_for(self.channels, deadline)

    def _wait_for(self, channels: Iterable[Channel], deadline: float) -> bool:
        complete = self.worker.wait(deadline)
        marks = {channel: channel.start_flush() for channel in channels}
        delivered = [channel.wait_for(flush.mark, deadline) for channel, flush in marks.items()]
        return complete and all(delivered)

    def flush(self, deadline: float) -> bool:
        complete = self.worker.wait(deadline)
        marks = {channel: channel.start_flush() for channel in self.channels}
        # Files first, or a dead collector would use up the time that they need.
        of_files = {
            channel: marks.pop(channel)
            for channel in (*self.local, *self.every)
            if channel in marks
        }
        whole = self._finish_flush(of_files, deadline) & self._write_files(deadline)
        return self._finish_flush(marks, deadline) and whole and complete

    def _finish_flush(self, marks: dict[Channel, Flush], deadline: float) -> bool:
        delivered = [channel.finish_flush(mark, deadline) for channel, mark in marks.items()]
        return all(delivered)

    def _write_files(self, deadline: float) -> bool:
        whole = True
        for name, file in (("exec_time", self._table), ("summary", self._summary)):
            try:
                if file is not None:
                    file.flush(max(0.0, deadline - time.monotonic()))
            except OtelInferError as error:
                warn("%s", error, topic=name)
                whole = False
        return whole

    def wait_for_files(self) -> None:
        """However long it takes. For a command, which would rather wait than drop."""
        self._wait_for((*self.local, *self.every), time.monotonic() + LONGEST_WAIT_SECONDS)

    def close(self, deadline: float) -> bool:
        self.closed = True
        emptied = [channel.close(deadline) for channel in self.channels]
        self.worker.close()
        return all(emptied)

    def warn_of_unwritten(self) -> None:
        for what, file in (("exec times", self._table), ("summary rows", self._summary)):
            if file is not None and file.unflushed:
                logger.warning(
                    "%s were not written to %s: call flush() or shutdown() before exit",
                    what,
                    file.path,
                )
