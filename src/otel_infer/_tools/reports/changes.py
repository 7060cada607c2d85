"""Lays a comparison out as tables."""

from collections.abc import Iterator, Sequence
from typing import Final

from otel_infer._tools.analysis.comparison import Change, Comparison, ModelComparison
from otel_infer._tools.analysis.run_log import UNACCOUNTED
from otel_infer._tools.analysis.setups import PRECISION
from otel_infer._tools.reports.blocks import (
    Cell,
    NumberCell,
    Section,
    Table,
    name_cell,
    overflow_note,
    time_cell,
)

_ON_ONE_SIDE: Final = ("new", "gone")
_MAX_UNMATCHED_SHARE: Final = 0.25  # of the jobs' time


def _changed(changes: Sequence[Change]) -> list[Change]:
    differing = [c for c in changes if c.verdict not in ("same", "too few runs")]
    return [c for c in differing if c.verdict != "untested" or c.effect_ns]


def _change_cells(change: Change) -> list[Cell]:
    ratio = change.effect_ns / change.before_ns if change.before_ns else None
    return [
        name_cell(change.name),
        f"{change.verdict}, over the limit" if change.over_limit else change.verdict,
        time_cell(change.before_ns),
        time_cell(change.after_ns),
        time_cell(change.effect_ns, True),
        "" if ratio is None else NumberCell(ratio, f"{ratio:+.1%}"),
        "" if change.p_value is None else NumberCell(change.p_value, f"{change.p_value:.2g}"),
    ]


def _changes_table(
    title: str, label: str, changes: Sequence[Change], total: int, notes: Sequence[str] = ()
) -> Table:
    columns = [label, "verdict", "before", "after", "effect", "change"]
    if any(change.p_value is not None for change in changes):
        columns.append("p")
    rows = [_change_cells(change)[: len(columns)] for change in changes]
    return Table(title, columns, rows, [*overflow_note(len(changes), total), *notes])


def _unmatched_share(changes: Sequence[Change]) -> float:
    """Return the share of both sides' time that is under names that only one side has."""
    times = [(c.before_ns + c.after_ns, c.verdict) for c in changes if c.name != UNACCOUNTED]
    alone = sum(time for time, verdict in times if verdict in _ON_ONE_SIDE)
    return alone / (sum(time for time, _ in times) or 1)


def _grouped_tables(model: ModelComparison, top: int, names_differ: bool) -> Iterator[Table]:
    types, kinds = model.operation_types, model.kinds_of_work
    if kinds and (names_differ or any(c.verdict in _ON_ONE_SIDE for c in types)):
        how = "A job's kind is told from its operator type, and a fused job has only one."
        if "trtexec" in (model.totals_before, model.totals_after):
            how += " trtexec gives no types, so its layers' kinds are guessed from their names."
        yield _changes_table("By kind of work", "kind", [model.run, *kinds], 0, [how])
    # Where each job is a type of its own, this would only repeat the jobs.
    if {c.name for c in types} != {c.name for c in model.jobs} and (changed := _changed(types)):
        yield _changes_table("By operator type", "operator", changed[:top], len(changed))


def _setup_tables(model: ModelComparison) -> list[Table]:
    """Tabulate what differs between the sides' setups, or is known of only one."""
    rows = [row for row in model.setup if row.before != row.after]
    notes = []
    if any(row.name == PRECISION and row.differs for row in rows):
        notes.append("Another precision gives other outputs, so compare their accuracy too.")
    if same := [f"{row.name} {row.before}" for row in model.setup if row.before == row.after]:
        notes.append(f"The same on both sides: {', '.join(same)}.")
    cells = [[row.name, row.before or "unknown", row.after or "unknown"] for row in rows]
    return [Table("Setup", ("differs", "before", "after"), cells, notes)] if model.setup else []


def _comparison_section(model: ModelComparison, top: int) -> Section:
    tokens = (
        [_changes_table("Generations", "latency of", model.generations, 0)]
        if model.generations
        else []
    )
    if model.run in model.generations:
        summary = f"{model.runs_before} generations before, {model.runs_after} after"
        return Section(model.name, summary, [*_setup_tables(model), *tokens])
    changed, unmatched = _changed(model.jobs), _unmatched_share(model.jobs)
    shown = [job for index, job in enumerate(changed) if index < top or job.over_limit]
    title = "Changes, by effect on the run"
    by_name = _changes_table(title, "job", [model.run, *shown], len(changed) + 1)
    names_differ = unmatched > _MAX_UNMATCHED_SHARE
    grouped = list(_grouped_tables(model, top, names_differ))

    before = f"{model.totals_before}'s totals" if model.totals_before else None
    after = f"{model.totals_after}'s totals" if model.totals_after else None
    before = before or f"{model.runs_before} runs"
    after = after or (f"{model.runs_after} runs" if model.totals_before else str(model.runs_after))
    differing = sum(job.name != UNACCOUNTED for job in changed)
    total = sum(job.name != UNACCOUNTED for job in model.jobs)
    verb = "differ" if model.run.verdict == "untested" else "changed"
    summary = f"{before} before, {after} after; {differing} of {total} jobs {verb}"
    if names_differ:
        summary += f"; {unmatched:.0%} of their time is under names that only one side has"
    if differences := [row.name for row in model.setup if row.differs]:
        summary += f"; the sides differ in {', '.join(differences)}"
    tables = [*grouped, by_name] if names_differ else [by_name, *grouped]
    return Section(model.name, summary, [*_setup_tables(model), *tokens, *tables])


def comparison_sections(comparison: Comparison, top: int) -> list[Section]:
    return [_comparison_section(model, top) for model in comparison.models]
