"""Shares a slow run's excess time out among its causes, and names the largest.

A cause is a function that yields a `Part` from the `Evidence`. To add one, write that function and
have `_Attribution` take it. The measured ones, in pauses.py, are taken first, as parts may overlap.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from otel_infer._model import attributes as names
from otel_infer._util.text import counted, duration, truncate_attribute
from otel_infer._verdict.evidence import UNKNOWN, Evidence, JobTime, Part
from otel_infer._verdict.pauses import TIME_SLICE_NS, faults, pauses

FIRST_RUN: Final = "first_run"
PAUSES: Final = ("compile", "gc", "gil", "overload", "cpu_wait", "cpu_throttled", "page_faults")

_ROUTINE_TURNS: Final = 3  # for the server's loop, an exporter and a client, say
_SIZE_TOLERANCE: Final = 1.5  # on the time that a size accounts for
_MIN_JOB_SLOWDOWN: Final = 2  # times a job's baseline
_MAX_WAKING_SLOWDOWN: Final = 4  # of a job, after a pause
MIN_REPORTED_SHARE: Final = 0.1  # of the excess
_EXTRA_WORK: Final = ("job", "outside_jobs", "input_size", "output_length")
_GUESSES_AT_THE_WORK: Final = (UNKNOWN, "input_size", "after_idle")  # which a launch does not time
_PYTHON_PAUSES: Final = ("gc", "gil")


@dataclass(slots=True)
class Verdict:
    """A slow run's cause, with the attributes that its span and its jobs' spans get."""

    cause: str
    of_run: dict[str, Any]
    of_jobs: dict[int, dict[str, Any]] = field(default_factory=dict)  # attributes, by entry
    is_our_doing: bool = False  # whether one of our workers is the cause

    @property
    def summary(self) -> dict[str, Any]:
        """Its `infer.slow.` attributes, without the run's vitals."""
        return {key: one for key, one in self.of_run.items() if key.startswith(names.SLOW_PREFIX)}

    @property
    def holds_for_a_launch(self) -> bool:
        """Whether its cause is something that held up the host, and so shows in a launch's time."""
        return self.cause not in _GUESSES_AT_THE_WORK

    def note_launch(self) -> None:
        """Say in the explanation that its times are not the model's."""
        said = f"{self.of_run[names.SLOW_EXPLANATION]} These are the host's times for the launch."
        self.of_run[names.SLOW_EXPLANATION] = truncate_attribute(said)


def _device_tail(run: Evidence) -> Iterator[Part]:
    """Yield the time for which a device that was timed worked on alone."""
    clause = f"its device was still working {duration(run.device_tail_ns)} after the launch"
    yield Part("device", run.device_tail_ns, clause)


def _input_size(run: Evidence) -> Iterator[Part]:
    """Yield the time that a larger input than usual accounts for."""
    if run.shapes is None or run.usual_shapes is None or not run.proportional_ns:
        return
    fits = _SIZE_TOLERANCE * run.proportional_ns
    # Attention costs the square of the length. Only work on a core gets the benefit of that.
    squared = run.proportional_ns * run.shapes.size / run.usual_shapes.size
    fits = max(fits, min(_SIZE_TOLERANCE * squared, run.vitals.cpu or 0))
    own, usual = run.shapes.largest(run.usual_shapes), run.usual_shapes.largest(run.shapes)
    clause = f"the input was {own} against the usual {usual}"
    yield Part("input_size", fits - run.typical_ns, clause)


