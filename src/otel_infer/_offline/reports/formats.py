"""A report or a comparison, as text in each format."""

import csv
import dataclasses
import io
from collections.abc import Iterable, Iterator
from typing import Any, Final

import msgspec

from otel_infer._offline.analysis.comparison import Comparison
from otel_infer._offline.analysis.report import Report, Row
from otel_infer._offline.reports import tables
from otel_infer._util.text import markdown_cell, printable

REPORT_FORMATS: Final = ("table", "json", "markdown", "csv", "html")
COMPARISON_FORMATS: Final = REPORT_FORMATS[:3]
_CSV_COLUMNS: Final = (
    *("model", "section"),
    *(field.name for field in dataclasses.fields(Row)),
    *("value", "slow_ns", "median_ns", "share_of_gap"),
)


def render(
    found: Report | Comparison, format: str = "table", *, top: int = 10, width: int = 140
) -> str:
    """`top` limits the rows of tables and Markdown. `width` is the terminal's."""
    if format not in (known := REPORT_FORMATS if isinstance(found, Report) else COMPARISON_FORMATS):
        raise ValueError(f"format must be one of {', '.join(known)}, not {format!r}")
    if format == "json":
        return msgspec.json.format(msgspec.json.encode(found)).decode() + "\n"
    sections: Iterable[tables.Section]
    if isinstance(found, Comparison):
        sections = tables.comparison_sections(found, top)
    elif format == "csv":
        return _csv(found)
    elif format == "html":
        from otel_infer._offline.reports.html.page import html_page

        return html_page(found)
    else:
        sections = (tables.report_section(model, top) for model in found.models)
    if format == "markdown":
        return "\n".join(_markdown(sections))
    from otel_infer._offline.reports.terminal import terminal_text

    return terminal_text(sections, width)


def _markdown(sections: Iterable[tables.Section]) -> Iterator[str]:
    for section in sections:
        yield f"## {markdown_cell(section.heading)}\n\n{markdown_cell(section.summary)}\n"
        for table in section.tables:
            yield f"### {table.title}\n"
            rule = ["--:" if isinstance(cell, tables.Number) else "---" for cell in table.rows[0]]
            body = ([markdown_cell(tables.text_of(cell)) for cell in row] for row in table.rows)
            yield from (f"| {' | '.join(row)} |" for row in (table.columns, rule, *body))
            yield f"\n{table.note}\n" if table.note else ""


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
            "runs": [model.runs],
            "loads": [model.loads],
            "unaccounted": [model.unaccounted],
            "backend": model.backends,
            "operation_type": model.operation_types,
            "job": model.jobs,
            "event": model.events,
            "slow_cause": model.slow_runs.causes if model.slow_runs else (),
        }
        rows = [
            (name, dataclasses.asdict(r)) for name, found in sections.items() for r in found if r
        ]
        rows += [("failure", {"name": kind, "count": n}) for kind, n in model.failures.items()]
        for section, row in rows:
            named = {"model": model.name, "section": section, **row}
            writer.writerow({column: _csv_text(value) for column, value in named.items()})
    return text.getvalue()
