"""`Record`, which is a finished run as exporters get it, and the types that it is made of."""

import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from opentelemetry.context import Context
from opentelemetry.trace import Link, SpanContext, Status, StatusCode

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, size_of_values
from otel_infer._model.shapes import NamedShapes
from otel_infer._model.symptoms import Symptoms
from otel_infer._util.threads import Thread

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

# One execution of a job: start, end, the parent's index and the thread's index. A parent comes
# before its children. _core/native/buffer.h declares the same layout.
ENTRY: Final = struct.Struct("=qqiI")
NO_PARENT: Final = -1
Entry = tuple[int, int, int, int]

# An ordinary run that shares the record of another run of its model, with only what differs.
# These are plain tuples, since the worker makes one for each run.
GroupedJobs = tuple[Sequence[Job], bytes, Sequence[Thread]]  # jobs, entries and threads
GroupedRun = tuple[
    int,  # trace id
    int,  # span id
    int,  # trace flags
    SpanContext | None,  # parent
    int,  # start
    int,  # end
    int,  # the wall clock's offset
    tuple[int | None, ...],  # the values of `RUN_FIGURES`, and then its index among a call's steps
    NamedShapes | None,
    GroupedJobs | None,
]

# The version of the form in which a Chrome trace stores records.
CHROME_TRACE_FORMAT: Final = 1

# Rough sizes in memory, for bounding queues.
_RECORD_BYTES: Final = 1024
_ENTRY_BYTES: Final = ENTRY.size + 8
_SLICE_BYTES: Final = 160
_ANNOTATIONS_BYTES: Final = 512


@dataclass(frozen=True, slots=True)
class SpanEvent:
    name: str
    time_unix_ns: int
    attributes: Mapping[str, Any]


class EventSlice(NamedTuple):
    """One timing of a custom event."""

    name: str
    start_ns: int
    end_ns: int
    thread: int
    owner: int  # the index of the entry that it lies in
    value: float | None


@dataclass(slots=True)
class Annotations:
    """What is known about one span, beyond its times and its job."""

    attributes: dict[str, Any] = field(default_factory=dict)
    status: Status | None = None
    events: Sequence[SpanEvent] = ()
    links: Sequence[Link] = ()
    name: str | None = None
    dropped_attributes: int = 0
    dropped_events: int = 0
    dropped_links: int = 0
    kind: int | None = None  # OTLP's number, for an imported span that is not internal

    @property
    def failed(self) -> bool:
        return self.status is not None and self.status.status_code is StatusCode.ERROR

    @property
    def measured(self) -> bool:
        """Whether the span's duration is that of a whole, successful execution."""
        clipped = names.CLIPPED in self.attributes and names.DEVICE_NS not in self.attributes
        cut = clipped or names.UNFINISHED in self.attributes
        return not (cut or self.failed)


class Record(NamedTuple):
    """One run. Its times are monotonic; adding `wall_offset_ns` gives Unix time."""

    name: str
    model: str
    span_context: SpanContext
    parent: SpanContext | None
    resource: "Resource"
    thread: Thread
    start_ns: int
    end_ns: int
    wall_offset_ns: int
    run: Annotations
    is_load: bool = False
    detailed: bool = False
    # True if no provider of the application's exports the run span, so that we must.
    owns_run_span: bool = True
    # The caller's context without its span. The application's processors may want its baggage.
    context: Context | None = None
    # `jobs[i]` is the job of entry i, and `annotations` is keyed by the same index.
    jobs: Sequence[Job] = ()
    entries: bytes = b""
    threads: Sequence[Thread] = ()
    annotations: Mapping[int, Annotations] = MappingProxyType({})
    dropped_jobs: int = 0
    events: Sequence[EventSlice] = ()
    # How many jobs the caps leave out, and the entries that must stay, as other spans' parents.
    capped_jobs: int = 0
    referred_to: Collection[int] = ()
    is_pruned: bool = False  # if so, the cap was our own choice, and is no cause for a warning
    grouped: Sequence[GroupedRun] = ()  # only an OTLP exporter is given any
    has_own_ids: bool = True  # False if an importer made them up

    def unpacked(self) -> Iterator[Entry]:
        """Iterate over the entries as tuples."""
        return ENTRY.iter_unpack(self.entries)

    @property
    def job_spans(self) -> int:
        """How many of its jobs become exported spans."""
        return len(self.jobs) - self.capped_jobs

    @property
    def grouped_job_count(self) -> int:
        return sum([len(run[-1][0]) for run in self.grouped if run[-1]])

    @property
    def size_in_memory(self) -> int:
        """An estimate in bytes, by which queues are bounded."""
        size = _RECORD_BYTES * (1 + len(self.grouped)) + _size_of(self.run)
        if self.detailed:
            size += _ENTRY_BYTES * (len(self.jobs) + self.grouped_job_count)
            size += _SLICE_BYTES * len(self.events)
            size += sum(map(_size_of, self.annotations.values()))
        return size


