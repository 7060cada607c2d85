"""The cells, tables and sections of a page, which each format then writes in its own way."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from rich.filesize import decimal

from otel_infer._tools.analysis.device import ON_DEVICE
from otel_infer._util.text import duration

_JOINED_TYPES: Final = re.compile(r"(?<![\w:.+-])[\w:.-]++(?:\+[\w:.-]++){2,}")
_MAX_TYPES_LENGTH: Final = 36


class NumberCell(NamedTuple):
    value: float
    text: str


class IdCell(str):
    """Text that is never broken across lines, so that it can be copied."""


class Prose(str):
    """Sentences, which a terminal breaks between words. Other text, such as code, stays whole."""


class AbbreviatedCell(str):
    full_text: str


Cell = str | NumberCell


@dataclass(frozen=True, slots=True)
class Table:
    """A table. One without rows is shown as only its title and its notes."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()

    def is_numeric(self, position: int) -> bool:
        return any(isinstance(row[position], NumberCell) for row in self.rows)


@dataclass(frozen=True, slots=True)
class Listing:
    """Whole sentences, in lists under headings."""

    title: str
    lists: Sequence[tuple[str, Sequence[str]]]
    notes: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Chart:
    """A drawing, which only HTML shows.

    `svg` goes into the page as it is, so its maker escapes every name. It can hold no script and
    fetch nothing. With a `viewBox` it fits the page's width. For light and dark, its colours are
    `var(--text)`, `var(--quiet)`, `var(--line)`, `var(--usual)`, `var(--slow)` and `var(--page)`.
    """

    title: str
    svg: str
    notes: Sequence[str] = ()


Block = Table | Listing | Chart


@dataclass(frozen=True, slots=True)
class Section:
    heading: str
    summary: str
    blocks: Sequence[Block]

    def text_blocks(self) -> list[Table | Listing]:
        return [block for block in self.blocks if not isinstance(block, Chart)]


def text_of(cell: Cell) -> str:
    return cell if isinstance(cell, str) else cell.text


def _commonest_types(joined: re.Match[str]) -> str:
    if len(joined[0]) <= _MAX_TYPES_LENGTH:
        return joined[0]
    counts, shown = Counter(joined[0].split("+")), list[str]()
    left = counts.total()
    for op_type, count in counts.most_common():
        part = f"{op_type}×{count}" if count > 1 else op_type
        if shown and len("+".join([*shown, part])) > _MAX_TYPES_LENGTH:
            break
        shown.append(part)
        left -= count
    return "+".join([*shown, f"{left} more"] if left else shown)


def name_cell(name: str, on_device: bool = False) -> str:
    """Abbreviate a name of many operations, as in `CONV_2D×35+DEPTHWISE_CONV_2D×17+12 more`."""
    if on_device:
        name = name.removesuffix(ON_DEVICE) + ON_DEVICE
    if (text := _JOINED_TYPES.sub(_commonest_types, name)) == name:
        return name
    short = AbbreviatedCell(text)
    short.full_text = name
    return short


def time_cell(nanoseconds: float, signed: bool = False) -> NumberCell:
    sign = "+" if signed and nanoseconds > 0 else ""
    return NumberCell(nanoseconds, sign + duration(nanoseconds))


def size_cell(size: int) -> NumberCell:
    return NumberCell(size, decimal(size))


def count_cell(number: float) -> NumberCell:
    return NumberCell(number, str(round(number, 6)))


def share_cell(share: float) -> NumberCell:
    return NumberCell(share, f"{share:.1%}")


def overflow_note(shown: int, total: int) -> list[str]:
    return [f"and {total - shown} more"] if total > shown else []
