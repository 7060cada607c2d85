"""Lays a model's whole calls out as tables: the slow ones, and prefill apart from decode."""

from collections.abc import Sequence
from typing import Final

from otel_infer._tools.analysis.results import CauseGroup, Generations, ModelReport
from otel_infer._tools.reports.blocks import (
    Cell,
    IdCell,
    Table,
    count_cell,
    name_cell,
    overflow_note,
    share_cell,
    time_cell,
)

_LABELS: Final = {"first token": "time to first token", "later token": "each later token"}


def _latency_table(found: Generations) -> Table:
    named = [(_LABELS.get(row.name, row.name), row) for row in found.latencies]
    named += [(f"{row.name} step", row) for row in found.steps]
    rows: list[list[Cell]] = [
        [name, count_cell(r.count), *map(time_cell, (r.mean_ns, r.p50_ns, r.p95_ns, r.p99_ns))]
        for name, r in named
    ]
    notes = []
    if found.input_tokens or found.output_tokens:
        notes.append(f"Tokens in all: {found.input_tokens} in, {found.output_tokens} out.")
    if found.failures:
        notes.append(f"Failed, and left out: {found.failures} of the generations.")
    if found.steps_left_out:
        notes.append(f"The files lack {found.steps_left_out} steps, so the rest may be untypical.")
    return Table("Generation", ("latency of", "count", "mean", "p50", "p95", "p99"), rows, notes)


def _types_table(found: Generations, top: int) -> Table:
    shares: dict[str, dict[str, float]] = {}
    for row in found.operation_types:
        shares.setdefault(name_cell(row.operation_type, row.on_device), {})[row.step] = row.share
    with_jobs = {row.step for row in found.operation_types}
    steps = [row.name for row in found.steps if row.name in with_jobs]
    rows: list[list[Cell]] = [
        [name, *(share_cell(by_step.get(step, 0)) for step in steps)]
        for name, by_step in list(shares.items())[:top]
    ]
    notes = overflow_note(len(rows), len(shares))
    return Table("Share of each kind of step, by operator type", ("operator", *steps), rows, notes)


def _slow_calls_table(groups: Sequence[CauseGroup], top: int) -> Table:
    rows: list[list[Cell]] = [
        [
            group.cause,
            count_cell(len(group.runs)),
            "" if group.excess_ns is None else time_cell(group.excess_ns),
            time_cell(group.runs[0].duration_ns),
            IdCell(group.runs[0].trace_id),
        ]
        for group in groups[:top]
    ]
    columns = ("cause", "calls", "lost", "slowest", "its trace")
    return Table("Slow calls, by cause", columns, rows, overflow_note(len(rows), len(groups)))


def call_tables(model: ModelReport, top: int) -> list[Table]:
    """Return the tables of a model's slow calls and its generations, where it has any."""
    tables = [_slow_calls_table(model.slow_calls, top)]
    if found := model.generations:
        tables += _latency_table(found), _types_table(found, (top + 1) // 2)
    return [table for table in tables if table.rows or table.notes]
