"""What became slower or faster between two sets of runs."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean
from typing import Final, Literal

from otel_infer._tools.analysis.grouping import (
    Series,
    Side,
    side_of_runs,
    side_of_totals,
    unlike_inputs,
)
from otel_infer._tools.analysis.runs import UNACCOUNTED
from otel_infer._tools.analysis.samples import Samples
from otel_infer._util.errors import ProfileError

WHOLE_RUN: Final = "(the run)"
ALL_JOBS: Final = "(all jobs)"
_LEVEL: Final = 0.01
_SMALLEST_CHANGE: Final = 0.03  # Many runs make any drift significant.
_LARGE_JOB: Final = 0.02
Verdict = Literal["slower", "faster", "new", "gone", "same", "too few runs", "untested"]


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


@dataclass(frozen=True, slots=True)
class Change:
    """Times are a job's self time in a run: the mean, less the top and bottom tenths."""

    name: str
    verdict: Verdict
    before_ns: float
    after_ns: float
    effect_ns: float
    p_value: float | None
    over_limit: bool


@dataclass(frozen=True, slots=True)
class ModelComparison:
    """Changes are in order of their effect on the run. Only it and `jobs` can be over the limit.

    A side that has only totals names its tool, and `run` is then the time in all jobs.
    """

    name: str
    runs_before: int
    runs_after: int
    run: Change
    jobs: list[Change]
    operation_types: list[Change] = field(default_factory=list)
    kinds_of_work: list[Change] = field(default_factory=list)
    totals_before: str = ""
    totals_after: str = ""


@dataclass(frozen=True, slots=True)
class Comparison:
    models: list[ModelComparison]
    warnings: list[str]
    regressed: bool


def _over_limit(before: Series, after: Series, gated: list[str], limit: float | None) -> set[str]:
    """Tests whether it is slower than before times the limit: stricter than slower at all."""
    if limit is None:
        return set()

    def p_over(name: str) -> float:
        allowed = [time * (1 + limit) for time in before[name]]
        if trimmed_mean(after[name]) <= trimmed_mean(allowed):
            return 1.0
        # Most runs may be slower, or some of them very much so.
        return 2 * min(p_greater(allowed, after[name]), p_more_outliers(allowed, after[name]))

    p_values = list(map(p_over, gated))
    return {name for name, p in zip(gated, holm(p_values), strict=True) if p <= _LEVEL}


class _Test:
    """Compares one table's series, with Holm's correction among them."""

    def __init__(self, before: Series, after: Series, testable: bool) -> None:
        self._before, self._after = before, after
        self.typical = [
            {name: trimmed_mean(times) for name, times in side.items()} for side in (before, after)
        ]
        self.shared = [name for name in before if name in after]
        tested = self.shared if testable else []
        two_sided = [
            2 * min(p_greater(before[n], after[n]), p_greater(after[n], before[n])) for n in tested
        ]
        self._p_values = dict(zip(tested, holm(two_sided), strict=True))
        self._sizes = {name: (len(before[name]), len(after[name])) for name in tested}
        self.too_few = {
            size for size in set(self._sizes.values()) if not can_tell(*size, len(tested), _LEVEL)
        }

    def change(self, name: str, over_limit: bool = False) -> Change:
        old_ns, new_ns = (side.get(name, 0) for side in self.typical)
        p_value = self._p_values.get(name)
        verdict: Verdict = "slower" if new_ns > old_ns else "faster"
        if name not in self._before or name not in self._after:
            verdict = "new" if name in self._after else "gone"
        elif p_value is None:
            verdict = "untested"
        elif over_limit:
            verdict = "slower"
        elif self._sizes[name] in self.too_few:
            verdict = "too few runs"
        elif p_value > _LEVEL or abs(new_ns - old_ns) <= _SMALLEST_CHANGE * old_ns:
            verdict = "same"
        return Change(name, verdict, old_ns, new_ns, new_ns - old_ns, p_value, over_limit)

    def changes(self, over_limit: Container[str] = ()) -> list[Change]:
        found = [self.change(name, name in over_limit) for name in self._before | self._after]
        return sorted(found, key=lambda one: (-abs(one.effect_ns), one.name))


