"""The life cycle of one execution of a model: `_start`, `_end`, and later `_deliver`.

The C core starts and ends an ordinary run by itself, and then only `_deliver` is executed, on the
worker. If a signal handler's exception cuts a step short, the core calls `_end` with it.
"""

import operator
from collections.abc import Callable, Hashable
from contextvars import Token
from numbers import Real
from typing import Any, Final, Self

from opentelemetry import context as context_api

from otel_infer._core import core, native
from otel_infer._delivery import caps
from otel_infer._delivery.caps import SpanQuota
from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._model.jobs import Job
from otel_infer._model.records import AlikeRun, Annotations, Outcome
from otel_infer._model.shapes import input_shapes
from otel_infer._run.context import ContextAttachment, current_run, mend, restore
from otel_infer._run.events import FORWARD, LOAD
from otel_infer._run.failures import as_failure
from otel_infer._run.job_scope import JobOwner, JobScope
from otel_infer._run.job_sources import JobSource, TimedJobs
from otel_infer._run.plan import make_plan
from otel_infer._run.recording import Recording, mark_failed, mark_unfinished, nest
from otel_infer._run.stage import Ended, Place, Stage, stage_around
from otel_infer._util.interrupts import ENTERING_IS_EXPOSED, pass_on_interruption
from otel_infer._util.log import warn
from otel_infer._util.otel_compat import move_start
from otel_infer._util.process import resident_bytes
from otel_infer._util.threads import rest_if_due
from otel_infer._verdict.causes import Verdict
from otel_infer._verdict.evidence_builder import RecordedJobs
from otel_infer._verdict.judge import KEEPS_JOB_BASELINES, EndedRun

_UNTRACED: Final = "a run of %r could not be traced"
_SAMPLED: Final = 1  # W3C's flag
_make_current: Final[Callable[[int], int]] = getattr(native, "make_current", int)


