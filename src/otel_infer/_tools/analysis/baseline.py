"""What is ordinary for a run: other runs like it in the files, or else what its verdict says."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, median_low
from types import MappingProxyType
from typing import Final, NamedTuple

from otel_infer._tools.analysis.report import BaselineSource
from otel_infer._tools.analysis.runs import Kind, RunLog

SMALLEST_GAP: Final = 0.03  # of the typical duration
# So few runs say little about their spread, and so a gap must be larger to count.
_FEW_RUNS: Final = 10
_SMALLEST_GAP_OF_FEW: Final = 0.25
_NOISE_DEVIATIONS: Final = 6  # median absolute ones: about four standard deviations
_MOST_AVERAGED: Final = 200
# Runs this far above a verdict's typical time were kept for being slow, and are no baseline.
_ABOVE_LIVE: Final = 1.5
# These verdicts give the typical time of other inputs than the run's own.
_OF_OTHER_INPUTS: Final = ("input_size", "new_shape")


class Baseline(NamedTuple):
    source: BaselineSource
    duration_ns: float | None
    jobs: Mapping[str, float]
    runs: int = 0  # how many were averaged
    may_be_slow: bool = False  # Nothing shows that `Detail` kept any but slow runs.
    device_times: Mapping[str, float] = MappingProxyType({})  # by the job that launched the work


class _Peers:
    """The successful runs of one kind that have no verdict."""

    def __init__(self, log: RunLog, runs: Sequence[int]) -> None:
        durations = [log.durations[run] for run in runs]
        self.median_ns = median = median_low(durations)
        smallest = _SMALLEST_GAP_OF_FEW if len(runs) < _FEW_RUNS else SMALLEST_GAP
        deviation = median_low(abs(duration - median) for duration in durations)
        self.noise_ns = max(smallest * median, _NOISE_DEVIATIONS * deviation)

        def distance(run: int) -> int:
            return abs(log.durations[run] - median)

        detailed = [run for run in runs if run in log.jobs]
        self.all_detailed = len(detailed) == len(runs)
        self.wanted = min(math.ceil(len(detailed) / 5), _MOST_AVERAGED)
        # One is spare, since a run is not its own baseline.
        nearest = heapq.nsmallest(self.wanted + 1, detailed, key=distance)
        self.middle = [run for run in nearest if distance(run) <= self.noise_ns]
        self.averages: dict[int | None, Baseline] = {}  # by the run that is left out


class Baselines:
    def __init__(self, log: RunLog) -> None:
        self.log = log
        self._runs: dict[Kind, list[int]] = {}
        for run, kind in enumerate(log.kinds):
            if run not in log.slow and run not in log.errors:
                self._runs.setdefault(kind, []).append(run)
        self._peers: dict[Kind, _Peers] = {}
        self._live_ns: dict[Kind, int] = {}
        for run in log.slow:
            if typical_ns := self._typical_of_its_kind(run):
                kind = log.kinds[run]
                self._live_ns[kind] = max(self._live_ns.get(kind, 0), typical_ns)

    def _typical_of_its_kind(self, run: int) -> int | None:
        info = self.log.slow.get(run)
        return info.typical_ns if info and info.cause not in _OF_OTHER_INPUTS else None

    def _peers_of(self, kind: Kind) -> _Peers | None:
        if kind not in self._peers and kind in self._runs:
            self._peers[kind] = _Peers(self.log, self._runs[kind])
        return self._peers.get(kind)

    def excess_ns(self, run: int) -> int:
        """How far the run is above the median of its kind, or 0 if that is only noise."""
        peers = self._peers_of(self.log.kinds[run])
        excess = self.log.durations[run] - peers.median_ns if peers else 0
        return excess if peers and excess > peers.noise_ns else 0

    def outliers(self) -> list[int]:
        """The runs that stand out without having a verdict, the furthest first."""
        among_others = (runs for runs in self._runs.values() if len(runs) > 1)
        found = [run for runs in among_others for run in runs if self.excess_ns(run)]
        return sorted(found, key=self.excess_ns, reverse=True)

    def of(self, run: int) -> Baseline:
        log = self.log
        typical_ns = log.slow[run].typical_ns if run in log.slow else None
        if run in log.jobs and (found := self._from_files(run)):
            return found
        if typical_ns is not None or run in log.job_typicals:
            return Baseline("verdict", typical_ns, log.job_typicals.get(run, {}))
        return Baseline("none", None, {})

    def _from_files(self, run: int) -> Baseline | None:
        kind = self.log.kinds[run]
        if (peers := self._peers_of(kind)) is None:
            return None
        live_ns = self._typical_of_its_kind(run) or self._live_ns.get(kind)
        if live_ns and not kind.profiled and peers.median_ns > _ABOVE_LIVE * live_ns:
            return None
        # Among many, a run's own part in the mean is too small to be worth another average.
        left_out = run if peers.wanted < _FEW_RUNS and run in peers.middle else None
        if left_out not in peers.averages:
            runs = [other for other in peers.middle if other != left_out][: peers.wanted]
            if not runs:
                return None
            picked = peers.all_detailed and bool(self.log.trace_ids[run])
            peers.averages[left_out] = self._average(runs, picked and kind not in self._live_ns)
        return peers.averages[left_out]

    def _average(self, runs: Sequence[int], may_be_slow: bool) -> Baseline:
        totals: dict[str, int] = {}
        launched = Counter[str]()
        for run in runs:
            launched.update(self.log.device_times(run))
            for job, time in self.log.self_times(run).items():
                totals[job] = totals.get(job, 0) + time
        jobs = {job: total / len(runs) for job, total in totals.items()}
        duration_ns = fmean(self.log.durations[run] for run in runs)
        device_times = {job: total / len(runs) for job, total in launched.items()}
        return Baseline("runs", duration_ns, jobs, len(runs), may_be_slow, device_times)
