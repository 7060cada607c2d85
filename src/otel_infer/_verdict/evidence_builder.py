"""Gathers the evidence on one run. Ordinary runs never come here."""

import gc
from collections.abc import Callable
from statistics import median_low
from typing import Final, NamedTuple

from otel_infer._core import core, native
from otel_infer._core.fallback import Vitals
from otel_infer._model import attributes as names
from otel_infer._model.shapes import InputShapes
from otel_infer._verdict import causes
from otel_infer._verdict.baseline import LARGE_INPUT_RATIO, Baseline, DurationWindow
from otel_infer._verdict.causes import Verdict
from otel_infer._verdict.evidence import Evidence, JobTime
from otel_infer._verdict.sampler import ProcessSampler, Reading

_MIN_COMPILE_CPU_NS: Final = 50_000_000
_MIN_COMPILE_NS: Final = 1_000_000
_COUNTER_ATTRIBUTES: Final = {
    "queue_wait": names.QUEUE_WAIT_NS,
    "gc": names.GC_NS,
    "voluntary": names.VOLUNTARY_SWITCHES,
    "involuntary": names.INVOLUNTARY_SWITCHES,
    "minor_faults": names.MINOR_FAULTS,
    "major_faults": names.MAJOR_FAULTS,
}


class RecordedJobs(NamedTuple):
    """A run's jobs, still in the recorder or the native buffer."""

    held: "core.Recorder | native.Buffer"
    name_of: Callable[[int, int], str]  # from an entry's index and its id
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

    def compilation(self) -> Verdict | None:
        """Judge a run that has no baseline, if it mostly compiled. Most recompile that early."""
        if self._compile_ns < max(self._duration_ns / 2, _MIN_COMPILE_NS):
            return None
        return self._with_vitals(causes.early_compile(self._duration_ns, self._compile_ns), None)

    @property
    def may_have_paused_ns(self) -> float:
        cpu_ns = self._vitals.cpu
        off_core = 0 if cpu_ns is None else self._duration_ns - cpu_ns
        return off_core + (self._vitals.own_gc or 0) + self._compile_ns

    def compare(
        self,
        model: Baseline,
        basis: DurationWindow,
        typical_ns: float,
        sized_ns: float,
        is_rare: bool,
    ) -> Evidence:
        """Set the run beside the usual ones.

        `sized_ns` is typical of this run's size, and so is `typical_ns` unless that `is_rare`.
        """
        runs, usual_ns = basis.usual, min(self._duration_ns, sized_ns)
        usual = runs.vitals(usual_ns)
        run = Evidence(self._duration_ns, typical_ns, self._vitals, usual, usual_ns, self._shapes)
        run.compile_ns, run.collections = self._compile_ns, self._counters.collections()
        run.helpers = runs.helpers
        if model.is_idle(self._gap_ns) and not model.after_idle.is_harmless:
            run.idle_ns = self._gap_ns
        size = self._shapes.size if self._shapes else 1
        size = median_low(model.usual_sizes.copy()) if is_rare else size
        run.usual_shapes = runs.shapes_near(size)
        if is_rare:
            run.proportional_ns = sized_ns
        elif self._shapes and (longer := runs.stretch(self._shapes)) > LARGE_INPUT_RATIO:
            run.proportional_ns = typical_ns * longer
        return run

    def add_process(self, run: Evidence, sampler: ProcessSampler, before: Reading) -> None:
        """Add what other threads and the quota did since `before`.

        The new reading also keeps what slowed this run from being held against the next.
        """
        vitals, now = self._vitals, sampler.refresh()
        if vitals.cpu is not None and vitals.process_cpu is not None:
            others_ns = vitals.process_cpu - vitals.cpu
            run.busy_threads = now.busy_threads(before, self._counters.start_ns, others_ns)
        if vitals.process_involuntary:
            run.cores = sampler.cores()
            if now.throttled_ns is not None and before.throttled_ns is not None:
                run.throttled_ns = now.throttled_ns - before.throttled_ns

    def add_jobs(
        self, run: Evidence, shares: "native.JobShares | None", jobs: RecordedJobs
    ) -> None:
        """Add the jobs that took the most beyond their usual share."""
        times = self._counters.start_ns, self._counters.end_ns
        if shares is not None and (found := shares.compare(jobs.held, *times, run.usual_ns)):
            run.jobs_need_the_gil, (outside, job_times) = jobs.need_the_gil, found
            run.job_times = [JobTime(*outside)]
            for own_ns, share, entry, number, start_ns, end_ns in job_times:
                name = jobs.name_of(entry, number)
                run.job_times.append(JobTime(own_ns, share, entry, name, start_ns, end_ns))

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
