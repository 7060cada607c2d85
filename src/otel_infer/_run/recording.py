"""Records the jobs and events of one run, and makes a job's span current while it is open."""

from collections.abc import Callable, Mapping
from contextvars import Token
from itertools import starmap
from operator import attrgetter
from typing import Any, Final

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.trace import SpanContext

from otel_infer._core import core
from otel_infer._delivery.caps import SpanQuota
from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._model.ids import job_span_id
from otel_infer._model.jobs import Job
from otel_infer._model.records import ENTRY, NO_PARENT, Annotations, Entry, Outcome
from otel_infer._run.backends import Backend, DeviceClock
from otel_infer._run.context import ContextAttachment, current_run, reset_variable
from otel_infer._run.events import RunEvents
from otel_infer._run.failures import as_failure, mark_failed
from otel_infer._run.job_sources import TimedJobs
from otel_infer._run.spans import LightweightSpan, SpanOwner
from otel_infer._util.log import warn
from otel_infer._util.threads import current_thread

# These bound a run that never ends.
MAX_JOBS_PER_RUN: Final = 2**18
_MAX_EVENT_SLICES: Final = 2**15
_BACKEND: Final = attrgetter("backend")


def recorder_arguments(route: Route) -> tuple[Any, ...]:
    """Return what a run's `Recorder` is made from, by Python or by the C core."""
    slices = _MAX_EVENT_SLICES if route.draws_events else 0
    return Job, MAX_JOBS_PER_RUN, slices, current_thread, route.misuse.report


