"""Tests that assume nothing of how latency is distributed."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean


def p_greater(before: Sequence[float], after: Sequence[float]) -> float:
    """Mann-Whitney: the chance of `after` looking this much greater if it is not.

    It is the normal approximation, which at small p-values errs on the side of caution.
    """
    ordered, pairs, count = sorted(before), len(before) * len(after), len(before) + len(after)
    wins = sum(bisect_left(ordered, x) + bisect_right(ordered, x) for x in after) / 2
    ties = sum(n**3 - n for n in Counter([*before, *after]).values())
    variance = pairs / 12 * (count + 1 - ties / (count * (count - 1)))
    return (
        1.0 if variance <= 0 else NormalDist().cdf(-(wins - pairs / 2 - 0.5) / math.sqrt(variance))
    )


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values so that the chance of any false alarm among them all is kept."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, p_values[index] * (len(p_values) - rank)))
        adjusted[index] = highest
    return adjusted


def can_tell(before: int, after: int, tests: int, level: float) -> bool:
    """Whether even a complete separation of so many samples would be significant."""
    if not before or not after:
        return False
    return 2 * tests * p_greater(range(before), range(before, before + after)) <= level


def p_more_outliers(before: Sequence[float], after: Sequence[float]) -> float:
    """Fisher's exact test of whether more of `after` lie above the 95th percentile of `before`."""
    threshold = sorted(before)[math.ceil(0.95 * len(before)) - 1]
    above = [sum(value > threshold for value in side) for side in (before, after)]

    def log_choose(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    total, ways = sum(above), log_choose(len(before) + len(after), sum(above))
    return sum(
        math.exp(log_choose(len(after), k) + log_choose(len(before), total - k) - ways)
        for k in range(above[1], min(total, len(after)) + 1)
    )


def trimmed_mean(values: Sequence[float]) -> float:
    """One hiccup does not move it, and a slow third of the runs does."""
    cut = len(values) // 10
    return fmean(sorted(values)[cut : len(values) - cut])
