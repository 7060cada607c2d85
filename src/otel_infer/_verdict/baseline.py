"""Learns how long a model's runs ordinarily take for each input size, in bounded memory."""

import math
from array import array
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter
from statistics import median_low
from typing import Final, NamedTuple

from otel_infer._core import core, native
from otel_infer._model.shapes import InputShapes, NamedShapes, input_shapes
from otel_infer._verdict.evidence import Sample, UsualRuns
from otel_infer._verdict.steps import StepFit

WINDOW: Final = 128
RECENT_RUNS: Final = 192  # from which findings are drawn
_MIN_RUNS: Final = 16
_MIN_RUNS_ALONE: Final = 24
_FITS_IN_A_BACKLOG: Final = 32  # A shorter one would leave a fit that hid the slow runs after it.
_MAX_RUNS_BETWEEN_FITS: Final = 64
_SLOW_RUNS_BETWEEN_FITS: Final = 8
_OVERDUE_RUNS: Final = 32
LATEST_RUNS: Final = 41  # A shift that lasts for over half of these is the new normal.
_RUNS_PER_KNOT: Final = 7
_MAX_KNOT_WIDTH: Final = 1.5  # its largest size over its smallest
MIN_LIMIT: Final = 1.75
MIN_EXCESS_NS: Final = 1_000_000  # of a slow run
_MAX_SHAPES: Final = 512
_STEADY_RUNS: Final = 40  # the latest that a steady model learns from, of however many are noted
_MIN_RUNS_TO_BE_STEADY: Final = 512
_RUNS_GLANCED_AT: Final = 7
_MAX_STEADY_RATIO: Final = 1.15
LARGE_INPUT_RATIO: Final = 1.5  # times the largest usual inputs
_LARGE_RUN_RATIO: Final = 2  # times the median input. The workers keep out of such a run's way.
_RARE_RUNS: Final = 4  # of a window. With more, a large input is usual.
_MIN_IDLE_NS: Final = 500_000_000
_IDLE_GAPS: Final = 10  # times a long one among the usual gaps between runs
# With no baseline yet, a run is slow only if it is this far over each of the few before it.
_EARLY_LIMIT: Final = 5
_MIN_EARLY_EXCESS_NS: Final = 20_000_000

# An ordinary run's shapes, or its size if they do not give it, its counters and the gap before it.
_Noted = tuple[NamedShapes | int | None, core.RunCounters, int]


class Fit(NamedTuple):
    """A line through the median durations of groups of like sizes."""

    sizes: list[int]
    durations: list[float]
    limit: float = MIN_LIMIT  # A run is slow beyond so many times its typical duration.

    def typical(self, size: int) -> float:
        """Interpolate the duration for a size.

        Outside the sizes that it knows it errs on the long side, so as to accuse no run.
        """
        sizes, durations = self.sizes, self.durations
        at = bisect_left(sizes, size)
        if at == 0:
            return durations[0]
        if at == len(sizes):
            return durations[-1] * size / sizes[-1]
        part = (size - sizes[at - 1]) / (sizes[at] - sizes[at - 1])
        return durations[at - 1] + part * (durations[at] - durations[at - 1])


def _size_groups(samples: list[Sample]) -> Iterator[list[Sample]]:
    """Split the samples into groups of like sizes, each of which gives one knot of the fit."""
    group: list[Sample] = []
    for size, same in groupby(sorted(samples, key=attrgetter("size")), attrgetter("size")):
        if group and (len(group) >= _RUNS_PER_KNOT or size > _MAX_KNOT_WIDTH * group[0].size):
            yield group
            group = []
        group += same
    yield group


def fit_line(samples: list[Sample]) -> Fit | None:
    """Fit durations to sizes."""
    # In a group too small for its median to resist them, slow runs have no say.
    groups = [
        group if len(group) > 2 else [sample for sample in group if not sample.slow]
        for group in _size_groups(samples)
    ]
    if not any(groups):
        return None
    return Fit(
        [median_low([sample.size for sample in group]) for group in groups if group],
        [max(1, median_low([sample.duration_ns for sample in group])) for group in groups if group],
    )


