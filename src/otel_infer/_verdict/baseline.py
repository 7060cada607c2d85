"""What is ordinary for one model. Every part of it is bounded."""

from collections import deque
from dataclasses import dataclass
from typing import Any, Final

from otel_infer._core import native
from otel_infer._model.shapes import InputShapes, NamedShapes
from otel_infer._verdict.durations import WINDOW, Durations

_MOST_SHAPES: Final = 512
LARGER: Final = 1.5  # times the largest usual inputs
_RARE_RUNS: Final = 4  # of a window. With more, a large input is usual.
SHORTEST_IDLE_NS: Final = 500_000_000
_IDLE_GAPS: Final = 10  # times a long one among the usual gaps between runs
_BRIEF_RUNS: Final = 3  # for each that is learned in full


@dataclass(slots=True)
class Circumstance:
    """One such as a new shape, which explains nothing in a model that it seldom slows."""

    ordinary_runs: int = 0
    slow_runs: int = 0

    @property
    def is_harmless(self) -> bool:
        return self.ordinary_runs >= self.slow_runs + 3

    def learn(self, slow: bool) -> None:
        self.slow_runs += slow
        self.ordinary_runs += not slow


@dataclass(slots=True)
class Allowance:
    """Lets the next few runs at some shapes teach only their durations, if they are not slow.

    Reading a run's vitals and folding in its jobs is most of what judging it costs.
    """

    shapes: InputShapes | None
    under_ns: int
    until: int  # the number of a run
    left: int = _BRIEF_RUNS


class Baseline:
    def __init__(self) -> None:
        self.runs = 0
        self.is_cold = True
        self.ended_ns = 0
        self.plain = Durations()
        self.slowed = Durations()  # of the runs that we slowed in order to time their jobs
        self.new_shape, self.after_idle = Circumstance(), Circumstance()
        self.gaps: deque[int] = deque(maxlen=32)
        # Newest first. Without the GIL, an index from the end can overshoot during an append.
        self.usual_sizes: deque[int] = deque(maxlen=WINDOW)
        # Each size comes after its run's number.
        self.rare_sizes: deque[tuple[int, int]] = deque(maxlen=WINDOW // 4)
        self.allowances: dict[NamedShapes | None, Allowance] = {}
        self._steps: dict[str, Baseline] = {}
        self._shapes: set[int] = set()
        self._job_shares: dict[int, Any] = {}

    def of_step(self, kind: str) -> "Baseline":
        """Each kind of step in a generation has its own, so a prefill is not a slow decode."""
        return self._steps.get(kind) or self._steps.setdefault(kind, Baseline())

    def meets(self, shapes: str) -> bool:
        """Whether these are new. Once there are too many to remember, none is called so."""
        if hash(shapes) in self._shapes or len(self._shapes) >= _MOST_SHAPES:
            return False
        self._shapes.add(hash(shapes))
        return True

    def is_larger_than_usual(self, size: int) -> bool:
        usual = self.usual_sizes
        if len(usual) < _RARE_RUNS or size <= LARGER * min(usual[0], usual[1], usual[2]):
            return False
        # Not the very largest, or one input just under the bar would raise it by half.
        if size <= LARGER * sorted(usual.copy())[-1 - len(usual) // 50]:
            return False
        recent = (rare for number, rare in self.rare_sizes.copy() if number > self.runs - WINDOW)
        return sum(size <= LARGER * rare for rare in recent) < _RARE_RUNS

    def is_idle(self, gap_ns: int) -> bool:
        if gap_ns < SHORTEST_IDLE_NS or len(gaps := sorted(self.gaps.copy())) < 8:
            return False
        return gap_ns > _IDLE_GAPS * gaps[-3]

    def learn(self, size: int, gap_ns: int, slow: bool, is_rare: bool, is_new: bool) -> None:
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

    def allow(self, shapes: InputShapes | None, under_ns: float) -> None:
        """Only a full window has enough runs with vitals to spare the next ones."""
        if self.runs >= WINDOW:
            if len(self.allowances) >= _MOST_SHAPES:
                self.allowances = {}
            allowance = Allowance(shapes, int(under_ns), self.runs + WINDOW)
            self.allowances[shapes.named if shapes else None] = allowance

    def job_shares(self, size: int) -> Any:
        """Shares change slowly with the size, so one table serves until it doubles."""
        tables, octave = self._job_shares, size.bit_length()
        return tables.get(octave) or tables.setdefault(octave, native.JobShares())

    def nearest_job_shares(self, size: int) -> Any:
        tables, octave = self._job_shares, size.bit_length()
        return tables.get(octave) or tables.get(octave - 1) or tables.get(octave + 1)
