"""An analysis as tables, which each format then writes in its own way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from otel_infer._offline.analysis.breakdown import UNACCOUNTED
from otel_infer._offline.analysis.comparison import Comparison
from otel_infer._offline.analysis.report import ModelReport, Row, SlowRuns
from otel_infer._util.units import duration


class Number(NamedTuple):
    value: float
    text: str


Cell = str | Number
_MEASURES: Final = ("count", "total", "self", "mean", "p50", "p95", "p99", "share")


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""


@dataclass(frozen=True, slots=True)
class Section:
    heading: str
    summary: str
    tables: list[Table]


def text_of(cell: Cell) -> str:
    return cell if isinstance(cell, str) else cell.text


def _time(nanoseconds: float, signed: bool = False) -> Number:
    return Number(nanoseconds, "+" * (signed and nanoseconds > 0) + duration(nanoseconds))


def _count(number: float) -> Number:
    return Number(number, str(round(number, 6)))


def _share(share: float) -> Number:
    return Number(share, f"{share:.1%}")


def _rest(shown: int, of: int) -> str:
    return f"and {of - shown} more" if of > shown else ""


def rows_table(
    title: str, label: str, rows: Sequence[Row], top: int | None, kinds: bool = False
) -> Table:
    failures = any(row.failures for row in rows)
    shown = [row for place, row in enumerate(rows) if top is None or place < top or row.failures]
    cells: list[list[Cell]] = [
        [
            row.name,
            *(row.operation_type, row.backend) * kinds,
            _count(row.count),
            *map(
                _time, (row.total_ns, row.self_ns, row.mean_ns, row.p50_ns, row.p95_ns, row.p99_ns)
            ),
            _share(row.share),
            *[_count(row.failures)] * failures,
        ]
        for row in shown
    ]
    columns = [label, *("operator", "backend") * kinds, *_MEASURES, *["failures"] * failures]
    return Table(title, columns, cells, _rest(len(shown), len(rows)))


def slow_runs_sentence(slow: SlowRuns) -> str:
    runs = "run" if slow.count == 1 else f"{slow.count} runs"
    sentence = (
        f"The slowest {runs} took {duration(slow.slow_ns)}; the median {duration(slow.median_ns)}."
    )
    return sentence + (f" Traces: {', '.join(slow.trace_ids[:3])}" if slow.trace_ids else "")


def slow_runs_table(slow: SlowRuns, top: int) -> Table:
    rows: list[list[Cell]] = [
        [
            c.name,
            _time(c.slow_ns),
            _time(c.median_ns),
            _time(c.slow_ns - c.median_ns, True),
            _share(c.share_of_gap),
        ]
        for c in slow.causes[:top]
        if c.slow_ns > c.median_ns
    ]
    columns = ("job", "slow runs", "median runs", "extra", "of the gap")
    return Table("Why the slow runs were slow", columns, rows, slow_runs_sentence(slow))


def events_table(model: ModelReport) -> Table:
    rows: list[list[Cell]] = [
        [e.name, _count(e.count), _time(e.total_ns), "" if e.value is None else _count(e.value)]
        for e in model.events
    ]
    return Table("Custom events", ("event", "count", "total", "value"), rows)


def summary(model: ModelReport) -> str:
    parts = ["no successful run"]
    if runs := model.runs:
        times = {"mean": runs.mean_ns, "p50": runs.p50_ns, "p95": runs.p95_ns, "p99": runs.p99_ns}
        parts = [f"{runs.count} run{'s' * (runs.count > 1)}"]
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
        table.title, table.columns, [*table.rows[:top], table.rows[-1]], _rest(top + 1, len(rows))
    )


def report_section(model: ModelReport, top: int) -> Section:
    tables = [
        *([slow_runs_table(model.slow_runs, min(top, 5))] if model.slow_runs else []),
        rows_table("By backend", "backend", model.backends, None),
        by_type_table(model, 2 * top),
        rows_table("Slowest jobs", "job", model.jobs, top),
        events_table(model),
    ]
    return Section(model.name, summary(model), [table for table in tables if table.rows])


def comparison_sections(comparison: Comparison, top: int) -> Iterator[Section]:
    for model in comparison.models:
        changed = [job for job in model.jobs if job.verdict not in ("same", "too few runs")]
        shown = [job for place, job in enumerate(changed) if place < top or job.over_limit]
        rows: list[list[Cell]] = [
            [
                c.name,
                c.verdict + ", over the limit" * c.over_limit,
                _time(c.before_ns),
                _time(c.after_ns),
                _time(c.effect_ns, True),
                Number(ratio := c.effect_ns / c.before_ns, f"{ratio:+.1%}") if c.before_ns else "",
                "" if c.p_value is None else Number(c.p_value, f"{c.p_value:.2g}"),
            ]
            for c in (model.run, *shown)
        ]
        columns = ("job", "verdict", "before", "after", "effect", "change", "p")
        table = Table(
            "Changes, by effect on the run", columns, rows, _rest(len(shown), len(changed))
        )
        counts = f"{model.runs_before} runs before, {model.runs_after} after"
        some, of = (sum(job.name != UNACCOUNTED for job in jobs) for jobs in (changed, model.jobs))
        yield Section(model.name, f"{counts}; {some} of {of} jobs changed", [table])
