"""Finds the size that varies among a model's input shapes, and groups the shapes by it."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, groupby
from typing import Final, NamedTuple

from otel_infer._tools.analysis.results import ShapeTime
from otel_infer._tools.analysis.run_log import DECODE
from otel_infer._util.text import ATTRIBUTE_BYTES

# With these limits, any size fits in a float.
_INPUT: Final = re.compile(r"(.*)\[(\d{1,12}(?:,\d{1,12}){0,15})\]")
MAX_RANGES: Final = 6


class _Layout(NamedTuple):
    step: str  # such as `prefill`, which a row's name may begin with
    inputs: tuple[tuple[str, int], ...]  # each one's name and rank


def _parse(text: str) -> tuple[_Layout, list[tuple[int, ...]]]:
    step, _, shapes = text[:ATTRIBUTE_BYTES].rpartition(": ")
    matches = filter(None, map(_INPUT.fullmatch, shapes.split(", ")))
    inputs = [(match[1], tuple(map(int, match[2].split(",")))) for match in matches]
    layout = _Layout(step, tuple((name, len(shape)) for name, shape in inputs))
    return layout, [shape for _, shape in inputs]


@dataclass(frozen=True, slots=True)
class SizeAxis:
    """The dimensions that vary in one input. A size is the product of their lengths."""

    label: str  # as in `input_ids[1,n]`
    layout: _Layout
    position: int
    axes: tuple[int, ...]

    @property
    def formula(self) -> str:
        return "×".join(_letters(len(self.axes)))

    def size(self, input_shapes: str) -> int | None:
        """Return a run's size, or None if it had other inputs."""
        layout, shapes = _parse(input_shapes)
        if layout != self.layout:
            return None
        return math.prod(shapes[self.position][axis] for axis in self.axes)


class SizeRange(NamedTuple):
    low: int
    high: int
    runs: int
    total_ns: int
    mean_size: float

    @property
    def label(self) -> str:
        return f"{self.low:,}" if self.low == self.high else f"{self.low:,} to {self.high:,}"

    @property
    def mean_ns(self) -> float:
        return self.total_ns / self.runs


class Sizes(NamedTuple):
    axis: SizeAxis
    ranges: list[SizeRange]
    by_shapes: dict[str, int]  # each size, by the input shapes as a run has them
    others: list[ShapeTime]  # the rows whose size is not known


def _letters(number: int) -> list[str]:
    return ["n"] if number == 1 else [chr(ord("a") + index) for index in range(number)]


def _size_axis(rows: Sequence[ShapeTime]) -> SizeAxis | None:
    """Pick the input with the most shapes, in the commonest layout whose shapes vary.

    Decode steps are left out. They outnumber the prefills, and all take about as long.
    """
    runs, seen = Counter[_Layout](), dict[_Layout, set[tuple[tuple[int, ...], ...]]]()
    for row in rows:
        layout, shapes = _parse(row.name)
        if layout.step != DECODE:
            runs[layout] += row.count
            seen.setdefault(layout, set()).add(tuple(shapes))
    if not (varying := [layout for layout in seen if len(seen[layout]) > 1]):
        return None
    layout = max(varying, key=runs.__getitem__)
    by_input = list(zip(*seen[layout], strict=True))
    position = max(range(len(by_input)), key=lambda position: len(set(by_input[position])))
    lengths = list(zip(*by_input[position], strict=True))
    axes = tuple(axis for axis, along in enumerate(lengths) if len(set(along)) > 1)
    letters = dict(zip(axes, _letters(len(axes)), strict=True))
    dimensions = ",".join(letters.get(axis, str(along[0])) for axis, along in enumerate(lengths))
    step = f" ({layout.step})" if layout.step else ""
    return SizeAxis(f"{layout.inputs[position][0]}[{dimensions}]{step}", layout, position, axes)


def _range(members: Sequence[tuple[int, ShapeTime]]) -> SizeRange:
    runs, total_ns = sum(r.count for _, r in members), sum(r.total_ns for _, r in members)
    mean_size = sum(size * row.count for size, row in members) / runs
    return SizeRange(members[0][0], members[-1][0], runs, total_ns, mean_size)


def group_by_size(rows: Sequence[ShapeTime], most: int = MAX_RANGES) -> Sizes | None:
    """Group input shapes' rows into at most `most` ranges, or return None if no size varies."""
    if (axis := _size_axis(rows)) is None:
        return None
    sizes = [(axis.size(row.name), row) for row in rows]
    known = sorted(((s, row) for s, row in sizes if s is not None), key=lambda pair: pair[0])
    # The ranges end at powers of two, and each spans as few doublings as will do.
    for doublings in count():

        def bucket(pair: tuple[int, ShapeTime], doublings: int = doublings) -> int:
            return max(0, pair[0] - 1).bit_length() // doublings if doublings else pair[0]

        if len(groups := [list(group) for _, group in groupby(known, bucket)]) <= most:
            break
    others = [row for size, row in sizes if size is None]
    by_shapes = {row.name.removeprefix(f"{axis.layout.step}: "): size for size, row in known}
    return Sizes(axis, list(map(_range, groups)), by_shapes, others) if len(groups) > 1 else None
