"""What became slower or faster between two sets of runs."""

import itertools
from dataclasses import dataclass
from typing import Final, Literal

from otel_infer._offline.analysis.runs import UNACCOUNTED
from otel_infer._offline.analysis.samples import ModelSamples, Samples
from otel_infer._offline.analysis.significance import (
    can_tell,
    holm,
    p_greater,
    p_more_outliers,
    trimmed_mean,
)
from otel_infer._util.errors import ProfileError

WHOLE_RUN: Final = "(the run)"
_LEVEL: Final = 0.01
_SMALLEST_CHANGE: Final = 0.03  # Many runs make any drift significant.
_LARGE_JOB: Final = 0.02
Verdict = Literal["slower", "faster", "new", "gone", "same", "too few runs"]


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
    """`jobs` are in order of their effect on the run."""

    name: str
    runs_before: int
    runs_after: int
    run: Change
    jobs: list[Change]


@dataclass(frozen=True, slots=True)
class Comparison:
    models: list[ModelComparison]
    warnings: list[str]
    regressed: bool


_Series = dict[str, list[int]]


def _time_in_each_run(model: ModelSamples) -> _Series:
    """By name alone, so that a job that moved to another backend is still the same job."""
    totals: dict[str, dict[int, int]] = {}
    for key, columns in model.by_job().items():
        of_job = totals.get(key.name) or totals.setdefault(
            key.name, dict.fromkeys(model.unaccounted, 0)
        )
        for run, time in zip(columns.runs, columns.self_times, strict=True):
            of_job[run] += time
    if totals:
        totals[UNACCOUNTED] = model.unaccounted
    return {name: list(times.values()) for name, times in totals.items()}


def _over_limit(before: _Series, after: _Series, gated: list[str], limit: float | None) -> set[str]:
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


def _compare(
    name: str, old: ModelSamples, new: ModelSamples, limit: float | None, warnings: list[str]
) -> ModelComparison:
    before, after = _time_in_each_run(old), _time_in_each_run(new)
    if not before or not after:
        before, after = {}, {}  # Without jobs on one side, none is known to be new or gone.
    before[WHOLE_RUN], after[WHOLE_RUN] = old.durations.tolist(), new.durations.tolist()
    typical = [
        {job: trimmed_mean(times) for job, times in side.items()} for side in (before, after)
    ]
    shared = [job for job in before if job in after]
    two_sided = [
        2 * min(p_greater(before[j], after[j]), p_greater(after[j], before[j])) for j in shared
    ]
    p_values = dict(zip(shared, holm(two_sided), strict=True))
    large = [j for j in shared if any(side[j] >= _LARGE_JOB * side[WHOLE_RUN] for side in typical)]
    over_limit = _over_limit(before, after, [job for job in large if job != UNACCOUNTED], limit)
    sizes = {job: (len(before[job]), len(after[job])) for job in shared}
    enough = {size: can_tell(*size, len(shared), _LEVEL) for size in set(sizes.values())}
    if not all(enough.values()):
        needed = next(n for n in itertools.count(2) if can_tell(n, n, len(shared), _LEVEL))
        few, other = min(size for size, is_enough in enough.items() if not is_enough)
        warnings.append(
            f"{name}: too few runs to judge ({few} and {other}); it takes {needed} of each"
        )

    failed = [side.failures.total() for side in (old, new)]
    if failed[1] * len(old.durations) > failed[0] * len(new.durations):
        warnings.append(f"{name}: more runs fail, {failed[0]} before and {failed[1]} after")

    def change(job: str) -> Change:
        old_ns, new_ns = (side.get(job, 0) for side in typical)
        verdict: Verdict = "slower" if new_ns > old_ns else "faster"
        if job not in p_values:
            verdict = "new" if job in after else "gone"
        elif job in over_limit:
            verdict = "slower"
        elif not enough[sizes[job]]:
            verdict = "too few runs"
        elif p_values[job] > _LEVEL or abs(new_ns - old_ns) <= _SMALLEST_CHANGE * old_ns:
            verdict = "same"
        return Change(
            job, verdict, old_ns, new_ns, new_ns - old_ns, p_values.get(job), job in over_limit
        )

    jobs = [change(job) for job in before | after if job != WHOLE_RUN]
    jobs.sort(key=lambda one: (-abs(one.effect_ns), one.name))
    return ModelComparison(name, len(old.durations), len(new.durations), change(WHOLE_RUN), jobs)


def make_comparison(before: Samples, after: Samples, limit: float | None) -> Comparison:
    old, new = ({n: m for n, m in side.models.items() if m.durations} for side in (before, after))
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
