"""Finds what is typical for a run, and splits the gap above that among its jobs and causes."""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean, median_low
from types import MappingProxyType
from typing import Final, NamedTuple

from otel_infer._model import attributes as names
from otel_infer._tools.analysis.results import BaselineSource, RunInfo
from otel_infer._tools.analysis.run_log import UNACCOUNTED, UNKNOWN, PeerGroup, RunLog

_MIN_GAP: Final = 0.03  # of the typical duration
# So few runs say little about their spread, and so a gap must be larger to count.
_FEW_RUNS: Final = 10
_MIN_GAP_OF_FEW: Final = 0.25
_MIN_OUTLIER_OF_FEW: Final = 0.75  # as for a verdict
_NOISE_DEVIATIONS: Final = 6  # median absolute ones: about four standard deviations
_MAX_AVERAGED: Final = 200
# Runs this far above a verdict's typical time were kept for being slow, and are no baseline.
_MAX_RATIO_TO_LIVE: Final = 1.5
# These verdicts give the typical time of other inputs than the run's own.
_INPUT_CAUSES: Final = ("input_size", "new_shape")
_VITAL_BY_CAUSE: Final = {
    "gc": names.GC_NS,
    "compile": names.COMPILE_NS,
    "cpu_wait": names.QUEUE_WAIT_NS,
    "cpu_throttled": names.THROTTLED_NS,
}
_NEGLIGIBLE_SHARE: Final = 0.1  # of the gap
# A pause also leaves caches cold, so jobs are blamed beside one only for this much of the gap.
_MIN_SHARE_BESIDE_PAUSE: Final = 0.25


class RunBaseline(NamedTuple):
    """The typical times for one run: of the whole, and of each job."""

    source: BaselineSource
    duration_ns: float | None
    jobs: Mapping[str, float]
    runs: int = 0  # how many were averaged
    may_be_slow: bool = False  # Nothing shows that `Detail` kept any but slow runs.
    device_times: Mapping[str, float] = MappingProxyType({})  # by the job that launched the work


class _Peers:
    """The statistics of a peer group's successful runs that have no verdict."""

    def __init__(self, log: RunLog, runs: Sequence[int]) -> None:
        durations = [log.durations[run] for run in runs]
        self.median_ns = median = median_low(durations)
        min_gap = _MIN_GAP_OF_FEW if len(runs) < _FEW_RUNS else _MIN_GAP
        deviation = median_low(abs(duration - median) for duration in durations)
        self.noise_ns = max(min_gap * median, _NOISE_DEVIATIONS * deviation)

        def distance(run: int) -> int:
            return abs(log.durations[run] - median)

        detailed = [run for run in runs if run in log.jobs]
        self.all_detailed = len(detailed) == len(runs)
        self.sample_size = min(math.ceil(len(detailed) / 5), _MAX_AVERAGED)
        # There is one more than needed, since a run is not its own baseline.
        nearest = heapq.nsmallest(self.sample_size + 1, detailed, key=distance)
        self.near_median = [run for run in nearest if distance(run) <= self.noise_ns]
        self.averages: dict[int | None, RunBaseline] = {}  # by the run that is left out


class BaselineFinder:
    """Finds each run's baseline: from its peers in the files, or else from its verdict."""

    def __init__(self, log: RunLog) -> None:
        self.log = log
        self._runs: dict[PeerGroup, list[int]] = {}
        for run, group in enumerate(log.peer_groups):
            if run not in log.slow and run not in log.errors:
                self._runs.setdefault(group, []).append(run)
        self._peers: dict[PeerGroup, _Peers] = {}
        self._live_ns: dict[PeerGroup, int] = {}
        for run in log.slow:
            if typical_ns := self._live_typical_ns(run):
                group = log.peer_groups[run]
                self._live_ns[group] = max(self._live_ns.get(group, 0), typical_ns)

    def _live_typical_ns(self, run: int) -> int | None:
        info = self.log.slow.get(run)
        return info.typical_ns if info and info.cause not in _INPUT_CAUSES else None

    def _peers_of(self, group: PeerGroup) -> _Peers | None:
        if group not in self._peers and group in self._runs:
            self._peers[group] = _Peers(self.log, self._runs[group])
        return self._peers.get(group)

    def excess_ns(self, run: int) -> int:
        """Return how far the run is above its peers' median, or 0 if that is only noise."""
        peers = self._peers_of(self.log.peer_groups[run])
        excess = self.log.durations[run] - peers.median_ns if peers else 0
        return excess if peers and excess > peers.noise_ns else 0

    def outliers(self) -> list[int]:
        """Return the runs that stand out without having a verdict, the furthest first."""
        outliers = []
        for group, runs in self._runs.items():
            # A rare input, such as a long one, has few peers, and one of any two is the slower.
            peers = self._peers_of(group) if 1 < len(runs) < _FEW_RUNS else None
            least_ns = _MIN_OUTLIER_OF_FEW * peers.median_ns if peers else 0
            outliers += [run for run in runs if len(runs) > 1 and self.excess_ns(run) > least_ns]
        return sorted(outliers, key=self.excess_ns, reverse=True)

    def of(self, run: int) -> RunBaseline:
        log = self.log
        typical_ns = log.slow[run].typical_ns if run in log.slow else None
        if run in log.jobs and (from_files := self._from_files(run)):
            return from_files
        if typical_ns is not None or run in log.job_typicals:
            return RunBaseline("verdict", typical_ns, log.job_typicals.get(run, {}))
        return RunBaseline("none", None, {})

    def _from_files(self, run: int) -> RunBaseline | None:
        group = self.log.peer_groups[run]
        if (peers := self._peers_of(group)) is None:
            return None
        live_ns = self._live_typical_ns(run) or self._live_ns.get(group)
        if live_ns and not group.profiled and peers.median_ns > _MAX_RATIO_TO_LIVE * live_ns:
            return None
        # Among many, a run's own part in the mean is too small to be worth another average.
        left_out = run if peers.sample_size < _FEW_RUNS and run in peers.near_median else None
        if left_out not in peers.averages:
            runs = [other for other in peers.near_median if other != left_out][: peers.sample_size]
            if not runs:
                return None
            picked = peers.all_detailed and bool(self.log.trace_ids[run])
            peers.averages[left_out] = self._average(runs, picked and group not in self._live_ns)
        return peers.averages[left_out]

    def _average(self, runs: Sequence[int], may_be_slow: bool) -> RunBaseline:
        totals: dict[str, int] = {}
        launched = Counter[str]()
        for run in runs:
            launched.update(self.log.device_times(run))
            for job, time in self.log.self_times(run).items():
                totals[job] = totals.get(job, 0) + time
        jobs = {job: total / len(runs) for job, total in totals.items()}
        duration_ns = fmean(self.log.durations[run] for run in runs)
        device_times = {job: total / len(runs) for job, total in launched.items()}
        return RunBaseline("runs", duration_ns, jobs, len(runs), may_be_slow, device_times)


