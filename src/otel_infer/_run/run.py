"""`Run`, the life cycle of one execution of a model, and the observers that can follow it.

`_start` makes a run's span current and starts its clock. `_end` stops the clock, judges the run,
restores the context and puts the run in the ring, from where delivery.py takes over.

The C core starts and ends an ordinary run by itself. It calls only `_keep_jobs` for a detailed one,
and `_join_stage` and `_leave_stage` in a stage that has reserved it no place. If a signal handler's
exception cuts a start or an end short, the core calls `_end` with it. The order of the statements
therefore matters.
"""

import operator
from collections.abc import Callable
from contextvars import Token
from numbers import Real
from typing import Any, Final, Self, cast

from opentelemetry import context as context_api
from opentelemetry.trace import INVALID_SPAN_CONTEXT, SpanContext

from otel_infer._core import core, native
from otel_infer._core.fallback import DETACHED_RUN, NESTED_RUN, NO_RUN, OUTERMOST_RUN, REMOTE_RUN
from otel_infer._delivery import caps
from otel_infer._delivery.caps import SpanQuota
from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._model.jobs import Job
from otel_infer._model.records import Outcome
from otel_infer._model.shapes import InputShapes, input_shapes
from otel_infer._run.context import ContextAttachment, current_run, repair_context, reset_variable
from otel_infer._run.delivery import DeliverableRun
from otel_infer._run.events import FORWARD, LOAD
from otel_infer._run.failures import as_failure
from otel_infer._run.job_sources import TimedJobs
from otel_infer._run.plan import Plan, make_plan
from otel_infer._run.recording import (
    JobScope,
    Recording,
    recorder_arguments,
)
from otel_infer._run.stage import ChildOutcome, RunRole, Stage, enclosing_stage
from otel_infer._util.interrupts import ENTERING_IS_EXPOSED, reraise_signal_exception
from otel_infer._util.log import warn
from otel_infer._util.otel_compat import move_start
from otel_infer._util.process import resident_bytes
from otel_infer._verdict.calls import RunSummary
from otel_infer._verdict.causes import Verdict, is_routine
from otel_infer._verdict.judge import KEEPS_JOB_BASELINES, EndedRun, RecordedJobs

_UNTRACED: Final = "a run of %r could not be traced"
_make_current: Final[Callable[[int], int]] = getattr(native, "make_current", int)


