"""The parts of a page, which each format then writes in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from otel_infer._util.units import duration


class Number(NamedTuple):
    value: float
    text: str


class Id(str):
    """Is never broken across lines, so that it can be copied."""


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


def time_cell(nanoseconds: float, signed: bool = False) -> Number:
    return Number(nanoseconds, "+" * (signed and nanoseconds > 0) + duration(nanoseconds))


def count_cell(number: float) -> Number:
    return Number(number, str(round(number, 6)))


def share_cell(share: float) -> Number:
    return Number(share, f"{share:.1%}")


def rest(shown: int, of: int) -> list[str]:
    return [f"and {of - shown} more"] if of > shown else []