def _comparable(before: Series, after: Series) -> tuple[Series, Series]:
    """Without jobs on one side, none is known to be new or gone. Nor is the time in no job."""
    if not before or not after:
        return {}, {}
    left_out = {UNACCOUNTED} - (before.keys() & after.keys())
    old, new = ({n: t for n, t in side.items() if n not in left_out} for side in (before, after))
    return old, new


def _compare(
    name: str, old: Side, new: Side, limit: float | None, warnings: list[str]
) -> ModelComparison:
    tool = old.tool or new.tool
    before, after = _comparable(old.jobs, new.jobs)
    if not tool:
        whole = WHOLE_RUN
        before[whole], after[whole] = old.durations, new.durations
    elif limit is not None:
        raise ProfileError(f"--fail-over needs runs to test, and {tool} writes only totals")
    elif not before:
        raise ProfileError(f"{name}: its runs have no jobs to compare with {tool}'s layers")
    else:
        whole = ALL_JOBS
        before[whole], after[whole] = old.in_jobs, new.in_jobs
        warnings.append(f"{name}: {tool} writes only totals, so no change can be told from noise")
    test = _Test(before, after, not tool)
    large = [j for j in test.shared if any(s[j] >= _LARGE_JOB * s[whole] for s in test.typical)]
    over_limit = _over_limit(before, after, [job for job in large if job != UNACCOUNTED], limit)
    if test.too_few:
        needed = next(n for n in itertools.count(2) if can_tell(n, n, len(test.shared), _LEVEL))
        few, other = min(test.too_few)
        warnings.append(
            f"{name}: too few runs to judge ({few} and {other}); it takes {needed} of each"
        )
    if new.failures * old.runs > old.failures * new.runs:
        warnings.append(f"{name}: more runs fail, {old.failures} before and {new.failures} after")
    warnings += [f"{name}: {warning}" for warning in unlike_inputs(old, new)]
    if old.rules and new.rules and old.rules != new.rules:
        rules = [" or ".join(side.rules) for side in (old, new)]
        warnings.append(f"{name}: a run is {rules[0]} before, but {rules[1]} after")

    return ModelComparison(
        name,
        old.runs,
        new.runs,
        test.change(whole, whole in over_limit),
        [job for job in test.changes(over_limit) if job.name != whole],
        _Test(*_comparable(old.types, new.types), not tool).changes(),
        _Test(*_comparable(old.kinds, new.kinds), not tool).changes(),
        old.tool,
        new.tool,
    )


def _sides(samples: Samples) -> dict[str, Side]:
    found = {name: side_of_runs(model) for name, model in samples.models.items() if model.durations}
    return found | {totals.model: side_of_totals(totals) for totals in samples.totals.values()}


def make_comparison(before: Samples, after: Samples, limit: float | None) -> Comparison:
    old, new = _sides(before), _sides(after)
    if len(old) == len(new) == 1 and not before.models.keys() & after.models.keys():
        old = dict(zip(new, old.values(), strict=True))  # Often named after their files.
    if not old.keys() & new.keys():
        found = [", ".join(side) or "no successful run" for side in (old, new)]
        raise ProfileError(f"no model is in both: the first has {found[0]}; the second {found[1]}")
    warnings = [*before.warnings, *after.warnings]
    for name in sorted(old.keys() ^ new.keys()):
        side, other = ("before", before) if name in new else ("after", after)
        if name in other.models and other.models[name].failures:
            warnings.append(f"{name}: every run fails {side}")
        else:
            warnings.append(f"{name}: {'new' if name in new else 'gone'}")
    models = [_compare(name, old[name], new[name], limit, warnings) for name in new if name in old]
    regressed = any(change.over_limit for model in models for change in (model.run, *model.jobs))
    return Comparison(models, warnings, regressed)
