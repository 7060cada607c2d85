"""A report or a comparison, as tables."""

from collections.abc import Iterator, Sequence
from typing import Final

from otel_infer._offline.analysis.caveats import counted
from otel_infer._offline.analysis.comparison import Comparison
from otel_infer._offline.analysis.report import Cause, ModelReport, Row, SlowRuns
from otel_infer._offline.analysis.runs import UNACCOUNTED
from otel_infer._offline.reports.blocks import (
    Cell,
    Listing,
    Number,
    Section,
    Table,
    count_cell,
    rest,
    share_cell,
    time_cell,
)
from otel_infer._offline.reports.verdicts import slow_by_cause
from otel_infer._util.units import duration

_MEASURES: Final = ("count", "total", "self", "mean", "p50", "p95", "p99", "share")
_RUNS_A_CAUSE: Final = 3
_SMALLEST_SHARE: Final = 0.01


def rows_table(
    title: str, label: str, rows: Sequence[Row], top: int | None, kinds: bool = False
) -> Table:
    failures = any(row.failures for row in rows)
    shown = [row for place, row in enumerate(rows) if top is None or place < top or row.failures]
    cells: list[list[Cell]] = [
        [
            row.name,
            *(row.operation_type, row.backend) * kinds,
            count_cell(row.count),
            *map(
                time_cell,
                (row.total_ns, row.self_ns, row.mean_ns, row.p50_ns, row.p95_ns, row.p99_ns),
            ),
            share_cell(row.share),
            *[count_cell(row.failures)] * failures,
        ]
        for row in shown
    ]
    columns = [label, *("operator", "backend") * kinds, *_MEASURES, *["failures"] * failures]
    return Table(title, columns, cells, rest(len(shown), len(rows)))


def shapes_table(model: ModelReport, top: int | None) -> Table:
    shown = model.input_shapes[:top]
    rows: list[list[Cell]] = [
        [r.name, count_cell(r.count), *map(time_cell, (r.mean_ns, r.p50_ns, r.p95_ns, r.p99_ns))]
        for r in shown
    ]
    hidden = sum(row.count for row in model.input_shapes[len(shown) :])
    notes = [f"and {counted(hidden)} at other shapes"] if hidden else []
    columns = ("input shape", "runs", "mean", "p50", "p95", "p99")
    return Table("Latency by input shape", columns, rows, notes)


def slow_runs_notes(slow: SlowRuns) -> list[str]:
    kind = "slowest" if slow.is_noise else "slow"
    runs = f"{kind} run" if slow.count == 1 else f"{slow.count} {kind} runs"
    sentence = (
        f"The {runs} took {duration(slow.slow_ns)}{' on average' * (slow.count > 1)}, "
        f"against a baseline of {duration(slow.median_ns)}."
    )
    traces = f" Traces: {', '.join(slow.trace_ids[:3])}" if slow.trace_ids else ""
    return [sentence + traces, *slow.notes]


def main_causes(slow: SlowRuns, top: int) -> list[Cause]:
    """The largest is shown however small, since the gap may be spread over many jobs."""
    blamed = [cause for cause in slow.causes if cause.share_of_gap]
    large = blamed[:1] + [cause for cause in blamed[1:] if cause.share_of_gap >= _SMALLEST_SHARE]
    # Verdicts' causes are few, and must not take the jobs' places.
    jobs = [cause for cause in large if not cause.cause][:top]
    return [cause for cause in large if cause.cause or cause in jobs]


def slow_runs_table(slow: SlowRuns, top: int) -> Table:
    rows: list[list[Cell]] = [
        [
            c.name,
            time_cell(c.slow_ns),
            time_cell(c.median_ns),
            time_cell(c.slow_ns - c.median_ns, True),
            share_cell(c.share_of_gap),
        ]
        for c in main_causes(slow, top)
    ]
    columns = ("job or (cause)", "slow runs", "baseline", "extra", "of the gap")
    return Table("Why the slow runs were slow", columns, rows, slow_runs_notes(slow))


def events_table(model: ModelReport) -> Table:
    rows: list[list[Cell]] = [
        [
            e.name,
            count_cell(e.count),
            time_cell(e.total_ns),
            "" if e.value is None else count_cell(e.value),
        ]
        for e in model.events
    ]
    return Table("Custom events", ("event", "count", "total", "value"), rows)


def summary(model: ModelReport) -> str:
    parts = ["no successful run"]
    if runs := model.runs:
        times = {"mean": runs.mean_ns, "p50": runs.p50_ns, "p95": runs.p95_ns, "p99": runs.p99_ns}
        parts = [counted(runs.count)]
        if model.unaccounted and model.unaccounted.count < runs.count:
            parts[0] += f" ({model.unaccounted.count} with jobs)"
        parts += [f"{name} {duration(time)}" for name, time in times.items()]
    if model.loads:
        parts.append(f"loaded in {duration(model.loads.mean_ns)}")
    parts += [f"{count} failed with {kind}" for kind, count in model.failures.items()]
    return ", ".join(parts)


def by_type_table(model: ModelReport, top: int | None) -> Table:
    rows = [*model.operation_types, *filter(None, [model.unaccounted])]
    table = rows_table("By operator type", "operator", rows, None)
    if top is None or len(rows) <= top + 1:
        return table
    return Table(
        table.title, table.columns, [*table.rows[:top], table.rows[-1]], rest(top + 1, len(rows))
    )


def report_section(model: ModelReport, top: int) -> Section:
    tables = [
        shapes_table(model, top),
        *([slow_runs_table(model.slow_runs, min(top, 5))] if model.slow_runs else []),
        rows_table("By backend", "backend", model.backends, None),
        by_type_table(model, 2 * top),
        rows_table("Slowest jobs", "job", model.jobs, top),
        events_table(model),
    ]
    blocks: list[Table | Listing] = [*filter(None, [slow_by_cause(model, min(top, _RUNS_A_CAUSE))])]
    blocks += [table for table in tables if table.rows or table.notes]
    return Section(model.name, summary(model), blocks)


def comparison_sections(comparison: Comparison, top: int) -> Iterator[Section]:
    for model in comparison.models:
        changed = [job for job in model.jobs if job.verdict not in ("same", "too few runs")]
        shown = [job for place, job in enumerate(changed) if place < top or job.over_limit]
        rows: list[list[Cell]] = [
            [
                c.name,
                c.verdict + ", over the limit" * c.over_limit,
                time_cell(c.before_ns),
                time_cell(c.after_ns),
                time_cell(c.effect_ns, True),
                Number(ratio := c.effect_ns / c.before_ns, f"{ratio:+.1%}") if c.before_ns else "",
                "" if c.p_value is None else Number(c.p_value, f"{c.p_value:.2g}"),
            ]
            for c in (model.run, *shown)
        ]
        columns = ("job", "verdict", "before", "after", "effect", "change", "p")
        table = Table(
            "Changes, by effect on the run", columns, rows, rest(len(shown), len(changed))
        )
        counts = f"{model.runs_before} runs before, {model.runs_after} after"
        some, of = (sum(job.name != UNACCOUNTED for job in jobs) for jobs in (changed, model.jobs))
        yield Section(model.name, f"{counts}; {some} of {of} jobs changed", [table])