class Recording:
    """The jobs and events of one run, each known by the index of its entry.

    `recorder` holds the times. This adds what few jobs have: failures, attributes and device
    clocks.
    """

    def __init__(
        self,
        recorder: core.Recorder,
        route: Route,
        quota: SpanQuota,
        backends: Mapping[str, Backend],
        notify: Callable[..., None] | None,
    ) -> None:
        self.recorder = recorder
        self.events = RunEvents(self.recorder)
        self._route = route
        self._backends = backends
        self._notify = notify
        self._quota = quota
        self._annotations: dict[int, Annotations] = {}
        self._clocks: dict[int, DeviceClock] = {}
        self._device_ns: dict[int, int] = {}
        self._device_starts: dict[int, int] = {}
        self._referred_to: set[int] = set()
        self._unfinished: list[int] = []

    def annotations_of(self, index: int) -> Annotations:
        return self._annotations.get(index) or self._annotations.setdefault(index, Annotations())

    def reserve_span(self, index: int, run: SpanContext) -> bool:
        """Try to promise an entry a span under the caps, so that it can be a parent."""
        if not self._route.jobs_can_be_parents:
            return False
        if index >= self._quota.granted:
            self._route.grant_spans(run, self._quota, index + 1)
        return index < self._quota.granted

    def note_reference(self, index: int) -> None:
        """Keep an entry from being capped, since another span may have it as its parent."""
        if index < self._quota.granted:
            self._referred_to.add(index)

    def has_jobs_on(self, backends: Mapping[str, Backend]) -> bool:
        return not backends.keys().isdisjoint(map(_BACKEND, self.recorder.jobs()))

    def begin(self, job: Job, /) -> None:
        self.open(job, scoped=False)

    def end(self, job: Job, /) -> None:
        self.close(self.recorder.find(job), None)

    def open(self, job: Job, scoped: bool) -> int:
        """Begin a job, and return its index, or -1 if it is not recorded."""
        clock = None
        if isinstance(job, Job) and self.recorder.has_room():
            if self._notify:
                self._notify("on_job_begin", job)
            if backend := self._backends.get(job.backend):
                clock = DeviceClock(backend)
        index = self.recorder.open(job, scoped)
        if clock is not None and index >= 0:
            self._clocks[index] = clock
        return index

    def close(self, index: int, error: BaseException | None) -> None:
        if error is not None:
            # The exception skipped the `end` of whatever was begun inside this job.
            for inner in reversed(self.recorder.stacked_within(index)):
                self._close_one(inner, error)
        self._close_one(index, error)

    def close_all(self, error: BaseException | None, model: str) -> None:
        """End the jobs that are open as the run ends: as failed, or else as unfinished."""
        for index in reversed(self.recorder.open_entries()):
            if self._close_one(index, error) and error is None:
                mark_unfinished(self.annotations_of(index), self.recorder.entry(index)[0], model)

    def _close_one(self, index: int, error: BaseException | None) -> bool:
        clock = self._clocks.pop(index, None)
        time_kind, device_ns = clock.stop(failed=error is not None) if clock else (None, None)
        if not self.recorder.close(index):
            return False
        if time_kind is not None:
            attributes = self.annotations_of(index).attributes
            attributes[names.TIME_KIND] = time_kind
            if device_ns is not None:
                attributes[names.DEVICE_NS] = self._device_ns[index] = device_ns
        self.report_end(index, error)
        return True

    def retime(self, index: int, start_ns: int, duration_ns: int) -> None:
        """Give a job that has ended the times of its work on a device, in place of its launch."""
        attributes = self.annotations_of(index).attributes
        attributes[names.TIME_KIND] = names.DEVICE_TIME
        attributes[names.DEVICE_NS] = self._device_ns[index] = duration_ns
        self._device_starts[index] = start_ns

    def add_all(self, timed: TimedJobs, error: BaseException | None) -> int:
        """Take in jobs that were timed elsewhere, and return the index of the first."""
        fields = tuple(timed.jobs), timed.entries, tuple(timed.threads), timed.dropped
        first, count = self.recorder.extend(*fields)
        # Without observers, only the failures need a look.
        for index in range(count) if self._notify else timed.failures:
            if index < count:
                failure = (timed.failures[index] or error) if index in timed.failures else None
                self.report_end(first + index, failure)
        self._unfinished = [first + index for index in timed.unfinished if index < count]
        return first

    def report_end(self, index: int, error: BaseException | None) -> None:
        """Mark an entry if it failed, and tell the observers that it has ended."""
        if error is not None:
            mark_failed(self.annotations_of(index), error, self._route.error_messages)
        if self._notify:
            job, start_ns, end_ns, _ = self.recorder.entry(index)
            if index in self._device_ns:
                end_ns = start_ns + self._device_ns[index]
            self._notify("on_job_end", job, Outcome(start_ns, end_ns, error))

    def finish(
        self, start_ns: int, end_ns: int, detailed: bool
    ) -> tuple[dict[str, Any], TimedJobs]:
        """Stop recording. Return the events' totals for the run's own span, and the jobs."""
        self._notify = None  # It refers to the run, which refers to us.
        jobs, entries, threads, dropped, is_nested = self.recorder.finish(start_ns, end_ns)
        by_owner, slices = self.events.finish(by_job=detailed)
        run_totals = by_owner.pop(NO_PARENT, {})
        for index, attributes in by_owner.items():
            self.annotations_of(index).attributes.update(attributes)
        if self._device_ns:
            entries = _with_device_times(entries, self._device_starts, self._device_ns)
            is_nested = False
        timed = TimedJobs(jobs, entries, threads, dropped, is_nested, {}, self._unfinished)
        timed.annotations, timed.events = self._annotations.copy(), slices
        timed.referred_to = self._referred_to.copy()
        return run_totals, timed


class JobOwner(SpanOwner):
    """The part of `Run` that a job's scope and span use."""

    takes_jobs: bool
    _detail_undecided: bool

    def _get_recording(self) -> Recording:
        raise NotImplementedError


