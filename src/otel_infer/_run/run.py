"""One execution of a model: its clock, its jobs and its verdict.

A model leaves the processor's caches cold, so each line here costs many times its usual. A run
without jobs should reach as few as it can.

A signal handler can raise between any two calls. So each step that ends a run can be repeated, and
goes on from where it was cut short.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import Token
from numbers import Real
from types import TracebackType
from typing import Any, Self, cast

from opentelemetry import context as context_api
from opentelemetry import trace

from otel_infer._core import core
from otel_infer._delivery.caps import Grant
from otel_infer._delivery.channel import Channel
from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._model.jobs import Job
from otel_infer._model.records import Annotations
from otel_infer._model.request import RunRequest
from otel_infer._model.shapes import input_shapes
from otel_infer._run import failures
from otel_infer._run.backends import Backend
from otel_infer._run.current import current
from otel_infer._run.events.event import FORWARD, LOAD
from otel_infer._run.job_scope import JobScope
from otel_infer._run.outcome import Outcome
from otel_infer._run.presence import Presence, restore
from otel_infer._run.recording import Recording, TimedJobs
from otel_infer._run.stage import stage_around
from otel_infer._run.staged import Staged
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import warn
from otel_infer._util.memory import resident_bytes
from otel_infer._verdict.judge import KEEPS_JOB_BASELINES, Watch

_UNTRACED = "a run of %r could not be traced"


def _ignore(job: Job, /) -> None:
    pass


class Run(Staged):
    """A context manager, made by `Telemetry.run`. No tracing fault is raised from its methods.

    `begin(job)` and `end(job)` time a job in a hot loop. The job is a child of the innermost one
    open on its thread, but does not become the current span, as it does under `job()`.

    The `with` block is four steps, which an adapter may take itself: `prepare`, `start`, `stop`
    and `finish`. That keeps its own work out of the run's time, and lets it add jobs afterwards.
    """

    __slots__ = [
        "_backends",
        "_entered",
        "_find_route",
        "_gauge",
        "_judged",
        "_observers",
        "_presence",
        "_reached",
        "_recorder",
        "_running",
        "_slowed",
        "_token",
        "_watch",
        "begin",
        "end",
        "request",
        "takes_jobs",
        "tentative",
    ]
    # For an adapter to set. Both are called as a run finishes: the first if anyone wants its jobs,
    # and the second with those that become spans, which may be none.
    late_jobs: Callable[[], TimedJobs] | None = None
    describe_jobs: Callable[[Sequence[Job]], Sequence[Job]] | None = None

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
        self.detailed = False  # It turns true if the run is kept.
        self.tentative = False  # whether its jobs are recorded in case it is slow, or fails
        self.takes_jobs = False  # whether anyone may want its jobs
        self.shapes, self.target, self._verdict = None, 0, None
        self.start_ns = self.end_ns = self.wall_offset_ns = self._entered = 0
        self._gauge: core.Gauge | None = None
        self._watch: Watch | None = None
        self._span, self._held = trace.INVALID_SPAN, None
        self._recorder: core.Recorder | None = None  # The C core reads it when an event ends.
        self._presence: Presence | None = None
        self._token: Token[Any] | None = None
        self._running = self._judged = self._slowed = self._span_ended = False
        self._finished = True
        self._reached: dict[Channel, bool] | None = None  # from `prepare` until it is handed on
        self._find_route = find_route
        self._observers = observers
        self._backends = backends
        self._annotations = request.described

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
            route, stage = self._find_route(), stage_around()
            name = ("load " if self.request.is_load else "infer ") + self.model
            if self.request.memory:
                self._own_annotations().attributes[names.MEMORY_BEFORE] = resident_bytes()
            now_ns = self._place(route, name, context_api.get_current(), stage or current.get())
            if stage is None or self.request.is_load:
                self._start_span(now_ns)
            else:
                self._start_within(stage, now_ns)
            self._running, self._finished, self._reached = True, False, {}
            for link in self._within[1].links if self._within else ():
                self._span.add_link(link)
            wanted = route.wants_jobs(self.request, self._sampled or self._is_withheld)
            self.detailed, self.tentative = wanted is True, wanted is None
            self.takes_jobs = wanted is not False or bool(self._observers)
            if route.judge is not None and not self.request.is_load:
                self._watch = watch = Watch(route.judge, self.request, self.shapes, self.start_ns)
                if self._within and self._within[1].step:
                    watch.brief_ns = 0  # It has the baseline of its kind of step.
                self.takes_jobs |= self.request.jobs_are_cheap and KEEPS_JOB_BASELINES
            if self._observers or (wanted and self._backends):
                recording = self._record_jobs()
                self.begin, self.end = recording.begin, recording.end
            self._presence = Presence(self._span, self._context)
            self._presence.enter()
            self._token = current.set(self)
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)

    def start(self) -> None:
        """Start the clock, so that making the span is no part of the run's time."""
        if not self._running:
            return
        # The API cannot move a span's start. Any but the SDK's keeps the one that it was given.
        state, given = getattr(self._span, "__dict__", {}), self.start_ns + self.wall_offset_ns
        self._gauge = core.Gauge(self._watch.brief_ns if self._watch else 0)
        self.start_ns = self.end_ns = self._gauge.start_ns
        if state.get("_start_time") == given:
            state["_start_time"] = self.start_ns + self.wall_offset_ns
        if self._observers:
            self._notify("on_run_begin")

    def ended_elsewhere(self, at_ns: int) -> None:
        """Call it before `stop` if other threads did the work, with its end if that is known."""
        if self._gauge is not None:
            self._gauge.stop_elsewhere(at_ns)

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
        # Only a model that has jobs on an asynchronous backend is slowed by waiting for it.
        detail_slows = request.detail_slows or bool(
            self._backends and self._recorder and self._record_jobs().has_jobs_on(self._backends)
        )
        slowed = self._slowed or (self.detailed and detail_slows)
        step = self._within[1].step if self._within else None
        watch, self._watch = self._watch, None  # It holds the runtime's buffer.
        cause = None
        if watch is not None and gauge is self._gauge:
            found: dict[str, Any] = {} if cpu_ns is None else {names.CPU_NS: cpu_ns}
            if slowed or error is not None or not watch.passes_briefly(self.start_ns, self.end_ns):
                cause = self._give_verdict(watch, gauge, found, step, slowed, error is not None)
            elif watch.shapes is not None:
                found[names.INPUT_SHAPES] = watch.shapes.text
            self._set_attributes(found)
        if self._within and (cause or error is not None):
            self._make_notable(self._within[0], failed=error is not None)
        kind = None if error is None else self._mark_failed(error)
        if self._route.run_ended(
            request, step, duration_ns, kind, cause, self.tentative, slowed, detail_slows
        ):
            self.detailed = True
        if self._within:
            self._tell(*self._within, failed=error is not None)
        self.takes_jobs = self.takes_jobs and (self.detailed or self._recorder is not None)
        if request.is_load and error is None and self._route.judge is not None:
            self._route.judge.baseline(self.model).is_cold = True
        reserved = LOAD if request.is_load else FORWARD
        if reserved._listeners and error is None:
            reserved._notify(duration_ns, None)
        if self._observers:
            self._notify("on_run_end", Outcome(self.start_ns, self.end_ns, error))

    def _give_verdict(
        self,
        watch: Watch,
        gauge: core.Gauge,
        found: dict[str, Any],
        step: str | None,
        slowed: bool,
        failed: bool,
    ) -> str | None:
        """Adds to the attributes that were `found`. Returns the cause, if the run was slow."""
        try:
            if shapes := self.shapes and input_shapes(self.shapes):
                found[names.INPUT_SHAPES] = shapes.text
            if self._within and (unseen := self._within[1].unseen_shapes):
                shapes = input_shapes((*(self.shapes or ()), *unseen))
            self._verdict = watch.verdict(
                gauge, shapes or None, self._recorder, step, slowed, failed
            )
        except Exception:
            warn("a run of %r could not be judged", self.model, traceback=True)
        if self._verdict is not None:
            found |= self._verdict.of_run
        return found.get(names.SLOW_CAUSE)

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
                late_jobs = self.__dict__.pop("late_jobs", None)
                if late_jobs is not None and (self.detailed or self._observers):
                    recording.add_all(late_jobs())
                attributes, jobs = recording.finish(self.start_ns, self.end_ns, self.detailed)
                self._set_attributes(attributes)
                if describe_jobs := self.__dict__.pop("describe_jobs", None):
                    described = describe_jobs(jobs.get("jobs", ()))
                    jobs |= {"jobs": described} if jobs else {}
                if jobs:
                    self._settle_detail(jobs)
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)
        try:
            self._end_span()
            if route.wants_record(self.detailed, self._sampled):
                record = self._as_record(self.model, self.request.is_load, jobs)
                route.submit(record, self._sampled, reached)
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)
        self._reached = None

    def _settle_detail(self, jobs: dict[str, Any]) -> None:
        if self._route.rename_jobs is not None:
            jobs["jobs"] = self._route.rename_jobs(jobs["jobs"])
        self._route.policy.charge(self.model, len(jobs["jobs"]), kept=self.tentative)
        for index, attributes in self._verdict.of_jobs.items() if self._verdict else ():
            if index < len(jobs["jobs"]):
                jobs["annotations"].setdefault(index, Annotations()).attributes.update(attributes)

    def set_job_attribute(self, job: Job, key: str, value: Any) -> None:
        """Set an attribute of ours on a job that `begin` has left open."""
        if self.takes_jobs and (index := self._record_jobs().recorder.find(job)) >= 0:
            self._record_jobs().annotations_of(index).attributes[key] = value

    def mark_profiled(self) -> None:
        """Say that a profiler slows this run, so that nothing takes its times as ordinary."""
        self._slowed = True
        self.set_attribute(names.PROFILED, True)

    def watch_buffer(self, buffer: object, name_of: Callable[[int], str], needs_gil: bool) -> None:
        """Say which native buffer holds the run's jobs, for its baseline and its verdict."""
        if self._watch is not None:
            self._watch.buffer, self._watch.name_of = buffer, name_of
            self._watch.needs_gil = needs_gil

    def add_jobs(self, timed: TimedJobs) -> None:
        """Add a run's jobs all at once."""
        if self.takes_jobs:
            self._record_jobs().add_all(timed)

    def _record_jobs(self) -> Recording:
        """Made when first needed, perhaps by two threads at once."""
        recording: Recording | None = self.__dict__.get("_recording")
        if recording is None:
            draws = self._route.draws_events and (self.detailed or self.tentative)
            notify = self._notify if self._observers else None
            # Synchronising would slow any but a detailed run for nothing.
            backends = self._backends if self.detailed else {}
            grant = self._grant or Grant()
            made = Recording(self._route, self._span_context, grant, draws, backends, notify)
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