def _size_of(annotations: Annotations) -> int:
    size = _ANNOTATIONS_BYTES + size_of_values(annotations.attributes.values())
    if annotations.status or annotations.events or annotations.links:
        size += size_of_values([annotations.status and annotations.status.description])
        parts: tuple[SpanEvent | Link, ...] = (*annotations.events, *annotations.links)
        for part in parts:
            size += _ANNOTATIONS_BYTES + size_of_values((part.attributes or {}).values())
    return size


def annotations_of_span(span: Any) -> Annotations | None:
    """Copy what an ended SDK span holds, or return None if the span recorded nothing.

    The SDK does not check names and times, and one that cannot be encoded would cost a batch.
    """
    if not hasattr(span, "dropped_attributes"):
        return None
    return Annotations(
        attributes=dict(span.attributes or {}),
        status=span.status if isinstance(span.status, Status) else None,
        events=[
            SpanEvent(str(e.name), int(e.timestamp), dict(e.attributes or {})) for e in span.events
        ],
        links=span.links,
        name=str(span.name),
        dropped_attributes=span.dropped_attributes,
        dropped_events=span.dropped_events,
        dropped_links=span.dropped_links,
    )


@dataclass(slots=True, eq=False)
class RunSpec:
    """What all the runs of one model have in common."""

    model: str
    initial_annotations: Annotations  # what each run's span starts with
    find_route: Callable[[Context | None], Any]
    is_load: bool = False
    memory: bool = False
    # True where job times must be asked for beforehand, and slow the run.
    detail_slows: bool = False
    # True where recording costs so little that every run's jobs go into the baseline.
    jobs_are_cheap: bool = True
    # Given a run's start and end, returns how long the runtime spent compiling in between.
    compile_ns: Callable[[int, int], int] | None = None
    symptoms: Symptoms = field(default_factory=Symptoms)
    pool_process: int = 0  # the id of the process that made its threads, if that was at its load
    step: str | None = None  # the name of their baseline, if they are an engine's steps
    plan: Any = None  # a `Plan`, by which the C core starts and ends the ordinary runs


def self_times(record: Record, launched: Iterable[int] = ()) -> list[int]:
    """Return the time that each entry spent outside its children, and last that of the run.

    Children that overlap count once, and only as far as they lie within their parent. The
    `launched` entries ran on a device while their parents went on, so they take time only from the
    run.
    """
    entries = list(record.unpacked())
    for index in launched:
        start, end, _, thread = entries[index]
        entries[index] = start, end, NO_PARENT, thread
    # The run is last, which is where NO_PARENT points.
    covered_until = [*(entry[0] for entry in entries), record.start_ns]
    ends = [*(entry[1] for entry in entries), record.end_ns]
    times = [end - start for start, end in zip(covered_until, ends, strict=True)]
    for start, end, parent, _ in sorted(entries):
        if start < covered_until[parent]:
            start = covered_until[parent]
        if end > ends[parent]:
            end = ends[parent]
        if end > start:
            times[parent] -= end - start
            covered_until[parent] = end
    return times


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a job or a run ended. Times are on the clock of `time.monotonic_ns()`."""

    start_ns: int
    end_ns: int
    error: BaseException | None = None

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns
