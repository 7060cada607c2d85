"""One execution of a model: its span, its clock and its jobs.

A model leaves the processor's caches cold, so each line here costs many times its usual. A run
without jobs should reach as few as it can.

A signal handler can raise between any two calls. So each step that ends a run can be repeated, and
goes on from where it was cut short.
"""

import operator
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import Token
from numbers import Real
from types import TracebackType
from typing import Any, Self, cast

from opentelemetry import context as context_api
from opentelemetry import trace

from otel_infer._core import core
from otel_infer._delivery.channel import Channel
from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._model.jobs import Job
from otel_infer._model.records import Annotations, Record, annotations_of_span
from otel_infer._model.request import RunRequest
from otel_infer._model.shapes import NamedShapes, input_shapes
from otel_infer._run import failures
from otel_infer._run.backends import Backend
from otel_infer._run.current import current
from otel_infer._run.events.event import FORWARD, LOAD
from otel_infer._run.job_scope import JobScope
from otel_infer._run.outcome import Outcome
from otel_infer._run.own_spans import RunSpan
from otel_infer._run.presence import Presence, restore
from otel_infer._run.recording import Recording, TimedJobs
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import warn
from otel_infer._util.memory import resident_bytes
from otel_infer._util.threads import current_thread
from otel_infer._verdict.causes import Verdict
from otel_infer._verdict.judge import KEEPS_JOB_BASELINES, Watch

_UNTRACED = "a run of %r could not be traced"


def _ignore(job: Job, /) -> None:
    pass


