"""Lays out how well a model's jobs use the machine: a table, and a roofline chart."""

from collections.abc import Iterator
from typing import Final

from otel_infer._tools.analysis.efficiency import KernelEfficiency, ModelEfficiency
from otel_infer._tools.reports.blocks import (
    Block,
    Cell,
    Chart,
    NumberCell,
    Section,
    Table,
    name_cell,
    overflow_note,
    time_cell,
)
from otel_infer._tools.reports.html.roofline import billions, roofline
from otel_infer._util.text import counted

_COLUMNS: Final = ("Job", "Shapes", "Calls", "Time a run", "GFLOP/s", "Limit", "Of limit")
_MAX_NAME: Final = 28
_UNRATED_NOTE: Final = (
    "A job has no limit if it ran on another device, if its size or its precision's peak is"
    " unknown, or if it beat the peak, as one that skips arithmetic can."
)
_CHART_NOTE: Final = (
    "A job under a slope is limited by reading its data, so narrower weights or a larger batch"
    " help. One under a flat line is limited by arithmetic. A larger dot takes more time."
)


def efficiency_section(model: ModelEfficiency, top: int = 8) -> Section:
    """Describe a model's `top` heaviest jobs. Those with the same type and shapes share a row."""
    shown = model.kernels[:top]
    labels = [_label(each) for each in shown]
    rows = [
        _row(number, label, each)
        for number, (label, each) in enumerate(zip(labels, shown, strict=True), 1)
    ]
    notes = [*overflow_note(len(shown), len(model.kernels)), *_notes_on_limits(model)]
    if any(each.limit is None for each in shown):
        notes.append(_UNRATED_NOTE)
    blocks: list[Block] = [Table("Heaviest arithmetic", _COLUMNS, rows, notes)]
    if svg := roofline(model, list(map(name_cell, labels))):
        blocks.append(Chart("Roofline", svg, [_CHART_NOTE]))
    return Section(f"How well {model.name} uses the machine", _summary(model), blocks)


def _summary(model: ModelEfficiency) -> str:
    time_ns = sum(each.time_ns for each in model.kernels)
    text = (
        f"{billions(model.flops)} GFLOP a run, at {billions(model.flops * 1e9 / time_ns)} GFLOP/s,"
        f" in jobs that take {min(1, time_ns / max(1, model.run_ns)):.0%} of its time."
    )
    if rated := [(each.time_ns, each.share) for each in model.kernels if each.share is not None]:
        share = sum(ns * share for ns, share in rated) / sum(ns for ns, _ in rated)
        text += f" They reach {share:.0%} of their limits."
    if model.peaks is not None and model.peaks.is_disturbed:
        text += " The machine was busy while the limits were measured, so they may be too low."
    return text


def _notes_on_limits(model: ModelEfficiency) -> Iterator[str]:
    if (peaks := model.peaks) is not None:
        limits = [f"{billions(rate)} GFLOP/s in {name}" for name, rate in peaks.arithmetic.items()]
        limits += [f"{billions(roof.bandwidth)} GB/s from {roof.name}" for roof in model.roofs]
        yield f"Limits, as measured on {counted(peaks.threads, 'thread')}: {', '.join(limits)}."


def _label(each: KernelEfficiency) -> str:
    """Name a row by its job, or by their type if it has several."""
    op_type = each.kernel.operation_type
    if len(each.names) > 1 or "+" in op_type:
        return op_type
    (name,) = each.names
    end = name if len(name) <= _MAX_NAME else f"…{name[-_MAX_NAME:]}"
    return end if op_type in end else f"{op_type} {end}"


def _row(number: int, label: str, each: KernelEfficiency) -> list[Cell]:
    return [
        name_cell(f"{number}. {label}"),
        each.kernel.shapes,
        NumberCell(each.calls, f"{round(each.calls, 1):g}"),
        time_cell(each.time_ns),
        NumberCell(each.rate, billions(each.rate)),
        str(each.kernel.precision) if each.limit == "arithmetic" else each.limit or "",
        NumberCell(each.share or 0, "" if each.share is None else f"{each.share:.0%}"),
    ]