class _Attribution:
    """Hands the excess out to the causes in turn, until none of it is left."""

    def __init__(self, run: Evidence) -> None:
        self.run = run
        self.excess = self.left = run.duration_ns - run.typical_ns
        self.parts: list[Part] = []
        self.take(pauses(run))
        # A larger input needs more memory, so its faults are part of what its size costs.
        self.expected = run.typical_ns + self.take(_input_size(run))
        self.take(faults(run))
        self.pauses = [part for part in self.parts if part.cause != "input_size"]
        self.gc_ns_by_job = self._place_collections()
        self.take(_device_tail(run))
        if run.vitals.cpu is not None and run.vitals.gc is not None:
            self.take(self._other_causes())

    def take(self, parts: Iterable[Part]) -> float:
        """Give each part its time, or what is left of the excess, and return their total."""
        before = self.left
        for part in parts:
            if (ns := min(part.ns, self.left)) > 0:
                self.parts.append(part._replace(ns=ns))
                self.left -= ns
        return before - self.left

    def _place_collections(self) -> dict[JobTime, int]:
        """Return the time that this thread's garbage collections took in each job.

        Each goes to the innermost job that held it. One in no job goes to the time outside the
        jobs, if that is long enough to hold it.
        """
        placed: dict[JobTime, int] = {}
        jobs = self.run.job_times
        outside = next((job for job in jobs if job.entry is None), None)
        for start, end in self.run.collections:
            holders = [job for job in jobs if job.start_ns <= start < end <= job.end_ns]
            holder = min(holders, key=lambda job: job.end_ns - job.start_ns, default=outside)
            if holder and self.run.jobs_need_the_gil:
                held = placed.get(holder, 0) + end - start
                if self.excess_of(holder) >= held / 2:
                    placed[holder] = held
        return placed

    def excess_of(self, job: JobTime) -> float:
        """Return how much longer than expected a job took."""
        return job.own_ns - job.share * self.expected

    def unplaced_pauses(self, job: JobTime) -> list[Part]:
        """Return the pauses whose moment is not known, and that may have fallen in this job."""
        placed = sum(self.gc_ns_by_job.values())
        is_native = job.entry is not None and not self.run.jobs_need_the_gil
        return [
            part._replace(ns=max(0, part.ns - placed)) if part.cause == "gc" else part
            for part in self.pauses
            if not (is_native and part.cause in _PYTHON_PAUSES)
        ]

    def _blame(self, job: JobTime) -> Part | None:
        """Blame a job for time that no pause explains, if the other jobs did not slow alike."""
        usual = job.share * self.expected
        held = self.gc_ns_by_job.get(job, 0)
        own = job.own_ns - held - sum(part.ns for part in self.unplaced_pauses(job))
        paused_elsewhere = sum(part.ns for part in self.pauses) - held
        rest = self.run.duration_ns - job.own_ns - paused_elsewhere
        slowdown = max(1, rest / (self.expected - usual)) if job.share < 0.9 else 1
        if own <= _MIN_JOB_SLOWDOWN * usual * slowdown:
            return None
        if job.entry is None:
            return Part("outside_jobs", own - usual, self._describe(job))
        return Part("job", own - usual, self._describe(job), job=job.name)

    def _describe(self, job: JobTime) -> str:
        usual = job.share * self.expected
        against = f" against {duration(usual)}" if usual >= 1 else ", and is not in ordinary runs"
        if job.entry is None:
            return f"the time outside its jobs was {duration(job.own_ns)}{against}"
        return f"the job {job.name[:200]!r} took {duration(job.own_ns)}{against}"

    def _may_be_waking(self, job: JobTime) -> bool:
        """Waking up would show before the jobs, or a little in one that is most of the run."""
        is_mild = job.own_ns <= _MAX_WAKING_SLOWDOWN * job.share * self.expected
        return bool(self.run.idle_ns) and (job.entry is None or (job.share >= 0.5 and is_mild))

    def _waits_for_device(self, job: JobTime) -> bool:
        """Say whether the host may have waited for a device there: in a launch, or after one."""
        if job.entry is not None:
            return job.is_launch
        before_any = self.excess_of(self.run.lead) if self.run.lead else 0
        is_on_device = any(other.is_launch for other in self.run.job_times)
        return is_on_device and before_any < self.excess_of(job) / 2

    def _other_causes(self) -> Iterator[Part]:
        """Yield the causes that are inferred, for the time that no measurement explains."""
        run = self.run
        if run.is_new_shape and run.shapes is not None:
            clause = f"it was the first run with {run.shapes.largest(run.usual_shapes)}"
            yield Part("new_shape", self.left, clause)
        if run.slowed_by_us:
            return
        on_device = [job for job in run.job_times if self._waits_for_device(job)]
        on_host = [job for job in run.job_times if job not in on_device]
        blamed = list(filter(None, (self._blame(j) for j in on_host if not self._may_be_waking(j))))
        blamed.sort(key=lambda part: -part.ns)
        if run.has_unusual_denormals:
            where = f", and {blamed[0].clause}" if blamed else ""
            clause = f"it computed with subnormal numbers, which ordinary runs do not{where}"
            yield Part("denormals", run.extra("cpu"), clause)
        waited = min(self.left, sum(max(0, self.excess_of(job)) for job in on_device))
        clause = f"it waited about {duration(waited)} longer than usual for its device"
        yield from sorted([Part("device", waited, clause), *blamed], key=lambda part: -part.ns)
        if run.idle_ns:
            clause = f"it was the first run after a pause of {duration(run.idle_ns)}"
            yield Part("after_idle", self.left, clause)

    def job_attributes(self) -> dict[int, dict[str, Any]]:
        """Return each job's typical time and the pause that held it up, by its entry."""
        found: dict[int, dict[str, Any]] = {}
        for job in self.run.job_times:
            if job.entry is None:
                continue
            attributes = found[job.entry] = {}
            attributes[names.JOB_TYPICAL_NS] = round(job.share * self.expected)
            if (
                job.is_launch
                and (waited := self.excess_of(job)) >= MIN_REPORTED_SHARE * self.excess
            ):
                attributes.update({names.PAUSE_CAUSE: "device", names.PAUSE_NS: round(waited)})
                continue
            collected = self.gc_ns_by_job.get(job, 0)
            held = [(float(collected), "gc")]
            over, all_over = self.excess_of(job) - collected, self.run.duration_ns - self.expected
            for part in self.unplaced_pauses(job):
                # What all else together is too small to account for must be this pause.
                others = all_over - sum(self.gc_ns_by_job.values()) - part.ns
                held.append((min(over - others, part.ns), part.cause))
            ns, cause = max(held)
            if ns >= MIN_REPORTED_SHARE * self.excess and cause != UNKNOWN:
                attributes.update({names.PAUSE_CAUSE: cause, names.PAUSE_NS: round(ns)})
        return found


