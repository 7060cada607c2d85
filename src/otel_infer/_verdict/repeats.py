"""Measures whether a model is quicker when an input shape comes again than when it is new.

A repeat is compared with the runs of new shapes just before and after it, and not with its own
first time. So nothing else that has changed the model's speed can pass for the effect.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Final

from otel_infer._verdict.evidence import Observed

_QUICKER: Final = 1.3
_AROUND: Final = 32  # runs on each side
_NEIGHBOURS: Final = 4  # on each side
_MAX_SIZE_RATIO: Final = 4 / 3
_MIN_PAUSE_NS: Final = 5_000_000
_MAX_PER_REVIEW: Final = 8
_REPEATS_KEPT: Final = 32
_CHANCE: Final = 0.05  # that noise makes a repeat quick. A busy machine gives 0.01 to 0.03.
_SIGNIFICANCE: Final = 0.001


def _follows_at_once(runs: Sequence[Observed], at: int) -> bool:
    gap_ns = runs[at].sample.counters.start_ns - runs[at - 1].sample.counters.end_ns
    return at > 0 and gap_ns < _MIN_PAUSE_NS


class Repeats:
    """The evidence for a runtime that keeps what it has built for `horizon` runs."""

    def __init__(self, horizon: int) -> None:
        self.horizon = horizon
        self._speedups: deque[float] = deque(maxlen=_REPEATS_KEPT)  # 1 for one that was not quick
        self._compared_until_ns = 0

    def is_new(self, run: Observed) -> bool:
        return run.shape_age > self.horizon

    def compare(self, runs: Sequence[Observed]) -> None:
        """Take in the repeats that enough runs have followed by now."""
        due = [
            at
            for at, run in enumerate(runs[: -_AROUND // 2])
            if not self.is_new(run) and run.sample.counters.end_ns > self._compared_until_ns
        ]
        for at in due[-_MAX_PER_REVIEW:]:
            self._compared_until_ns = runs[at].sample.counters.end_ns
            if speedup := self._speedup(runs, at):
                self._speedups.append(speedup)

    def _speedup(self, runs: Sequence[Observed], at: int) -> float | None:
        size, own_ns = runs[at].sample.size, runs[at].unqueued_ns
        # A request's second call finds the processor awake and its caches warm, whatever its shape.
        is_warm = runs[at].shape_age == 1 and _follows_at_once(runs, at)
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
        return speedup if speedup >= _QUICKER and own_ns < min(map(min, sides)) else 1

    def speedup(self, holds: bool) -> float | None:
        """Return how many times quicker a repeat is, if that is beyond chance.

        Some runtimes keep their kernels for each thread, and then only some repeats are quick.
        """
        count, quick = len(self._speedups), [one for one in self._speedups if one > 1]
        if not quick or len(quick) < count / (8 if holds else 4):
            return None
        by_chance = sum(
            math.comb(count, some) * _CHANCE**some * (1 - _CHANCE) ** (count - some)
            for some in range(len(quick), count + 1)
        )
        return median(quick) if holds or by_chance < _SIGNIFICANCE else None