def share_denominator(gap_ns: float, parts: Iterable[float]) -> float:
    """Return what shares are taken of. Parts exceed the gap if others shrank, or overlapped."""
    return max(gap_ns, sum(part for part in parts if part > 0)) or 1


class Gap:
    """One run's time above its baseline, split between jobs (`blamed`) and causes (`explained`)."""

    def __init__(self, baselines: BaselineFinder, run: int) -> None:
        log = baselines.log
        verdict = log.slow.get(run)
        self.duration_ns = log.durations[run]
        self.baseline = baseline = baselines.of(run)
        self.times = log.self_times(run)
        self.on_device = log.on_device(run)
        self.paused: dict[str, Counter[str]] = {}  # by job, and then by cause
        for job, cause, duration_ns in log.pauses.get(run, ()):
            pauses = self.paused.setdefault(job, Counter())
            pauses[cause] += min(duration_ns, self.times[job] - pauses.total())

        # A job that the files' ordinary runs lack is all extra. A verdict names only a few.
        known = self.times if baseline.source == "runs" else baseline.jobs
        self.extras = {job: self.times[job] - baseline.jobs.get(job, 0.0) for job in known}
        for job in self.paused.keys() & self.extras.keys():
            self.extras[job] -= self.paused[job].total()

        self.gap_ns = 0.0
        self.is_noise = self.host_is_discounted = False
        self.blamed: dict[str, float] = {}
        self.explained: dict[str, float] = {}
        if baseline.duration_ns is not None:
            self.gap_ns = self.duration_ns - baseline.duration_ns
            stands_out = verdict or baselines.excess_ns(run)
            self.is_noise = not stands_out or self.gap_ns <= _MIN_GAP * baseline.duration_ns
            if self.times:
                self._split(verdict)
                self._discount_host_waits()

    def _discount_host_waits(self) -> None:
        """Blame host jobs only for what device jobs leave, since they wait for a slow kernel."""
        grown = {job: time for job, time in self.blamed.items() if time > 0}
        device_ns = sum(grown.pop(job, 0) for job in self.on_device)
        left_ns = max(0, self.gap_ns - sum(self.explained.values()) - device_ns)
        if device_ns and (host_ns := sum(grown.values())) > left_ns:
            self.host_is_discounted = True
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
        """Return the jobs that may be blamed, given the verdict and the pauses placed in jobs."""
        if verdict.own_work:
            return ()
        # A pause that no job is known to have held may be in any of them.
        has_unplaced_pause = any(
            verdict.vitals.get(key, 0) - located[cause] > _NEGLIGIBLE_SHARE * self.gap_ns
            for cause, key in _VITAL_BY_CAUSE.items()
        )
        if verdict.cause in ("job", "outside_jobs"):
            named = verdict.job if verdict.cause == "job" else UNACCOUNTED
            return (named,) if has_unplaced_pause else self.extras
        if verdict.cause == UNKNOWN:
            # Without its typical time, the verdict itself is missing, and may name any cause.
            return () if has_unplaced_pause or verdict.typical_ns is None else self.extras
        # Only where the vitals measure the cause is it known that the rest is something else.
        measured = _VITAL_BY_CAUSE.get(verdict.cause) in verdict.vitals and verdict.cause in located
        if measured and not has_unplaced_pause and left_ns > _MIN_SHARE_BESIDE_PAUSE * self.gap_ns:
            return self.extras
        return ()
