"""Keeps each model's baseline, and gives a slow run its verdict."""

import gc
from collections.abc import Callable
from statistics import median_low
from typing import Final, NamedTuple, TypeVar

from otel_infer._core import core, native
from otel_infer._core.fallback import Vitals
from otel_infer._model import attributes as names
from otel_infer._model.shapes import InputShapes
from otel_infer._util import forks
from otel_infer._util.log import warn
from otel_infer._util.threads import rest_if_due
from otel_infer._verdict import causes
from otel_infer._verdict.baseline import (
    LARGE_INPUT_RATIO,
    MIN_EXCESS_NS,
    MIN_LIMIT,
    Baseline,
    DurationWindow,
    Fit,
    typical_of,
)
from otel_infer._verdict.calls import CallBaseline
from otel_infer._verdict.causes import PAUSES, Verdict
from otel_infer._verdict.evidence import (
    DeviceCounters,
    Evidence,
    JobTime,
    Sample,
    UsualRuns,
    fills_cores,
)
from otel_infer._verdict.findings import Finding
from otel_infer._verdict.monitor import Monitor
from otel_infer._verdict.requests import RequestBaseline
from otel_infer._verdict.sampler import GilProbe, ProcessSampler, Reading, ThreadTime

Kept = TypeVar("Kept")

_MIN_COMPILE_CPU_NS: Final = 50_000_000
_MIN_COMPILE_NS: Final = 1_000_000
_MIN_GIL_WAIT: Final = 0.05  # of a run, below which no thread is probed
_COUNTER_ATTRIBUTES: Final = {
    "gc": names.GC_NS,
    "voluntary": names.VOLUNTARY_SWITCHES,
    "involuntary": names.INVOLUNTARY_SWITCHES,
    "minor_faults": names.MINOR_FAULTS,
    "major_faults": names.MAJOR_FAULTS,
}
KEEPS_JOB_BASELINES: Final = native is not None

_MAX_MODELS: Final = 256
_MAX_EVICTED: Final = 16384
# What a fit's limit is multiplied by, and the least excess in nanoseconds that makes a run slow.
_PLAIN_MARGINS: Final = 1, MIN_EXCESS_NS
_PROFILED_MARGINS: Final = 2, 5_000_000  # and it must be compared with runs that we did not


class RecordedJobs(NamedTuple):
    """A run's jobs, still in the recorder or the native buffer."""

    held: "core.Recorder | native.Buffer"
    name_of: Callable[[int, int], str]  # from an entry's index and its id
    is_launch: Callable[[int, int], bool]  # likewise, whether it only queues work on a device
    need_the_gil: bool  # whether Python runs between and within them


