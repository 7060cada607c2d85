"""Remembers for hours how long a model's runs took, where a baseline forgets within 30 runs."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Final, NamedTuple

from otel_infer._verdict.baseline import RECENT_RUNS, Fit, fit_line
from otel_infer._verdict.evidence import Sample

SLOWER: Final = 1.25
_STEADY: Final = 1.1
_FASTER: Final = 1 / 1.5
_MIN_RUNS: Final = 64
_FULL_RUNS: Final = 256
_MAX_RUNS: Final = 512
_RUNS_BETWEEN_FITS: Final = 16
_RUNS_PER_BAND: Final = 5  # of sizes, before runs in that band are compared
_BANDS_PER_OCTAVE: Final = 3
_LEARNING_INTERVAL_NS: Final = 10 * 10**9
_SNAPSHOT_INTERVAL_NS: Final = 600 * 10**9
_SNAPSHOT_GROWTH: Final = 1.5  # of the runs that it holds, after which one is due sooner
_ACCEPTANCE_NS: Final = 24 * 3600 * 10**9  # after which a slowdown is the new normal


class Circumstances(NamedTuple):
    """What, beside its inputs, decides how long a model takes."""

    version: str | None
    threads: int | None
    concurrency: float
    gap_ns: float  # between two runs
    has_denormals: bool
    shares: Mapping[int, Mapping[str, float]]  # of each job by its name, for each octave of sizes


def _band(size: int) -> int:
    return round(_BANDS_PER_OCTAVE * math.log2(size))


class Reference:
    """The durations of one kind of run by their size, and the circumstances at the time."""

    def __init__(self) -> None:
        self._start_again()

    def _start_again(self) -> None:
        self.ratios = deque[float | None](maxlen=RECENT_RUNS)  # of the latest runs to the reference
        self.circumstances: Circumstances | None = None
        self.fit: Fit | None = None
        self._samples: deque[Sample] = deque(maxlen=_MAX_RUNS)
        self._bands = Counter[int]()
        self._learned_ns = self._snapshot_ns = self._steady_ns = self._unfitted = 0
        self._latest_ns = self._snapshot_runs = 0

    def compare(self, runs: Sequence[Sample | None]) -> None:
        """Compare new runs with the reference, which learns from them unless they are slower.

        None stands for a run that does not count.
        """
        for start in range(0, len(runs), _MIN_RUNS // 2):
            few = runs[start : start + _MIN_RUNS // 2]
            if self.fit is not None:
                self.ratios.extend([self._ratio(run, self.fit) for run in few])
            if counted := list(filter(None, few)):
                self._learn(counted)

    def _ratio(self, run: Sample | None, fit: Fit) -> float | None:
        if run is None or self._bands[_band(run.size)] < _RUNS_PER_BAND:
            return None
        return run.duration_ns / fit.typical(run.size)

    def _learn(self, runs: Sequence[Sample]) -> None:
        now_ns = self._latest_ns = runs[-1].counters.end_ns
        is_full = len(self.ratios) == RECENT_RUNS
        is_outdated = self._steady_ns and now_ns - self._steady_ns > _ACCEPTANCE_NS
        if is_full and (is_outdated or self.level(RECENT_RUNS) < _FASTER):
            self._start_again()
        if self.level() >= SLOWER:
            return
        self._steady_ns = now_ns
        wanted = [run._replace(shapes=None) for run in runs if not run.slow and self._wants(run)]
        self._samples.extend(wanted)
        self._unfitted += len(wanted)
        # A few more runs hardly move a fit through hundreds.
        if len(self._samples) >= _MIN_RUNS and self._unfitted >= _RUNS_BETWEEN_FITS:
            self._unfitted = 0
            self.fit = fit_line(list(self._samples))
            self._bands = Counter(_band(sample.size) for sample in self._samples)

    def _wants(self, run: Sample) -> bool:
        if len(self._samples) < _FULL_RUNS or self._bands[_band(run.size)] < _RUNS_PER_BAND:
            return True
        is_due = run.counters.end_ns - self._learned_ns > _LEARNING_INTERVAL_NS
        self._learned_ns = run.counters.end_ns if is_due else self._learned_ns
        return is_due

    def level(self, runs: int = _MIN_RUNS // 2) -> float:
        """Return how many times as long as the reference the very latest runs take."""
        return median(list(filter(None, list(self.ratios)[-runs:])) or [1.0])

    @property
    def slower_for_ns(self) -> int:
        return self._latest_ns - self._steady_ns

    def wants_snapshot(self, has_jobs: bool) -> bool:
        """Say whether the present circumstances should be noted as those of the reference."""
        noted = self.circumstances
        is_due = self._steady_ns - self._snapshot_ns > _SNAPSHOT_INTERVAL_NS
        if noted is not None and has_jobs and not noted.shares:
            # Waiting for a steadier moment could leave a slowdown with no job to name.
            is_wanted = self.level() < SLOWER
        else:
            is_due |= len(self._samples) >= _SNAPSHOT_GROWTH * self._snapshot_runs
            is_wanted = noted is None or (is_due and max(self.level(), self.level(8)) <= _STEADY)
        if is_wanted:
            self._snapshot_ns, self._snapshot_runs = self._steady_ns, max(1, len(self._samples))
        return is_wanted
