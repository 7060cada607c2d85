"""One execution of a model, as a runtime drives it."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from opentelemetry import trace

from otel_infer import _attributes as names
from otel_infer._backends import Backend, DeviceClock
from otel_infer._events.event import FORWARD, LOAD
from otel_infer._job_scope import JobScope
from otel_infer._jobs import Job
from otel_infer._log import warn
from otel_infer._observers.failures import as_failure
from otel_infer._observers.protocol import Outcome
from otel_infer._observers.route import Route, RunRequest
from otel_infer._observers.spans import SpanObserver
from otel_infer._observers.subject import Subject
from otel_infer._recording import core
from otel_infer._threads import Thread


def _ignore(job: Job, /) -> None:
    pass


class Run:
    """A context manager, made by `Telemetry.run`. No tracing fault is raised from its methods.

    `begin(job)` and `end(job)` time a job in a hot loop. The job is a child of the innermost one
    open on its thread, but does not become the current span, as it does under `job()`.
    """

    begin: Callable[[Job], None] = staticmethod(_ignore)
    end: Callable[[Job], None] = staticmethod(_ignore)

    def __init__(
        self,
        request: RunRequest,
        find_route: Callable[[], Route],
        subject: Subject,
        backends: Mapping[str, Backend],
    ) -> None:
        self.model = request.model
        self._request = replace(request, detail_slows=True) if backends else request
        self._find_route = find_route
        self._subject = subject
        self._backends = backends
        self._device_clocks: dict[int, DeviceClock] = {}
        self._spans: SpanObserver | None = None
        self._recorder: core.Recorder | None = None
        self._entered = 0
        self._deferred = False

    @property
    def span(self) -> trace.Span:
        """The run's own span, an ordinary one."""
        if self._spans is None:
            return trace.INVALID_SPAN
        if self._spans.finished and self._spans.route.tracer is None:
            return trace.NonRecordingSpan(self._spans.span_context)
        return self._spans.span

    @property
    def detailed(self) -> bool:
        """Whether this run's jobs become spans. It turns true at the end of a run that is kept."""
        return self._spans is not None and self._spans.detailed

    @property
    def _takes_jobs(self) -> bool:
        """Whether anyone may want this run's jobs. If not, an adapter need not find them."""
        return self._recorder is not None

    def __enter__(self) -> Self:
        self._entered += 1
        if self._spans is not None:
            warn("a run of %r was entered twice: call telemetry.run() for each run", self.model)
            return self
        try:
            self._spans = spans = SpanObserver(self._find_route(), self._request)
        except Exception:
            warn("a run of %r could not be traced", self.model, traceback=True)
            return self
        spans.run = self
        if self._backends and not spans.detailed:
            self._backends = {}  # Synchronising would slow the run for nothing.
        if self._subject.observers or self._backends:
            self._recorder = spans.jobs.recorder
            self.begin, self.end = self._begin_observed, self._end_observed
            self._subject.notify("on_run_begin", self)
        elif spans.detailed or spans.tentative:
            self._recorder = recorder = spans.jobs.recorder
            self.begin, self.end = recorder.begin, recorder.end
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._entered -= 1
        error = None if error is None else as_failure(error)
        spans = self._spans
        if spans is None or self._entered or spans.finished:
            return
        try:
            try:
                self._stop(spans, error)
            finally:
                spans.leave_context()
                if not self._deferred:
                    spans.finish()
        except Exception:
            warn("a run of %r could not be traced", self.model, traceback=True)

    def _stop(self, spans: SpanObserver, error: BaseException | None) -> None:
        if self._recorder is not None:
            self._close_open_jobs(error)
        spans.stop(error)
        reserved = LOAD if self._request.is_load else FORWARD
        if reserved._listeners and error is None:
            reserved._notify(spans.end_ns - spans.start_ns, None)
        if self._subject.observers:
            self._subject.notify("on_run_end", self, Outcome(spans.start_ns, spans.end_ns, error))

    def job(self, job: Job) -> JobScope:
        """A context manager that times a job and makes it the current span, which it returns."""
        return JobScope(self, job)

    def fail(self, job: Job, error: BaseException) -> None:
        """End a job that `begin` started, as failed, in a run that goes on."""
        if self._recorder is not None:
            self._close(self._recorder.find(job), error)

    def record(
        self,
        job: Job,
        start_ns: int,
        end_ns: int,
        *,
        parent: int | None = None,
        error: BaseException | None = None,
    ) -> int | None:
        """Add a job that was timed elsewhere, on the clock of `time.monotonic_ns()`.

        Returns a handle to give as the `parent` of jobs within it, or None if it is not recorded.
        """
        return self._record(job, start_ns, end_ns, parent, error, None)

    def _record(
        self,
        job: Job,
        start_ns: int,
        end_ns: int,
        parent: int | None,
        error: BaseException | None,
        thread: Thread | None,
    ) -> int | None:
        if self._recorder is None or self._spans is None:
            return None
        try:
            start_ns, end_ns = int(start_ns), int(end_ns)
            parent = None if parent is None else operator.index(parent)
        except (TypeError, ValueError, OverflowError):
            self._find_route().report_misuse("times", job)
            return None
        index = self._recorder.add(job, start_ns, end_ns, parent, thread)
        if index < 0:
            return None
        if error is not None:
            self._spans.jobs.fail(index, error)
        if self._subject.observers:
            self._subject.notify("on_job_end", self, job, Outcome(start_ns, end_ns, error))
        return index

    def _set_attribute(self, key: str, value: Any) -> None:
        if self._spans is not None:
            self._spans.set_attribute(key, value)

    def _defer(self) -> None:
        """Leave the run open to `_record` after its `with` block, until `_complete`."""
        self._deferred = True

    def _complete(self, attributes: Mapping[str, Any]) -> None:
        if self._spans is not None and not self._spans.finished:
            for key, value in attributes.items():
                self._spans.set_attribute(key, value)
            self._spans.finish()

    def _begin_observed(self, job: Job, /) -> None:
        self._open(job, scoped=False)

    def _end_observed(self, job: Job, /) -> None:
        if self._recorder is not None:
            self._close(self._recorder.find(job), None)

    def _open(self, job: Job, scoped: bool) -> int:
        if self._recorder is None:
            return -1
        clock = None
        if isinstance(job, Job) and self._recorder.has_room():
            self._subject.notify("on_job_begin", self, job)
            if backend := self._backends.get(job.backend):
                clock = DeviceClock(backend)
        index = self._recorder.open(job, scoped)
        if clock is not None and index >= 0:
            self._device_clocks[index] = clock
        return index

    def _close(self, index: int, error: BaseException | None) -> None:
        if self._recorder is None or self._spans is None or index < 0:
            return
        if error is not None:
            # The exception skipped the `end` of whatever was begun inside this job.
            for inner in reversed(self._recorder.stacked_within(index)):
                self._close_one(self._recorder, self._spans, inner, error)
        self._close_one(self._recorder, self._spans, index, error)

    def _close_one(
        self, recorder: core.Recorder, spans: SpanObserver, index: int, error: BaseException | None
    ) -> bool:
        clock = self._device_clocks.pop(index, None)
        kind, device_ns = clock.stop(failed=error is not None) if clock else (None, None)
        if not recorder.close(index):
            return False
        if kind is not None:
            spans.jobs.set_time_kind(index, kind, device_ns)
        if error is not None:
            spans.jobs.fail(index, error)
        if self._subject.observers:
            job, start_ns, end_ns, _ = recorder.entry(index)
            end_ns = end_ns if device_ns is None else start_ns + device_ns
            self._subject.notify("on_job_end", self, job, Outcome(start_ns, end_ns, error))
        return True

    def _close_open_jobs(self, error: BaseException | None) -> None:
        if self._recorder is None or self._spans is None:
            return
        for index in reversed(self._recorder.open_entries()):
            if self._close_one(self._recorder, self._spans, index, error) and error is None:
                self._spans.jobs.annotations_of(index).attributes[names.UNFINISHED] = True
                name = self._recorder.entry(index)[0].name
                warn("job %r was still open when its run of %r ended", name, self.model)