class EvidenceBuilder:
    """Collects a run's counters, its process's and its jobs' times into a verdict."""

    def __init__(self, counters: core.RunCounters, shapes: InputShapes | None, gap_ns: int) -> None:
        self._counters = counters
        self._shapes = shapes
        self._gap_ns = gap_ns
        self._duration_ns = counters.end_ns - counters.start_ns
        self._vitals = Vitals(*counters.counts())
        if native is not None and native.on_collection not in gc.callbacks:
            self._vitals = self._vitals._replace(gc=None, own_gc=None)  # The program removed it.
        self._compile_ns = 0

    def add_compilations(self, noted_ns: int, probe: Callable[[int, int], int] | None) -> None:
        """Add the compile time that the runtime noted, and any that `probe` finds in the run."""
        self._compile_ns, cpu_ns = noted_ns, self._vitals.cpu
        if probe is not None and cpu_ns is not None:
            found = probe(self._counters.start_ns, self._counters.end_ns)
            # It was another thread's, unless this one worked for a good part of it.
            if cpu_ns >= min(found / 4, _MIN_COMPILE_CPU_NS):
                self._compile_ns += found

    def first_run(self, slowed: bool) -> Verdict:
        faults = self._vitals.minor_faults
        verdict = causes.first_run(self._duration_ns, self._compile_ns, faults, slowed)
        return self._with_vitals(verdict, None)

    def early_compile(self) -> Verdict | None:
        """Judge a run that has no baseline, if it mostly compiled. Most recompile that early."""
        if self._compile_ns < max(self._duration_ns / 2, _MIN_COMPILE_NS):
            return None
        return self._with_vitals(causes.early_compile(self._duration_ns, self._compile_ns), None)

    @property
    def max_pause_ns(self) -> float:
        cpu_ns = self._vitals.cpu
        off_core = 0 if cpu_ns is None else self._duration_ns - cpu_ns
        return off_core + (self._vitals.own_gc or 0) + self._compile_ns

    def compare(
        self,
        model: Baseline,
        runs: UsualRuns,
        typical_ns: float,
        sized_ns: float,
        is_rare: bool,
    ) -> Evidence:
        """Set the run beside the usual ones.

        `sized_ns` is typical of this run's size, and so is `typical_ns` unless that `is_rare`.
        """
        usual_ns = min(self._duration_ns, sized_ns)
        usual = runs.vitals(usual_ns)
        run = Evidence(self._duration_ns, typical_ns, self._vitals, usual, usual_ns, self._shapes)
        run.compile_ns, run.collections = self._compile_ns, self._counters.collections()
        run.helpers = runs.helpers
        if isinstance(self._counters, DeviceCounters):
            run.device_tail_ns = self._counters.tail_ns
        run.has_unusual_denormals = bool(self._vitals.denormals) and not runs.have_denormals
        if model.is_idle(self._gap_ns) and not model.after_idle.is_harmless:
            run.idle_ns = self._gap_ns
        size = self._shapes.size if self._shapes else 1
        size = median_low(model.usual_sizes.copy()) if is_rare else size
        run.usual_shapes = runs.shapes_near(size)
        if is_rare:
            run.proportional_ns = sized_ns
        elif (
            self._shapes and (longer := runs.max_dimension_ratio(self._shapes)) > LARGE_INPUT_RATIO
        ):
            run.proportional_ns = typical_ns * longer
        return run

    def add_process(
        self,
        run: Evidence,
        sampler: ProcessSampler,
        before: Reading,
        thread_id: int,
        probe: GilProbe,
    ) -> None:
        """Add what other threads and the quota did since `before`.

        The new reading also keeps what slowed this run from being held against the next.
        """
        vitals, now = self._vitals, sampler.refresh(run.helpers > 0)
        run.stolen_ns = sampler.unusual_steal_ns(now, before)
        run.pool_wait_ns = sampler.pool_wait_ns(now, before, self._counters.start_ns)
        if vitals.process_involuntary or vitals.overlap:
            run.cores = sampler.cores()
            is_full = fills_cores(vitals, self._duration_ns, run.cores)
            run.is_overloaded = is_full and bool(vitals.overlap)
            if now.throttled_ns is not None and before.throttled_ns is not None:
                run.throttled_ns = now.throttled_ns - before.throttled_ns
        if vitals.cpu is not None and vitals.process_cpu is not None:
            others_ns = vitals.process_cpu - vitals.cpu
            busy = now.busy_threads(before, self._counters.start_ns, others_ns, thread_id)
            self._add_threads(run, busy, probe)

    def _add_threads(self, run: Evidence, threads: dict[int, ThreadTime], probe: GilProbe) -> None:
        """Add the other Python threads' CPU time, and the part of it that may have held the GIL."""
        for id, (name, cpu_ns, in_runs_ns) in threads.items():
            run.busy_threads[name] = run.busy_threads.get(name, 0) + cpu_ns
            run.others_in_runs_ns += in_runs_ns
            if cpu_ns > in_runs_ns and not probe.has_run(id):
                run.gil_holders[name] = run.gil_holders.get(name, 0) + cpu_ns - in_runs_ns

    def add_jobs(
        self, run: Evidence, shares: "native.JobShares | None", jobs: RecordedJobs
    ) -> None:
        """Add the jobs that took the most beyond their usual share."""
        times, run.jobs_need_the_gil = (
            (self._counters.start_ns, self._counters.end_ns),
            jobs.need_the_gil,
        )
        if shares is not None and (found := shares.compare(jobs.held, *times, run.usual_ns)):
            outside, lead, job_times = found
            run.job_times, run.lead = [JobTime(*outside)], JobTime(*lead)
            for own_ns, share, entry, id, start_ns, end_ns in job_times:
                name, is_launch = jobs.name_of(entry, id), jobs.is_launch(entry, id)
                run.job_times.append(
                    JobTime(own_ns, share, entry, name, start_ns, end_ns, is_launch)
                )

    def conclude(self, run: Evidence) -> Verdict:
        return self._with_vitals(causes.explain(run), run.throttled_ns)

    def _with_vitals(self, verdict: Verdict, throttled_ns: int | None) -> Verdict:
        shown = {
            name: getattr(self._vitals, counter) for counter, name in _COUNTER_ATTRIBUTES.items()
        }
        shown[names.THROTTLED_NS] = throttled_ns
        shown[names.COMPILE_NS] = self._compile_ns or None
        shown[names.IDLE_NS] = self._gap_ns or None
        # The verdict goes last, since a span that is full drops its oldest attributes.
        known = {name: count for name, count in shown.items() if count is not None}
        verdict.of_run = known | verdict.of_run
        return verdict


