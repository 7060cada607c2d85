"""Writes records to a Chrome trace: their slices, arrows, events and memory."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Final

from otel_infer._core import core
from otel_infer._delivery.channel import Delivery, Exporter
from otel_infer._exporters.chrome import events, lanes
from otel_infer._exporters.chrome.writer import TraceWriter
from otel_infer._model import attributes as names
from otel_infer._model.ids import job_index, job_span_id
from otel_infer._model.job_cache import JobCache, encode_annotated
from otel_infer._model.jobs import span_attributes
from otel_infer._model.records import ENTRY, NO_PARENT, Annotations, EventSlice, Record
from otel_infer._util.log import warn
from otel_infer._util.text import one_line
from otel_infer._util.threads import Thread

_JOBS_PER_WRITE: Final = 8192
_FLOW: Final = b',\n{"name":"dependency","cat":"flow","ph":%b,"id":"0x%x","ts":%b%b'
_MEMORY_COUNTER: Final = b',\n{"name":"resident memory","ph":"C","args":{"bytes":%d},"ts":%b%b'
_job_head = partial(events.slice_head, "job")


def _flows(record: Record, entries: bytes, tracks: Sequence[bytes], offset: int) -> Iterator[bytes]:
    """Yield an arrow for each link between two jobs. `entries` name tracks, not threads."""
    run_id = record.span_context.span_id
    for target, annotations in record.annotations.items():
        for link in annotations.links:
            source = job_index(run_id, link.context.span_id)
            if not 0 <= source < len(record.jobs):
                continue
            flow_id = job_span_id(run_id, source * len(record.jobs) + target)
            for phase, index in ((b'"s"', source), (b'"f","bp":"e"', target)):
                start, _, _, track = ENTRY.unpack_from(entries, index * ENTRY.size)
                yield _FLOW % (phase, flow_id, events.microseconds(start + offset), tracks[track])


def _memory_counter(record: Record, track: bytes, offset: int) -> Iterator[bytes]:
    for key, time in ((names.MEMORY_BEFORE, record.start_ns), (names.MEMORY_AFTER, record.end_ns)):
        if isinstance(resident := record.run.attributes.get(key), int):
            yield _MEMORY_COUNTER % (resident, events.microseconds(time + offset), track)


def _event_slices(record: Record, writer: TraceWriter, offset: int) -> Iterator[bytes]:
    """Yield custom events, on tracks of their own: one can begin in a job and end in another."""
    by_thread: dict[int, list[EventSlice]] = {}
    for event in record.events:
        start = min(max(event.start_ns, record.start_ns), event.end_ns)
        by_thread.setdefault(event.thread, []).append(event._replace(start_ns=start))
    context, wall = record.span_context, record.wall_offset_ns
    for thread_index, slices in by_thread.items():
        thread = record.threads[thread_index]
        for group in lanes.split_events(slices):
            work = (group[0].start_ns + wall, max(event.end_ns for event in group) + wall, None)
            track = writer.track(Thread(-thread.id, f"{thread.name} events"), work, lambda _: False)
            for event in group:
                value = {} if event.value is None else {"value": event.value}
                owner_id = job_span_id(context.span_id, event.owner)
                times = event.start_ns + offset, event.end_ns + offset
                yield events.slice_head("event", event.name, value, Annotations())
                yield events.slice_rest(context.trace_id, None, owner_id, *times) + track


class _NestingCheck:
    """Tells whether work already on a lane is a child of a run, and crosses none of its jobs."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._edges: list[int] | None = None  # Most runs have no child, and never need them.

    def can_hold(self, written: lanes.Interval) -> bool:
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
    linger_seconds = 0.5  # Somebody may be watching the file.

    def __init__(self, path: Path, max_bytes: int, max_files: int) -> None:
        self._path = path
        self._writer = TraceWriter.join(self, path, max_bytes, max_files)
        self._job_heads = JobCache(
            lambda job: _job_head(job.name, span_attributes(job), Annotations())
        )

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
        entries, tracks = self._assign_tracks(record)

        parent_id = record.parent.span_id if record.parent else None
        times = record.start_ns + offset, record.end_ns + offset
        category = "load" if record.is_load else "run" if record.model else "span"
        head = events.slice_head(category, record.name, record.run.attributes, record.run)
        rest = events.slice_rest(context.trace_id, context.span_id, parent_id, *times)
        self._writer.write(head + rest + tracks[0])
        delivery.delivered(1)

        heads = encode_annotated(self._job_heads.of(record.jobs), record, _job_head)
        run_id, common = context.span_id, b'"trace_id":"%032x",' % context.trace_id
        for first in range(0, len(heads), _JOBS_PER_WRITE):
            parts = heads[first : first + _JOBS_PER_WRITE]
            text = core.encode_chrome(entries, first, parts, tracks, common, run_id, offset)
            self._writer.write(text)
            delivery.delivered(len(parts))
        extras = [
            *_flows(record, entries, tracks, offset),
            *_memory_counter(record, tracks[0], offset),
            *_event_slices(record, self._writer, offset),
        ]
        if extras:
            self._writer.write(b"".join(extras))

    def _assign_tracks(self, record: Record) -> tuple[bytes, tuple[bytes, ...]]:
        """Return the entries, with tracks in place of threads, and the tracks, the run's first."""
        packed, entries = record.entries, list(record.unpacked())
        blocks = [lanes.Block(record.thread, record.start_ns, record.end_ns)]
        if entries and not (record.threads[0] == record.thread and lanes.is_one_block(entries, 0)):
            blocks, block_of = lanes.split_into_blocks(entries, record.threads, blocks[0])
            rows = zip(entries, block_of, strict=True)
            packed = b"".join(ENTRY.pack(*entry[:3], block) for entry, block in rows)

        wall, can_hold = record.wall_offset_ns, _NestingCheck(record).can_hold
        # Only the run's own block may later be nested in the run's parent.
        parent_id = record.parent.span_id if record.parent else None
        tracks: list[bytes] = []
        for block in blocks:
            work = (block.start + wall, block.end + wall, None if tracks else parent_id)
            tracks.append(self._writer.track(block.thread, work, can_hold))
        return packed, tuple(tracks)