def _describe_unexplained(run: Evidence, left: float) -> str:
    if run.slowed_by_us:
        return f"otel-infer slowed it in order to time its jobs, by up to {duration(left)}"
    clause = f"{duration(left)} is unexplained"
    if run.vitals.cpu is None or run.vitals.gc is None:
        return f"{clause}, as its pauses could not be measured"
    clause += f", with the thread on a core for {duration(run.vitals.cpu)}"
    return f"{clause} and {'no job standing out' if run.job_times else 'no jobs to compare'}"


def name_cause(parts: Iterable[Part], excess: float, typical_ns: float) -> list[Part]:
    """Return the parts that are worth reporting, after the one that names the cause."""
    ordered = sorted(parts, key=lambda part: -part.ns)
    named = ordered[0]
    work = next((part for part in ordered if part.cause in _EXTRA_WORK), None)
    # Extra work also waits for its turn. Without it, the wait would have been this much shorter.
    if work and named.stretches and work.ns > named.ns * typical_ns / (typical_ns + work.ns):
        named = work if work.ns >= named.ns / 4 else named
    if sum(part.ns for part in ordered if part.cause == UNKNOWN) > excess / 2:
        named = next(part for part in ordered if part.cause == UNKNOWN)
    least_ns = MIN_REPORTED_SHARE * excess
    return [named, *(part for part in ordered if part is not named and part.ns >= least_ns)]


