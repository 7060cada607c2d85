"""Tables for a terminal."""

import io
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from otel_infer._offline.reports.blocks import Id, Listing, Number, Section, Table, text_of
from otel_infer._util.text import printable

_LONGEST_NAME = 160  # A GPU kernel's runs to thousands.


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
