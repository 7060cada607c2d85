"""Finds what became slower or faster between two sets of runs, by statistical tests."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist, fmean, median
from typing import Final, Literal

from otel_infer._tools.analysis.generations import calls_by_model
from otel_infer._tools.analysis.grouping import (
    ComparisonSide,
    Series,
    add_generations,
    input_shape_warnings,
    side_of_runs,
    side_of_totals,
)
from otel_infer._tools.analysis.run_log import UNACCOUNTED
from otel_infer._tools.analysis.samples import Samples
from otel_infer._tools.analysis.setups import SetupRow, compare_setups
from otel_infer._util.errors import ProfileError

_WHOLE_RUN: Final = "(the run)"
_ALL_JOBS: Final = "(all jobs)"
_ALPHA: Final = 0.01  # the significance level
_MIN_CHANGE: Final = 0.03  # Many runs make any drift significant.
_LARGE_SHARE: Final = 0.02  # of the run; smaller jobs cannot fail `--fail-over`
_MAX_PROMPT_RATIO: Final = 1.25
_ChangeVerdict = Literal["slower", "faster", "new", "gone", "same", "too few runs", "untested"]


def p_greater(before: Sequence[float], after: Sequence[float]) -> float:
    """Return Mann-Whitney's p-value for `after` being greater than `before`.

    It is the normal approximation, which at small p-values errs on the side of caution.
    """
    ordered, pairs, count = sorted(before), len(before) * len(after), len(before) + len(after)
    wins = sum(bisect_left(ordered, x) + bisect_right(ordered, x) for x in after) / 2
    ties = sum(n**3 - n for n in Counter([*before, *after]).values())
    variance = pairs / 12 * (count + 1 - ties / (count * (count - 1)))
    if variance <= 0:
        return 1.0
    return NormalDist().cdf(-(wins - pairs / 2 - 0.5) / math.sqrt(variance))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values by Holm's method, which bounds the chance of any false alarm among them."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, p_values[index] * (len(p_values) - rank)))
        adjusted[index] = highest
    return adjusted


def _has_power(before: int, after: int, tests: int, level: float) -> bool:
    """Tell whether so many samples would be significant if they were completely separated."""
    if not before or not after:
        return False
    return 2 * tests * p_greater(range(before), range(before, before + after)) <= level


def _p_more_outliers(before: Sequence[float], after: Sequence[float]) -> float:
    """Return Fisher's exact p-value for more of `after` lying above the p95 of `before`."""
    threshold = sorted(before)[math.ceil(0.95 * len(before)) - 1]
    above = [sum(value > threshold for value in side) for side in (before, after)]

    def log_choose(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    total, ways = sum(above), log_choose(len(before) + len(after), sum(above))
    return sum(
        math.exp(log_choose(len(after), k) + log_choose(len(before), total - k) - ways)
        for k in range(above[1], min(total, len(after)) + 1)
    )


def _trimmed_mean(values: Sequence[float]) -> float:
    """Average all but the outer tenths, so that one hiccup does not count and a slow third does."""
    cut = len(values) // 10
    return fmean(sorted(values)[cut : len(values) - cut])


@dataclass(frozen=True, slots=True)
class Change:
    """One job's change. Times are the mean of its self time, less the top and bottom tenths."""

    name: str
    verdict: _ChangeVerdict
    before_ns: float
    after_ns: float
    effect_ns: float
    p_value: float | None
    over_limit: bool


@dataclass(frozen=True, slots=True)
class ModelComparison:
    """One model's changes, in order of their effect on the run.

    Only `run`, `jobs` and `generations` can be over the limit. A side that has only totals names
    its tool, and `run` is then the time in all jobs. Where a side has generations and no ordinary
    runs, `run` is the first of `generations`, and the counts are of those.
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
    setup: list[SetupRow] = field(default_factory=list)
    generations: list[Change] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Comparison:
    """`inconclusive` says that some model has too few runs to judge, so it may have regressed."""

    models: list[ModelComparison]
    warnings: list[str]
    regressed: bool
    inconclusive: bool = False


def _over_limit(before: Series, after: Series, gated: list[str], limit: float | None) -> set[str]:
    """Find what is significantly slower than `before` plus the limit, and not just at all."""
    if limit is None:
        return set()

    def p_over(name: str) -> float:
        allowed = [time * (1 + limit) for time in before[name]]
        if _trimmed_mean(after[name]) <= _trimmed_mean(allowed):
            return 1.0
        # Most runs may be slower, or some of them very much so.
        return 2 * min(p_greater(allowed, after[name]), _p_more_outliers(allowed, after[name]))

    p_values = list(map(p_over, gated))
    return {name for name, p in zip(gated, holm(p_values), strict=True) if p <= _ALPHA}


class _SeriesTest:
    """Compares one table's series, with Holm's correction among them."""

    def __init__(self, before: Series, after: Series, testable: bool) -> None:
        self._before, self._after = before, after
        self.typical = [
            {name: _trimmed_mean(times) for name, times in side.items()} for side in (before, after)
        ]
        self.shared = [name for name in before if name in after]
        tested = self.shared if testable else []
        two_sided = [
            2 * min(p_greater(before[n], after[n]), p_greater(after[n], before[n])) for n in tested
        ]
        self._p_values = dict(zip(tested, holm(two_sided), strict=True))
        self._sizes = {name: (len(before[name]), len(after[name])) for name in tested}
        self.too_few = {
            size for size in set(self._sizes.values()) if not _has_power(*size, len(tested), _ALPHA)
        }

    def change(self, name: str, over_limit: bool = False) -> Change:
        old_ns, new_ns = (side.get(name, 0) for side in self.typical)
        p_value = self._p_values.get(name)
        verdict: _ChangeVerdict = "slower" if new_ns > old_ns else "faster"
        if name not in self._before or name not in self._after:
            verdict = "new" if name in self._after else "gone"
        elif p_value is None:
            verdict = "untested"
        elif over_limit:
            verdict = "slower"
        elif self._sizes[name] in self.too_few:
            verdict = "too few runs"
        elif p_value > _ALPHA or abs(new_ns - old_ns) <= _MIN_CHANGE * old_ns:
            verdict = "same"
        return Change(name, verdict, old_ns, new_ns, new_ns - old_ns, p_value, over_limit)

    def changes(self, over_limit: Container[str] = ()) -> list[Change]:
        changes = [self.change(name, name in over_limit) for name in self._before | self._after]
        return sorted(changes, key=lambda change: (-abs(change.effect_ns), change.name))


def _comparable(before: Series, after: Series) -> tuple[Series, Series]:
    """Drop what would pass for new or gone: all if a side has no jobs, or the time in no job."""
    if not before or not after:
        return {}, {}
    left_out = {UNACCOUNTED} - (before.keys() & after.keys())
    old, new = ({n: t for n, t in side.items() if n not in left_out} for side in (before, after))
    return old, new


def _warn_if_too_few(name: str, test: _SeriesTest, what: str, warnings: list[str]) -> None:
    if test.too_few:
        needed = next(n for n in itertools.count(2) if _has_power(n, n, len(test.shared), _ALPHA))
        few, other = min(test.too_few)
        warnings.append(
            f"{name}: too few {what} to judge ({few} and {other}); it takes {needed} of each"
        )


def _compare_generations(
    name: str, old: ComparisonSide, new: ComparisonSide, limit: float | None, warnings: list[str]
) -> list[Change]:
    test = _SeriesTest(old.generations, new.generations, True)
    over_limit = _over_limit(old.generations, new.generations, test.shared, limit)
    _warn_if_too_few(name, test, "generations", warnings)
    failed = old.failed_generations, new.failed_generations
    if failed[1] * old.generation_count > failed[0] * new.generation_count:
        warnings.append(f"{name}: more generations fail, {failed[0]} before and {failed[1]} after")
    if test.shared and old.prompts and new.prompts:
        before, after = median(old.prompts), median(new.prompts)
        if max(before, after) > _MAX_PROMPT_RATIO * min(before, after):
            warnings.append(
                f"{name}: the prompts differ, so the times may too: {before:g} tokens before, and"
                f" {after:g} after"
            )
    return [test.change(measure, measure in over_limit) for measure in test.shared]


def _compare(
    name: str, old: ComparisonSide, new: ComparisonSide, limit: float | None, warnings: list[str]
) -> ModelComparison | None:
    """Compare a model's runs and its generations. Return None if the sides share neither."""
    generations = _compare_generations(name, old, new, limit, warnings)
    has_runs = all(side.durations or side.tool for side in (old, new))
    if has_runs and not (generations and (old.has_only_slow_runs or new.has_only_slow_runs)):
        # A few generations have many steps, which can be judged in their place.
        tested = [change for change in generations if change.verdict != "too few runs"]
        return replace(_compare_runs(name, old, new, limit, warnings), generations=tested)
    if not generations:
        return None
    whole = generations[0]
    before, after = (len(side.generations[whole.name]) for side in (old, new))
    setup = compare_setups(old.setup, new.setup)
    return ModelComparison(name, before, after, whole, [], setup=setup, generations=generations)


def _compare_runs(
    name: str, old: ComparisonSide, new: ComparisonSide, limit: float | None, warnings: list[str]
) -> ModelComparison:
    tool = old.tool or new.tool
    before, after = _comparable(old.jobs, new.jobs)
    if not tool:
        whole = _WHOLE_RUN
        before[whole], after[whole] = old.durations, new.durations
    elif limit is not None:
        raise ProfileError(f"--fail-over needs runs to test, and {tool} writes only totals")
    elif not before:
        raise ProfileError(f"{name}: its runs have no jobs to compare with {tool}'s layers")
    else:
        whole = _ALL_JOBS
        before[whole], after[whole] = old.in_jobs, new.in_jobs
        warnings.append(f"{name}: {tool} writes only totals, so no change can be told from noise")
    test = _SeriesTest(before, after, not tool)
    large = [j for j in test.shared if any(s[j] >= _LARGE_SHARE * s[whole] for s in test.typical)]
    over_limit = _over_limit(before, after, [job for job in large if job != UNACCOUNTED], limit)
    _warn_if_too_few(name, test, "runs", warnings)
    for side, when in ((old, "before"), (new, "after")):
        if side.has_only_slow_runs:
            warnings.append(f"{name}: only its slow runs were exported {when}")
        elif side.has_only_slow_jobs:
            warnings.append(f"{name}: only its slow runs have jobs {when}, so none is compared")
    if new.failures * old.runs > old.failures * new.runs:
        warnings.append(f"{name}: more runs fail, {old.failures} before and {new.failures} after")
    warnings += [f"{name}: {warning}" for warning in input_shape_warnings(old, new)]
    if old.rules and new.rules and old.rules != new.rules:
        rules = [" or ".join(side.rules) for side in (old, new)]
        warnings.append(f"{name}: a run is {rules[0]} before, but {rules[1]} after")

    return ModelComparison(
        name,
        old.runs,
        new.runs,
        test.change(whole, whole in over_limit),
        [job for job in test.changes(over_limit) if job.name != whole],
        _SeriesTest(*_comparable(old.types, new.types), not tool).changes(),
        _SeriesTest(*_comparable(old.kinds, new.kinds), not tool).changes(),
        old.tool,
        new.tool,
        compare_setups(old.setup, new.setup),
    )


def _sides(samples: Samples) -> dict[str, ComparisonSide]:
    sides = {name: side_of_runs(model) for name, model in samples.models.items() if model.durations}
    for name, calls in calls_by_model(samples).items():
        side = sides.get(name) or ComparisonSide()
        add_generations(side, calls)
        if side.generations:
            sides[name] = side
    return sides | {totals.model: side_of_totals(totals) for totals in samples.totals.values()}


def make_comparison(before: Samples, after: Samples, limit: float | None) -> Comparison:
    old, new = _sides(before), _sides(after)
    if len(old) == len(new) == 1 and not before.models.keys() & after.models.keys():
        old = dict(zip(new, old.values(), strict=True))  # Often named after their files.
    if not old.keys() & new.keys():
        listed = [", ".join(side) or "no successful run" for side in (old, new)]
        raise ProfileError(
            f"no model is in both: the first has {listed[0]}; the second {listed[1]}"
        )
    warnings = [*before.warnings, *after.warnings]
    untimed = sorted(calls_by_model(after).keys() - after.models.keys() - new.keys())
    warnings += [f"{name}: it has no runs, and no generation gave a token" for name in untimed]
    is_unjudged = bool(untimed)
    for name in sorted(old.keys() ^ new.keys()):
        side, other = ("before", before) if name in new else ("after", after)
        if name in other.models and other.models[name].failures:
            warnings.append(f"{name}: every run fails {side}")
            is_unjudged |= side == "after"
        else:
            warnings.append(f"{name}: {'new' if name in new else 'gone'}")
    models = []
    for name in filter(old.__contains__, new):
        if 0 < new[name].generation_count == new[name].failed_generations:
            warnings.append(f"{name}: every generation fails after")
            is_unjudged = True
        if (model := _compare(name, old[name], new[name], limit, warnings)) is None:
            warnings.append(f"{name}: one side has only runs, and the other only generations")
            is_unjudged = True
        else:
            models.append(model)
    changes = [change for one in models for change in (one.run, *one.jobs, *one.generations)]
    inconclusive = is_unjudged or any(change.verdict == "too few runs" for change in changes)
    return Comparison(models, warnings, any(c.over_limit for c in changes), inconclusive)
