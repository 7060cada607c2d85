"""Turns a run that has ended into its attributes, its record and its metrics.

Most of this happens on the worker, for a whole group of like runs at once.
"""

from collections.abc import Hashable
from typing import Any, Final

from otel_infer._core import core
from otel_infer._delivery.caps import ROUTINE_JOBS, SpanQuota
from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._model.records import Annotations, GroupedRun
from otel_infer._model.shapes import input_shapes
from otel_infer._run.failures import mark_failed
from otel_infer._run.job_sources import JobSource, TimedJobs
from otel_infer._run.recording import JobOwner, mark_unfinished, nest
from otel_infer._run.stage import RunRole, Stage
from otel_infer._util.log import warn
from otel_infer._util.threads import rest_if_due
from otel_infer._verdict.causes import Verdict
from otel_infer._verdict.monitor import JOB_SAMPLES, Monitor
from otel_infer._verdict.traffic import JobSample

_SAMPLED: Final = 1  # W3C's flag
_STEP_KEYS: Final = (names.STEP_KIND, names.STEP_INDEX)  # which a group's record can hold


class DeliverableRun(core.RunBase, JobOwner):
    """The part of `Run` that is still needed once it has ended."""

    _route: Route
    _source: JobSource | None
    _in_stage: tuple[Stage, RunRole] | None
    _role: RunRole | None  # if the C core started it in a stage, until its span shows that
    # The core holds what every run has. These are set only for those that need them.
    _quota: SpanQuota | None = None
    _verdict: Verdict | None = None
    _timed_jobs: TimedJobs | None = None
    _error_type: str | None = None
    _first_native_entry = 0  # where the buffer's jobs begin among the recorder's
    _is_slowed = False  # by a profiler or by its own detail
    _is_end_unknown = _is_judged = _is_finalized = False

    @property
    def model(self) -> str:
        return self._spec.model

    def discard_jobs(self, why: str) -> None:
        """Drop what native code has written, if it cannot be trusted. The run's span says why."""
        self._buffer = None
        self.set_attribute(names.JOBS_MISSING, why)

    def _show_role(self) -> None:
        """Set the attributes of its role, which a run that shares a record is spared."""
        if (role := self._role) is not None:
            self._set_attributes(role.attributes)
            self._role = None

    def _read_source(self, source: JobSource) -> TimedJobs:
        run = self.start_ns, self.end_ns, self._thread
        runtime = self._initial_annotations.attributes.get(names.RUNTIME_NAME, "thread")
        try:
            return source.read(self._buffer, run, runtime, self._error_type is not None)
        except Exception:
            warn("the jobs of a run of %r could not be read", self.model, traceback=True)
            self.discard_jobs("they could not be read")
            return TimedJobs()

    def _mark_failures(self, timed: TimedJobs) -> None:
        """Turn the jobs' exceptions into annotations, and let go of them."""
        for index, error in timed.failures.items():
            annotations = timed.annotations.setdefault(index, Annotations())
            if error is not None:
                mark_failed(annotations, error, self._route.error_messages)
            elif self._error_type is not None:
                annotations.status = self._mutable_annotations().status
                annotations.attributes[names.ERROR_TYPE] = self._error_type
        timed.failures = {}

    def _count_jobs(self) -> tuple[int, int]:
        """Return how many jobs the run holds, and how many it has dropped."""
        if self._timed_jobs is not None:
            return len(self._timed_jobs.jobs), self._timed_jobs.dropped
        return (0, 0) if self._buffer is None else self._buffer.close()

    def _figures(self, counters: core.RunCounters) -> tuple[int | None, ...]:
        """Return the values of `RUN_FIGURES`."""
        if (parent_ns := self._parent_start) is None:
            return *counters.figures(), None
        return *counters.figures(), max(0, self.start_ns + self.wall_offset_ns - parent_ns)

    def _measured_attributes(self) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        if self._counters is not None and not self._spec.is_load:
            figures = zip(names.RUN_FIGURES, self._figures(self._counters), strict=True)
            attributes = {key: figure for key, figure in figures if figure is not None}
            if shapes := self._shapes and input_shapes(self._shapes):
                attributes[names.INPUT_SHAPES] = shapes.text
            if (monitor := self._monitor) is not None and monitor.kinds:
                attributes[names.FINDINGS] = monitor.kinds
        return attributes

    def _finalize_attributes(self) -> None:
        """Set the attributes that every run gets last, and charge a detailed one for its jobs."""
        if self._is_finalized:
            return
        route = self._route
        attributes = {} if self._verdict else self._measured_attributes()
        if self.detailed:
            quota, (count, dropped) = self._get_quota(), self._count_jobs()
            if self._detail_undecided:
                quota.limit = route.max_kept_jobs
                if names.KEPT not in self._mutable_annotations().attributes:
                    attributes[names.KEPT] = names.KEPT_JOBS
            route.grant_spans(self._span_context, quota, count)
            spans = min(count, quota.limit)
            route.policy.charge(
                self.model, self._may_be_exported, spans, kept=self._detail_undecided
            )
            attributes[names.DETAILED] = True
            if missing := dropped + max(0, count - quota.granted):
                attributes[names.JOBS_DROPPED] = missing
            if dropped and count:
                warn("a run has more than %d jobs; the rest are dropped", count)
        self._set_attributes(attributes)
        self._is_finalized = True
        monitor = self._monitor
        if monitor and monitor.kinds and route.tracer is not None and self.span.is_recording():
            for event in monitor.events(route.tracer, self.detailed, self._end_unix_ns):
                self.span.add_event(event.name, event.attributes, event.time_unix_ns)

    def _group_key(self) -> Hashable:
        """Group the runs of one model that the C core ended, and that nobody has changed."""
        route = self._route
        is_plain = self._plan is not None and self._modified is None and not self._is_judged
        of_role = {} if self._role is None else self._role.attributes
        if of_role and of_role.keys() - _STEP_KEYS:
            return None
        if not (is_plain and self._trace_flags & _SAMPLED) or route.every_run_channels:
            return None
        # A group's one record cannot be split among channels, or have its jobs renamed.
        is_split = (
            route.run_channels is not route.job_channels
            or route.local_channels
            or route.rename_jobs
        )
        key = id(self._plan), self.detailed, of_role.get(names.STEP_KIND)
        return None if self.detailed and is_split else key

    def _deliver(self, *others: "DeliverableRun") -> None:
        """Submit the run's record, with the `others` of its group in it, and measure them all."""
        if self._is_delivered or self._process is not ids.process_token:
            return
        self._is_delivered, route, spec = True, self._route, self._spec
        self._show_role()
        if self._logs_verdict:
            self._log_verdict()
        if self._is_wanted:
            self._read_deferred_jobs()
            self._finalize_attributes()
            fields = {} if self._timed_jobs is None else self._job_fields(self._timed_jobs)
            # The others would share this run's attributes.
            lacks_jobs = (
                names.JOBS_MISSING in self._mutable_annotations().attributes and self.detailed
            )
            grouped = [
                None if lacks_jobs else run._share_record(len(others) - at <= JOB_SAMPLES)
                for at, run in enumerate(others)
            ]
            fields["grouped"], self._timed_jobs = list(filter(None, grouped)), None
            record = self._as_record(spec.model, spec.is_load, **fields)
            if (monitor := self._monitor) is not None:
                record = monitor.annotate(record, self._sampled)
            route.submit(record, self._sampled)
            for run, as_grouped in zip(others, grouped, strict=True):
                if as_grouped is None:
                    run._deliver()
        if route.needs_every_run and not spec.is_load:
            self._measure([self, *(run for run in others if not run._is_delivered)])

    def _sample_jobs(self, timed: TimedJobs) -> None:
        """Show an ordinary run's jobs to the monitor, which has their shares but no names."""
        is_ordinary = not (self._verdict or self._error_type or self._is_slowed or timed.dropped)
        if is_ordinary and timed.jobs and self._counters and (monitor := self._monitor):
            monitor.note_jobs(JobSample(timed.jobs, timed.ids, timed.entries, self._counters))

    def _read_deferred_jobs(self) -> None:
        if self.detailed and self._timed_jobs is None and self._source is not None:
            self._timed_jobs, self._buffer = self._read_source(self._source), None

    def _share_record(self, is_recent: bool) -> GroupedRun | None:
        """Return the run's part of a shared record, or None if it needs a record of its own."""
        step_index = self._role.attributes.get(names.STEP_INDEX) if self._role else None
        if not self.detailed:
            return self._as_grouped(step_index, None)
        rest_if_due()
        self._read_deferred_jobs()
        if (timed := self._timed_jobs) is None:
            return self._as_grouped(step_index, None)
        count, route, quota = len(timed.jobs), self._route, self._get_quota()
        route.caps.grant(self._trace_id, quota, count)
        is_unusual = timed.failures or timed.unfinished or timed.dropped or self._modified
        if is_unusual or not timed.is_nested or quota.granted < count:
            return None
        route.policy.charge(self._spec.model, True, count, kept=False)
        if is_recent:
            self._sample_jobs(timed)
        self._timed_jobs = None
        return self._as_grouped(step_index, (timed.jobs, timed.entries, timed.threads))

    def _measure(self, group: "list[DeliverableRun]") -> None:
        """Add a group, which it leads, to the metrics, and to the p99 unless `_judge` has."""
        route, durations = self._route, [run.end_ns - run.start_ns for run in group]
        if route.policy.learns_durations and not self._is_judged:
            for duration_ns in durations:
                route.policy.learn(self.model, duration_ns)
        if route.meters is not None and (self._error_type or not self._is_end_unknown):
            step = (self._modified or self._initial_annotations).attributes.get(names.STEP_KIND)
            outcome = durations, self._error_type, self._verdict.cause if self._verdict else None
            longest = group[durations.index(max(durations))]
            exemplar = (longest._is_withheld and longest._parent) or longest._span_context
            route.meters.measure_runs(self._spec, step, *outcome, exemplar, self._time_kind)

    def _job_fields(self, timed: TimedJobs) -> dict[str, Any]:
        """Nest and annotate the jobs, and return the fields of `Record` that hold them."""

        def annotations_of(index: int) -> Annotations:
            return timed.annotations.setdefault(index, Annotations())

        route, quota, jobs = self._route, self._get_quota(), timed.jobs
        self._sample_jobs(timed)
        self._mark_failures(timed)
        for index in timed.unfinished:
            mark_unfinished(annotations_of(index), jobs[index], self.model)
        if not timed.is_nested:
            timed.entries, clipped = nest(timed.entries, self.start_ns, self.end_ns)
            for index in clipped:
                annotations_of(index).attributes[names.CLIPPED] = True
            if clipped and names.DEVICE_NS not in annotations_of(clipped[0]).attributes:
                hint = "is it timed by monotonic_ns()?"
                warn("job %r lies outside its run and was clipped: %s", jobs[clipped[0]].name, hint)
        for entry, attributes in self._verdict.of_jobs.items() if self._verdict else ():
            if (index := entry + self._first_native_entry) < len(jobs):
                annotations_of(index).attributes.update(attributes)
        return {
            "jobs": jobs if route.rename_jobs is None else route.rename_jobs(jobs),
            "entries": timed.entries,
            "threads": timed.threads,
            "annotations": timed.annotations,
            "events": timed.events,
            "dropped_jobs": timed.dropped,
            "capped_jobs": max(0, len(jobs) - quota.granted),
            "referred_to": timed.referred_to,
            "is_pruned": quota.granted == quota.limit,
        }

    @property
    def _name(self) -> str:  # type: ignore[override]
        return ("load " if self._spec.is_load else "infer ") + self._spec.model

    @property
    def _initial_annotations(self) -> Annotations:  # type: ignore[override]
        return self._spec.initial_annotations

    @property
    def _time_kind(self) -> str | None:
        return None if self._modified is None else self._modified.attributes.get(names.TIME_KIND)

    @property
    def _monitor(self) -> Monitor | None:
        judge = self._route.judge
        return None if judge is None or self._spec.is_load else judge.monitors.get(self._spec.model)

    @property
    def _end_unix_ns(self) -> int:
        return self.end_ns + self.wall_offset_ns

    @property
    def _may_be_exported(self) -> bool:
        return self._sampled or self._is_withheld

    def _get_quota(self) -> SpanQuota:
        """Return the quota, which is made when first needed, perhaps by two threads at once."""
        share = ROUTINE_JOBS if self._in_stage else 1.0  # In a stage, only a reserved run has none.
        quota: SpanQuota = self._quota or vars(self).setdefault("_quota", SpanQuota(share=share))
        return quota
