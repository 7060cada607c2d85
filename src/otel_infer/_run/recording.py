"""The jobs and events of one run, from the recorder to their part of the record."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from operator import attrgetter
from types import MappingProxyType
from typing import Any, Final, NamedTuple

from opentelemetry.trace import SpanContext

from otel_infer._core import core
from otel_infer._delivery.caps import Grant
from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job
from otel_infer._model.records import NO_PARENT, Annotations
from otel_infer._run import failures
from otel_infer._run.backends import Backend, DeviceClock
from otel_infer._run.event_totals import RunEvents
from otel_infer._run.outcome import Outcome
from otel_infer._run.settle import settle, with_durations
from otel_infer._util.log import warn
from otel_infer._util.threads import Thread, current_thread

# These bound a run that never ends.
MOST_JOBS_A_RUN: Final = 2**18
_MOST_EVENT_SLICES: Final = 2**15
_BACKEND: Final = attrgetter("backend")


class TimedJobs(NamedTuple):
    """Jobs that were timed outside Python. An entry's parent and thread are indexes into these."""

    jobs: tuple[Job, ...]
    entries: bytes
    threads: tuple[Thread, ...]
    failures: Mapping[int, BaseException] = MappingProxyType({})
    dropped: int = 0
    unfinished: Sequence[int] = ()


class Recording:
    """`recorder` holds the times. This adds what few jobs have: failures, attributes and clocks."""

    def __init__(
        self,
        route: Route,
        context: SpanContext,
        grant: Grant,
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
        self._context = context
        self._backends = backends
        self._notify = notify
        self._grant = grant
        self._annotations: dict[int, Annotations] = {}
        self._clocks: dict[int, DeviceClock] = {}
        self._device_ns: dict[int, int] = {}
        self._referred_to: set[int] = set()

    def annotations_of(self, index: int) -> Annotations:
        return self._annotations.get(index) or self._annotations.setdefault(index, Annotations())

    def assure(self, index: int) -> bool:
        """Whether an entry of a detailed run can be sure of a span, and so be a parent."""
        if not self._route.jobs_can_be_parents:
            return False
        if index >= self._grant.spans:
            self._route.grant_spans(self._context, self._grant, index + 1)
        return index < self._grant.spans

    def note_reference(self, index: int) -> None:
        if index < self._grant.spans:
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
                self.annotations_of(index).attributes[names.UNFINISHED] = True
                name = self.recorder.entry(index)[0].name
                warn("job %r was still open when its run of %r ended", name, model)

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

    def add_all(self, timed: TimedJobs) -> None:
        first, count = self.recorder.extend(timed.jobs, timed.entries, timed.threads, timed.dropped)
        for at in range(count) if self._notify else timed.failures:
            if at < count:
                self.ended(first + at, timed.failures.get(at))
        for at in timed.unfinished:
            if at < count:
                self.annotations_of(first + at).attributes[names.UNFINISHED] = True
                warn("job %r was still open when its run ended", timed.jobs[at].name)

    def ended(self, index: int, error: BaseException | None) -> None:
        """Mark an entry that failed, and tell the observers of any."""
        if error is not None:
            annotations = self.annotations_of(index)
            annotations.status = failures.error_status(error, self._route.error_messages)
            annotations.attributes[names.ERROR_TYPE] = failures.error_type(error)
        if self._notify:
            job, start_ns, end_ns, _ = self.recorder.entry(index)
            if index in self._device_ns:
                end_ns = start_ns + self._device_ns[index]
            self._notify("on_job_end", job, Outcome(start_ns, end_ns, error))

    def finish(
        self, start_ns: int, end_ns: int, detailed: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The attributes that the jobs give the run's span, and the record's fields."""
        self._notify = None  # It refers to the run, which refers to us.
        jobs, entries, threads, dropped, tidy = self.recorder.finish(start_ns, end_ns)
        by_owner, slices = self.events.finish(by_job=detailed)
        of_run = by_owner.pop(NO_PARENT, {})
        if not detailed:
            return of_run, {}
        for index, attributes in by_owner.items():
            self.annotations_of(index).attributes.update(attributes)
        of_run[names.DETAILED] = True
        referred_to = frozenset(self._referred_to)
        self._route.grant_spans(self._context, self._grant, len(jobs))
        capped = max(0, len(jobs) - self._grant.spans)
        if dropped or capped:
            of_run[names.JOBS_DROPPED] = dropped + capped
        if dropped and jobs:  # With none, their source was lost, and has said so.
            warn("a run has more than %d jobs; the rest are dropped", len(jobs))
        if self._device_ns:
            entries, tidy = with_durations(entries, self._device_ns), False
        if not tidy:
            entries, clipped = settle(entries, start_ns, end_ns)
            for index in clipped:
                self.annotations_of(index).attributes[names.CLIPPED] = True
            if clipped and clipped[0] not in self._device_ns:
                warn(
                    "job %r lies outside its run and was clipped: is it timed by monotonic_ns()?",
                    jobs[clipped[0]].name,
                )
        return of_run, {
            "jobs": jobs,
            "entries": entries,
            "threads": threads,
            "annotations": self._annotations.copy(),
            "dropped_jobs": dropped,
            "capped_jobs": capped,
            "referred_to": referred_to,
            "events": slices,
        }
