"""Lays reports out as tables."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Final

from otel_infer._tools.analysis.results import (
    Cause,
    LayerRow,
    ModelReport,
    Row,
    SlowRuns,
    Totals,
)
from otel_infer._tools.reports.blocks import (
    Cell,
    Table,
    count_cell,
    name_cell,
    overflow_note,
    share_cell,
    size_cell,
    time_cell,
)
from otel_infer._tools.reports.generations import call_tables
from otel_infer._tools.reports.sizes import MAX_RANGES, Sizes, group_by_size
from otel_infer._tools.reports.verdicts import DEVICE_TITLE
from otel_infer._util.text import counted, duration

_MEASURES: Final = ("count", "total", "self", "mean", "p50", "p95", "p99", "share")
_MIN_CAUSE_SHARE: Final = 0.01
MAX_SUM_OF_SHARES: Final = 1.005  # with room for a writer's rounding
SHARES_OVERLAP: Final = "Jobs ran on several threads at once, so the shares add up to over 100%."


def _latency_cells(row: Row) -> Iterator[Cell]:
    return map(time_cell, (row.mean_ns, row.p50_ns, row.p95_ns, row.p99_ns))


def _rows_table(
    title: str, label: str, rows: Sequence[Row], top: int | None, detailed: bool = False
) -> Table:
    """Tabulate the `top` rows and any that failed. `detailed` adds the operator and the backend."""
    failures = any(row.failures for row in rows)
    shown = [row for index, row in enumerate(rows) if top is None or index < top or row.failures]
    cells: list[list[Cell]] = [
        [
            name_cell(row.name),
            *((name_cell(row.operation_type), row.backend) if detailed else ()),
            count_cell(row.count),
            *map(time_cell, (row.total_ns, row.self_ns)),
            *_latency_cells(row),
            share_cell(row.share),
            *([count_cell(row.failures)] if failures else []),
        ]
        for row in shown
    ]
    columns = [label, *(("operator", "backend") if detailed else ()), *_MEASURES]
    if failures:
        columns.append("failures")
    notes = overflow_note(len(shown), len(rows))
    if sum(row.share for row in rows if not row.on_device) > MAX_SUM_OF_SHARES:
        notes.append(SHARES_OVERLAP)
    return Table(title, columns, cells, notes)


def shapes_table(model: ModelReport, top: int | None) -> Table:
    shown = model.input_shapes[:top]
    rows: list[list[Cell]] = [[r.name, count_cell(r.count), *_latency_cells(r)] for r in shown]
    hidden = sum(row.count for row in model.input_shapes[len(shown) :])
    notes = [f"and {counted(hidden)} at other shapes"] if hidden else []
    columns = ("input shape", "runs", "mean", "p50", "p95", "p99")
    return Table("Latency by input shape", columns, rows, notes)


def _sizes_table(sizes: Sizes) -> Table:
    groups = [(group.label, group.runs, group.total_ns) for group in sizes.ranges]
    if rows := sizes.others:
        groups.append(("other shapes", sum(r.count for r in rows), sum(r.total_ns for r in rows)))
    whole = sum(total for _, _, total in groups) or 1
    cells: list[list[Cell]] = [
        [label, count_cell(runs), time_cell(total / runs), share_cell(total / whole)]
        for label, runs, total in groups
    ]
    size = f"{sizes.axis.formula} in {sizes.axis.label}"
    return Table("Latency by input size", (size, "runs", "mean", "of the time"), cells)


def latency_table(model: ModelReport, top: int) -> Table:
    """Tabulate latency by input shape, or by ranges of size if the shapes are many."""
    if len(model.input_shapes) > MAX_RANGES and (sizes := group_by_size(model.every_shape)):
        return _sizes_table(sizes)
    return shapes_table(model, top)


def slow_runs_notes(slow: SlowRuns) -> list[str]:
    adjective = "slowest" if slow.is_noise else "slow"
    runs = f"{adjective} run" if slow.count == 1 else f"{slow.count} {adjective} runs"
    took = duration(slow.slow_ns) + (" on average" if slow.count > 1 else "")
    sentence = f"The {runs} took {took}, against a baseline of {duration(slow.median_ns)}."
    traces = f" Traces: {', '.join(slow.trace_ids[:3])}" if slow.trace_ids else ""
    return [sentence + traces, *slow.notes]


def main_causes(slow: SlowRuns, top: int) -> list[Cause]:
    """Pick the causes to show. The largest always is, since many jobs may share the gap."""
    blamed = [cause for cause in slow.causes if cause.share_of_gap]
    large = blamed[:1] + [cause for cause in blamed[1:] if cause.share_of_gap >= _MIN_CAUSE_SHARE]
    # Verdicts' causes are few, and must not take the jobs' places.
    jobs = [cause for cause in large if not cause.cause][:top]
    return [cause for cause in large if cause.cause or cause in jobs]


def slow_runs_table(slow: SlowRuns, top: int) -> Table:
    rows: list[list[Cell]] = [
        [
            name_cell(c.name, c.on_device),
            time_cell(c.slow_ns),
            time_cell(c.median_ns),
            time_cell(c.slow_ns - c.median_ns, True),
            share_cell(c.share_of_gap),
        ]
        for c in main_causes(slow, top)
    ]
    columns = ("job or (cause)", "slow runs", "baseline", "extra", "of the gap")
    return Table("Why the slow runs were slow", columns, rows, slow_runs_notes(slow))


def _events_table(model: ModelReport) -> Table:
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


def _memory_tables(model: ModelReport, top: int | None) -> Iterator[Table]:
    if (memory := model.memory) is None:
        return
    shown = memory.jobs[:top]
    rows: list[list[Cell]] = [
        [name_cell(r.name), name_cell(r.operation_type), r.device, size_cell(r.allocated_bytes)]
        for r in shown
    ]
    columns = ("job", "operator", "device", "allocated")
    notes = overflow_note(len(shown), len(memory.jobs))
    if not rows:
        notes = ["No job is known to have allocated any."]
    yield Table("Memory by job, the most in one execution", columns, rows, notes)
    if memory.peak_bytes:
        rows = [[device, size_cell(size)] for device, size in memory.peak_bytes.items()]
        yield Table("Peak memory", ("device", "in use"), rows)


def _percentiles(row: Row) -> list[str]:
    times = {"mean": row.mean_ns, "p50": row.p50_ns, "p95": row.p95_ns, "p99": row.p99_ns}
    return [f"{name} {duration(time)}" for name, time in times.items()]


def summary(model: ModelReport) -> str:
    if totals := model.totals:
        over = f" over {counted(totals.iterations, 'iteration')}" if totals.iterations else ""
        return (
            f"totals from {totals.tool}{over}, {counted(len(totals.layers), 'layer')} that add up "
            f"to {duration(totals.mean_ns)} an inference"
        )
    # A serving engine's model has generations, and few runs or none.
    whole = model.generations.latency("generation") if model.generations else None
    parts = ["no successful generation" if model.generations else "no successful run"]
    if whole and not model.runs:
        parts = [counted(whole.count, "generation"), *_percentiles(whole)]
    elif runs := model.runs:
        parts = [f"{counted(whole.count, 'generation')}; " if whole else ""]
        parts[0] += counted(runs.count)
        if model.unaccounted and model.unaccounted.count < runs.count:
            parts[0] += f" ({model.unaccounted.count} with jobs)"
        parts += _percentiles(runs)
    if model.loads:
        parts.append(f"loaded in {duration(model.loads.mean_ns)}")
    parts += [f"{count} failed with {error}" for error, count in model.failures.items()]
    several = len(model.run_rules) > 1
    rules = ", ".join(f"{rule} ({n})" if several else rule for rule, n in model.run_rules.items())
    return ", ".join(parts) + (f"; rule for runs: {rules}" if rules else "")


def _by_type_table(model: ModelReport, top: int | None) -> Table:
    rows = [*on_host(model.operation_types), *filter(None, [model.unaccounted])]
    table = _rows_table(host_title("By operator type", model), "operator", rows, None)
    if top is None or len(rows) <= top + 1:
        return table
    notes = [*overflow_note(top + 1, len(rows)), *table.notes]
    return replace(table, rows=[*table.rows[:top], table.rows[-1]], notes=notes)


def on_host(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if not row.on_device]


def host_title(title: str, model: ModelReport) -> str:
    return f"{title}, on the host" if model.device else title


def _backends_table(model: ModelReport) -> Table:
    rows = [replace(row, name=name_cell(row.name, row.on_device)) for row in model.backends]
    return _rows_table("By backend", "backend", rows, None)


def _device_tables(model: ModelReport, top: int | None) -> Iterator[Table]:
    if model.device is None:
        return
    launchers, jobs = model.device.by_operator, [row for row in model.jobs if row.on_device]
    # Rows of one name then differ only in their device.
    several = len({row.backend for row in jobs}) > 1
    table = _rows_table(DEVICE_TITLE, "launched by", launchers, top, several)
    note = (
        f"Device jobs were running for {model.device.share:.1%} of the runs' time. The host goes "
        "on meanwhile, so do not add its shares to these. What overlaps counts once in a share."
    )
    yield replace(table, notes=[*table.notes, note])
    title = "Slowest jobs, on the device" if top else "Jobs, on the device"
    yield _rows_table(title, "job", jobs, top, several or not top)


def _layers_table(title: str, rows: Sequence[LayerRow], top: int | None, of_types: bool) -> Table:
    shown = rows[:top]

    def times(values: Iterable[float | None]) -> list[Cell]:
        return ["" if value is None else time_cell(value) for value in values]

    columns: dict[str, Sequence[Cell]] = {
        "operator": [name_cell(row.operation_type) for row in shown],
        "implementation": [row.implementation for row in shown],
        "layers": [count_cell(row.count) if of_types else "" for row in shown],
        "mean": times(row.mean_ns for row in shown),
        "median": times(row.median_ns for row in shown),
        "total": times(row.total_ns for row in shown),
        "share": [share_cell(row.share) for row in shown],
    }
    known = {"operator" if of_types else "layer": [name_cell(row.name) for row in shown]} | {
        column: cells for column, cells in columns.items() if any(cells)
    }
    cells = list(zip(*known.values(), strict=True))
    return Table(title, list(known), cells, overflow_note(len(shown), len(rows)))


def _totals_tables(totals: Totals, top: int | None) -> list[Table]:
    layers = _layers_table("Slowest layers" if top else "Layers", totals.layers, top, False)
    types = _layers_table("By operator type", totals.operation_types, top and 2 * top, True)
    return [replace(layers, notes=[*layers.notes, *totals.notes]), types]


def full_tables(model: ModelReport) -> list[Table]:
    """Return the tables with every row, for a page that can scroll and search."""
    if model.totals:
        return _totals_tables(model.totals, None)
    return [
        *_device_tables(model, None),
        _rows_table(host_title("Jobs", model), "job", on_host(model.jobs), None, True),
        _by_type_table(model, None),
        _backends_table(model),
        *_memory_tables(model, None),
        _events_table(model),
        shapes_table(model, None),
    ]


def report_tables(model: ModelReport, top: int) -> list[Table]:
    """Return the tables of the full text, with `top` rows each."""
    latency, shapes = latency_table(model, top), shapes_table(model, top)
    return [
        *(_totals_tables(model.totals, top) if model.totals else ()),
        *call_tables(model, top),
        *([shapes] if latency == shapes else [latency, shapes]),
        *([slow_runs_table(model.slow_runs, min(top, 5))] if model.slow_runs else []),
        _backends_table(model),
        *_device_tables(model, top),
        _by_type_table(model, 2 * top),
        _rows_table(host_title("Slowest jobs", model), "job", on_host(model.jobs), top),
        *_memory_tables(model, top),
        _events_table(model),
    ]