class Run(core.Run, JobOwner):
    """A context manager, made by `Telemetry.run`. No tracing fault is raised from its methods.

    `begin(job)` and `end(job)` time a job in a hot loop. The job is a child of the innermost one
    open on its thread, but does not become the current span, as it does under `job()`.
    """

    _route: Route
    _source: JobSource | None
    # The core holds what every run has. These are set only for those that need them.
    _within: tuple[Stage, Place] | None = None
    _attachment: ContextAttachment | None = None
    _token: Token[Any] | None = None
    _outer_run: "Run | None" = None
    _recording: Recording | None = None
    _quota: SpanQuota | None = None
    _verdict: Verdict | None = None
    _timed: TimedJobs | None = None
    _error_type: str | None = None
    _compile_ns = _first_native_entry = 0
    _is_first = _is_withheld = _is_slowed = _is_judged = _is_counted = False
    _is_end_unknown = False

    if ENTERING_IS_EXPOSED:

        def __enter__(self) -> Self:
            try:
                return super().__enter__()
            except BaseException as error:
                self.__exit__(None, error, None)
                raise

    @property
    def model(self) -> str:
        return self._spec.model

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
        if isinstance(duration_ns, Real) and 0 < duration_ns < 2**62:
            self._compile_ns += int(duration_ns)

    @property
    def buffer(self) -> int:
        """The `otel_infer_buffer` of a native call, or 0 if nobody wants the jobs."""
        return 0 if self._buffer is None else self._buffer.handle()

    def discard_jobs(self, why: str) -> None:
        """Drop what native code has written, if it cannot be trusted. The run's span says why."""
        self._buffer = None
        self.set_attribute(names.JOBS_MISSING, why)

    def set_job_attribute(self, job: Job, key: str, value: Any) -> None:
        """Set an attribute on a job that `begin` has left open."""
        if self.takes_jobs and (index := self._record_jobs().recorder.find(job)) >= 0:
            self._record_jobs().annotations_of(index).attributes[key] = value

    def mark_profiled(self) -> None:
        """Say that a profiler slows this run, so that nothing takes its times as ordinary."""
        self._is_slowed = self._is_notable = True
        self.set_attribute(names.PROFILED, True)

    def mark_end_unknown(self) -> None:
        """Say that the work ended some time ago, so that the run's length is not judged."""
        self._is_end_unknown = self._is_notable = True
        self.set_attribute(names.ESTIMATED_END, True)

    # Starting.

    def _start(self) -> None:
        spec = self._spec
        try:
            route, stage = spec.find_route(), stage_around()
            if spec.memory:
                self.set_attribute(names.MEMORY_BEFORE, resident_bytes())
            self._outer_run = current_run.get()
            now_ns = self._place(route, context_api.get_current(), stage or self._outer_run)
            if stage is None or spec.is_load:
                self._start_span(now_ns)
            else:
                self._start_within(stage, now_ns)
            self._is_open = True
            self._choose_detail(route)
            self._attachment = ContextAttachment(self.span, context_api.get_current())
            self._attachment.enter()
            self._token = current_run.set(self)
            self._open_buffer()
            # The clock starts last, so that making the span is no part of the run's time.
            self._counters = core.RunCounters()
            self.start_ns = self.end_ns = self._counters.start_ns
            offset = self.wall_offset_ns
            move_start(self.span, now_ns + offset, self.start_ns + offset)
            self._notify("on_run_begin")
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)

    def _start_within(self, stage: Stage, now_ns: int) -> None:
        place, parent = stage.admit(self._target), self._parent
        self._within = stage, place
        self._set_attributes(place.attributes)
        share = caps.ROUTINE_SPANS if place.is_routine else 1.0
        if parent is not None and not self._route.take_span(parent, share) and place.is_routine:
            self._is_withheld, self._quota = True, SpanQuota(share=0)
            self._withhold_span(parent, now_ns)
            return
        self._quota = SpanQuota(share=caps.ROUTINE_JOBS if place.is_routine else caps.NOTABLE_JOBS)
        self._start_span(now_ns)
        self._is_open = True
        for link in place.links:
            self.span.add_link(link)

    def _choose_detail(self, route: Route) -> None:
        spec = self._spec
        wanted = route.wants_jobs(spec, self._may_be_exported)
        self.detailed, self._tentative = wanted is True, wanted is None
        self.takes_jobs = wanted is not False or bool(self._observers)
        if route.judge is not None and not spec.is_load:
            # Claimed now, since a run that begins later may end before the cold one does.
            baseline = route.judge.baseline(spec.model)
            self._is_first, baseline.is_cold = baseline.is_cold, False
            self._reading = route.judge.sampler.reading
            self.takes_jobs |= spec.jobs_are_cheap and KEEPS_JOB_BASELINES
            if spec.plan is None or not core.guards_hold(spec.plan.guards):
                spec.plan = make_plan(spec, route)
        if self._observers or (wanted and route.backends):
            recording = self._record_jobs()
            vars(self).update(begin=recording.begin, end=recording.end)
        elif self.takes_jobs and self._source is None and native is None:
            recorder = self._record_jobs().recorder
            vars(self).update(begin=recorder.begin, end=recorder.end)

    def _open_buffer(self) -> None:
        if (source := self._source) is None:
            return
        if self.takes_jobs and source.has_buffer:
            try:
                self._buffer = native.Buffer()
            except MemoryError as error:
                warn("the jobs of a run of %r cannot be recorded: %s", self.model, error)
                self.discard_jobs("too many runs were being recorded at once")
        if self._blocks:
            # Any other buffer's ids would be mistaken for registered ones, and the other way round.
            self._outer_buffer = _make_current(self.buffer if source.registered else 0)

    def _warn_of_reentry(self) -> None:
        warn("a run of %r was entered twice: call telemetry.run() for each run", self.model)

    # Ending.

    def _end(self, error: BaseException | None) -> None:
        """Each step can be repeated, and goes on from where it was cut short."""
        if not self.start_ns or not (self._is_open or self._is_judged or self._span):
            return  # It never began, or the C core has ended it.
        error = as_failure(error)
        try:
            if self._is_open:
                self._stop_clock(error)
                self._judge(error)
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)
        self._leave_context()
        # After a fork in mid-run, the span is the parent's to export.
        if self._process is not ids.process_mark:
            self._is_open = False
            return
        try:
            if self._is_open and self._timed is None:
                self._collect_jobs(error)
            # Otherwise it can wait for the worker.
            if self._is_open and (self._route.tracer is not None or any(self._count_jobs())):
                self._sum_up()
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)
        try:
            self._end_span()
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)
        self._is_open, self._outside, self.describe_jobs = False, None, None
        route = self._route
        is_wanted = route.needs_every_run or route.wants_record(self.detailed, self._sampled)
        if route.worker is not None and is_wanted:
            route.worker.put(self, self._count_jobs()[0])

    def _stop_clock(self, error: BaseException | None) -> None:
        if self._outer_buffer is not None:
            _make_current(self._outer_buffer)
        # The jobs first, so that one that is left open ends within the run.
        if self._buffer is not None:
            self._buffer.close()
        if self._recording is not None:
            self._recording.close_all(error, self.model)
        counters = self._counters or core.RunCounters()  # A signal may have come before them.
        counters.stop()
        self.end_ns = counters.end_ns
        if self._spec.memory:
            self.set_attribute(names.MEMORY_AFTER, resident_bytes())

    def _judge(self, error: BaseException | None) -> None:
        """Give the run its verdict, settle whether it is detailed, and tell those who listen."""
        spec, route, duration_ns = self._spec, self._route, self.end_ns - self.start_ns
        if not self._is_judged:
            self._is_judged = True
            # Only a model that has jobs on an asynchronous backend is slowed by waiting for it.
            detail_slows = spec.detail_slows or bool(
                route.backends and self._recording and self._recording.has_jobs_on(route.backends)
            )
            self._is_slowed |= self.detailed and detail_slows
            self._find_verdict(failed=error is not None)
            if self._within and (self._verdict or error is not None):
                self._make_room(self._within[0], failed=error is not None)
            if not spec.is_load and (error is not None or not self._is_end_unknown):
                self._keep_if_wanted(duration_ns, error is not None, detail_slows)
            if self._within:
                self._tell_stage(*self._within, failed=error is not None)
            if error is not None:
                self._fail(error)
            elif (reserved := LOAD if spec.is_load else FORWARD)._listeners:
                reserved._notify(duration_ns, None)
            if spec.is_load and error is None and route.judge is not None:
                route.judge.baseline(spec.model).is_cold = True
            self._notify("on_run_end", Outcome(self.start_ns, self.end_ns, error))
        elif error is not None and self._error_type is None:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._mark_failed(error)
        self._error_type = self._own_annotations().attributes[names.ERROR_TYPE]

    def _find_verdict(self, failed: bool) -> None:
        judge, spec, place = self._route.judge, self._spec, self._within and self._within[1]
        if judge is None or spec.is_load or self._counters is None or self._is_end_unknown:
            return
        shapes = (*(self._shapes or ()), *place.unseen_shapes) if place else self._shapes
        run = EndedRun(
            spec.model,
            place.step if place else None,
            self._counters,
            input_shapes(shapes) if shapes else None,
            self._recorded_jobs() if KEEPS_JOB_BASELINES else None,
            self._reading,
            self._is_first,
            failed,
            self._is_slowed,
            self._compile_ns,
            spec.compile_ns,
        )
        try:
            self._verdict = judge.verdict(run)
        except Exception:
            warn("a run of %r could not be judged", self.model, traceback=True)
        if self._verdict is not None:
            self._set_attributes(self._measured() | self._verdict.of_run)

    def _recorded_jobs(self) -> RecordedJobs | None:
        if (source := self._source) is not None and self._buffer is not None:
            return RecordedJobs(self._buffer, lambda _, id: source.name_of(id), source.needs_gil)
        if (recorder := self._recorder) is not None:
            return RecordedJobs(recorder, lambda entry, _: recorder.entry(entry)[0].name, True)
        return None

    def _keep_if_wanted(self, duration_ns: int, failed: bool, detail_slows: bool) -> None:
        policy, verdict = self._route.policy, self._verdict
        if not policy.looks_back or (self._is_slowed and not self._tentative):
            return
        # A run that our own export slowed must not cause more export.
        is_our_doing = verdict is not None and verdict.is_our_doing and not failed
        if policy.wants(self.model, duration_ns, failed, verdict is not None) and not is_our_doing:
            if detail_slows:
                policy.arm(self.model)
            elif self._tentative and policy.keep(self.model, self._may_be_exported):
                self.detailed = True
        if not (failed or self._is_slowed):
            policy.learn(self.model, duration_ns)

    def _make_room(self, stage: Stage, failed: bool) -> None:
        """Give a slow or failed run in a stage the room that the routine ones have left."""
        found = self._verdict.of_run if self._verdict else {}
        is_worst = failed or stage.stands_out(found.get(names.SLOW_EXCESS_NS, 0))
        spans, jobs = (1.0, caps.NOTABLE_JOBS) if is_worst else (caps.SLOW_SPANS, caps.SLOW_JOBS)
        if self._is_withheld and self._parent and self._route.take_span(self._parent, spans):
            end_ns, self._is_withheld = self.end_ns, False
            self._start_span(self.start_ns)
            self.end_ns = end_ns
        if self._quota is not None and not self._is_withheld:
            self._quota.share = max(self._quota.share, jobs)

    def _tell_stage(self, stage: Stage, place: Place, failed: bool) -> None:
        found = self._verdict.of_run if self._verdict else {}
        verdict = {key: value for key, value in found.items() if key.startswith(names.SLOW_PREFIX)}
        context = None if self._is_withheld else self._span_context
        times, place.shapes = (self.start_ns, self.end_ns), self._shapes
        stage.hear(Ended(self.model, place, context, *times, self.detailed, failed, verdict))

    def _leave_context(self) -> None:
        token, self._token = self._token, None  # It holds all the caller's context variables.
        restore(token)
        if current_run.get() is self:  # A signal's exception has lost the token.
            current_run.set(self._outer_run)
        if self._attachment is not None:
            self._attachment.leave()
        self._attachment = self._inside = self._outer_buffer = self._outer_run = None

    def _mend_context(self) -> None:
        if self._inside is not None:
            mend(self._inside, self._outside)

    def _collect_jobs(self, error: BaseException | None) -> None:
        """Take the jobs from the recorder, and from a source that cannot wait for the worker."""
        source, recording = self._source, self._recording
        if source is not None and (self.detailed or self._observers):
            if recording is not None:
                self._first_native_entry = recording.add_all(self._read(source), error)
            elif not source.late:
                self._timed = self._read(source)
                self._mark_failures(self._timed)  # An exception holds the caller's frames.
        if recording is not None:
            events, timed = recording.finish(self.start_ns, self.end_ns, self.detailed)
            self._set_attributes(events)
            self._timed = timed if self.detailed else None
        if self._timed is not None and self.describe_jobs is not None:
            self._timed.jobs = self.describe_jobs(self._timed.jobs)
        if self._timed is not None or not self.detailed:
            self._buffer = None

    def _read(self, source: JobSource) -> TimedJobs:
        run = self.start_ns, self.end_ns, self._thread
        runtime = self._described.attributes.get(names.RUNTIME_NAME, "thread")
        try:
            return source.read(self._buffer, run, runtime, self._error_type is not None)
        except Exception:
            warn("the jobs of a run of %r could not be read", self.model, traceback=True)
            self.discard_jobs("they could not be read")
            return TimedJobs()

    def _mark_failures(self, timed: TimedJobs) -> None:
        for index, error in timed.failures.items():
            own = timed.annotations.setdefault(index, Annotations())
            if error is not None:
                mark_failed(own, error, self._route.error_messages)
            elif self._error_type is not None:
                own.status = self._own_annotations().status
                own.attributes[names.ERROR_TYPE] = self._error_type
        timed.failures = {}

    def _count_jobs(self) -> tuple[int, int]:
        """Return how many the run holds, and how many it has dropped."""
        if self._timed is not None:
            return len(self._timed.jobs), self._timed.dropped
        return (0, 0) if self._buffer is None else self._buffer.close()

    def _measured(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if self._counters is not None and not self._spec.is_load:
            if (cpu_ns := self._counters.stop()) is not None:
                found[names.CPU_NS] = cpu_ns
            if shapes := self._shapes and input_shapes(self._shapes):
                found[names.INPUT_SHAPES] = shapes.text
        return found

    def _sum_up(self) -> None:
        """Set the attributes that every run gets last, and charge a detailed one for its jobs."""
        if self._is_counted:
            return
        route = self._route
        found = {} if self._verdict else self._measured()
        if self.detailed:
            quota, (count, dropped) = self._own_quota(), self._count_jobs()
            if self._tentative:
                quota.most = route.most_kept_jobs
            route.grant_spans(self._span_context, quota, count)
            spans = min(count, quota.most)
            route.policy.charge(self.model, self._may_be_exported, spans, kept=self._tentative)
            found[names.DETAILED] = True
            if missing := dropped + max(0, count - quota.spans):
                found[names.JOBS_DROPPED] = missing
            if dropped and count:
                warn("a run has more than %d jobs; the rest are dropped", count)
        self._set_attributes(found)
        self._is_counted = True

    # Delivering.

    def _likeness(self) -> Hashable:
        """Runs of one model that the C core ended, and that nobody touched, differ in little."""
        route = self._route
        is_plain = self._plan is not None and self._changed is None and not self._is_judged
        if not (is_plain and self._trace_flags & _SAMPLED) or route.every:
            return None
        is_split = route.run_channels is not route.job_channels or route.local or route.rename_jobs
        return None if self.detailed and is_split else (id(self._plan), self.detailed)

    def _deliver(self, *alike: "Run") -> None:
        """Measure the run and hand its record to the channels. The worker calls this."""
        if self._is_delivered or self._process is not ids.process_mark:
            return
        self._is_delivered, route, spec = True, self._route, self._spec
        if route.wants_record(self.detailed, self._sampled):
            self._read_late_jobs()
            self._sum_up()
            fields = self._job_fields(self._timed) if self._timed is not None else {}
            is_usual = (
                names.JOBS_MISSING not in self._own_annotations().attributes or not self.detailed
            )
            found = [run._as_alike() if is_usual else None for run in alike]
            fields["alike"], self._timed = list(filter(None, found)), None
            route.submit(self._as_record(spec.model, spec.is_load, **fields), self._sampled)
            for run, as_alike in zip(alike, found, strict=True):
                if as_alike is None:
                    run._deliver()
        if route.needs_every_run and not spec.is_load:
            for run in (self, *(run for run in alike if not run._is_delivered)):
                rest_if_due()
                run._measure()

    def _read_late_jobs(self) -> None:
        if self.detailed and self._timed is None and self._source is not None:
            self._timed, self._buffer = self._read(self._source), None

    def _as_alike(self) -> AlikeRun | None:
        """Return None if its jobs turn out to need more than their times."""
        jobs = None
        if self.detailed:
            rest_if_due()
            self._read_late_jobs()
            if (timed := self._timed) is not None:
                count, route, self._quota = len(timed.jobs), self._route, SpanQuota()
                route.caps.grant(self._trace_id, self._quota, count)
                is_odd = timed.failures or timed.unfinished or timed.dropped or self._changed
                if is_odd or not timed.is_nested or self._quota.spans < count:
                    return None
                route.policy.charge(self._spec.model, True, count, kept=False)
                jobs, self._timed = (timed.jobs, timed.entries, timed.threads), None
        place = self._trace_id, self._span_id, self._trace_flags, self._parent
        cpu_ns = self._counters.stop() if self._counters else None
        return *place, self.start_ns, self.end_ns, self.wall_offset_ns, cpu_ns, self._shapes, jobs

    def _measure(self) -> None:
        route, duration_ns = self._route, self.end_ns - self.start_ns
        if not self._is_judged:
            route.policy.learn(self.model, duration_ns)
        if route.meters is not None and (self._error_type or not self._is_end_unknown):
            step = self._within[1].step if self._within else None
            outcome = duration_ns, self._error_type, self._verdict.cause if self._verdict else None
            shown = self._parent if self._is_withheld and self._parent else self._span_context
            route.meters.measure_run(self._spec, step, *outcome, shown)

    def _job_fields(self, timed: TimedJobs) -> dict[str, Any]:
        def own(index: int) -> Annotations:
            return timed.annotations.setdefault(index, Annotations())

        route, quota, jobs = self._route, self._own_quota(), timed.jobs
        self._mark_failures(timed)
        for index in timed.unfinished:
            mark_unfinished(own(index), jobs[index], self.model)
        if not timed.is_nested:
            timed.entries, clipped = nest(timed.entries, self.start_ns, self.end_ns)
            for index in clipped:
                own(index).attributes[names.CLIPPED] = True
            if clipped and names.DEVICE_NS not in own(clipped[0]).attributes:
                hint = "is it timed by monotonic_ns()?"
                warn("job %r lies outside its run and was clipped: %s", jobs[clipped[0]].name, hint)
        for entry, attributes in self._verdict.of_jobs.items() if self._verdict else ():
            if (index := entry + self._first_native_entry) < len(jobs):
                own(index).attributes.update(attributes)
        return {
            "jobs": jobs if route.rename_jobs is None else route.rename_jobs(jobs),
            "entries": timed.entries,
            "threads": timed.threads,
            "annotations": timed.annotations,
            "events": timed.events,
            "dropped_jobs": timed.dropped,
            "capped_jobs": max(0, len(jobs) - quota.spans),
            "referred_to": timed.referred_to,
            "is_pruned": quota.spans == quota.most,
        }

    # What the steps share.

    @property
    def _name(self) -> str:  # type: ignore[override]
        return ("load " if self._spec.is_load else "infer ") + self._spec.model

    @property
    def _described(self) -> Annotations:  # type: ignore[override]
        return self._spec.described

    @property
    def _observers(self) -> tuple[object, ...]:
        return () if self._spec.is_load else self._route.observers

    @property
    def _may_be_exported(self) -> bool:
        return self._sampled or self._is_withheld

    def _own_quota(self) -> SpanQuota:
        quota: SpanQuota = self._quota or vars(self).setdefault("_quota", SpanQuota())
        return quota

    def _record_jobs(self) -> Recording:
        """Return the recording, which is made when first needed, perhaps by two threads at once."""
        if (recording := self._recording) is None:
            route = self._route
            draws = route.draws_events and (self.detailed or self._tentative)
            notify = self._notify if route.observers and not self._spec.is_load else None
            # Synchronising would slow any but a detailed run for nothing.
            backends = route.backends if self.detailed else {}
            made = Recording(route, self._own_quota(), draws, backends, notify)
            if not self._is_open:
                made.finish(self.start_ns, self.end_ns, detailed=False)
            recording = vars(self).setdefault("_recording", made)
            self._recorder = recording.recorder
        return recording

    def _notify(self, hook: str, *arguments: object) -> None:
        for observer in self._observers:
            try:
                getattr(observer, hook)(self, *arguments)
            except Exception:
                culprit = f"{type(observer).__qualname__}.{hook}"
                warn("observer %s raised", culprit, topic=culprit, traceback=True)


def open_run() -> Run | None:
    """Return the run that the caller is directly within, unless it has ended."""
    run: Run | None = current_run.get()
    return run if run is not None and run._is_open and not run._is_judged else None
