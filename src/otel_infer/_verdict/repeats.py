"""Measures whether a model is quicker when an input shape comes again than when it is new.

A repeat must be quicker than its own first time, since some shapes are simply cheap. It must also
be quicker than the new shapes just before and after it, since much else changes a model's speed.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Final

from otel_infer._model.shapes import InputShapes
from otel_infer._verdict.evidence import Observed

_QUICKER: Final = 1.3
_QUICKER_THAN_FIRST: Final = 1.15  # which is one run, and so is less sure
_AROUND: Final = 32  # runs on each side
_NEIGHBOURS: Final = 4  # on each side
_MAX_SIZE_RATIO: Final = 4 / 3
_MIN_PAUSE_NS: Final = 5_000_000
_CALLS_PER_REQUEST: Final = 4
_MAX_PER_REVIEW: Final = 8
_REPEATS_KEPT: Final = 32
_RUNS_KEPT: Final = 1024
_CHANCE: Final = 0.05  # that noise makes a repeat quick. A busy machine gives 0.01 to 0.03.
_SIGNIFICANCE: Final = 0.001


def _follows_at_once(runs: Sequence[Observed], at: int) -> bool:
    gap_ns = runs[at].sample.counters.start_ns - runs[at - 1].sample.counters.end_ns
    return at > 0 and gap_ns < _MIN_PAUSE_NS


class Repeats:
    """The evidence for a runtime that keeps what it has built for `horizon` runs."""

    def __init__(self, horizon: int) -> None:
        self.horizon = horizon
        # Each comes after the count of runs by then. It is 1 for a repeat that was not quick.
        self._speedups: deque[tuple[int, float]] = deque(maxlen=_REPEATS_KEPT)
        self._runs = self._compared_until_ns = 0
        self._is_shown = False

    def is_new(self, run: Observed) -> bool:
        return run.shape_age > self.horizon

    def forget(self) -> None:
        self._speedups.clear()
        self._is_shown = False

    def compare(self, runs: Sequence[Observed]) -> None:
        """Take in the first repeat of each new shape, once enough runs have followed it."""
        firsts: dict[InputShapes | None, Observed] = {}
        due = []
        for at, run in enumerate(runs[: -_AROUND // 2]):
            first = firsts.pop(run.sample.shapes, None)
            if self.is_new(run):
                firsts[run.sample.shapes] = run
            if run.sample.counters.end_ns > self._compared_until_ns:
                self._runs, self._compared_until_ns = self._runs + 1, run.sample.counters.end_ns
                if first is not None and not self.is_new(run):
                    due.append((at, first))
        for at, first in due[-_MAX_PER_REVIEW:]:
            if speedup := self._speedup(runs, at, first):
                self._speedups.append((self._runs, speedup))

    def _speedup(self, runs: Sequence[Observed], at: int, first: Observed) -> float | None:
        size, own_ns = runs[at].sample.size, runs[at].unqueued_ns
        # A request's second call finds the processor awake and its caches warm, whatever its shape.
        is_warm = runs[at].shape_age <= _CALLS_PER_REQUEST and _follows_at_once(runs, at)
        sides = []
        for side in range(max(0, at - _AROUND), at), range(at + 1, len(runs))[:_AROUND]:
            alike = [
                run
                for other in side
                if self.is_new(run := runs[other])
                and size / _MAX_SIZE_RATIO <= run.sample.size <= size * _MAX_SIZE_RATIO
                and (not is_warm or _follows_at_once(runs, other))
            ]
            if len(alike) < _NEIGHBOURS - 1:
                return None
            nearest = sorted(alike, key=lambda run: abs(run.sample.size - size))[:_NEIGHBOURS]
            sides.append([run.unqueued_ns * min(1, size / run.sample.size) for run in nearest])
        speedup = min(map(median, sides)) / own_ns
        is_quickest = own_ns < min(*map(min, sides), first.unqueued_ns / _QUICKER_THAN_FIRST)
        return speedup if is_quickest and speedup >= _QUICKER else 1

    def speedup(self) -> float | None:
        """Return how many times quicker a repeat is, if that has been shown to be beyond chance.

        Some runtimes keep their kernels for each thread, and then only some repeats are quick.
        """
        recent = [one for runs, one in self._speedups if self._runs - runs < _RUNS_KEPT]
        count, quick = len(recent), [one for one in recent if one > 1]
        by_chance = sum(
            math.comb(count, some) * _CHANCE**some * (1 - _CHANCE) ** (count - some)
            for some in range(len(quick), count + 1)
        )
        if self._is_shown:
            self._is_shown = 8 * len(quick) >= count > 0
        else:
            self._is_shown = 4 * len(quick) >= count and by_chance < _SIGNIFICANCE
        return median(quick) if self._is_shown else None
