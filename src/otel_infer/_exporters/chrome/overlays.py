"""What a Chrome trace shows of a run besides its slices: arrows, memory and custom events."""

from collections.abc import Iterator, Sequence

from otel_infer._exporters.chrome import events
from otel_infer._exporters.chrome.lanes import split_events
from otel_infer._exporters.chrome.writer import TraceWriter
from otel_infer._model import attributes as names
from otel_infer._model.ids import job_index, job_span_id
from otel_infer._model.records import ENTRY, Annotations, EventSlice, Record
from otel_infer._util.threads import Thread


def flows(record: Record, entries: bytes, tracks: Sequence[bytes], offset: int) -> Iterator[bytes]:
    """An arrow for each link between two of the run's jobs. `entries` name tracks, not threads."""
    run_id = record.span_context.span_id
    for target, own in record.annotations.items():
        for link in own.links:
            source = job_index(run_id, link.context.span_id)
            if not 0 <= source < len(record.jobs):
                continue
            flow_id = job_span_id(run_id, source * len(record.jobs) + target)
            for phase, index in ((b'"s"', source), (b'"f","bp":"e"', target)):
                start, _, _, track = ENTRY.unpack_from(entries, index * ENTRY.size)
                yield b',\n{"name":"dependency","cat":"flow","ph":%b,"id":"0x%x","ts":%b%b' % (
                    phase,
                    flow_id,
                    events.microseconds(start + offset),
                    tracks[track],
                )


def memory_counter(record: Record, track: bytes, offset: int) -> Iterator[bytes]:
    for key, time in ((names.MEMORY_BEFORE, record.start_ns), (names.MEMORY_AFTER, record.end_ns)):
        if isinstance(resident := record.run.attributes.get(key), int):
            yield b',\n{"name":"resident memory","ph":"C","args":{"bytes":%d},"ts":%b%b' % (
                resident,
                events.microseconds(time + offset),
                track,
            )


def event_slices(record: Record, writer: TraceWriter, offset: int) -> Iterator[bytes]:
    """On tracks of their own, since an event can begin in one job and end in another."""
    by_thread: dict[int, list[EventSlice]] = {}
    for one in record.events:
        start = min(max(one.start_ns, record.start_ns), one.end_ns)
        by_thread.setdefault(one.thread, []).append(one._replace(start_ns=start))
    context, wall = record.span_context, record.wall_offset_ns
    for thread_index, slices in by_thread.items():
        thread = record.threads[thread_index]
        for group in split_events(slices):
            work = (group[0].start_ns + wall, max(one.end_ns for one in group) + wall, None)
            track = writer.track(Thread(-thread.id, f"{thread.name} events"), work, lambda _: False)
            for one in group:
                value = {} if one.value is None else {"value": one.value}
                owner_id = job_span_id(context.span_id, one.owner)
                times = one.start_ns + offset, one.end_ns + offset
                yield events.slice_head("event", one.name, value, Annotations())
                yield events.slice_rest(context.trace_id, None, owner_id, *times) + track
