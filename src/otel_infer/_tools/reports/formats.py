"""A report, a comparison or an explanation, as text in each format."""

import csv
import dataclasses
import io
from collections.abc import Iterable, Iterator
from typing import Any, Final

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from otel_infer._tools.analysis.comparison import Comparison
from otel_infer._tools.analysis.report import Explanation, ModelReport, Report, Row
from otel_infer._tools.reports import blocks, tables, verdicts
from otel_infer._tools.reports.blocks import Id, Listing, Number, Section, Table, text_of
from otel_infer._util.text import markdown_cell, printable

_LONGEST_NAME = 160  # A GPU kernel's runs to thousands.
REPORT_FORMATS: Final = ("table", "json", "markdown", "csv", "html")
_OTHER_FORMATS: Final = REPORT_FORMATS[:3]
_OF_A_SLOW_RUN: Final = (
    *("cause", "trace_id", "span_id", "start_unix_ns", "duration_ns", "typical_ns", "excess_ns"),
    *("job", "own_work", "input_shapes", "error", "explanation"),
)
_CSV_COLUMNS: Final = (
    *("model", "section"),
    *(field.name for field in dataclasses.fields(Row) if field.name != "on_device"),
    *("value", "slow_ns", "median_ns", "share_of_gap"),
    *_OF_A_SLOW_RUN,
    # New columns go last, so that the others stay in place.
    *("on_device", "implementation", "device", "allocated_bytes", "peak_bytes"),
)


def _short(text: str) -> Text:
    return Text(printable(text if len(text) <= _LONGEST_NAME else text[:_LONGEST_NAME] + "..."))


def _rich(table: Table) -> RichTable:
    made = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for position, column in enumerate(table.columns):
        if any(isinstance(row[position], Number) for row in table.rows):
            made.add_column(column, justify="right", no_wrap=True)
        elif isinstance(table.rows[0][position], Id):
            made.add_column(column, no_wrap=True)
        else:
            made.add_column(column, overflow="fold", min_width=len(column))
    for row in table.rows:
        made.add_row(*(_short(text_of(cell)) for cell in row))
    return made


def terminal_text(sections: Iterable[Section], width: int) -> str:
    text = io.StringIO()
    console = Console(file=text, width=max(width, 90), color_system=None, force_jupyter=False)
    for section in sections:
        text.write(printable(f"{section.heading}: {section.summary}") + "\n\n")
        for block in section.blocks:
            text.write(f"{block.title}\n")
            if isinstance(block, Listing):
                for heading, lines in block.lists:
                    text.write(f"{printable(heading)}\n")
                    text.writelines(f"  {printable(line)}\n" for line in lines)
            elif block.rows:
                console.print(_rich(block))
            text.writelines(f"{printable(note)}\n" for note in (*block.notes, ""))
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().split("\n")[:-1])


def render(
    found: Report | Comparison | Explanation,
    format: str = "table",
    *,
    top: int = 10,
    width: int = 140,
) -> str:
    """`top` limits the rows of tables and Markdown. `width` is the terminal's."""
    if format not in (known := REPORT_FORMATS if isinstance(found, Report) else _OTHER_FORMATS):
        raise ValueError(f"format must be one of {', '.join(known)}, not {format!r}")
    if top < 0:
        raise ValueError(f"top must not be negative, and is {top}")
    if format == "json":
        return _json(found)
    sections: Iterable[blocks.Section]
    if isinstance(found, Comparison):
        sections = tables.comparison_sections(found, top)
    elif isinstance(found, Explanation):
        sections = [verdicts.explanation_section(found, top)]
    elif format == "csv":
        return _csv(found)
    elif format == "html":
        from otel_infer._tools.reports.html.page import html_page

        return html_page(found)
    else:
        sections = (tables.report_section(model, top) for model in found.models)
    if format == "markdown":
        return "\n".join(_markdown(sections))

    return terminal_text(sections, width)


def _json(found: Report | Comparison | Explanation) -> str:
    plain: object = found
    if isinstance(found, Report):
        keys = [field.name for field in dataclasses.fields(ModelReport) if field.name != "timeline"]
        models = [{key: getattr(model, key) for key in keys} for model in found.models]
        plain = {"models": models, "warnings": found.warnings}
    return msgspec.json.format(msgspec.json.encode(plain)).decode() + "\n"


def _markdown_table(table: blocks.Table) -> Iterator[str]:
    rule = ["--:" if isinstance(cell, blocks.Number) else "---" for cell in table.rows[0]]
    body = ([markdown_cell(blocks.text_of(cell)) for cell in row] for row in table.rows)
    yield from (f"| {' | '.join(row)} |" for row in (table.columns, rule, *body))
    yield ""


def _markdown(sections: Iterable[blocks.Section]) -> Iterator[str]:
    for section in sections:
        yield f"## {markdown_cell(section.heading)}\n\n{markdown_cell(section.summary)}\n"
        for block in section.blocks:
            yield f"### {block.title}\n"
            if isinstance(block, blocks.Listing):
                for heading, lines in block.lists:
                    yield f"#### {markdown_cell(heading)}\n"
                    yield "".join(f"- {markdown_cell(line)}\n" for line in lines)
            elif block.rows:
                yield from _markdown_table(block)
            yield from (f"{markdown_cell(note)}\n" for note in block.notes)


def _csv_text(value: object) -> object:
    """A spreadsheet would run a name that begins like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def _csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _CSV_COLUMNS, lineterminator="\n")
    writer.writeheader()
    for model in report.models:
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
        }
        notes = [*model.notes, *(model.slow_runs.notes if model.slow_runs else ())]
        notes += model.totals.notes if model.totals else ()
        rows = [
            ("slow_run", {key: getattr(run, key) for key in _OF_A_SLOW_RUN})
            for group in model.slow_by_cause
            for run in group.runs
        ]
        rows += [
            (name, dataclasses.asdict(r)) for name, found in sections.items() for r in found if r
        ]
        rows += [("failure", {"name": kind, "count": n}) for kind, n in model.failures.items()]
        rows += [("run_rule", {"name": rule, "count": n}) for rule, n in model.run_rules.items()]
        if device := model.device:
            rows.append(("device_busy", {"total_ns": device.busy_ns, "share": device.share}))
        for place, size in model.memory.peak_bytes.items() if model.memory else ():
            rows.append(("memory_peak", {"device": place, "peak_bytes": size}))
        if totals := model.totals:
            whole = {"name": totals.tool, "count": totals.iterations, "mean_ns": totals.mean_ns}
            rows.append(("totals", whole))
        rows += [("note", {"explanation": note}) for note in notes]
        for section, row in rows:
            named = {"model": model.name, "section": section, **row}
            writer.writerow({column: _csv_text(value) for column, value in named.items()})
    return text.getvalue()
