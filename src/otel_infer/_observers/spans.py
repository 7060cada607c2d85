"""The observer that maps a run to a span, and each of its jobs to a child span.

A model leaves the processor's caches cold, so each line here costs many times its usual. A run
without jobs should reach as few as it can.
"""

import time
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Final

from opentelemetry import context as context_api
from opentelemetry import trace

from otel_infer import _attributes as names
from otel_infer import _ids
from otel_infer._log import warn
from otel_infer._memory import resident_bytes
from otel_infer._observers import failures
from otel_infer._observers.jobs import RunJobs
from otel_infer._observers.own_spans import RunSpan
from otel_infer._observers.route import Route, RunRequest
from otel_infer._recording import core
from otel_infer._records import Annotations, Record, annotations_of_span
from otel_infer._threads import current_thread

if TYPE_CHECKING:
    from otel_infer._run import Run

current: Final[ContextVar["SpanObserver | None"]] = ContextVar("otel_infer.run", default=None)


class SpanObserver:
    """Follows one run. The run is a live span; its jobs are entries in `jobs.recorder`."""

    span: trace.Span

    def __init__(self, route: Route, request: RunRequest) -> None:
        self.route = route
        self.finished = False
        self.run: Run | None = None  # until it stops
        # Set with `jobs`. The C core reads it when an event ends.
        self.recorder: core.Recorder | None = None
        self._process = _ids.process_mark
        self._request = request
        # Kept even for a span that the sampler drops, since the files show that run too.
        self._annotations = request.described
        if request.memory:
            self.annotations.attributes[names.MEMORY_BEFORE] = resident_bytes()
        self._context = context = context_api.get_current()
        self.thread = current_thread()

        # Reading the wall clock first keeps the run inside a parent timed by that clock.
        wall_ns = time.time_ns()
        self.start_ns = self.end_ns = time.monotonic_ns()
        outer = current.get()
        self.wall_offset_ns: int = (
            wall_ns - self.start_ns if outer is None or outer.finished else outer.wall_offset_ns
        )

        parent = trace.get_current_span(context).get_span_context() if context else None
        self._parent = parent if parent is not None and parent.is_valid else None
        if route.tracer is None:
            self.span_context, self._sampled = route.new_span_context(
                self._name, context, self._parent
            )
            self.span = RunSpan(self, self.span_context)
        else:
            self._start_providers_span(route.tracer)
        wanted = route.wants_jobs(request, self._sampled)
        self.detailed, self.tentative = wanted is True, wanted is None
        self._context_token = context_api.attach(trace.set_span_in_context(self.span, context))
        self._current_token = current.set(self)

    def _start_providers_span(self, tracer: trace.Tracer) -> None:
        parent = self._parent or trace.INVALID_SPAN_CONTEXT
        try:
            self.span = tracer.start_span(
                self._name,
                self._context,
                attributes=dict(self._annotations.attributes),
                start_time=self.start_ns + self.wall_offset_ns,
            )
        except Exception:
            warn("the tracer provider could not start a run's span", traceback=True)
            self.span = trace.NonRecordingSpan(parent)
        self.span_context = self.span.get_span_context()
        if self.span_context.span_id in (0, parent.span_id):
            # A no-op provider makes no ids, and the Chrome trace still needs them.
            trace_id = parent.trace_id or _ids.new_trace_id()
            self.span_context = trace.SpanContext(trace_id, _ids.new_span_id(), is_remote=False)
        self._sampled = self.span_context.trace_flags.sampled

    @property
    def _name(self) -> str:
        return ("load " if self._request.is_load else "infer ") + self._request.model

    @property
    def annotations(self) -> Annotations:
        """For changing. Shared ones are copied first, perhaps by two threads at once."""
        if self._annotations.shared:
            own = Annotations(dict(self._request.described.attributes))
            self._annotations = self.__dict__.setdefault("_copied", own)
        return self._annotations

    @property
    def jobs(self) -> RunJobs:
        """Made when first needed, perhaps by two threads at once."""
        jobs: RunJobs | None = self.__dict__.get("_jobs")
        if jobs is None:
            draws = self.route.draws_events and (self.detailed or self.tentative)
            jobs = self.__dict__.setdefault("_jobs", RunJobs(self.route, self.start_ns, draws))
            self.recorder = jobs.recorder
        return jobs

    def set_attribute(self, key: str, value: Any) -> None:
        """Set an attribute of ours, which needs no cleaning."""
        self.annotations.attributes[key] = value
        if self.route.tracer is not None:
            self.span.set_attribute(key, value)

    def stop(self, error: BaseException | None) -> None:
        """Stop the run's clock, and settle whether it is detailed."""
        self.end_ns, self.run = time.monotonic_ns(), None
        if self._request.memory:
            self.set_attribute(names.MEMORY_AFTER, resident_bytes())
        kind = None if error is None else self._fail(error)
        duration_ns = self.end_ns - self.start_ns
        if self.route.run_ended(self._request, duration_ns, kind, self.detailed, self.tentative):
            self.detailed = True

    def _fail(self, error: BaseException) -> str:
        kind, with_message = failures.error_type(error), self.route.error_messages
        self.annotations.status = failures.error_status(error, with_message)
        self.span.set_status(self.annotations.status)
        self.set_attribute(names.ERROR_TYPE, kind)
        if self.span.is_recording():
            described = failures.exception_attributes(error, with_message)
            self.span.add_event("exception", described, self.end_ns + self.wall_offset_ns)
        return kind

    def leave_context(self) -> None:
        try:
            current.reset(self._current_token)
        except ValueError:
            return  # A generator was closed from another context, which never held the run.
        context_api.detach(self._context_token)

    def finish(self) -> None:
        """End the span and hand on the record.

        This is apart from `stop` because an ended span ignores attributes, and some runtimes
        tell of their jobs only after the run.
        """
        self.finished = True
        if self._process is not _ids.process_mark:
            return  # Forked in mid-run: the span is the parent's to export.
        route, span = self.route, self.span
        try:
            jobs = self.jobs.finish(self) if self.recorder or self.detailed else {}
        finally:
            if route.tracer is not None:
                span.end(self.end_ns + self.wall_offset_ns)
            else:
                self.span = trace.INVALID_SPAN  # Ours refers back to us.
        if route.wants_record(self.detailed, self._sampled):
            route.submit(self.record(**jobs), self._sampled)

    def record(self, **jobs: Any) -> Record:
        route, run = self.route, self._annotations
        if route.tracer is not None:
            run = annotations_of_span(self.span) or run
        return Record(
            run.name or self._name,
            self._request.model,
            self.span_context,
            self._parent,
            route.resource,
            self.thread,
            self.start_ns,
            self.end_ns,
            self.wall_offset_ns,
            run,
            self._request.is_load,
            self.detailed,
            route.tracer is None,
            self._context,
            **jobs,
        )
