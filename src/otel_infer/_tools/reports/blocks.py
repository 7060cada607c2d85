"""The parts of a page, which each format then writes in its own way."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from rich.filesize import decimal

from otel_infer._tools.analysis.device import ON_DEVICE
from otel_infer._util.text import duration

_JOINED_TYPES: Final = re.compile(r"(?<![\w:.+-])[\w:.-]++(?:\+[\w:.-]++){2,}")
_LONGEST_TYPES: Final = 36


class Number(NamedTuple):
    value: float
    text: str


class Id(str):
    """Is never broken across lines, so that it can be copied."""


class Shortened(str):
    whole: str


Cell = str | Number


@dataclass(frozen=True, slots=True)
class Table:
    """Without rows, it is only its title and its notes."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Listing:
    """Whole sentences, in lists under headings."""

    title: str
    lists: Sequence[tuple[str, Sequence[str]]]
    notes: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Section:
    heading: str
    summary: str
    blocks: Sequence[Table | Listing]


def text_of(cell: Cell) -> str:
    return cell if isinstance(cell, str) else cell.text


def _commonest_types(joined: re.Match[str]) -> str:
    if len(joined[0]) <= _LONGEST_TYPES:
        return joined[0]
    counts, shown = Counter(joined[0].split("+")), list[str]()
    left = counts.total()
    for kind, count in counts.most_common():
        part = kind + f"×{count}" * (count > 1)
        if shown and len("+".join([*shown, part])) > _LONGEST_TYPES:
            break
        shown.append(part)
        left -= count
    return "+".join(shown + [f"{left} more"] * bool(left))


def name_cell(name: str, on_device: bool = False) -> str:
    """Many operations become `CONV_2D×35+DEPTHWISE_CONV_2D×17+12 more`."""
    name += ON_DEVICE * (on_device and not name.endswith(ON_DEVICE))
    if (text := _JOINED_TYPES.sub(_commonest_types, name)) == name:
        return name
    short = Shortened(text)
    short.whole = name
    return short


def time_cell(nanoseconds: float, signed: bool = False) -> Number:
    return Number(nanoseconds, "+" * (signed and nanoseconds > 0) + duration(nanoseconds))


def size_cell(size: int) -> Number:
    return Number(size, decimal(size))


def count_cell(number: float) -> Number:
    return Number(number, str(round(number, 6)))


def share_cell(share: float) -> Number:
    return Number(share, f"{share:.1%}")


def rest(shown: int, of: int) -> list[str]:
    return [f"and {of - shown} more"] if of > shown else []
