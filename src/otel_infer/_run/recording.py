"""The jobs and events of one run, from the recorder to their part of the record."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from itertools import starmap
from operator import attrgetter
from typing import Any, Final

from opentelemetry.trace import SpanContext

from otel_infer._core import core
from otel_infer._delivery.caps import SpanQuota
from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job
from otel_infer._model.records import ENTRY, NO_PARENT, Annotations, Entry, Outcome
from otel_infer._run import failures
from otel_infer._run.backends import Backend, DeviceClock
from otel_infer._run.event_totals import RunEvents
from otel_infer._run.job_sources import TimedJobs
from otel_infer._util.log import warn
from otel_infer._util.threads import current_thread

# These bound a run that never ends.
MOST_JOBS_A_RUN: Final = 2**18
_MOST_EVENT_SLICES: Final = 2**15
_BACKEND: Final = attrgetter("backend")


class Recording:
    """`recorder` holds the times. This adds what few jobs have: failures, attributes and clocks."""

    def __init__(
        self,
        route: Route,
        quota: SpanQuota,
        draws_events: bool,
        backends: Mapping[str, Backend],
        notify: Callable[..., None] | None,
    ) -> None:
        self.scope: ContextVar[int] = ContextVar("otel_infer.job")
        slices = _MOST_EVENT_SLICES if draws_events else 0
        self.recorder = core.Recorder(
            Job, MOST_JOBS_A_RUN, slices, self.scope, current_thread, route.misuse.report
        )
        self.events = RunEvents(self.recorder)
        self._route = route
        self._backends = backends
        self._notify = notify
        self._quota = quota
        self._annotations: dict[int, Annotations] = {}
        self._clocks: dict[int, DeviceClock] = {}
        self._device_ns: dict[int, int] = {}
        self._referred_to: set[int] = set()
        self._unfinished: list[int] = []

    def annotations_of(self, index: int) -> Annotations:
        return self._annotations.get(index) or self._annotations.setdefault(index, Annotations())

    def assure(self, index: int, run: SpanContext) -> bool:
        """Whether an entry of a detailed run can be sure of a span, and so be a parent."""
        if not self._route.jobs_can_be_parents:
            return False
        if index >= self._quota.spans:
            self._route.grant_spans(run, self._quota, index + 1)
        return index < self._quota.spans

    def note_reference(self, index: int) -> None:
        if index < self._quota.spans:
            self._referred_to.add(index)

    def has_jobs_on(self, backends: Mapping[str, Backend]) -> bool:
        return not backends.keys().isdisjoint(map(_BACKEND, self.recorder.jobs()))

    def begin(self, job: Job, /) -> None:
        self.open(job, scoped=False)

    def end(self, job: Job, /) -> None:
        self.close(self.recorder.find(job), None)

    def open(self, job: Job, scoped: bool) -> int:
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
        for index in reversed(self.recorder.open_entries()):
            if self._close_one(index, error) and error is None:
                mark_unfinished(self.annotations_of(index), self.recorder.entry(index)[0], model)

    def _close_one(self, index: int, error: BaseException | None) -> bool:
        clock = self._clocks.pop(index, None)
        kind, device_ns = clock.stop(failed=error is not None) if clock else (None, None)
        if not self.recorder.close(index):
            return False
        if kind is not None:
            attributes = self.annotations_of(index).attributes
            attributes[names.TIME_KIND] = kind
            if device_ns is not None:
                attributes[names.DEVICE_NS] = self._device_ns[index] = device_ns
        self.ended(index, error)
        return True

    def add_all(self, timed: TimedJobs, error: BaseException | None) -> int:
        """Take in jobs that were timed elsewhere, and return the index of the first."""
        fields = tuple(timed.jobs), timed.entries, tuple(timed.threads), timed.dropped
        first, count = self.recorder.extend(*fields)
        for at in range(count) if self._notify else timed.failures:
            if at < count:
                failure = (timed.failures[at] or error) if at in timed.failures else None
                self.ended(first + at, failure)
        self._unfinished = [first + at for at in timed.unfinished if at < count]
        return first

    def ended(self, index: int, error: BaseException | None) -> None:
        """Mark an entry that failed, and tell the observers of any."""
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
        """Return the totals of the events that the run's span gets, and the jobs."""
        self._notify = None  # It refers to the run, which refers to us.
        jobs, entries, threads, dropped, is_nested = self.recorder.finish(start_ns, end_ns)
        by_owner, slices = self.events.finish(by_job=detailed)
        of_run = by_owner.pop(NO_PARENT, {})
        for index, attributes in by_owner.items():
            self.annotations_of(index).attributes.update(attributes)
        if self._device_ns:
            entries, is_nested = _with_durations(entries, self._device_ns), False
        timed = TimedJobs(jobs, entries, threads, dropped, is_nested, {}, self._unfinished)
        timed.annotations, timed.events = self._annotations.copy(), slices
        timed.referred_to = self._referred_to.copy()
        return of_run, timed


def mark_failed(own: Annotations, error: BaseException, with_message: bool) -> None:
    own.status = failures.error_status(error, with_message)
    own.attributes[names.ERROR_TYPE] = failures.error_type(error)


def mark_unfinished(own: Annotations, job: Job, model: str) -> None:
    own.attributes[names.UNFINISHED] = True
    warn("job %r was still open when its run of %r ended", job.name, model)


def _with_durations(entries: bytes, durations: Mapping[int, int]) -> bytes:
    """Give some entries, by index, the duration that a device's own timer reported."""
    changed = bytearray(entries)
    for index, duration in durations.items():
        start, _, parent, thread = ENTRY.unpack_from(entries, index * ENTRY.size)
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