class EndedRun(NamedTuple):
    """What the judge is told of a run."""

    model: str
    step: str | None
    counters: core.RunCounters
    shapes: InputShapes | None
    size: int  # 0 for an engine's step that is unlike any before it
    jobs: RecordedJobs | None
    before: Reading  # of the process, as the run began
    is_first: bool
    failed: bool
    slowed: bool  # by us, in order to time its jobs
    compile_ns: int  # as the runtime noted
    find_compile_ns: Callable[[int, int], int] | None
    thread_id: int

    @property
    def duration_ns(self) -> int:
        return self.counters.end_ns - self.counters.start_ns

    @property
    def blocked_ns(self) -> int:
        """The time for which its thread neither ran nor waited for a core."""
        cpu_ns, queue_wait_ns, _ = self.counters.figures()
        return self.duration_ns - (cpu_ns or 0) - (queue_wait_ns or 0)

    @property
    def work_ns(self) -> float:
        """Its thread's CPU time, with that of any garbage collections meanwhile."""
        vitals = Vitals(*self.counters.counts())
        return self.duration_ns if vitals.cpu is None else vitals.cpu + (vitals.gc or 0)


class Judge:
    """Holds the baselines of one `Telemetry`, by the models' names."""

    def __init__(self) -> None:
        self.sampler = ProcessSampler()
        self.models: dict[str, Baseline] = {}
        self.monitors: dict[str, Monitor] = {}  # of the same models
        self._calls: dict[str, CallBaseline] = {}
        self._requests: dict[str, RequestBaseline] = {}
        self._evicted: set[int] = set()
        if native is not None and native.on_collection not in gc.callbacks:
            gc.callbacks.append(native.on_collection)
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        """Keep what is ordinary, but draw the child's findings from its own runs."""
        for name, baseline in self.models.items():
            for each in (baseline, *baseline.steps.values()):
                each.learn_noted()
            self.monitor(name).forget_runs()

    def baseline(self, model: str) -> Baseline:
        return self.models.get(model) or self.models.setdefault(model, self._new_baseline(model))

    def monitor(self, model: str) -> Monitor:
        return self.monitors.get(model) or self.monitors.setdefault(model, Monitor(model))

    def call_baseline(self, name: str) -> CallBaseline:
        """Return the baseline of the stages that have this name."""
        return _named(self._calls, name, CallBaseline)

    def request_baseline(self, model: str) -> RequestBaseline:
        """Return the baseline of the requests to this model's engines."""
        return _named(self._requests, model, RequestBaseline)

    def findings(self) -> list[Finding]:
        return [one for monitor in list(self.monitors.values()) for one in monitor.findings]

    def maintain(self, is_urgent: bool = True) -> None:
        """Sample the process, learn from the runs since the last time, and review the findings."""
        self.sampler.survey_if_due()
        for name, baseline in list(self.models.items()):
            kinds = baseline, *baseline.steps.copy().values()
            monitor = self.monitors.get(name)
            # A review costs about the same however few runs it has, so those wait for more.
            if not is_urgent and monitor and monitor.can_wait and all(k.can_wait for k in kinds):
                continue
            for each in kinds:
                rest_if_due()
                each.catch_up()
            if monitor:
                monitor.review(baseline, self.sampler)
        for call in list(self._calls.values()):
            rest_if_due()
            call.catch_up()
        for requests in list(self._requests.values()):
            rest_if_due()
            requests.catch_up()

    def _new_baseline(self, model: str) -> Baseline:
        """Make a baseline, and evict old ones if need be. No model has a second first run."""
        if len(self.models) >= _MAX_MODELS:
            warn("baselines are kept for %d models; those unused the longest go", _MAX_MODELS)
            by_age = sorted(self.models.copy().items(), key=lambda item: item[1].ended_ns)
            for name, _ in by_age[: _MAX_MODELS // 4]:
                self.models.pop(name, None)
                if monitor := self.monitors.pop(name, None):
                    monitor.end_findings()
                if len(self._evicted) < _MAX_EVICTED:
                    self._evicted.add(hash(name))
        baseline = Baseline(self.monitor(model).runs)
        baseline.is_cold = len(self._evicted) < _MAX_EVICTED and hash(model) not in self._evicted
        return baseline

    def verdict(self, run: EndedRun) -> Verdict | None:
        """Judge a run and learn from it, unless it failed. Return None if it was not slow."""
        whole, counters, shapes = self.baseline(run.model), run.counters, run.shapes
        model, size = whole.of_step(run.step), run.size
        start_ns, end_ns = counters.start_ns, counters.end_ns
        duration_ns = end_ns - start_ns
        gap_ns = max(0, start_ns - whole.ended_ns) if whole.ended_ns else 0
        whole.ended_ns = end_ns
        if run.is_first:
            whole.is_cold = run.failed
            if size and not run.failed:
                model.note_shapes(shapes, 0)
                model.first = Sample(size, duration_ns, counters, shapes, True, step=run.step)
                model.recent.append(model.first)
            if not run.failed:
                return _start_evidence(run, gap_ns).first_run(run.slowed)
        if not size:
            return None

        verdict = None
        is_plain = not (run.failed or run.slowed)
        work_ns = run.work_ns if model.is_short_of_cores else duration_ns
        if is_plain and model.is_within_limit(size, duration_ns, work_ns, duration_ns):
            model.note_ordinary(shapes.named if shapes else size, counters, gap_ns)
        else:
            verdict = self._compare(run, model, gap_ns)
        is_usual = verdict is None or (model.is_slower and verdict.cause not in PAUSES)
        if is_plain and is_usual and run.jobs is not None:
            model.job_shares[size.bit_length()].fold(run.jobs.held, start_ns, end_ns)
        return verdict

    def _compare(self, run: EndedRun, model: Baseline, gap_ns: int) -> Verdict | None:
        """Judge a run that the quick check could not pass as ordinary, and learn from it."""
        probe = GilProbe(run.blocked_ns > _MIN_GIL_WAIT * run.duration_ns)
        model.learn_noted()
        size, duration_ns = run.size, run.duration_ns
        is_new = not run.failed and model.note_shapes(run.shapes, duration_ns)
        window = model.slowed if run.slowed else model.plain
        basis = window if window.fit else model.plain
        verdict, is_rare = None, False
        if (fit := basis.fit) is not None:
            is_rare = run.shapes is not None and model.is_larger_than_usual(size)
            verdict = self._explain_if_slow(run, model, basis, fit, gap_ns, is_rare, is_new, probe)
        else:
            verdict = self._explain_if_early_outlier(run, model, gap_ns, is_new, probe)
        if not run.failed:
            slow, paused = verdict is not None, verdict is not None and verdict.cause in PAUSES
            model.learn(size, gap_ns, slow, is_rare, is_new and fit is not None)
            sample = Sample(size, duration_ns, run.counters, run.shapes, slow, paused, run.step)
            if not run.slowed or model.plain.fit is None:
                model.recent.append(sample)
            if window.learn(sample):
                model.publish_limits()
        return verdict

    def _explain_if_slow(
        self,
        run: EndedRun,
        model: Baseline,
        basis: DurationWindow,
        fit: Fit,
        gap_ns: int,
        is_rare: bool,
        is_new: bool,
        probe: GilProbe,
    ) -> Verdict | None:
        size, duration_ns = run.size, run.duration_ns
        typical_ns = sized_ns = fit.typical(size)
        if is_rare:
            typical_ns = fit.typical(median_low(model.usual_sizes.copy()))
        slowed_by_us = run.slowed and basis is model.plain
        is_fair = not slowed_by_us or sized_ns > typical_ns * fit.limit  # Its size alone would do.
        times, least_ns = _PLAIN_MARGINS if is_fair else _PROFILED_MARGINS
        if duration_ns <= max(typical_ns * MIN_LIMIT * times, typical_ns + least_ns):
            return None

        builder = _start_evidence(run, gap_ns)
        # A model's own time may vary widely, but that must not hide a pause.
        is_slow = duration_ns > typical_ns * fit.limit * times
        if not is_slow and builder.max_pause_ns <= typical_ns * (MIN_LIMIT - 1):
            return None

        evidence = builder.compare(model, basis.usual, typical_ns, sized_ns, is_rare)
        evidence.slowed_by_us = slowed_by_us
        verdict = self._conclude(builder, evidence, run, model, is_new, probe)
        return verdict if is_slow or verdict.cause in PAUSES else None

    def _explain_if_early_outlier(
        self, run: EndedRun, model: Baseline, gap_ns: int, is_new: bool, probe: GilProbe
    ) -> Verdict | None:
        """Judge a run that has no baseline, if it compiled or is far over the few before it."""
        may_compile = run.compile_ns or run.find_compile_ns
        if may_compile and (verdict := _start_evidence(run, gap_ns).early_compile()):
            return verdict
        size, duration_ns = run.size, run.duration_ns
        if run.slowed or not (earlier := model.plain.early_basis(size, duration_ns, model.first)):
            return None
        builder = _start_evidence(run, gap_ns)
        typical_ns = typical_of(earlier, size)
        evidence = builder.compare(model, UsualRuns(earlier), typical_ns, typical_ns, False)
        evidence.earlier_runs = len(earlier)
        return self._conclude(builder, evidence, run, model, is_new, probe)

    def _conclude(
        self,
        builder: EvidenceBuilder,
        evidence: Evidence,
        run: EndedRun,
        model: Baseline,
        is_new: bool,
        probe: GilProbe,
    ) -> Verdict:
        evidence.is_new_shape = is_new and not model.new_shape.is_harmless
        if run.jobs is not None and not run.slowed:
            builder.add_jobs(evidence, model.nearest_job_shares(run.size), run.jobs)
        builder.add_process(evidence, self.sampler, run.before, run.thread_id, probe)
        return builder.conclude(evidence)


def _named(baselines: dict[str, Kept], name: str, make: Callable[[], Kept]) -> Kept:
    if name not in baselines and len(baselines) >= _MAX_MODELS:
        baselines.clear()
    return baselines.get(name) or baselines.setdefault(name, make())


def _start_evidence(run: EndedRun, gap_ns: int) -> EvidenceBuilder:
    builder = EvidenceBuilder(run.counters, run.shapes, gap_ns)
    builder.add_compilations(run.compile_ns, run.find_compile_ns)
    return builder