def limit_for(ratios: Iterable[float]) -> float:
    """Return how many times its typical duration is slow, given those of the ordinary runs."""
    spread = sorted(ratios) or [1.0]
    # About the 90th percentile, but four outliers cannot set it.
    rank = min(len(spread), max(5, len(spread) // 10))
    high = spread[-rank] / (median_low(spread) or 1)
    return max(MIN_LIMIT, 1 + 3 * (high - 1))


def _fit(samples: list[Sample]) -> Fit | None:
    """Fit durations to sizes, at the latest runs' level, with a limit that suits their spread."""
    if (line := fit_line(samples)) is None:
        return None
    typical = {size: line.typical(size) for size in {sample.size for sample in samples}}
    ratios = [sample.duration_ns / typical[sample.size] for sample in samples]
    level = median_low(ratios[-LATEST_RUNS:]) or 1
    # Slowness that keeps coming back, with no pause to explain it, is in the end ordinary.
    oldest = len(samples) - LATEST_RUNS if len(samples) > WINDOW * 3 // 4 else 0
    limit = limit_for(
        ratios[at]
        for at, sample in enumerate(samples)
        if not (sample.paused if at < oldest else sample.slow)
    )
    return Fit(line.sizes, [duration * level for duration in line.durations], limit)


def typical_of(few: list[Sample], size: int) -> float:
    """Estimate the duration for a size from too few runs to fit, erring on the long side."""
    return median_low(one.duration_ns * max(1, size / one.size) for one in few)


def _weight(sample: Sample) -> int:
    """Return for how many runs a sample counts toward the next fit."""
    return _SLOW_RUNS_BETWEEN_FITS if sample.slow else 1


class DurationWindow:
    """A model's latest runs, and the fit through them.

    It takes no lock: a race between threads only makes a fit come a run early or late.
    """

    def __init__(self) -> None:
        self.fit: Fit | None = None
        self.usual = UsualRuns([])  # as of that fit
        self._samples: deque[Sample] = deque(maxlen=WINDOW)
        self._runs_to_fit, self._fits_to_skip = _MIN_RUNS, 0
        self._judged_weight = 0  # of the runs that `learn` was given since that fit

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)
        self._runs_to_fit -= _weight(sample)

    def learn(self, sample: Sample) -> bool:
        """Add a run. If the fit cannot wait for the worker, renew it and return True.

        It cannot wait if there is none, or if slow runs keep coming.
        """
        self.add(sample)
        self._judged_weight += _weight(sample)
        # Ordinary runs that were only noted must not leave a lone slow one to pay for the fit.
        is_late = self._runs_to_fit <= -_OVERDUE_RUNS and self._judged_weight >= _OVERDUE_RUNS
        is_overdue = is_late if self.fit else self.needs_fit
        if is_overdue:
            self.refit()
        return is_overdue

    def expect(self, size: int, duration_ns: int) -> tuple[float, float]:
        """Return the typical duration, and how many times that is slow, even with no fit yet."""
        if (fit := self.fit) is not None:
            return fit.typical(size), fit.limit
        earlier = self.early_basis(size, duration_ns, None)
        return (typical_of(earlier, size) if earlier else duration_ns), MIN_LIMIT

    def early_basis(self, size: int, duration_ns: int, first: Sample | None) -> list[Sample]:
        """Return the few runs so far, if a run of this size and duration is far over them all.

        The model's `first` run counts only while there is no other.
        """
        earlier = [one for one in self._samples.copy() if not one.slow] or (
            [first] if first else []
        )
        # They may have been shorter, and attention costs the square of the length.
        times = [one.duration_ns * max(1, size / one.size) ** 2 for one in earlier]
        longest = max(times, default=math.inf)
        is_slow = duration_ns > max(longest * _EARLY_LIMIT, longest + _MIN_EARLY_EXCESS_NS)
        return earlier if is_slow else []

    @property
    def needs_fit(self) -> bool:
        return self._runs_to_fit <= 0

    def refit(self) -> None:
        self._runs_to_fit = min(len(self._samples) // 2, _MAX_RUNS_BETWEEN_FITS)
        samples, self._judged_weight = list(self._samples.copy()), 0
        # Runs that overlap slow one another. While enough do not, those show the model's own time.
        alone = [sample for sample in samples if not sample.is_shared]
        if len(alone) >= _MIN_RUNS_ALONE:
            samples, self._fits_to_skip = alone, _FITS_IN_A_BACKLOG
        elif self._fits_to_skip:
            self._fits_to_skip -= 1
            return
        if (fit := _fit(samples)) is not None:
            self.usual, self.fit = UsualRuns(samples), fit


@dataclass(slots=True)
class SlowRunTally:
    """Counts how runs went in one circumstance, such as a new shape.

    A circumstance explains nothing in a model that it seldom slows.
    """

    ordinary_runs: int = 0
    slow_runs: int = 0

    @property
    def is_harmless(self) -> bool:
        return self.ordinary_runs >= self.slow_runs + 3

    def learn(self, slow: bool) -> None:
        self.slow_runs += slow
        self.ordinary_runs += not slow


class Baseline(core.BaselineBase):
    """All that is learned about one model.

    For an ordinary run, the C core reads `limits`, and adds to `unlearned` and `job_shares`.
    """

    def __init__(self, recent: deque[Sample] | None = None, step: str | None = None) -> None:
        """It adds each run to `recent`, from which the model's findings are drawn."""
        self.recent, self.step = deque(maxlen=0) if recent is None else recent, step
        self.first: Sample | None = None
        self.runs = 0
        self.is_cold = True
        self.is_short_of_cores = False  # by its finding
        self.is_quiet = False  # whether its model shows no sign of any finding
        self.plain = DurationWindow()
        self.slowed = DurationWindow()  # of the runs that we slowed in order to time their jobs
        self.new_shape, self.after_idle = SlowRunTally(), SlowRunTally()
        self.gaps: deque[int] = deque(maxlen=32)
        # Newest first. Without the GIL, an index from the end can overshoot during an append.
        self.usual_sizes: deque[int] = deque(maxlen=WINDOW)
        # Each size comes after its run's number.
        self.rare_sizes: deque[tuple[int, int]] = deque(maxlen=WINDOW // 4)
        self.steps: dict[str, Baseline] = {}
        self.step_fit = StepFit()  # which gives an engine's steps their sizes
        self._shapes: dict[int, int] = {}  # the first duration of each, until it comes again
        self.unlearned: deque[_Noted] = deque(maxlen=2 * RECENT_RUNS)
        # Shares change slowly with the size, so one table serves until that doubles.
        self.job_shares: dict[int, native.JobShares] = defaultdict(
            getattr(native, "JobShares", None)
        )

    def of_step(self, kind: str | None) -> "Baseline":
        """Return the baseline of one kind of step, so that a prefill is not a slow decode."""
        if kind is None:
            return self
        return self.steps.get(kind) or self.steps.setdefault(kind, Baseline(self.recent, kind))

    def note_shapes(self, shapes: InputShapes | None, duration_ns: int) -> bool:
        """Note these shapes, and say whether they are new. None is, once there are too many."""
        if shapes is None:
            return False
        if (first_ns := self._shapes.get(key := hash(shapes.text))) is None:
            if has_room := len(self._shapes) < _MAX_SHAPES:
                self._shapes[key] = duration_ns
            return has_room
        # While most shapes are new, they set the baseline, and only a repeat shows what they cost.
        if first_ns > max(MIN_LIMIT * duration_ns, duration_ns + MIN_EXCESS_NS):
            self.new_shape.learn(slow=True)
        self._shapes[key] = 0
        return False

    def note_ordinary(
        self, inputs: NamedShapes | int, counters: core.RunCounters, gap_ns: int
    ) -> None:
        """Queue an ordinary run, for the worker to learn from."""
        self.unlearned.append((inputs, counters, gap_ns))

    def learn_noted(self) -> None:
        with suppress(IndexError):  # Another thread may take the last one.
            spare, previous = self._count_spare_runs(), object()
            while self.unlearned:
                inputs, _, gap_ns = noted = self.unlearned.popleft()
                if (spare := spare - 1) >= 0 and inputs is previous and gap_ns < _MIN_IDLE_NS:
                    self.runs += 1
                    continue
                sample, previous = self._as_sample(noted), inputs
                is_new = self.note_shapes(sample.shapes, sample.duration_ns)
                self.learn(sample.size, gap_ns, False, False, is_new)
                if spare < 0:
                    self.plain.add(sample)
                    self.recent.append(sample)

    def _as_sample(self, noted: _Noted) -> Sample:
        inputs, counters, _ = noted
        shapes = None if isinstance(inputs, int) else input_shapes(inputs or ())
        size = inputs if isinstance(inputs, int) else shapes.size if shapes else 1
        duration_ns = counters.end_ns - counters.start_ns
        return Sample(size, duration_ns, counters, shapes, False, False, self.step)

    def _count_spare_runs(self) -> int:
        """Return how many of the oldest noted runs have times that a steady model can do without.

        Whatever takes more runs than the rest to show would have made the very latest slower.
        """
        noted, fit = self.unlearned, self.plain.fit
        spare = len(noted) - _STEADY_RUNS
        if spare <= 0 or not (fit and self.is_quiet) or self.runs < _MIN_RUNS_TO_BE_STEADY:
            return 0
        latest = [self._as_sample(noted[-1 - back]) for back in range(_RUNS_GLANCED_AT)]
        ratio = median_low(one.duration_ns / fit.typical(one.size) for one in latest)
        return spare if ratio < _MAX_STEADY_RATIO else 0

    @property
    def can_wait(self) -> bool:
        """Whether the runs that are only noted are few, or like those that it has learned from."""
        if self.plain.needs_fit or (noted := len(self.unlearned)) > RECENT_RUNS:
            return False
        with suppress(IndexError):  # A slow run's thread may take them meanwhile.
            return noted <= min(self.runs, RECENT_RUNS // 2) or self._count_spare_runs() > 0
        return False

    def catch_up(self) -> None:
        """Learn from the runs that were only noted, and renew the fits that are due."""
        self.learn_noted()
        self.step_fit.catch_up()
        for durations in (self.plain, self.slowed):
            if durations.needs_fit:
                durations.refit()
                self.publish_limits()

    def publish_limits(self) -> None:
        """Tell the C core up to which size, and under which duration, a run is surely ordinary."""
        if (fit := self.plain.fit) is not None and self.usual_sizes:
            knots = chain.from_iterable(zip(fit.sizes, fit.durations, strict=True))
            limits = MIN_LIMIT, fit.limit, self.is_short_of_cores, MIN_EXCESS_NS
            fields = *limits, self._largest_usual_size(), *knots
            self.limits = array("d", fields).tobytes()
            self.large_size = _LARGE_RUN_RATIO * median_low(self.usual_sizes.copy())

    def set_short_of_cores(self, is_short: bool) -> None:
        if is_short != self.is_short_of_cores:
            self.is_short_of_cores = is_short
            self.publish_limits()

    def _largest_usual_size(self) -> float:
        # Not from the very largest, or one input just under the bar would raise it by half.
        usual = sorted(self.usual_sizes.copy())
        return LARGE_INPUT_RATIO * usual[-1 - len(usual) // 50]

    def is_larger_than_usual(self, size: int) -> bool:
        """Say whether an input is both far larger than the usual ones, and rare."""
        usual = self.usual_sizes
        if len(usual) < _RARE_RUNS or size <= LARGE_INPUT_RATIO * min(usual[0], usual[1], usual[2]):
            return False
        if size <= self._largest_usual_size():
            return False
        recent = (rare for number, rare in self.rare_sizes.copy() if number > self.runs - WINDOW)
        return sum(size <= LARGE_INPUT_RATIO * rare for rare in recent) < _RARE_RUNS

    def is_idle(self, gap_ns: int) -> bool:
        """Say whether a gap between two runs was far longer than the usual ones."""
        if gap_ns < _MIN_IDLE_NS or len(gaps := sorted(self.gaps.copy())) < 8:
            return False
        return gap_ns > _IDLE_GAPS * gaps[-3]

    def learn(self, size: int, gap_ns: int, slow: bool, is_rare: bool, is_new: bool) -> None:
        """Count a run's size and the gap before it. Its duration goes to a `DurationWindow`."""
        if is_new:
            self.new_shape.learn(slow)
        if self.is_idle(gap_ns):
            self.after_idle.learn(slow)
        self.runs += 1
        self.gaps.append(gap_ns)
        if is_rare:
            self.rare_sizes.append((self.runs, size))
        else:
            self.usual_sizes.appendleft(size)

    def nearest_job_shares(self, size: int) -> "native.JobShares | None":
        tables, octave = self.job_shares, size.bit_length()
        return tables.get(octave) or tables.get(octave - 1) or tables.get(octave + 1)
