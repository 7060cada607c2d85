"""Judges a whole call, such as a generation, and a request's wait for its batch.

A call's excess is what its runs took beyond their baselines, what it took beyond the usual between
them, and what an unusual number of runs accounts for.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any, Final, NamedTuple

from otel_infer._core import core
from otel_infer._core.fallback import Vitals
from otel_infer._model import attributes as names
from otel_infer._util.text import counted, duration, truncate_attribute
from otel_infer._verdict.baseline import (
    LARGE_INPUT_RATIO,
    MIN_EXCESS_NS,
    MIN_LIMIT,
    WINDOW,
    Baseline,
    DurationWindow,
    Fit,
)
from otel_infer._verdict.causes import (
    FIRST_RUN,
    MIN_REPORTED_SHARE,
    PAUSES,
    is_routine,
    name_cause,
    verdict_attributes,
)
from otel_infer._verdict.evidence import UNKNOWN, Part, Sample

# What no run is given, so that only a call's verdict can count it.
CALL_CAUSES: Final = ("output_length", "processing", "queue")
_ALIKE: Final = 1.5  # Two slowdowns that differ by less may both be the machine's.
_MANY_RUNS: Final = 8  # A pause that holds up so many would have held up any more too.


class RunSummary(NamedTuple):
    """What a call learns from one of its runs."""

    kind: tuple[str, str | None]  # its model and its kind of step
    step_index: int | None
    size: int
    counters: core.RunCounters
    fit: Fit | None  # its baseline's, as it ended
    verdict: dict[str, Any]  # its `infer.slow.` attributes
    is_on_device: bool = False
    judging_ns: int = 0  # that we then took, if it was slow

    @property
    def label(self) -> str:
        """What a sentence calls it."""
        model, step = self.kind
        return f"step {self.step_index} ({step})" if step else f"a run of {model[:200]!r}"


def slow_runs_part(worst: Mapping[str, Any], label: str, runs: int, excess_ns: float) -> Part:
    """Describe the runs of a call that were slow for one cause, quoting the `worst` verdict."""
    cause, is_ours = worst[names.SLOW_CAUSE], worst.get(names.SLOW_OWN_WORK, False)
    clause = f"{label} took {worst[names.SLOW_EXPLANATION].removesuffix('.')}"
    if runs > 1:
        clause = f"{runs} runs took {duration(excess_ns)} too long, and {clause}"
    stretches = cause in PAUSES and runs >= _MANY_RUNS
    return Part(cause, excess_ns, clause, is_ours, worst.get(names.SLOW_JOB), stretches)


@dataclass(slots=True)
class _Slowness:
    """The runs of a call that were slow for one cause."""

    worst: RunSummary
    worst_ns: float = 0
    excess_ns: float = 0
    runs: int = 0

    def part(self) -> Part:
        return slow_runs_part(self.worst.verdict, self.worst.label, self.runs, self.excess_ns)


@dataclass(slots=True)
class CallTotals:
    """Sums up the runs of one call, in memory that does not grow with them."""

    model: str = ""  # of the last
    runs: int = 0
    size: int = 0
    runs_ns: int = 0
    cpu_ns: float = 0
    typical_runs_ns: float = 0
    gc_ns: float = 0
    queue_wait_ns: float = 0
    preprocessing_ns: int = 0
    judging_ns: int = 0
    is_on_device: bool = False
    generates: bool = False  # whether its runs are steps, so that more of them mean more tokens
    unjudged: RunSummary | None = None  # a slow run with no typical time, such as a model's first
    slowness: dict[str, _Slowness] = field(default_factory=dict)
    _fits: dict[tuple[str, str | None], Fit] = field(default_factory=dict)
    _latest: str = ""  # the cause of the last run, if it was slow

    def add(self, run: RunSummary) -> None:
        duration_ns = run.counters.end_ns - run.counters.start_ns
        vitals = Vitals(*run.counters.counts())
        self.model = run.kind[0]
        self.runs += 1
        self.size += run.size
        self.runs_ns += duration_ns
        self.judging_ns += run.judging_ns
        self.cpu_ns += vitals.cpu or 0
        self.gc_ns += vitals.gc or 0
        self.queue_wait_ns += vitals.queue_wait or 0
        self.is_on_device |= run.is_on_device
        self.generates |= run.kind[1] is not None
        if run.verdict and names.SLOW_EXCESS_NS not in run.verdict:
            self.unjudged = self.unjudged or run
            return
        # A slowdown that lasts soon moves the runs' baseline, but not the fit that the call keeps.
        fit = self._fits.setdefault(run.kind, run.fit) if run.fit else None
        typical_ns = fit.typical(run.size) if fit else duration_ns
        self.typical_runs_ns += typical_ns
        excess_ns = max(duration_ns - typical_ns, run.verdict.get(names.SLOW_EXCESS_NS, 0))
        is_still_slow = duration_ns > MIN_LIMIT * typical_ns
        self._latest = run.verdict.get(names.SLOW_CAUSE, self._latest * is_still_slow)
        if self._latest:
            slowness = self.slowness.setdefault(self._latest, _Slowness(run))
            slowness.runs += 1
            slowness.excess_ns += excess_ns
            if run.verdict and excess_ns > slowness.worst_ns:
                slowness.worst, slowness.worst_ns = run, excess_ns


class CallBaseline:
    """What is ordinary for the calls of one name. It takes no lock, as a race costs one sample."""

    def __init__(self) -> None:
        self._counts = Baseline()  # whose sizes are the calls' numbers of runs
        self._between_runs = DurationWindow()
        self._typical_ns: deque[float] = deque(maxlen=WINDOW)
        self._waits_ns: deque[int] = deque(maxlen=WINDOW)
        self._requests = DurationWindow()

    def catch_up(self) -> None:
        for window in (self._between_runs, self._requests):
            if window.needs_fit:
                window.refit()

    def verdict(
        self, counters: core.RunCounters, totals: CallTotals, failed: bool
    ) -> dict[str, Any]:
        """Judge a call and learn from it, unless it failed. Return its verdict's attributes."""
        duration_ns = counters.end_ns - counters.start_ns
        if (run := totals.unjudged) is not None:
            others_ns = sum(slowness.excess_ns for slowness in totals.slowness.values())
            least_ns = others_ns if run.verdict[names.SLOW_CAUSE] == FIRST_RUN else duration_ns / 2
            if run.counters.end_ns - run.counters.start_ns > least_ns:
                said = (
                    f"{run.label[0].upper()}{run.label[1:]}: {run.verdict[names.SLOW_EXPLANATION]}"
                )
                return {**run.verdict, names.SLOW_EXPLANATION: truncate_attribute(said)}
        # A generation works between every two steps, and any other call works on its inputs.
        size = max(1, totals.runs if totals.generates else totals.size)
        between_ns = max(0, duration_ns - totals.runs_ns - totals.judging_ns)
        usual_ns, limit = self._between_runs.expect(size, between_ns)
        excess_ns = max(0, between_ns - usual_ns)
        for slowness in totals.slowness.values():
            excess_ns += slowness.excess_ns
        unjudged_ns = duration_ns - totals.judging_ns  # Our own work makes no call slow.
        typical_ns, more = max(1.0, unjudged_ns - excess_ns), []
        if is_rare := self._counts.is_larger_than_usual(totals.runs) and len(self._typical_ns) > 8:
            more = [self._more_runs(totals, typical_ns)]
            typical_ns -= more[0].ns
        reported: list[Part] = []
        if unjudged_ns > max(typical_ns * MIN_LIMIT, typical_ns + MIN_EXCESS_NS):
            between, *pauses = _between_runs(counters, totals, between_ns, usual_ns)
            parts = [*(one.part() for one in totals.slowness.values()), between, *pauses, *more]
            reported = name_cause(parts, unjudged_ns - typical_ns, typical_ns)
            # The time between runs may vary widely, as with texts that are cut to one length.
            if reported[0] is between and between_ns <= usual_ns * limit:
                reported = []
        if not failed:
            self._counts.learn(totals.runs, 0, bool(reported), is_rare, False)
            self._typical_ns.append(typical_ns)
            is_slow_between = bool(reported) and between_ns > usual_ns * limit
            self._between_runs.learn(Sample(size, between_ns, counters, None, is_slow_between))
        if reported and totals.judging_ns >= MIN_REPORTED_SHARE * (duration_ns - typical_ns):
            clause = f"otel-infer took {duration(totals.judging_ns)} to judge its slow runs"
            reported.append(Part(UNKNOWN, totals.judging_ns, clause, is_ours=True))
        verdict = verdict_attributes(duration_ns, typical_ns, reported) if reported else {}
        return {} if not verdict or is_routine(verdict) else verdict

    def _more_runs(self, totals: CallTotals, expected_ns: float) -> Part:
        usual = median_low(self._counts.usual_sizes.copy())
        extra_ns = max(0, expected_ns - median_low(self._typical_ns.copy()))
        if totals.runs <= LARGE_INPUT_RATIO * usual:
            extra_ns = 0
        if totals.generates:
            clause = f"it generated for {counted(totals.runs, 'step')} against the usual {usual}"
            return Part("output_length", extra_ns, clause)
        clause = f"its input took {counted(totals.runs)} against the usual {usual}"
        return Part("input_size", extra_ns, clause)

    def request_verdict(
        self, counters: core.RunCounters, wait_ns: int, of_batch: dict[str, Any]
    ) -> dict[str, Any]:
        """Judge a request that waited so long for a batch, which has that verdict or none."""
        batch_ns = counters.end_ns - counters.start_ns
        duration_ns = wait_ns + batch_ns
        typical_ns, limit = self._requests.expect(1, duration_ns)
        usual_ns = median_low(self._waits_ns.copy() or [wait_ns])
        is_slow = duration_ns > max(typical_ns * limit, typical_ns + MIN_EXCESS_NS)
        self._waits_ns.append(wait_ns)
        self._requests.learn(Sample(1, duration_ns, counters, None, is_slow))
        if not is_slow or 2 * (wait_ns - usual_ns) < duration_ns - typical_ns:
            return of_batch
        clause = (
            f"it waited {duration(wait_ns)} for its batch, against the usual {duration(usual_ns)}"
        )
        return verdict_attributes(duration_ns, typical_ns, [Part("queue", wait_ns, clause)])


