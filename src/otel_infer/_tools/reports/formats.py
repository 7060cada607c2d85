"""Writes a report, a comparison or an explanation as a table, JSON, Markdown, CSV or HTML."""

import csv
import dataclasses
import io
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

import msgspec
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from otel_infer._tools.analysis.comparison import Comparison
from otel_infer._tools.analysis.results import Explanation, ModelReport, Report, Row
from otel_infer._tools.reports import changes, requests
from otel_infer._tools.reports.blocks import IdCell, Listing, Prose, Section, Table, text_of
from otel_infer._tools.reports.layout import report_sections
from otel_infer._util.text import markdown_cell, printable

_MAX_CHARS: Final = 160  # A GPU kernel's name can run to thousands of characters.
_GAP: Final = "  "  # between columns
_REPORT_FORMATS: Final = ("table", "json", "markdown", "csv", "html")
_OTHER_FORMATS: Final = _REPORT_FORMATS[:3]
_SLOW_RUN_COLUMNS: Final = (
    *("cause", "trace_id", "span_id", "start_unix_ns", "duration_ns", "typical_ns", "excess_ns"),
    *("job", "own_work", "input_shapes", "error", "explanation"),
)
_CSV_COLUMNS: Final = (
    *("model", "section"),
    *(field.name for field in dataclasses.fields(Row) if field.name != "on_device"),
    *("value", "slow_ns", "median_ns", "share_of_gap"),
    *_SLOW_RUN_COLUMNS,
    # New columns go last, so that the others stay in place.
    *("on_device", "implementation", "device", "allocated_bytes", "peak_bytes"),
)


def _truncated(text: str) -> str:
    return printable(text if len(text) <= _MAX_CHARS else text[:_MAX_CHARS] + "...")


def _padded_table(table: Table, width: int) -> str | None:
    """Write a table as Rich does, in a small part of its time, or return None if it must fold."""
    rows = [[_truncated(text_of(cell)) for cell in row] for row in (table.columns, *table.rows)]
    columns, rule = [], -len(_GAP)
    for position, cells in enumerate(zip(*rows, strict=True)):
        widest = max(map(cell_len, cells))
        pad = str.rjust if table.is_numeric(position) else str.ljust
        columns.append([pad(cell, widest + len(cell) - cell_len(cell)) for cell in cells])
        rule += widest + len(_GAP)
    head, *body = map(_GAP.join, zip(*columns, strict=True))
    return "\n".join((head, "─" * rule, *body, "")) if rule <= width else None


def _folded_table(table: Table) -> RichTable:
    result = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for position, column in enumerate(map(Text, map(_truncated, table.columns))):
        if table.is_numeric(position):
            result.add_column(column, justify="right", no_wrap=True)
        elif isinstance(table.rows[0][position], IdCell):
            result.add_column(column, no_wrap=True)
        else:
            result.add_column(column, overflow="fold", min_width=len(column))
    for row in table.rows:
        result.add_row(*(Text(_truncated(text_of(cell))) for cell in row))
    return result


def _line(text: str, width: int, indent: str = "") -> str:
    line = indent + printable(text)
    if isinstance(text, Prose):
        line = textwrap.fill(
            line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
    return line + "\n"


def _terminal_text(sections: Iterable[Section], width: int) -> str:
    text = io.StringIO()
    console = Console(file=text, width=max(width, 90), color_system=None, force_jupyter=False)
    for section in sections:
        opening = ": ".join(filter(None, (section.heading, section.summary)))
        text.write(printable(opening) + "\n\n")
        for block in section.text_blocks():
            text.write(f"{block.title}\n")
            if isinstance(block, Listing):
                for heading, lines in block.lists:
                    text.write(f"{printable(heading)}\n")
                    text.writelines(_line(line, width, "  ") for line in lines)
            elif block.rows and (padded := _padded_table(block, console.width)):
                text.write(padded)
            elif block.rows:
                console.print(_folded_table(block))
            text.writelines(_line(note, width) for note in (*block.notes, ""))
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().split("\n")[:-1])


def render(
    found: Report | Comparison | Explanation,
    format: str = "table",
    *,
    top: int = 10,
    width: int = 140,
    full: bool = False,
    brief: bool = False,
    profile: Sequence[Section] = (),
) -> str:
    """Write a result in a format. `top` limits tables' rows, and `width` is the terminal's.

    A report in the format `table` takes about a screen, or half of one if `brief`. With `full` it
    has every table, as Markdown does. `profile` holds the sections that the `profile` command
    adds, which JSON and CSV leave out.
    """
    if format not in (known := _REPORT_FORMATS if isinstance(found, Report) else _OTHER_FORMATS):
        raise ValueError(f"format must be one of {', '.join(known)}, not {format!r}")
    if top < 0:
        raise ValueError(f"top must not be negative, and is {top}")
    if format == "json":
        return _json(found)
    sections: Iterable[Section]
    if isinstance(found, Comparison):
        sections = changes.comparison_sections(found, top)
    elif isinstance(found, Explanation):
        sections = requests.explanation_sections(found, top)
    elif format == "csv":
        return _csv(found)
    elif format == "html":
        from otel_infer._tools.reports.html.page import html_page  # Jinja is slow to import.

        return html_page(found, profile)
    else:
        full = full or (format == "markdown" and not brief)
        sections = [*report_sections(found, top, brief, full), *profile]
    if format == "markdown":
        return "\n".join(_markdown(sections))
    return _terminal_text(sections, width)


