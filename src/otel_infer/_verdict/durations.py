"""How long a model's runs usually take, by the size of their input."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from statistics import median_low
from typing import Final, NamedTuple

from otel_infer._verdict.evidence import Sample, UsualRuns

WINDOW: Final = 128
_FEWEST_RUNS: Final = 16
_MOST_RUNS_BETWEEN_FITS: Final = 64
_SLOW_RUNS_BETWEEN_FITS: Final = 8
_OVERDUE_RUNS: Final = 32
_LATEST_RUNS: Final = 41  # A shift that lasts for over half of these is the new normal.
_RUNS_A_KNOT: Final = 7
_WIDEST_KNOT: Final = 1.5  # its largest size over its smallest
LEAST_LIMIT: Final = 1.75


class Fit(NamedTuple):
    """A line through the median durations of groups of like sizes."""

    sizes: list[int]
    durations: list[float]
    limit: float = LEAST_LIMIT  # A run is slow beyond so many times its typical duration.

    def typical(self, size: int) -> float:
        """Outside the sizes that it knows it errs on the long side, so as to accuse no run."""
        sizes, durations = self.sizes, self.durations
        at = bisect_left(sizes, size)
        if at == 0:
            return durations[0]
        if at == len(sizes):
            return durations[-1] * size / sizes[-1]
        part = (size - sizes[at - 1]) / (sizes[at] - sizes[at - 1])
        return durations[at - 1] + part * (durations[at] - durations[at - 1])


def _groups(samples: list[Sample]) -> Iterator[list[Sample]]:
    group: list[Sample] = []
    for size, same in groupby(sorted(samples, key=attrgetter("size")), attrgetter("size")):
        if group and (len(group) >= _RUNS_A_KNOT or size > _WIDEST_KNOT * group[0].size):
            yield group
            group = []
        group += same
    yield group


def _fit(samples: list[Sample]) -> Fit | None:
    # In a group too small for its median to resist them, slow runs have no say.
    groups = [
        group if len(group) > 2 else [one for one in group if not one.slow]
        for group in _groups(samples)
    ]
    if not any(groups):
        return None
    line = Fit(
        [median_low([one.size for one in group]) for group in groups if group],
        [max(1, median_low([one.duration_ns for one in group])) for group in groups if group],
    )
    typical = {size: line.typical(size) for size in {one.size for one in samples}}
    ratios = [one.duration_ns / typical[one.size] for one in samples]
    level = median_low(ratios[-_LATEST_RUNS:]) or 1
    # Slowness that keeps coming back, with no pause to explain it, is in the end ordinary.
    settled = len(samples) - _LATEST_RUNS if len(samples) == WINDOW else 0
    own = sorted(
        ratios[at]
        for at, one in enumerate(samples)
        if not (one.paused if at < settled else one.slow)
    )
    high = own[-min(len(own), max(5, len(own) // 10))] / (median_low(own) or 1) if own else 1
    limit = max(LEAST_LIMIT, 1 + 3 * (high - 1))
    return Fit(line.sizes, [duration * level for duration in line.durations], limit)


class Durations:
    """It takes no lock: a race between threads makes a fit come a run early or late."""

    def __init__(self) -> None:
        self.fit: Fit | None = None
        self.usual = UsualRuns([])  # as of that fit
        self._samples: deque[Sample] = deque(maxlen=WINDOW)
        self._runs_to_fit = _FEWEST_RUNS

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)
        self._runs_to_fit -= _SLOW_RUNS_BETWEEN_FITS if sample.slow else 1

    @property
    def needs_fit(self) -> bool:
        return self._runs_to_fit <= 0

    @property
    def needs_fit_now(self) -> bool:
        """Whether the fit cannot wait for the worker: there is none, or slow runs keep coming."""
        return self._runs_to_fit <= (-_OVERDUE_RUNS if self.fit else 0)

    def refit(self) -> None:
        self._runs_to_fit = min(len(self._samples) // 2, _MOST_RUNS_BETWEEN_FITS)
        if (fit := _fit(samples := list(self._samples.copy()))) is not None:
            self.usual, self.fit = UsualRuns(samples), fit