def is_routine(verdict: Mapping[str, Any]) -> bool:
    """Say whether a verdict is only that other threads had their turn, as on any machine."""
    if verdict[names.SLOW_CAUSE] not in ("cpu_wait", "overload"):
        return False
    excess_ns: int = verdict[names.SLOW_EXCESS_NS]
    turns_ns: int = min(_ROUTINE_TURNS * TIME_SLICE_NS, 2 * verdict[names.SLOW_TYPICAL_NS])
    return excess_ns <= 1.25 * TIME_SLICE_NS or excess_ns < turns_ns


def verdict_attributes(
    duration_ns: int, typical_ns: float, reported: list[Part], earlier_runs: int = 0
) -> dict[str, Any]:
    """Return the attributes that every verdict with a typical time has."""
    against = f"a typical {duration(typical_ns)}"
    if earlier_runs:
        against = f"{duration(typical_ns)} in the {counted(earlier_runs, 'run')} before it"
    clauses = "; ".join(part.clause for part in reported)
    sentence = f"{duration(duration_ns)} against {against}: {clauses}."
    attributes: dict[str, Any] = {
        names.SLOW_CAUSE: reported[0].cause,
        names.SLOW_TYPICAL_NS: round(typical_ns),
        names.SLOW_EXCESS_NS: duration_ns - round(typical_ns),
        names.SLOW_EXPLANATION: truncate_attribute(sentence),
    }
    if reported[0].job is not None:
        attributes[names.SLOW_JOB] = reported[0].job
    if any(part.is_ours for part in reported):
        attributes[names.SLOW_OWN_WORK] = True
    return attributes


def explain(run: Evidence) -> Verdict:
    """Give the verdict on a slow run that has others to be compared with."""
    attribution = _Attribution(run)
    parts = list(attribution.parts)
    if attribution.left > 0:
        clause = _describe_unexplained(run, attribution.left)
        parts.append(Part(UNKNOWN, attribution.left, clause, run.slowed_by_us))
    named, *_ = reported = name_cause(parts, attribution.excess, run.typical_ns)
    if run.slowed_by_us and not any(part.is_ours and part.cause == UNKNOWN for part in reported):
        clause = "otel-infer also slowed it in order to time its jobs"
        reported.append(Part(UNKNOWN, 0, clause, is_ours=True))
    attributes = verdict_attributes(run.duration_ns, run.typical_ns, reported, run.earlier_runs)
    is_our_doing = named.is_ours and named.cause != UNKNOWN
    return Verdict(named.cause, attributes, attribution.job_attributes(), is_our_doing)


def early_compile(duration_ns: int, compile_ns: int) -> Verdict:
    """Give the verdict on a run that compiled before its model had a baseline."""
    sentence = (
        f"{duration(duration_ns)}, with no baseline yet: it spent {duration(compile_ns)} compiling."
    )
    return Verdict("compile", {names.SLOW_CAUSE: "compile", names.SLOW_EXPLANATION: sentence})


def first_run(duration_ns: int, compile_ns: int, faults: float | None, slowed: bool) -> Verdict:
    """Give the verdict on a model's first run."""
    clauses = [f"{duration(duration_ns)} for the model's first run, which has no baseline"]
    if compile_ns:
        clauses.append(f"it spent {duration(compile_ns)} compiling")
    if faults:
        clauses.append(f"it took {faults:,.0f} page faults")
    if slowed:
        clauses.append("otel-infer also slowed it in order to time its jobs")
    attributes: dict[str, Any] = {
        names.SLOW_CAUSE: FIRST_RUN,
        names.SLOW_EXPLANATION: f"{'; '.join(clauses)}.",
    }
    if slowed:
        attributes[names.SLOW_OWN_WORK] = True
    return Verdict(FIRST_RUN, attributes)