class Run:
    """A context manager, made by `Telemetry.run`. No tracing fault is raised from its methods.

    `begin(job)` and `end(job)` time a job in a hot loop. The job is a child of the innermost one
    open on its thread, but does not become the current span, as it does under `job()`.

    The `with` block is four steps, which an adapter may take itself: `prepare`, `start`, `stop`
    and `finish`. That keeps its own work out of the run's time, and lets it add jobs afterwards.
    """

    __slots__ = [
        "__dict__",
        "__weakref__",
        "_annotations",
        "_backends",
        "_context",
        "_entered",
        "_find_route",
        "_finished",
        "_gauge",
        "_judged",
        "_name",
        "_observers",
        "_parent",
        "_presence",
        "_process",
        "_reached",
        "_recorder",
        "_route",
        "_running",
        "_sampled",
        "_slowed",
        "_span",
        "_span_context",
        "_span_ended",
        "_token",
        "_verdict",
        "_watch",
        "begin",
        "detailed",
        "end",
        "end_ns",
        "model",
        "request",
        "shapes",
        "start_ns",
        "takes_jobs",
        "tentative",
        "thread",
        "wall_offset_ns",
    ]

    def __init__(
        self,
        request: RunRequest,
        find_route: Callable[[], Route],
        observers: Sequence[object],
        backends: Mapping[str, Backend],
    ) -> None:
        self.model = request.model
        self.request = request
        self.begin: Callable[[Job], None] = _ignore
        self.end: Callable[[Job], None] = _ignore
        self.detailed = False  # whether its jobs become spans; it turns true if the run is kept
        self.tentative = False  # whether its jobs are recorded in case it is slow, or fails
        self.takes_jobs = False  # whether anyone may want its jobs
        self.shapes: NamedShapes | None = None  # of its inputs. Set it before the run stops.
        self.start_ns = self.end_ns = self.wall_offset_ns = self._entered = 0
        self._gauge: core.Gauge | None = None
        self._watch: Watch | None = None
        self._verdict: Verdict | None = None
        self._span: trace.Span = trace.INVALID_SPAN
        self._recorder: core.Recorder | None = None  # The C core reads it when an event ends.
        self._presence: Presence | None = None
        self._token: Token[Any] | None = None
        self._running = self._judged = self._slowed = self._span_ended = False
        self._finished = True  # also before it is prepared, and if it cannot be
        self._reached: dict[Channel, bool] | None = None  # from `prepare` until it is handed on
        self._find_route = find_route
        self._observers = observers
        self._backends = backends
        # Kept even for a span that the sampler drops, since the files show that run too.
        self._annotations = request.described

    @property
    def span(self) -> trace.Span:
        """The run's own span, an ordinary one."""
        if self._finished and self.start_ns and self._route.tracer is None:
            return trace.NonRecordingSpan(self._span_context)
        return self._span

    def __enter__(self) -> Self:
        self._entered += 1
        if self.start_ns:
            warn("a run of %r was entered twice: call telemetry.run() for each run", self.model)
            return self
        try:
            self.prepare()
            if self.takes_jobs and self._recorder is None:
                recorder = self._record_jobs().recorder
                self.begin, self.end = recorder.begin, recorder.end
            self.start()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    @core.insisting
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._entered > 1:
            self._entered -= 1
        else:
            self.stop(error)
            self.finish()

    def job(self, job: Job) -> JobScope:
        """A context manager that times a job and makes it the current span, which it returns."""
        return JobScope(self, job)

    def fail(self, job: Job, error: BaseException) -> None:
        """End a job that `begin` started, as failed, in a run that goes on."""
        if self.takes_jobs:
            recording = self._record_jobs()
            recording.close(recording.recorder.find(job), error)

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
        if not self.takes_jobs:
            return None
        try:
            start_ns, end_ns = int(start_ns), int(end_ns)
            parent = None if parent is None else operator.index(parent)
        except (TypeError, ValueError, OverflowError):
            pass_on_interruption()
            self._route.misuse.report("times", job)
            return None
        recording = self._record_jobs()
        index = recording.recorder.add(job, start_ns, end_ns, parent)
        if index < 0:
            return None
        recording.ended(index, error)
        return index

    def note_compilation(self, duration_ns: int) -> None:
        """Say that the run spent so long compiling, so that its verdict can name that."""
        if self._watch is not None and isinstance(duration_ns, Real) and 0 < duration_ns < 2**62:
            self._watch.compile_ns += int(duration_ns)

    # The rest is for adapters.

    def prepare(self) -> None:
        """Make the run's span current, and settle whether its jobs are recorded."""
        try:
            self._route = route = self._find_route()
            self._process, self.thread = ids.process_mark, current_thread()
            if self.request.memory:
                self._own_annotations().attributes[names.MEMORY_BEFORE] = resident_bytes()
            self._open_span(route)
            self._running, self._finished, self._reached = True, False, {}
            wanted = route.wants_jobs(self.request, self._sampled)
            self.detailed, self.tentative = wanted is True, wanted is None
            self.takes_jobs = wanted is not False or bool(self._observers)
            if route.judge is not None and not self.request.is_load:
                self._watch = Watch(route.judge, self.request, self.start_ns)
                self.takes_jobs |= self.request.jobs_are_cheap and KEEPS_JOB_BASELINES
            if self._observers or (wanted and self._backends):
                recording = self._record_jobs()
                self.begin, self.end = recording.begin, recording.end
            self._presence = Presence(self._span, self._context)
            self._presence.enter()
            self._token = current.set(self)
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)

    def _open_span(self, route: Route) -> None:
        self._context = context = context_api.get_current()
        parent = trace.get_current_span(context).get_span_context() if context else None
        self._parent = parent = parent if parent is not None and parent.is_valid else None
        self._name = ("load " if self.request.is_load else "infer ") + self.model
        # Reading the wall clock first keeps the run inside a parent timed by that clock.
        wall_ns, now_ns, outer = time.time_ns(), time.monotonic_ns(), current.get()
        self.wall_offset_ns = (
            wall_ns - now_ns if outer is None or outer._finished else outer.wall_offset_ns
        )
        if route.new_span_context is not None:
            own = route.new_span_context(self._name, context, parent)
            self._span = RunSpan(self)
        else:
            own = self._start_providers_span(now_ns + self.wall_offset_ns)
        self._span_context = own
        self._sampled: bool = own.trace_flags.sampled
        self.start_ns = self.end_ns = now_ns

    def _start_providers_span(self, start_unix_ns: int) -> trace.SpanContext:
        parent = self._parent or trace.INVALID_SPAN_CONTEXT
        try:
            self._span = cast(trace.Tracer, self._route.tracer).start_span(
                self._name,
                self._context,
                attributes=dict(self._annotations.attributes),
                start_time=start_unix_ns,
            )
        except Exception:
            warn("the tracer provider could not start a run's span", traceback=True)
            self._span = trace.NonRecordingSpan(parent)
        own = self._span.get_span_context()
        if own.span_id in (0, parent.span_id):
            # A no-op provider makes no ids, and the Chrome trace still needs them.
            trace_id = parent.trace_id or ids.new_trace_id()
            return trace.SpanContext(trace_id, ids.new_span_id(), is_remote=False)
        return own

    def start(self) -> None:
        """Start the clock, so that making the span is no part of the run's time."""
        if not self._running:
            return
        # The API cannot move a span's start. Any but the SDK's keeps the one that it was given.
        state, given = getattr(self._span, "__dict__", {}), self.start_ns + self.wall_offset_ns
        self._gauge = core.Gauge()
        self.start_ns = self.end_ns = self._gauge.start_ns
        if state.get("_start_time") == given:
            state["_start_time"] = self.start_ns + self.wall_offset_ns
        if self._observers:
            self._notify("on_run_begin")

    def stop(self, error: BaseException | None) -> None:
        """Stop the clock, settle whether the run is detailed, and leave its context."""
        if not self._running:
            return
        try:
            error = None if error is None else failures.as_failure(error)
            if not self._judged:
                if self._recorder is not None:
                    self._record_jobs().close_all(error, self.model)
                gauge = self._gauge or core.Gauge()  # A signal may have kept it from starting.
                cpu_ns = gauge.stop()
                self.end_ns, self._judged = gauge.end_ns, True
                self._judge(gauge, cpu_ns, error)
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)
        token, self._token = self._token, None  # It holds all the caller's context variables.
        restore(token)
        if self._presence is not None:
            self._presence.leave()
        self._presence, self._running = None, False

    def _judge(self, gauge: core.Gauge, cpu_ns: int | None, error: BaseException | None) -> None:
        request, duration_ns = self.request, self.end_ns - self.start_ns
        if request.memory:
            self.set_attribute(names.MEMORY_AFTER, resident_bytes())
        kind = None if error is None else self._mark_failed(error)
        # Only a model that has jobs on an asynchronous backend is slowed by waiting for it.
        detail_slows = request.detail_slows or bool(
            self._backends and self._recorder and self._record_jobs().has_jobs_on(self._backends)
        )
        slowed = self._slowed or (self.detailed and detail_slows)
        cause = self._give_verdict(gauge, cpu_ns, slowed, failed=error is not None)
        if self._route.run_ended(
            request, duration_ns, kind, cause, self.tentative, slowed, detail_slows
        ):
            self.detailed = True
        self.takes_jobs = self.takes_jobs and (self.detailed or self._recorder is not None)
        if request.is_load and error is None and self._route.judge is not None:
            self._route.judge.baseline(self.model).is_cold = True
        reserved = LOAD if request.is_load else FORWARD
        if reserved._listeners and error is None:
            reserved._notify(duration_ns, None)
        if self._observers:
            self._notify("on_run_end", Outcome(self.start_ns, self.end_ns, error))

    def _give_verdict(
        self, gauge: core.Gauge, cpu_ns: int | None, slowed: bool, failed: bool
    ) -> str | None:
        """Returns the cause, if the run was slow."""
        watch, self._watch = self._watch, None  # It holds the runtime's buffer.
        if watch is None or gauge is not self._gauge:
            return None
        found: dict[str, Any] = {} if cpu_ns is None else {names.CPU_NS: cpu_ns}
        try:
            if shapes := self.shapes and input_shapes(self.shapes):
                found[names.INPUT_SHAPES] = shapes.text
            self._verdict = watch.verdict(gauge, shapes or None, self._recorder, slowed, failed)
        except Exception:
            warn("a run of %r could not be judged", self.model, traceback=True)
        if self._verdict is not None:
            found |= self._verdict.of_run
        self._set_attributes(found)
        return found.get(names.SLOW_CAUSE)

    def _mark_failed(self, error: BaseException) -> str:
        kind, with_message = failures.error_type(error), self._route.error_messages
        status = self._own_annotations().status = failures.error_status(error, with_message)
        self._span.set_status(status)
        self.set_attribute(names.ERROR_TYPE, kind)
        if self._span.is_recording():
            described = failures.exception_attributes(error, with_message)
            self._span.add_event("exception", described, self.end_ns + self.wall_offset_ns)
        return kind

    def finish(self) -> None:
        """End the span and hand on the record. Any thread may do this, once the run has stopped."""
        reached, self._finished = self._reached, True
        # After a fork in mid-run, the span is the parent's to export.
        if reached is None or self._process is not ids.process_mark:
            return
        route = self._route
        jobs: dict[str, Any] = {}
        try:
            if self.detailed or self._recorder is not None:
                recording = self._record_jobs()
                attributes, jobs = recording.finish(self.start_ns, self.end_ns, self.detailed)
                self._set_attributes(attributes)
                if jobs:
                    self._settle_detail(jobs)
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)
        try:
            if route.tracer is None:
                self._span = trace.INVALID_SPAN  # Ours refers back to us.
            elif not self._span_ended:
                self._span.end(self.end_ns + self.wall_offset_ns)
                self._span_ended = True
            if route.wants_record(self.detailed, self._sampled):
                route.submit(self._as_record(jobs), self._sampled, reached)
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)
        self._reached = None

    def _settle_detail(self, jobs: dict[str, Any]) -> None:
        self._route.policy.charge(self.model, len(jobs["jobs"]), kept=self.tentative)
        for index, attributes in self._verdict.of_jobs.items() if self._verdict else ():
            if index < len(jobs["jobs"]):
                jobs["annotations"].setdefault(index, Annotations()).attributes.update(attributes)

    def _as_record(self, jobs: dict[str, Any]) -> Record:
        route, run, context = self._route, self._annotations, None
        if route.tracer is not None:
            run = annotations_of_span(self._span) or run
            # Without the request's span, which a waiting record must not keep alive.
            context = trace.set_span_in_context(trace.INVALID_SPAN, self._context)
        return Record(
            run.name or self._name,
            self.model,
            self._span_context,
            self._parent,
            route.resource,
            self.thread,
            self.start_ns,
            self.end_ns,
            self.wall_offset_ns,
            run,
            self.request.is_load,
            self.detailed,
            route.tracer is None,
            context,
            **jobs,
        )

    def set_attribute(self, key: str, value: Any) -> None:
        """Set an attribute of ours, which needs no cleaning."""
        self._set_attributes({key: value})

    def _set_attributes(self, attributes: dict[str, Any]) -> None:
        if self.start_ns and attributes:
            self._own_annotations().attributes.update(attributes)
            if self._route.tracer is not None and not self._span_ended:
                self._span.set_attributes(attributes)

    def set_job_attribute(self, job: Job, key: str, value: Any) -> None:
        """The same, on a job that `begin` has left open."""
        if self.takes_jobs and (index := self._record_jobs().recorder.find(job)) >= 0:
            self._record_jobs().annotations_of(index).attributes[key] = value

    def mark_profiled(self) -> None:
        """Say that a profiler slows this run, so that nothing takes its times as ordinary."""
        self._slowed = True
        self.set_attribute(names.PROFILED, True)

    def watch_buffer(self, buffer: object, name_of: Callable[[int], str]) -> None:
        """Say which native buffer holds the run's jobs, for its baseline and its verdict."""
        if self._watch is not None:
            self._watch.buffer, self._watch.name_of = buffer, name_of

    def add_jobs(self, timed: TimedJobs, error: BaseException | None) -> None:
        """Add a run's jobs all at once. Those that failed did so with `error`."""
        if self.takes_jobs:
            self._record_jobs().add_all(timed, error)

    def _own_annotations(self) -> Annotations:
        """For changing. Shared ones are copied first, perhaps by two threads at once."""
        if self._annotations.shared:
            own = Annotations(dict(self.request.described.attributes))
            self._annotations = self.__dict__.setdefault("_copied", own)
        return self._annotations

    def _record_jobs(self) -> Recording:
        """Made when first needed, perhaps by two threads at once."""
        recording: Recording | None = self.__dict__.get("_recording")
        if recording is None:
            draws = self._route.draws_events and (self.detailed or self.tentative)
            notify = self._notify if self._observers else None
            # Synchronising would slow any but a detailed run for nothing.
            backends = self._backends if self.detailed else {}
            made = Recording(self._route, self._span_context, draws, backends, notify)
            recording = self.__dict__.setdefault("_recording", made)
            self._recorder = recording.recorder
        return recording

    def _notify(self, hook: str, *arguments: object) -> None:
        for observer in self._observers:
            try:
                getattr(observer, hook)(self, *arguments)
            except Exception:
                culprit = f"{type(observer).__qualname__}.{hook}"
                warn("observer %s raised", culprit, topic=culprit, traceback=True)


def current_run() -> Run | None:
    """The run that the caller is directly within, unless it has stopped."""
    run = cast(Run | None, current.get())
    return run if run is not None and not run._judged else None
