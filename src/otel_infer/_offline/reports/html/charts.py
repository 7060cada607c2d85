"""The geometry of the charts. Positions are percentages."""

import math
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from otel_infer._offline.analysis.report import Frame

_BINS: Final = 40
_NARROWEST_SHARE: Final = 0.0005


class Bin(NamedTuple):
    low_ns: float
    high_ns: float
    runs: int
    height: float


class Box(NamedTuple):
    name: str
    total_ns: int
    depth: int
    left: float
    width: float


class Scale:
    """Logarithmic, so that one very slow run does not squash the rest."""

    def __init__(self, durations: Sequence[int]) -> None:
        self._low = math.log(max(1, min(durations)) * 0.97)
        self._span = math.log(max(1, max(durations)) * 1.03) - self._low

    def position(self, nanoseconds: float) -> float:
        return 100 * (math.log(max(1, nanoseconds)) - self._low) / self._span

    def at(self, position: float) -> float:
        return math.exp(self._low + self._span * position / 100)

    def bins(self, durations: Sequence[int]) -> list[Bin]:
        counts, step = [0] * _BINS, 100 / _BINS
        for nanoseconds in durations:
            counts[int(self.position(nanoseconds) / step)] += 1
        return [
            Bin(self.at(n * step), self.at((n + 1) * step), runs, 100 * runs / max(counts))
            for n, runs in enumerate(counts)
        ]


def on_host(frame: Frame) -> Frame:
    children = {key: on_host(child) for key, child in frame.children.items() if not child.on_device}
    return Frame(frame.name, frame.total_ns, children)


def on_device(frame: Frame) -> Frame:
    """A host's frame is then as wide as the device work that was launched within it."""
    if frame.on_device:
        return frame
    children = {key: on_device(child) for key, child in frame.children.items()}
    launching = {key: child for key, child in children.items() if child.total_ns}
    return Frame(frame.name, sum(child.total_ns for child in launching.values()), launching)


def boxes(frame: Frame, depth: int = 0, left: float = 0, width: float = 100) -> Iterator[Box]:
    yield Box(frame.name, frame.total_ns, depth, left, width)
    # Children that ran side by side can add up to more than their parent.
    whole = max(frame.total_ns, sum(child.total_ns for child in frame.children.values()), 1)
    for child in sorted(frame.children.values(), key=lambda child: -child.total_ns):
        own = width * child.total_ns / whole
        if own >= 100 * _NARROWEST_SHARE:
            yield from boxes(child, depth + 1, left, own)
        left += own
