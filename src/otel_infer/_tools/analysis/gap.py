"""Splits the gap between one run and its baseline among its jobs and its verdict's causes."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Final

from otel_infer._model import attributes as names
from otel_infer._tools.analysis.baseline import SMALLEST_GAP, Baselines
from otel_infer._tools.analysis.report import RunInfo
from otel_infer._tools.analysis.runs import UNACCOUNTED, UNKNOWN

_MEASURED_BY: Final = {
    "gc": names.GC_NS,
    "compile": names.COMPILE_NS,
    "cpu_wait": names.QUEUE_WAIT_NS,
    "cpu_throttled": names.THROTTLED_NS,
}
_NEGLIGIBLE: Final = 0.1  # of the gap
# A pause also leaves caches cold, so jobs are blamed beside one only for this much of the gap.
_BESIDE_A_PAUSE: Final = 0.25


def whole_of(gap_ns: float, parts: Iterable[float]) -> float:
    """What shares are taken of. Parts exceed the gap if others shrank, or ran side by side."""
    return max(gap_ns, sum(part for part in parts if part > 0)) or 1


class Gap:
    """`blamed` holds the jobs' times above the baseline, and `explained` the causes'."""

    def __init__(self, baselines: Baselines, run: int) -> None:
        log = baselines.log
        verdict = log.slow.get(run)
        self.duration_ns = log.durations[run]
        self.baseline = baseline = baselines.of(run)
        self.times = log.self_times(run)
        self.on_device = log.on_device(run)
        self.paused: dict[str, Counter[str]] = {}  # by job, and then by cause
        for job, cause, duration_ns in log.pauses.get(run, ()):
            held = self.paused.setdefault(job, Counter())
            held[cause] += min(duration_ns, self.times[job] - held.total())

        # A job that the files' ordinary runs lack is all extra. A verdict names only a few.
        known = self.times if baseline.source == "runs" else baseline.jobs
        self.extras = {job: self.times[job] - baseline.jobs.get(job, 0.0) for job in known}
        for job in self.paused.keys() & self.extras.keys():
            self.extras[job] -= self.paused[job].total()

        self.gap_ns = 0.0
        self.is_noise = self.host_is_spared = False
        self.blamed: dict[str, float] = {}
        self.explained: dict[str, float] = {}
        if baseline.duration_ns is not None:
            self.gap_ns = self.duration_ns - baseline.duration_ns
            self.is_noise = self.gap_ns <= SMALLEST_GAP * baseline.duration_ns or not (
                verdict or baselines.excess_ns(run)
            )
            if self.times:
                self._split(verdict)
                self._spare_the_waiting_host()

    def _spare_the_waiting_host(self) -> None:
        """A slow kernel also lengthens the host job that waits for it, which is not to blame."""
        grown = {job: time for job, time in self.blamed.items() if time > 0}
        device_ns = sum(grown.pop(job, 0) for job in self.on_device)
        left_ns = max(0, self.gap_ns - sum(self.explained.values()) - device_ns)
        if device_ns and (host_ns := sum(grown.values())) > left_ns:
            self.host_is_spared = True
            self.blamed = self.blamed | {job: ns * left_ns / host_ns for job, ns in grown.items()}

    def _split(self, verdict: RunInfo | None) -> None:
        located = sum(self.paused.values(), Counter[str]())
        self.explained = {cause: float(time) for cause, time in located.items()}
        if verdict is None:
            self.blamed = self.extras
            return
        left_ns = self.gap_ns - located.total()
        jobs = self._blamable(verdict, located, left_ns)
        self.blamed = {job: self.extras[job] for job in jobs if job in self.extras}
        if (rest := left_ns - sum(self.blamed.values())) >= 1:
            # Once the verdict's own job or pause has had its time, the rest is not its doing.
            has_its_time = verdict.job in self.blamed or (jobs and verdict.cause in located)
            cause = UNKNOWN if has_its_time else verdict.cause
            self.explained[cause] = self.explained.get(cause, 0) + rest

    def _blamable(self, verdict: RunInfo, located: Counter[str], left_ns: float) -> Collection[str]:
        if verdict.own_work:
            return ()
        # A pause that no job is known to have held may be in any of them.
        adrift = any(
            verdict.vitals.get(key, 0) - located[cause] > _NEGLIGIBLE * self.gap_ns
            for cause, key in _MEASURED_BY.items()
        )
        if verdict.cause in ("job", "outside_jobs"):
            named = verdict.job if verdict.cause == "job" else UNACCOUNTED
            return (named,) if adrift else self.extras
        if verdict.cause == UNKNOWN:
            # Without its typical time, the verdict itself is missing, and may name any cause.
            return () if adrift or verdict.typical_ns is None else self.extras
        # Only where the vitals measure the cause is it known that the rest is something else.
        measured = _MEASURED_BY.get(verdict.cause) in verdict.vitals and verdict.cause in located
        if measured and not adrift and left_ns > _BESIDE_A_PAUSE * self.gap_ns:
            return self.extras
        return ()