class JobSpan(LightweightSpan):
    """The span that `run.job()` makes current. It stores nothing until it is used."""

    _run: JobOwner

    def __init__(self, run: JobOwner, index: int) -> None:
        self._run = run
        self._index = index
        self.ended = False

    def _writable_annotations(self) -> Annotations:
        return self._run._get_recording().annotations_of(self._index)

    def get_span_context(self) -> SpanContext:
        self._run._get_recording().note_reference(self._index)
        return self.context_for_link()

    def context_for_link(self) -> SpanContext:
        """Return its context, without the place under the caps that a parent is promised."""
        run = self._run._span_context
        span_id = job_span_id(run.span_id, self._index)
        return SpanContext(run.trace_id, span_id, False, run.trace_flags, run.trace_state)

    def is_recording(self) -> bool:
        return self._run._is_open and not self.ended


class JobScope:
    """What `Run.job` returns: it times a job, and makes the job's span current."""

    __slots__ = ("_attachment", "_index", "_job", "_run", "_span", "_tokens")

    def __init__(self, run: JobOwner, job: Job) -> None:
        self._run = run
        self._job = job
        self._index = -1
        self._span: JobSpan | None = None
        self._tokens: list[Token[Any]] = []
        self._attachment: ContextAttachment | None = None

    def __enter__(self) -> trace.Span:
        try:
            self._begin()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self._span or trace.INVALID_SPAN

    def _begin(self) -> None:
        run = self._run
        self._index = run._get_recording().open(self._job, scoped=True) if run.takes_jobs else -1
        if not run._is_open:
            return
        # This happens on a thread that was started without the run's context.
        is_outside_run = current_run.get() is not run
        if is_outside_run:
            self._tokens.append(current_run.set(run))
        parent = run.span if is_outside_run else None
        if self._index >= 0:
            recording = run._get_recording()
            self._tokens.append(recording.recorder.scope.set(self._index))
            if run.detailed or run._detail_undecided:
                self._span = JobSpan(run, self._index)
            # If the job may get no span, one started inside it must be the child of one that will.
            if run.detailed and recording.reserve_span(self._index, run._span_context):
                parent = self._span
        if parent is not None:
            self._attachment = ContextAttachment(parent, context_api.get_current())
            self._attachment.enter()

    @core.retry_if_interrupted
    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._index >= 0:
            self._run._get_recording().close(self._index, as_failure(error))
        if self._span is not None:
            self._span.ended = True
        while self._tokens:
            reset_variable(self._tokens.pop())
        if self._attachment is not None:
            self._attachment.leave()
        self._attachment = self._span = None


def mark_unfinished(annotations: Annotations, job: Job, model: str) -> None:
    annotations.attributes[names.UNFINISHED] = True
    warn("job %r was still open when its run of %r ended", job.name, model)


def _with_device_times(
    entries: bytes, starts: Mapping[int, int], durations: Mapping[int, int]
) -> bytes:
    """Give some entries, by index, the duration and any start that a device's timer reported."""
    changed = bytearray(entries)
    for index, duration in durations.items():
        start, _, parent, thread = ENTRY.unpack_from(entries, index * ENTRY.size)
        start = starts.get(index, start)
        ENTRY.pack_into(changed, index * ENTRY.size, start, start + duration, parent, thread)
    return bytes(changed)


def nest(entries: bytes, run_start_ns: int, run_end_ns: int) -> tuple[bytes, list[int]]:
    """Move each entry up to the nearest ancestor that holds it, which keeps its times true.

    Only time outside the run is cut off. Returns the entries and the indexes of those cut.
    """
    nested: list[Entry] = []
    clipped: list[int] = []
    for index, (start, end, parent, thread) in enumerate(ENTRY.iter_unpack(entries)):
        if not run_start_ns <= start <= end <= run_end_ns:
            start = min(max(start, run_start_ns), run_end_ns)
            end = min(max(end, start), run_end_ns)
            clipped.append(index)
        while parent != NO_PARENT and not nested[parent][0] <= start <= end <= nested[parent][1]:
            parent = nested[parent][2]
        nested.append((start, end, parent, thread))
    return b"".join(starmap(ENTRY.pack, nested)), clipped
