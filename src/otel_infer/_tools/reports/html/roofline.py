"""Draws a roofline: each job's FLOP/s against its FLOPs a byte, under the machine's limits."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import Final

from otel_infer._tools.analysis.efficiency import KernelEfficiency, ModelEfficiency
from otel_infer._util.text import printable

_WIDTH, _HEIGHT = 720, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, _WIDTH - 12, 12, _HEIGHT - 44  # of the plot
_CLOSE: Final = 26  # pixels, within which a dot could cover another's number
_LIMIT: Final = 'stroke="var(--text)" stroke-width="1.5"'
_DOT: Final = 'fill="var(--usual)" stroke="var(--page)"'
_GRID: Final = 'stroke="var(--line)"'


def billions(number: float) -> str:
    """Write a number in billions, with three significant digits and no exponent."""
    scaled = float(f"{number / 1e9:.3g}")
    return f"{scaled:,.9f}".rstrip("0").rstrip(".")


class _LogAxis:
    """Maps values to pixels. It reaches a little beyond the values that it is made from."""

    def __init__(self, values: Sequence[float], first: float, last: float) -> None:
        self.low, self.high = min(values) / 2, max(values) * 2
        self._first, self._last = first, last

    def __call__(self, value: float) -> float:
        part = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self._first + part * (self._last - self._first), 1)

    def ticks(self) -> list[float]:
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        steps = (1, 2, 5) if self.high / self.low < 1000 else (1,)
        values = (step * 10.0**power for power in powers for step in steps)
        return [value for value in values if self.low <= value <= self.high]


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" {style}/>'


def _text(x: float, y: float, text: str, anchor: str, style: str = "", angle: float = 0) -> str:
    place = f'transform="translate({x:.1f} {y:.1f}) rotate({angle:.1f})" text-anchor="{anchor}"'
    return f"<text {place} {style}>{escape(text)}</text>"


def _intensity(each: KernelEfficiency) -> float:
    return each.kernel.flops / (each.kernel.size or 1)


def roofline(model: ModelEfficiency, labels: Sequence[str]) -> str:
    """Return the SVG of the jobs that have a limit, or nothing if none has.

    `labels` name the first of the model's kernels, which are numbered as in its table.
    """
    rated = {index: each for index, each in enumerate(model.kernels) if each.limit}
    if not rated or model.peaks is None:
        return ""
    peaks = model.peaks.arithmetic
    ridges = [peak / roof.bandwidth for peak in peaks.values() for roof in model.roofs]
    x = _LogAxis(
        [*map(_intensity, rated.values()), min(ridges) / 4, max(ridges) * 4], _LEFT, _RIGHT
    )
    lowest = x.low * model.roofs[0].bandwidth * 2  # so that each slope starts at the left edge
    y = _LogAxis([*(each.rate for each in rated.values()), lowest, *peaks.values()], _BOTTOM, _TOP)
    longest = max(each.time_ns for each in rated.values())
    places = {index: (x(_intensity(each)), y(each.rate)) for index, each in rated.items()}
    dots = (
        _dot(each, *places[index], longest, labels[index] if index < len(labels) else None)
        for index, each in reversed(rated.items())  # The heaviest is drawn on top.
    )
    numbers = _numbers({index + 1: place for index, place in places.items() if index < len(labels)})
    return _svg([*_grid(x, y), *_limits(model, x, y), *dots, *numbers])


def _svg(parts: Iterable[str]) -> str:
    described = 'role="img" aria-label="Roofline chart of the jobs in the table above"'
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" font-size="12" {described}>{"".join(parts)}</svg>'
    )


def _grid(x: _LogAxis, y: _LogAxis) -> Iterator[str]:
    quiet = 'fill="var(--quiet)"'
    for tick in x.ticks():
        yield _line(x(tick), _TOP, x(tick), _BOTTOM, _GRID)
        yield _text(x(tick), _BOTTOM + 16, f"{tick:g}", "middle", quiet)
    for tick in y.ticks():
        yield _line(_LEFT, y(tick), _RIGHT, y(tick), _GRID)
        yield _text(_LEFT - 6, y(tick) + 4, billions(tick), "end", quiet)
    yield _text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, "FLOPs for each byte read or written", "middle")
    yield _text(12, (_TOP + _BOTTOM) / 2, "GFLOP/s", "middle", angle=-90)


def _limits(model: ModelEfficiency, x: _LogAxis, y: _LogAxis) -> Iterator[str]:
    peaks = model.peaks.arithmetic if model.peaks else {}
    fastest, highest = max(roof.bandwidth for roof in model.roofs), max(peaks.values())
    for peak in set(peaks.values()):
        precisions = " and ".join(name for name, rate in peaks.items() if rate == peak)
        yield _line(x(peak / fastest), y(peak), _RIGHT, y(peak), _LIMIT)
        yield _text(_RIGHT, y(peak) - 16, f"{precisions}: {billions(peak)} GFLOP/s", "end")
    for roof in model.roofs:
        left, ridge = y(x.low * roof.bandwidth), x(highest / roof.bandwidth)
        yield _line(_LEFT, left, ridge, y(highest), _LIMIT)
        angle = math.degrees(math.atan2(y(highest) - left, ridge - _LEFT))
        label = f"{roof.name}: {billions(roof.bandwidth)} GB/s"
        yield _text(_LEFT, left, label, "start", 'dx="14" dy="-6"', angle)


def _numbers(places: Mapping[int, tuple[float, float]]) -> Iterator[str]:
    """Write each row's number under its dot. Dots that are close together share a label."""
    groups: list[list[int]] = []
    for number, place in places.items():
        if near := [g for g in groups if any(math.dist(place, places[n]) < _CLOSE for n in g)]:
            near[0].append(number)
        else:
            groups.append([number])
    for group in groups:
        lefts, tops = zip(*(places[number] for number in group), strict=True)
        yield _text(sum(lefts) / len(group), max(tops) + 21, ", ".join(map(str, group)), "middle")


def _dot(each: KernelEfficiency, left: float, top: float, longest: float, label: str | None) -> str:
    radius = 3 + 5 * math.sqrt(each.time_ns / longest)
    title = (
        f"{label or each.kernel.operation_type[:80]} {each.kernel.shapes}:"
        f" {billions(each.rate)} GFLOP/s, {each.share:.0%} of the limit of {each.limit}"
    )
    circle = f'<circle cx="{left}" cy="{top}" r="{radius:.1f}" {_DOT}/>'
    return f"<g><title>{escape(printable(title))}</title>{circle}</g>"
