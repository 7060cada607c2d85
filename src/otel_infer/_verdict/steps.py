"""Estimates how long an engine's step should take, from its prompt tokens, decodes and context.

The estimate serves as the step's size, so a baseline judges steps as it does any other runs.
"""

from collections import deque
from operator import mul
from statistics import median_low
from typing import Final, NamedTuple

_MAX_CELLS: Final = 256
_STEPS_PER_CELL: Final = 5
_MIN_STEPS: Final = 3  # of a cell, before steps like them are judged
_RENEWAL_NS: Final = 10 * 10**9  # So the fit forgets far more slowly than a baseline does.
_FEW_CELLS: Final = 8  # A fit through these is too quick to be worth waiting for the worker.
_MAX_SPREAD: Final = 1.5  # A step so far over the others of its cell is left out.
_SWEEPS: Final = 60


class Work(NamedTuple):
    """What one step computes, in tokens."""

    prompt: int
    attended: int  # by its prompt tokens, all together
    decodes: int
    context: int  # that its requests had before it

    @property
    def cell(self) -> tuple[int, int, int]:
        """A key that it shares with the steps that are within a factor of two of it."""
        return self.prompt.bit_length(), self.decodes.bit_length(), self.context.bit_length()


class _Timed(NamedTuple):
    work: Work
    duration_ns: int
    end_ns: int


def _least_squares(steps: list[_Timed]) -> list[float]:
    """Return a fixed time and then the time of each kind of token, none of them negative.

    Errors are relative, so that long steps do not decide the fit for the short ones.
    """
    rows = [[count / step.duration_ns for count in (1, *step.work)] for step in steps]
    columns = list(zip(*rows, strict=True))
    products = [[sum(map(mul, one, other)) for other in columns] for one in columns]
    sums, weights = list(map(sum, columns)), [0.0] * len(columns)
    for _ in range(_SWEEPS):  # coordinate descent
        for at, row in enumerate(products):
            if row[at]:
                error = sums[at] - sum(map(mul, row, weights))
                weights[at] = max(0.0, weights[at] + error / row[at])
    return weights


class StepFit:
    """A linear fit through one kind of step, corrected for each cell in which it has seen some."""

    def __init__(self) -> None:
        self._cells: dict[tuple[int, int, int], deque[_Timed]] = {}
        self._fixed_ns, self._weights = 0.0, list[float]()
        self._corrections: dict[tuple[int, int, int], float] = {}
        self._changes = 0

    def estimate_ns(self, work: Work) -> float:
        """Return the linear fit's time, which is 0 until there is one."""
        linear_ns: float = sum(map(mul, self._weights, work), self._fixed_ns)
        return linear_ns

    def size(self, work: Work) -> int:
        """Return the expected time in microseconds, or 0 if too few steps have been like this."""
        correction = self._corrections.get(work.cell)
        return int(correction * self.estimate_ns(work) / 1000) + 1 if correction else 0

    def learn(self, work: Work, duration_ns: int, end_ns: int, is_usual: bool) -> None:
        """Note a step. A cell that is full takes only a usual one, and only now and then."""
        if (cell := self._cells.get(work.cell)) is None:
            if len(self._cells) >= _MAX_CELLS:
                del self._cells[next(iter(self._cells))]
            cell = self._cells[work.cell] = deque(maxlen=_STEPS_PER_CELL)
        if len(cell) < _STEPS_PER_CELL:
            cell.append(_Timed(work, max(1, duration_ns), end_ns))
            self._changes += _MAX_CELLS * (len(cell) >= _MIN_STEPS)
            if len(cell) == _MIN_STEPS and len(self._cells) <= _FEW_CELLS:
                self.refit()
        elif is_usual and end_ns - cell[-1].end_ns > _RENEWAL_NS:
            cell.append(_Timed(work, max(1, duration_ns), end_ns))
            self._changes += 1

    def catch_up(self) -> None:
        if self._changes > len(self._cells) // 2:
            self.refit()

    def refit(self) -> None:
        self._changes = 0
        cells = {key: list(cell.copy()) for key, cell in self._cells.copy().items()}
        cells = {key: steps for key, steps in cells.items() if len(steps) >= _MIN_STEPS}
        usual: list[_Timed] = []
        for steps in cells.values():
            limit_ns = _MAX_SPREAD * median_low(step.duration_ns for step in steps)
            usual += (step for step in steps if step.duration_ns <= limit_ns)
        fixed_ns, *weights = _least_squares(usual) if usual else [0.0]
        corrections = {
            key: median_low(
                step.duration_ns / max(1, sum(map(mul, weights, step.work), fixed_ns))
                for step in steps
            )
            for key, steps in cells.items()
        }
        self._fixed_ns, self._weights, self._corrections = fixed_ns, weights, corrections