class Run(DeliverableRun):
    """One execution of a model, as the context manager that `Telemetry.run` makes.

    No tracing fault is raised from its methods. `begin(job)` and `end(job)` time a job in a hot
    loop. The job is a child of the innermost one open on its thread, but does not become the
    current span, as it does under `job()`.
    """

    # The core holds what every run has. These are set only for those that need them.
    _attachment: ContextAttachment | None = None
    _token: Token[Any] | None = None
    _outer_run: "Run | None" = None
    _recording: Recording | None = None
    _unreported: Verdict | None = None  # one that counts only toward that of its call
    _compile_ns = 0
    _is_cold = False  # the first since its model was loaded
    _is_reported = False

    if ENTERING_IS_EXPOSED:

        def __enter__(self) -> Self:
            try:
                return super().__enter__()
            except BaseException as error:
                self.__exit__(None, error, None)
                raise

    def job(self, job: Job) -> JobScope:
        """Return a context manager that times a job. It gives the job's span, made current."""
        return JobScope(self, job)

    def fail(self, job: Job, error: BaseException) -> None:
        """End a job that `begin` started, as failed, in a run that goes on."""
        if self.takes_jobs:
            recording = self._get_recording()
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
            reraise_signal_exception()
            self._route.misuse.report("times", job)
            return None
        recording = self._get_recording()
        index = recording.recorder.add(job, start_ns, end_ns, parent)
        if index < 0:
            return None
        recording.report_end(index, error)
        return index

    def note_compilation(self, duration_ns: int) -> None:
        """Say that the run spent so long compiling, so that its verdict can name that."""
        if isinstance(duration_ns, Real) and 0 < duration_ns < 2**62:
            self._compile_ns += int(duration_ns)
            self._is_notable = True

    @property
    def buffer(self) -> int:
        """The `otel_infer_buffer` of a native call, or 0 if nobody wants the jobs."""
        return 0 if self._buffer is None else self._buffer.handle()

    def set_job_attribute(self, job: Job, key: str, value: Any) -> None:
        """Set an attribute on a job that `begin` has left open."""
        if self.takes_jobs and (index := self._get_recording().recorder.find(job)) >= 0:
            self._get_recording().annotations_of(index).attributes[key] = value

    def mark_profiled(self) -> None:
        """Say that a profiler slows this run, so that nothing takes its times as ordinary."""
        self._is_slowed = self._is_notable = True
        self.set_attribute(names.PROFILED, True)

    def mark_launched(self) -> None:
        """Say that the run only queues work on a device, so that its time is not the model's."""
        self.set_attribute(names.TIME_KIND, names.LAUNCH_TIME)
        self._spec.symptoms.last_launch_ns = self.start_ns

    def mark_end_unknown(self) -> None:
        """Say that the work ended some time ago, so that the run's length is not judged."""
        self._is_end_unknown = self._is_notable = True
        self.set_attribute(names.ESTIMATED_END, True)

    # Starting.

    def _start(self) -> None:
        """Make the run's span current, choose whether it is detailed, and start its clock."""
        spec = self._spec
        try:
            current = context_api.get_current()
            # An engine gives its step a context, to keep it out of the caller's trace.
            context = current if self._outer_context is None else self._outer_context
            route, stage = spec.find_route(context), enclosing_stage()
            if spec.memory:
                self.set_attribute(names.MEMORY_BEFORE, resident_bytes())
            self._outer_run = current_run.get()
            outer = stage or self._outer_run
            now_ns = self._place_in_trace(route, context, outer)
            if spec.step and (self._parent is None or self._parent.trace_flags.sampled):
                self._withhold_span(self._parent or INVALID_SPAN_CONTEXT, now_ns)
            elif stage is None or spec.is_load or spec.step:
                self._start_span(now_ns)
            else:
                self._start_within(stage, now_ns)
            self._is_open = True
            self._choose_detail(route)
            self._attachment = ContextAttachment(self.span, current, context)
            self._attachment.enter()
            self._token = current_run.set(self)
            self._open_buffer()
            # The clock starts last, so that making the span is no part of the run's time.
            self._counters = core.RunCounters(self._kind())
            self.start_ns = self.end_ns = self._counters.start_ns
            offset = self.wall_offset_ns
            move_start(self.span, now_ns + offset, self.start_ns + offset)
            self._notify("on_run_begin")
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)

    def _kind(self) -> int:
        """Say how the run counts among those under way."""
        if self._spec.is_load:
            return NO_RUN
        if self._is_remote or not self._is_blocking:
            return REMOTE_RUN if self._is_remote else DETACHED_RUN
        is_nested = self._outer_run is not None and self._outer_run._is_open
        return NESTED_RUN if is_nested else OUTERMOST_RUN

    def _start_within(self, stage: Stage, now_ns: int) -> None:
        """Start the span of a run in a stage, or withhold it if the trace is too full."""
        if self._in_stage is None:
            self._take_role(stage, self._route, self._parent)
        role, self._role = cast(tuple[Stage, RunRole], self._in_stage)[1], None
        self._set_attributes(role.attributes)
        if self._parent is not None and not self._get_quota().share:
            self._withhold_span(self._parent, now_ns)
            return
        self._start_span(now_ns)
        self._is_open = True
        for link in role.links:
            self.span.add_link(link)

    def _take_role(self, stage: Stage, route: Route, parent: SpanContext | None) -> RunRole:
        """Get its role in a stage, and its quota, whose share is 0 if the trace is too full."""
        role = stage.assign_role(self._target_id)
        span_share = caps.ROUTINE_SPANS if role.is_routine else 1.0
        job_share = caps.ROUTINE_JOBS if role.is_routine else caps.NOTABLE_JOBS
        is_full = parent is not None and not route.take_spans(parent, span_share)
        self._quota = SpanQuota(share=0 if is_full and role.is_routine else job_share)
        self._in_stage = stage, role
        return role

    def _join_stage(self, plan: Plan, stage: Stage, span: object) -> Plan | None:
        """Return the plan by which the C core can start a run in a stage, or None if it cannot.

        It may have taken its role even so, which `_start` then keeps.
        """
        try:
            is_direct = span is stage._span and stage is enclosing_stage()
            if not is_direct or stage._route is not plan.route or plan.is_step:
                return None
            self._parent, self.wall_offset_ns = stage._span_context, stage.wall_offset_ns
            self._parent_start = stage.start_ns + stage.wall_offset_ns
            self._role = role = self._take_role(stage, plan.route, self._parent)
            self._implicit_shapes = role.implicit_shapes or None
            if role.links or not self._get_quota().share:
                return None
            stage.reserve_after(role, self._spec.model, self._target_id, plan)
            return plan.of_step(role.step)
        except Exception:
            reraise_signal_exception()
            warn(_UNTRACED, self.model, traceback=True)
            return None

    def _choose_detail(self, route: Route) -> None:
        """Decide whether the jobs are recorded, and renew the plan for the model's later runs."""
        spec = self._spec
        is_picked = route.wants_jobs(spec, self._may_be_exported)  # None: decide at its end
        self.detailed, self._detail_undecided = is_picked is True, is_picked is None
        self.takes_jobs = is_picked is not False or bool(self._observers)
        if route.judge is not None and not spec.is_load:
            # Claimed now, since a run that begins later may end before the cold one does.
            baseline = route.judge.baseline(spec.model)
            self._is_cold, baseline.is_cold = baseline.is_cold, False
            self._reading = route.judge.sampler.reading
            self.takes_jobs |= spec.jobs_are_cheap and KEEPS_JOB_BASELINES
            if spec.plan is None or not core.guards_hold(spec.plan.guards):
                spec.plan = make_plan(spec, route)
                route.judge.monitor(spec.model).adopt(spec)
        # The core's `begin` and `end` know nothing of observers and backends.
        if self._observers or (is_picked and route.backends):
            recording = self._get_recording()
            vars(self).update(begin=recording.begin, end=recording.end)
        elif self.takes_jobs and self._source is None and native is None:
            recorder = self._get_recording().recorder  # This spares the fallback a detour.
            vars(self).update(begin=recorder.begin, end=recorder.end)

    def _open_buffer(self) -> None:
        """Open a buffer if native code's jobs are wanted, and make it the thread's current one."""
        if (source := self._source) is None:
            return
        if self.takes_jobs and source.has_buffer:
            try:
                self._buffer = native.Buffer(self._route.throttles_jobs and not self._observers)
            except MemoryError as error:
                warn("the jobs of a run of %r cannot be recorded: %s", self.model, error)
                self.discard_jobs("too many runs were being recorded at once")
        if self._is_blocking:
            # Any other buffer's ids would be mistaken for registered ones, and the other way round.
            self._outer_buffer = _make_current(self.buffer if source.registered else 0)

    def _warn_of_reentry(self) -> None:
        warn("a run of %r was entered twice: call telemetry.run() for each run", self.model)

    # Ending.

    def _end(self, error: BaseException | None) -> None:
        """Judge the run, restore the context, end the span and hand the run to the worker.

        It can be called again, and then goes on from where it was cut short.
        """
        if not self.start_ns or not (self._is_open or self._is_judged or self._span):
            return  # It never began, or the C core has ended it.
        error = as_failure(error)
        try:
            if self._is_open:
                self._stop_clock(error)
                self._show_role()
                self._judge(error)
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)
        self._leave_context()
        # After a fork in mid-run, the span is the parent's to export.
        if self._process is not ids.process_token:
            self._is_open = False
            return
        try:
            if self._is_open and self._timed_jobs is None:
                self._collect_jobs(error)
            # With no provider's span to end and no jobs to charge for, it can wait for the worker.
            if self._is_open and (self._route.tracer is not None or any(self._count_jobs())):
                self._finalize_attributes()
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)
        try:
            self._end_span()
        except Exception:
            warn(_UNTRACED, self.model, traceback=True)
        self._is_open, self._outer_context, self.describe_jobs = False, None, None
        route = self._route
        is_wanted = route.needs_every_run or self._is_wanted
        if route.worker is not None and (is_wanted or self._logs_verdict):
            # The recorder holds its jobs even if the run is not detailed.
            recorded = 0 if self._recorder is None else len(self._recorder.jobs())
            route.worker.put(self, max(recorded, self._count_jobs()[0]))

    def _stop_clock(self, error: BaseException | None) -> None:
        if self._outer_buffer is not None:
            _make_current(self._outer_buffer)
        # The jobs first, so that one that is left open ends within the run.
        if self._buffer is not None:
            self._buffer.close()
        if self._recorder is not None:
            self._get_recording().close_all(error, self.model)
        counters = self._counters or core.RunCounters(NO_RUN)  # A signal may have come first.
        counters.stop()
        self.end_ns = counters.end_ns
        if self._spec.memory:
            self.set_attribute(names.MEMORY_AFTER, resident_bytes())

    def _judge(self, error: BaseException | None) -> None:
        """Give the run its verdict, decide whether to keep its jobs, and tell those who listen."""
        spec, route, duration_ns = self._spec, self._route, self.end_ns - self.start_ns
        if not self._is_judged:
            self._is_judged = True
            # Only a model that has jobs on an asynchronous backend is slowed by waiting for it.
            detail_slows = spec.detail_slows or bool(
                route.backends and self._recording and self._recording.has_jobs_on(route.backends)
            )
            self._is_slowed |= self.detailed and detail_slows
            shapes = self._judged_shapes()
            self._find_verdict(shapes, failed=error is not None)
            if self._in_stage and (self._verdict or error is not None):
                self._raise_quota(self._in_stage[0], failed=error is not None)
            if not spec.is_load and (error is not None or not self._is_end_unknown):
                self._keep_if_slow_or_failed(duration_ns, error is not None, detail_slows)
            if spec.step:
                self._choose_step_span(failed=error is not None)
            if self._in_stage:
                self._report_to_stage(shapes.size if shapes else 1, failed=error is not None)
            if error is not None:
                self._fail(error)
            if spec.is_load and error is None and route.judge is not None:
                baseline = route.judge.baseline(spec.model)
                if not baseline.is_cold:
                    spec.symptoms.note_load()
                baseline.is_cold = True
            self._announce_end(error)
            # A whole call that is judged answers for its runs.
            if not (self._is_withheld or (self._in_stage and self._in_stage[0].is_in_a_call)):
                cause = self._verdict.cause if self._verdict else None
                self._outlive_sampler(spec.model, cause, failed=error is not None)
                self.detailed |= self._is_rescued and self._detail_undecided
        elif error is not None and self._error_type is None:
            self._fail(error)  # A signal handler's exception came after the verdict.

    def _announce_end(self, error: BaseException | None) -> None:
        if error is None and (event := LOAD if self._spec.is_load else FORWARD)._listeners:
            event._notify(self.end_ns - self.start_ns, None)
        self._notify("on_run_end", Outcome(self.start_ns, self.end_ns, error))

    def _fail(self, error: BaseException) -> None:
        self._mark_failed(error)
        self._error_type = self._mutable_annotations().attributes[names.ERROR_TYPE]

    def _find_verdict(self, shapes: InputShapes | None, failed: bool) -> None:
        """Show the run to the judge, and set the attributes of any verdict."""
        judge, spec = self._route.judge, self._spec
        if judge is None or spec.is_load or self._counters is None or self._is_end_unknown:
            return
        run = EndedRun(
            spec.model,
            self._in_stage[1].step if self._in_stage else spec.step,
            self._counters,
            shapes,
            self._size if spec.step else shapes.size if shapes else 1,
            self._recorded_jobs() if KEEPS_JOB_BASELINES else None,
            self._reading,
            self._is_cold,
            failed,
            self._is_slowed,
            self._compile_ns,
            spec.compile_ns,
            self._thread.id,
        )
        try:
            self._verdict = judge.verdict(run)
        except Exception:
            warn("a run of %r could not be judged", self.model, traceback=True)
        if (verdict := self._verdict) is not None:
            is_launch = self._time_kind == names.LAUNCH_TIME
            if is_routine(verdict.of_run) or (is_launch and not verdict.holds_for_a_launch):
                self._unreported, self._verdict = verdict, None
            elif is_launch:
                verdict.note_launch()
        if self._verdict is not None:
            self._set_attributes(self._measured_attributes() | self._verdict.of_run)

    def _judged_shapes(self) -> InputShapes | None:
        """Return the shapes of its inputs, and of all else that its time depends on."""
        if self._spec.step:
            return None  # Its engine has given it a size.
        implicit = self._in_stage[1].implicit_shapes if self._in_stage else ()
        return input_shapes((*(self._shapes or ()), *implicit))

    def _recorded_jobs(self) -> RecordedJobs | None:
        """Return the buffer or the recorder, and the way to look up its jobs, for the judge."""
        if (source := self._source) is not None and self._buffer is not None:
            return RecordedJobs(
                self._buffer,
                lambda _, id: source.name_of(id),
                lambda _, id: self._is_launch(source.jobs([id], [None])[0]),
                source.needs_gil,
            )
        if (recorder := self._recorder) is not None:
            return RecordedJobs(
                recorder,
                lambda entry, _: recorder.entry(entry)[0].name,
                lambda entry, _: self._is_launch(recorder.entry(entry)[0]),
                True,
            )
        return None

    def _is_launch(self, job: Job) -> bool:
        """Say whether a job's time is that of queueing its work. Only a detailed run waits."""
        is_queued = job.backend in self._route.backends and not self.detailed
        return is_queued or job.attributes.get(names.TIME_KIND) == names.LAUNCH_TIME

    def _keep_if_slow_or_failed(self, duration_ns: int, failed: bool, detail_slows: bool) -> None:
        """Apply `Detail`'s rules for runs that have ended."""
        policy, verdict = self._route.policy, self._verdict
        if not policy.has_tail_rules or (self._is_slowed and not self._detail_undecided):
            return
        # A run that our own export slowed must not cause more export.
        is_our_doing = verdict is not None and verdict.is_our_doing and not failed
        should_keep = policy.should_keep(self.model, duration_ns, failed, verdict is not None)
        if should_keep and not is_our_doing:
            if detail_slows:
                policy.pick_next_runs(self.model)
            elif self._detail_undecided and policy.take_keep_token(
                self.model, self._may_be_exported
            ):
                self.detailed = True
        if not (failed or self._is_slowed):
            policy.learn(self.model, duration_ns)

    def _raise_quota(self, stage: Stage, failed: bool) -> None:
        """Give a slow or failed run in a stage the spans that the routine ones have left."""
        verdict = self._verdict.of_run if self._verdict else {}
        is_worst = failed or stage.is_outlier(verdict.get(names.SLOW_EXCESS_NS, 0))
        span_share = 1.0 if is_worst else caps.SLOW_SPANS
        job_share = caps.NOTABLE_JOBS if is_worst else caps.SLOW_JOBS
        if self._is_withheld and self._parent and self._route.take_spans(self._parent, span_share):
            self._release_span()
            self.set_attribute(names.KEPT, names.KEPT_SPAN)
        if not self._is_withheld:
            quota = self._get_quota()
            quota.share = max(quota.share, job_share)

    def _choose_step_span(self, failed: bool) -> None:
        """Leave an engine's step without a span unless it is worth a look. It makes very many."""
        if not (failed or self.detailed or self._verdict):
            self._withhold_span(self._parent or INVALID_SPAN_CONTEXT, self.start_ns)
            return
        if self._is_withheld:
            self._release_span()
        if self._detail_undecided or not self.detailed:
            self.set_attribute(names.KEPT, names.KEPT_SPAN)

    def _leave_stage(self, size: int) -> None:
        """Called by the C core as it ends an ordinary run in a stage."""
        try:
            stage, role = self._in_stage  # type: ignore[misc]
            if role.can_wait and self._modified is None:
                self._is_reported = True
                stage.detailed |= self.detailed
                stage.note_run((self._spec.model, role, size, self._counters))
            else:
                self._report_to_stage(size, failed=False)
        except Exception:
            reraise_signal_exception()
            warn(_UNTRACED, self.model, traceback=True)

    def _report_to_stage(self, size: int, failed: bool) -> None:
        if self._is_reported:
            return  # A signal's exception cut the C core's report short.
        self._is_reported = True
        stage, role = cast(tuple[Stage, RunRole], self._in_stage)
        role.shapes = self._shapes
        verdict = self._verdict.summary if self._verdict else {}
        self._tell_stage(stage, self._as_child(role, verdict, failed))
        if (judge := self._route.judge) and self._counters and not self._is_end_unknown:
            summary = RunSummary(
                (self.model, role.step),
                role.attributes.get(names.STEP_INDEX),
                size,
                self._counters,
                None
                if self._is_slowed
                else judge.baseline(self.model).of_step(role.step).plain.fit,
                self._unreported.summary if self._unreported else verdict,
                self._time_kind == names.LAUNCH_TIME,
                self._judging_ns() if verdict or self._unreported else 0,
            )
            stage.add_run(summary)

    def _judging_ns(self) -> int:
        """Return for how long its caller has been kept waiting since it ended."""
        return core.RunCounters(NO_RUN).start_ns - self.end_ns if self._is_blocking else 0

    def _as_child(self, role: RunRole, verdict: dict[str, Any], failed: bool) -> ChildOutcome:
        context = None if self._is_withheld else self._span_context
        outcome = self.start_ns, self.end_ns, self.detailed, failed, verdict
        return ChildOutcome(self.model, role, context, *outcome)

    def _tell_stage(self, stage: Stage, child: ChildOutcome) -> None:
        stage.on_child_end(child)

    def _leave_context(self) -> None:
        token, self._token = self._token, None  # It holds all the caller's context variables.
        reset_variable(token)
        if current_run.get() is self:  # A signal's exception has lost the token.
            current_run.set(self._outer_run)
        if self._attachment is not None:
            self._attachment.leave()
        self._attachment = self._inner_context = self._outer_buffer = self._outer_run = None

    def _repair_context(self) -> None:
        """Called by the C core if it could not restore the caller's context."""
        if self._inner_context is not None:
            repair_context(self._inner_context, self._outer_context)

    def _keep_jobs(self) -> bool:
        """Take a detailed run's jobs for the C core, and say whether it can end the run."""
        try:
            recorder, worker = self._recorder, self._route.worker
            if self._recording or self._source or recorder is None or worker is None:
                return False
            timed = TimedJobs(*recorder.finish(self.start_ns, self.end_ns))
            if self.describe_jobs is not None:
                timed.jobs = self.describe_jobs(timed.jobs)
            self._timed_jobs = timed
            if self._in_stage:  # Its jobs take their part of the trace's cap before later runs do.
                self._route.grant_spans(self._span_context, self._get_quota(), len(timed.jobs))
            return worker.has_room(len(timed.jobs))
        except Exception:
            reraise_signal_exception()
            warn(_UNTRACED, self.model, traceback=True)
            return False

    def _collect_jobs(self, error: BaseException | None) -> None:
        """Take the jobs from the recorder, and from a source that cannot wait for the worker."""
        source, recording = self._source, self._recording
        if source is not None and (self.detailed or self._observers):
            if recording is not None:
                self._first_native_entry = recording.add_all(self._read_source(source), error)
            elif not source.late:
                self._timed_jobs = self._read_source(source)
                self._mark_failures(self._timed_jobs)  # An exception holds the caller's frames.
        if recording is not None:
            events, timed = recording.finish(self.start_ns, self.end_ns, self.detailed)
            self._set_attributes(events)
            self._timed_jobs = timed if self.detailed else None
        if self._timed_jobs is not None and self.describe_jobs is not None:
            self._timed_jobs.jobs = self.describe_jobs(self._timed_jobs.jobs)
        if self._timed_jobs is not None or not self.detailed:
            self._buffer = None

    # What starting and ending share.

    @property
    def _observers(self) -> tuple[object, ...]:
        return () if self._spec.is_load else self._route.observers

    def _get_recording(self) -> Recording:
        """Return the recording, which is made when first needed, perhaps by two threads at once."""
        if (recording := self._recording) is None:
            route = self._route
            made = self._recorder or core.Recorder(*recorder_arguments(route))
            self._recorder = recorder = self._recorder or made  # The C core also makes them.
            notify = self._notify if route.observers and not self._spec.is_load else None
            # Synchronising would slow any but a detailed run for nothing.
            backends = route.backends if self.detailed else {}
            new = Recording(recorder, route, self._get_quota(), backends, notify)
            if not self._is_open:
                new.finish(self.start_ns, self.end_ns, detailed=False)
            recording = vars(self).setdefault("_recording", new)
            self._recorder = recording.recorder
        return recording

    def _notify(self, hook: str, *arguments: object) -> None:
        """Call a method of each observer. One that raises is logged, and harms no other."""
        for observer in self._observers:
            try:
                getattr(observer, hook)(self, *arguments)
            except Exception:
                culprit = f"{type(observer).__qualname__}.{hook}"
                warn("observer %s raised", culprit, topic=culprit, traceback=True)


class ExecutionObserver:
    """Is told when runs and jobs begin and end, on the thread where they do.

    A job timed elsewhere gets `on_job_end` alone, perhaps later and from a worker.
    """

    def on_run_begin(self, run: Run) -> None:
        """The run's span is current."""

    def on_job_begin(self, run: Run, job: Job) -> None:
        """The job's clock starts after this returns."""

    def on_job_end(self, run: Run, job: Job, outcome: Outcome) -> None:
        """The job's clock has stopped."""

    def on_run_end(self, run: Run, outcome: Outcome) -> None:
        """The run's clock has stopped, but its span still takes attributes."""


def open_run() -> Run | None:
    """Return the run that the caller is directly within, unless it has ended."""
    run: Run | None = current_run.get()
    return run if run is not None and run._is_open and not run._is_judged else None