def _json(result: Report | Comparison | Explanation) -> str:
    plain: object = result
    if isinstance(result, Report):
        keys = [field.name for field in dataclasses.fields(ModelReport) if field.repr]
        models = [{key: getattr(model, key) for key in keys} for model in result.models]
        plain = {"models": models, "warnings": result.warnings}
    return msgspec.json.format(msgspec.json.encode(plain)).decode() + "\n"


def _markdown_table(table: Table) -> Iterator[str]:
    rule = ["--:" if table.is_numeric(n) else "---" for n in range(len(table.columns))]
    body = ([markdown_cell(text_of(cell)) for cell in row] for row in table.rows)
    yield from (
        f"| {' | '.join(row)} |" for row in (map(markdown_cell, table.columns), rule, *body)
    )
    yield ""


def _markdown(sections: Iterable[Section]) -> Iterator[str]:
    for section in sections:
        yield f"## {markdown_cell(section.heading)}\n"
        if section.summary:
            yield f"{markdown_cell(section.summary)}\n"
        for block in section.text_blocks():
            yield f"### {block.title}\n"
            if isinstance(block, Listing):
                for heading, lines in block.lists:
                    yield f"#### {markdown_cell(heading)}\n"
                    yield "".join(f"- {markdown_cell(line)}\n" for line in lines)
            elif block.rows:
                yield from _markdown_table(block)
            yield from (f"{markdown_cell(note)}\n" for note in block.notes)


def _csv_text(value: object) -> object:
    """Escape text, which a spreadsheet would run if it began like a formula."""
    if not isinstance(value, str):
        return value
    prefix = "'" if value.lstrip().startswith(("=", "+", "-", "@")) else ""
    return prefix + printable(value)


def _csv_rows(model: ModelReport) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's section and its cells."""
    for finding in model.findings:
        words = f"{finding.explanation} {finding.remedy}".strip()
        yield "finding", {"name": finding.kind, "count": finding.runs, "explanation": words}
    for section, groups in (("slow_run", model.slow_by_cause), ("slow_call", model.slow_calls)):
        for run in (run for group in groups for run in group.runs):
            yield section, {key: getattr(run, key) for key in _SLOW_RUN_COLUMNS}
    for share in model.generations.operation_types if model.generations else ():
        cells = dataclasses.asdict(share)
        yield "step_operation_type", {"name": cells.pop("step"), **cells}
    sections: dict[str, Iterable[Any]] = {
        "input_shape": model.input_shapes,
        "runs": [model.runs],
        "loads": [model.loads],
        "unaccounted": [model.unaccounted],
        "backend": model.backends,
        "operation_type": model.operation_types,
        "job": model.jobs,
        "event": model.events,
        "slow_cause": model.slow_runs.causes if model.slow_runs else (),
        "device_by_operator": model.device.by_operator if model.device else (),
        "layer": model.totals.layers if model.totals else (),
        "layer_type": model.totals.operation_types if model.totals else (),
        "memory": model.memory.jobs if model.memory else (),
        "generation": model.generations.latencies if model.generations else (),
        "step": model.generations.steps if model.generations else (),
    }
    for section, rows in sections.items():
        yield from ((section, dataclasses.asdict(row)) for row in rows if row)
    for section, counts in (("failure", model.failures), ("run_rule", model.run_rules)):
        yield from ((section, {"name": name, "count": count}) for name, count in counts.items())
    if model.device:
        yield "device_busy", {"total_ns": model.device.busy_ns, "share": model.device.share}
    if model.memory:
        for device, size in model.memory.peak_bytes.items():
            yield "memory_peak", {"device": device, "peak_bytes": size}
    if totals := model.totals:
        yield "totals", {"name": totals.tool, "count": totals.iterations, "mean_ns": totals.mean_ns}
    for part in (model, model.slow_runs, model.totals):
        if part:
            yield from (("note", {"explanation": note}) for note in part.notes)


def _csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _CSV_COLUMNS, lineterminator="\n")
    writer.writeheader()
    for model in report.models:
        for section, cells in _csv_rows(model):
            row = {"model": model.name, "section": section, **cells}
            writer.writerow({column: _csv_text(value) for column, value in row.items()})
    return text.getvalue()
