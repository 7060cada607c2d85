"""Writes records to a Chrome trace."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Final

from otel_infer._core import core
from otel_infer._delivery.exporter import Delivery, Exporter
from otel_infer._exporters.chrome import events, overlays
from otel_infer._exporters.chrome.lanes import Block, Interval, is_one_block, split_into_blocks
from otel_infer._exporters.chrome.writer import TraceWriter
from otel_infer._model import attributes as names
from otel_infer._model.ids import job_index
from otel_infer._model.job_cache import JobCache, annotated
from otel_infer._model.jobs import Job, span_attributes
from otel_infer._model.records import ENTRY, NO_PARENT, Annotations, Record
from otel_infer._util.log import warn
from otel_infer._util.text import one_line

_JOBS_A_WRITE: Final = 8192
_job_head = partial(events.slice_head, "job")


def _prepare(job: Job) -> bytes:
    return _job_head(job.name, span_attributes(job), Annotations())


class _Holder:
    """Tells whether work already on a lane is a child of a run, and crosses none of its jobs."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._edges: list[int] | None = None  # Most runs have no child, and never need them.

    def can_hold(self, written: Interval) -> bool:
        record, (start, end, parent_id) = self._record, written
        if parent_id is None:
            return False
        if not NO_PARENT <= job_index(record.span_context.span_id, parent_id) < len(record.jobs):
            return False
        if self._edges is None:
            wall = record.wall_offset_ns
            self._edges = sorted(time + wall for entry in record.unpacked() for time in entry[:2])
        return bisect_left(self._edges, end) <= bisect_right(self._edges, start)


class ChromeExporter(Exporter):
    def __init__(self, path: Path, max_bytes: int, max_files: int) -> None:
        self._path = path
        self._writer = TraceWriter.join(self, path, max_bytes, max_files)
        self._prepared = JobCache(_prepare)

    @property
    def files(self) -> Sequence[Path]:
        return self._writer.written

    def span_count(self, record: Record) -> int:
        return 1 + len(record.jobs)

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        for record in records:
            try:
                with self._writer.lock:
                    self._write(record, delivery)
            except OSError as error:
                warn("chrome_trace: cannot write %s: %s", self._path, one_line(error))

    def close(self) -> None:
        TraceWriter.leave(self)

    def _write(self, record: Record, delivery: Delivery) -> None:
        wall, context = record.wall_offset_ns, record.span_context
        service = str(record.resource.attributes.get(names.SERVICE_NAME, "otel-infer"))
        offset = wall - self._writer.prepare(record.start_ns + wall, record.end_ns + wall, service)
        entries, tracks = self._place(record)

        parent_id = record.parent.span_id if record.parent else None
        times = record.start_ns + offset, record.end_ns + offset
        category = "load" if record.is_load else "run" if record.model else "span"
        head = events.slice_head(category, record.name, record.run.attributes, record.run)
        rest = events.slice_rest(context.trace_id, context.span_id, parent_id, *times)
        self._writer.write(head + rest + tracks[0])
        delivery.delivered(1)

        prepared = annotated(self._prepared.of(record.jobs), record, _job_head)
        common = b'"trace_id":"%032x",' % context.trace_id
        for first in range(0, len(prepared), _JOBS_A_WRITE):
            parts = prepared[first : first + _JOBS_A_WRITE]
            self._writer.write(
                core.encode_chrome(entries, first, parts, tracks, common, context.span_id, offset)
            )
            delivery.delivered(len(parts))
        extras = [
            *overlays.flows(record, entries, tracks, offset),
            *overlays.memory_counter(record, tracks[0], offset),
            *overlays.event_slices(record, self._writer, offset),
        ]
        if extras:
            self._writer.write(b"".join(extras))

    def _place(self, record: Record) -> tuple[bytes, tuple[bytes, ...]]:
        """The entries, with a track in place of each thread, and the tracks, the run's first."""
        packed, entries = record.entries, list(record.unpacked())
        blocks = [Block(record.thread, record.start_ns, record.end_ns)]
        if entries and not (record.threads[0] == record.thread and is_one_block(entries, 0)):
            blocks, block_of = split_into_blocks(entries, record.threads, blocks[0])
            rows = zip(entries, block_of, strict=True)
            packed = b"".join(ENTRY.pack(*entry[:3], block) for entry, block in rows)

        wall, can_hold = record.wall_offset_ns, _Holder(record).can_hold
        # Only the run's own block may later be nested in the run's parent.
        parent_id = record.parent.span_id if record.parent else None
        tracks: list[bytes] = []
        for block in blocks:
            work = (block.start + wall, block.end + wall, None if tracks else parent_id)
            tracks.append(self._writer.track(block.thread, work, can_hold))
        return packed, tuple(tracks)
