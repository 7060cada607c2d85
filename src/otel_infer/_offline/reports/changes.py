"""A comparison, as tables."""

from collections.abc import Iterator, Sequence
from typing import Final

from otel_infer._offline.analysis.comparison import Change, Comparison, ModelComparison
from otel_infer._offline.analysis.runs import UNACCOUNTED
from otel_infer._offline.reports.blocks import (
    Cell,
    Number,
    Section,
    Table,
    name_cell,
    rest,
    time_cell,
)

_ON_ONE_SIDE: Final = ("new", "gone")
_MUCH_UNMATCHED: Final = 0.25  # of the jobs' time


def _changed(changes: Sequence[Change]) -> list[Change]:
    return [
        one
        for one in changes
        if one.verdict not in ("same", "too few runs")
        and (one.verdict != "untested" or one.effect_ns)
    ]


def _table(
    title: str, label: str, changes: Sequence[Change], of: int, notes: Sequence[str] = ()
) -> Table:
    tested = any(change.p_value is not None for change in changes)
    rows: list[list[Cell]] = [
        [
            name_cell(c.name),
            c.verdict + ", over the limit" * c.over_limit,
            time_cell(c.before_ns),
            time_cell(c.after_ns),
            time_cell(c.effect_ns, True),
            Number(ratio := c.effect_ns / c.before_ns, f"{ratio:+.1%}") if c.before_ns else "",
            *["" if c.p_value is None else Number(c.p_value, f"{c.p_value:.2g}")] * tested,
        ]
        for c in changes
    ]
    columns = (label, "verdict", "before", "after", "effect", "change", *["p"] * tested)
    return Table(title, columns, rows, [*rest(len(changes), of), *notes])


def _unmatched(changes: Sequence[Change]) -> float:
    """The share of both sides' time that is in what only one side has."""
    times = [(c.before_ns + c.after_ns, c.verdict) for c in changes if c.name != UNACCOUNTED]
    alone = sum(time for time, verdict in times if verdict in _ON_ONE_SIDE)
    return alone / (sum(time for time, _ in times) or 1)


def _grouped(model: ModelComparison, top: int, by_name_fails: bool) -> Iterator[Table]:
    types, kinds = model.operation_types, model.kinds_of_work
    if kinds and (by_name_fails or any(one.verdict in _ON_ONE_SIDE for one in types)):
        how = "A job's kind is told from its operator type, and a fused job has only one."
        if "trtexec" in (model.totals_before, model.totals_after):
            how += " trtexec gives no types, so its layers' kinds are guessed from their names."
        yield _table("By kind of work", "kind", [model.run, *kinds], 0, [how])
    # Where each job is a type of its own, this would only repeat the jobs.
    if {one.name for one in types} != {one.name for one in model.jobs} and _changed(types):
        yield _table("By operator type", "operator", _changed(types)[:top], len(_changed(types)))


def _section(model: ModelComparison, top: int) -> Section:
    changed, unmatched = _changed(model.jobs), _unmatched(model.jobs)
    shown = [job for place, job in enumerate(changed) if place < top or job.over_limit]
    by_name = _table("Changes, by effect on the run", "job", [model.run, *shown], len(changed) + 1)
    by_name_fails = unmatched > _MUCH_UNMATCHED
    grouped = list(_grouped(model, top, by_name_fails))

    before = f"{model.totals_before}'s totals" if model.totals_before else None
    after = f"{model.totals_after}'s totals" if model.totals_after else None
    before = before or f"{model.runs_before} runs"
    after = after or f"{model.runs_after}{' runs' * bool(model.totals_before)}"
    some, of = (sum(job.name != UNACCOUNTED for job in jobs) for jobs in (changed, model.jobs))
    verb = "differ" if model.run.verdict == "untested" else "changed"
    summary = f"{before} before, {after} after; {some} of {of} jobs {verb}"
    if by_name_fails:
        summary += f"; {unmatched:.0%} of their time is under names that only one side has"
    return Section(
        model.name, summary, [*grouped, by_name] if by_name_fails else [by_name, *grouped]
    )


def comparison_sections(comparison: Comparison, top: int) -> list[Section]:
    return [_section(model, top) for model in comparison.models]