def _between_runs(
    counters: core.RunCounters, totals: CallTotals, between_ns: int, usual_ns: float
) -> list[Part]:
    """Share out a call's extra time outside its runs: first what no pause explains, then those."""
    vitals, left = Vitals(*counters.counts()), max(0, between_ns - usual_ns)
    collected = min(left, max(0, (vitals.gc or 0) - totals.gc_ns))
    waited = min(left - collected, max(0, (vitals.queue_wait or 0) - totals.queue_wait_ns))
    left -= collected + waited
    times = f"{duration(between_ns)} against {duration(usual_ns)}"
    slowdown = totals.cpu_ns / (totals.typical_runs_ns or 1)
    if slowdown > _ALIKE and usual_ns + left < _ALIKE * slowdown * usual_ns:
        cause, clause = UNKNOWN, f"the time outside its runs was {times}, and they slowed alike"
    elif 2 * totals.preprocessing_ns > between_ns:
        cause, clause = "processing", f"preparing its input took most of {times} outside its runs"
    elif totals.is_on_device:
        cause, clause = "device", f"it waited for its device outside its runs, for {times}"
    elif vitals.cpu is None or vitals.cpu - totals.cpu_ns - totals.judging_ns < usual_ns + left / 2:
        cause, clause = UNKNOWN, f"the time outside its runs was {times}, and not seen to be work"
    else:
        cause, clause = "processing", f"the work between and after its runs took {times}"
    return [
        Part(cause, left, clause),
        Part("gc", collected, f"Python's garbage collector held it up for {duration(collected)}"),
        Part("cpu_wait", waited, f"outside its runs it had no core for {duration(waited)}"),
    ]
