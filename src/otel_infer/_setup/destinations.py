"""Makes the exporters of one `Telemetry`, and flushes and closes their channels."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Final

from otel_infer._delivery.channel import Channel, Exporter, Stats
from otel_infer._delivery.worker import Worker
from otel_infer._exporters.exec_time import ExecTimeExporter, ExecTimeTable
from otel_infer._exporters.otlp.settings import OtlpSettings
from otel_infer._model.limits import Limits
from otel_infer._setup.settings import Settings
from otel_infer._util.errors import OtelInferError
from otel_infer._util.log import logger, warn

if TYPE_CHECKING:
    from otel_infer._exporters.chrome.exporter import ChromeExporter
    from otel_infer._exporters.summary import SummaryExporter

MAX_WAIT_SECONDS: Final = 1e6  # locks refuse an infinite timeout
STATS_SECONDS: Final = 1.0
_AMPLE_SECONDS: Final = 8.0  # The SDK allows 10 by default.


class Destinations:
    """The channels of one `Telemetry`. Each exporter is imported only if it is wanted.

    A channel in `local_channels` gets each detailed run, sampled or not, and one in
    `every_run_channels` gets all runs. The route gives the others what the sampler keeps.
    """

    def __init__(self, settings: Settings, limits: Limits) -> None:
        self.channels: tuple[Channel, ...] = ()
        self.otlp: Channel | None = None
        self._provider_channels: dict[object, Channel] = {}
        self.local_channels: list[Channel] = []
        self.every_run_channels: list[Channel] = []
        self.worker = Worker()
        self.closed = False
        self._lossless, self._max_request_bytes = settings.lossless, settings.max_request_bytes
        self._chrome: ChromeExporter | None = None
        # The files that only a flush writes, by what a warning calls their contents.
        self._tables: dict[str, ExecTimeTable | SummaryExporter] = {}
        self._otlp_exporter = None
        if settings.otlp:
            from otel_infer._exporters.otlp.exporter import OtlpExporter

            self._otlp_exporter = OtlpExporter(settings.otlp, limits)
            self.otlp = self.add("otlp", self._otlp_exporter)

    def set_limits(self, limits: Limits) -> None:
        if self._otlp_exporter is not None:
            self._otlp_exporter.set_limits(limits)

    def open_files(self, settings: Settings) -> None:
        """Make the exporter of each file that the settings name. A new exporter goes here."""
        if settings.exec_time:
            table = self._tables["exec times"] = ExecTimeTable(settings.exec_time)
            self.add_local("exec_time", ExecTimeExporter(table))
        if settings.summary:
            from otel_infer._exporters.summary import SummaryExporter

            summary = self._tables["summary rows"] = SummaryExporter(settings.summary)
            self.every_run_channels.append(self.add("summary", summary))
        # Last, because opening it replaces a file, and the others may yet refuse.
        if settings.chrome_trace:
            from otel_infer._exporters.chrome.exporter import ChromeExporter

            limits = settings.chrome_trace_max_bytes, settings.chrome_trace_max_files
            self._chrome = ChromeExporter(settings.chrome_trace, *limits)
            self.add_local("chrome_trace", self._chrome)

    @property
    def written(self) -> list[Path]:
        """The files that are up to date, traces first."""
        tables = [table.path for table in self._tables.values() if not table.unflushed]
        return [*(self._chrome.files if self._chrome else ()), *tables]

    def add(self, name: str, exporter: Exporter) -> Channel:
        if self._lossless:
            exporter.queue_bytes = exporter.queue_spans = sys.maxsize
        channel = Channel(name, exporter)
        self.worker.deliver_within(exporter.linger_seconds)
        # Replaced, not changed: another thread may be going through it.
        self.channels = (*self.channels, channel)
        if self.closed:
            channel.close(0)
        return channel

    def add_local(self, name: str, exporter: Exporter) -> None:
        self.local_channels.append(self.add(name, exporter))

    def provider_channel(self, key: object, make: Callable[[], Exporter]) -> Channel:
        """Return the channel that stands in for a provider's exporter, or for None, replays."""
        if key not in self._provider_channels:
            self._provider_channels = {**self._provider_channels, key: self.add("provider", make())}
        return self._provider_channels[key]

    def stock_channels(
        self, targets: Mapping[object, tuple[OtlpSettings, float]], limits: Limits
    ) -> dict[object, Channel]:
        """Return a channel that sends where each of a provider's exporters does."""
        from otel_infer._exporters.otlp.exporter import OtlpExporter

        def make(target: OtlpSettings, delay: float) -> Exporter:
            max_bytes = min(target.max_request_bytes, self._max_request_bytes)
            linger = min(delay, Exporter.linger_seconds)
            return OtlpExporter(replace(target, max_request_bytes=max_bytes), limits, linger)

        return {key: self.provider_channel(key, partial(make, *targets[key])) for key in targets}

    def flush_for_provider(self, exporter: object, deadline: float) -> bool:
        """Deliver what would have been in the queue of the processor that has this exporter."""
        channel = self._provider_channels.get(exporter)
        return channel is None or self._wait_for([channel], deadline)

    def stats(self) -> dict[str, Stats]:
        """Add up the channels' stats, which leave out the runs that are still in the ring."""
        totals: dict[str, Stats] = {}
        for channel in self.channels:
            stats, earlier = channel.stats(), totals.get(channel.name, Stats())
            totals[channel.name] = Stats(
                stats.exported + earlier.exported,
                stats.pending + earlier.pending,
                stats.dropped + earlier.dropped,
            )
        return totals

    def catch_up(self, name: str, seconds: float) -> None:
        """Bring the channels of this name up to date, for a caller that has so many seconds.

        A daemon with time to spare is taken for a periodic reader, so the workers rest at first.
        """
        channels = [channel for channel in self.channels if channel.name == name]
        if seconds >= _AMPLE_SECONDS and threading.current_thread().daemon:
            deadline = time.monotonic() + STATS_SECONDS
            if self.worker.wait(deadline, is_urgent=False) and all(
                channel.wait_for(channel.stop_lingering(), deadline) for channel in channels
            ):
                return
        # A collection that overruns is lost, with the program's own metrics.
        each = min(STATS_SECONDS, seconds / 3)
        self.worker.wait(time.monotonic() + each)
        for channel in channels:
            channel.wait_for(channel.start_flush().mark, time.monotonic() + each)

    def drain(self, deadline: float) -> bool:
        """Wait for the queues to empty, without writing the tables or reporting drops."""
        return self._wait_for(self.channels, deadline)

    def _wait_for_runs(self, deadline: float) -> bool:
        """Wait until the runs that have returned, even from a device, are with their channels."""
        is_settled = self.worker.deferred.settle(deadline, self.worker.wake)
        return self.worker.wait(deadline) and is_settled

    def _wait_for(self, channels: Iterable[Channel], deadline: float) -> bool:
        complete = self._wait_for_runs(deadline)
        flushes = {channel: channel.start_flush() for channel in channels}
        delivered = [channel.wait_for(flush.mark, deadline) for channel, flush in flushes.items()]
        return complete and all(delivered)

    def flush(self, deadline: float) -> bool:
        """Deliver and write all there is, and say whether nothing was lost since the last flush."""
        # Twice, so that a whole round begins after the last run, and reviews the findings.
        results = [self._wait_for_runs(deadline) and self.worker.wait(deadline)]
        flushes = {channel: channel.start_flush() for channel in self.channels}
        # Files first, or a dead collector would use up the time that they need.
        for channel in (*self.local_channels, *self.every_run_channels):
            if channel in flushes:
                results.append(channel.finish_flush(flushes.pop(channel), deadline))
        for contents, table in self._tables.items():
            try:
                table.flush(max(0.0, deadline - time.monotonic()))
            except OtelInferError as error:
                warn("%s", error, topic=contents)
                results.append(False)
        results += [channel.finish_flush(flush, deadline) for channel, flush in flushes.items()]
        return all(results)

    def wait_for_files(self) -> None:
        """Wait for the files' queues without limit, for a command that must not drop anything."""
        self._wait_for(
            (*self.local_channels, *self.every_run_channels), time.monotonic() + MAX_WAIT_SECONDS
        )

    def close(self, deadline: float) -> bool:
        self.closed = True
        emptied = [channel.close(deadline) for channel in self.channels]
        self.worker.close()
        return all(emptied)

    def warn_of_unwritten(self) -> None:
        message = "%s were not written to %s: call flush() or shutdown() before exit"
        for contents, table in self._tables.items():
            if table.unflushed:
                logger.warning(message, contents, table.path)
