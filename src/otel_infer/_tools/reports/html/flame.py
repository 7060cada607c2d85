"""Lays out the flame graphs of the HTML report. Positions are percentages."""

import re
import zlib
from collections.abc import Iterator
from typing import Final, NamedTuple

from otel_infer._tools.analysis.results import Frame, ModelReport

_MIN_BOX_SHARE: Final = 0.0005
_SEPARATORS: Final = "./:"


class Box(NamedTuple):
    name: str
    label: str  # the name, less what its parent's already says
    total_ns: int
    depth: int
    left: float
    width: float

    @property
    def keeps_start(self) -> bool:
        """Whether a narrow box shows its label's start.

        A word or a function's signature is known by its start, and a path or a number by its end.
        """
        return self.depth == 0 or self.label.isalpha() or "<" in self.label or "(" in self.label

    @property
    def hue(self) -> int:
        """Return a hue that the like parts of every layer share."""
        return 165 + zlib.crc32(re.sub(r"\d", "", self.label).encode(errors="replace")) % 100


def _host_flame(frame: Frame) -> Frame:
    children = {key: _host_flame(f) for key, f in frame.children.items() if not f.on_device}
    return Frame(frame.name, frame.total_ns, children)


def _device_flame(frame: Frame) -> Frame:
    """Keep a flame graph's device work. A host frame is as wide as what was launched in it."""
    if frame.on_device:
        return frame
    children = {key: _device_flame(child) for key, child in frame.children.items()}
    launching = {key: child for key, child in children.items() if child.total_ns}
    return Frame(frame.name, sum(child.total_ns for child in launching.values()), launching)


def _label(name: str, parent: str) -> str:
    """Drop the parent's path from a name, as in `mlp` for `h.4.mlp` within `h.4`."""
    rest = name.removeprefix(parent)
    return (rest != name and rest[:1] in _SEPARATORS and rest.lstrip(_SEPARATORS)) or name


def _boxes(frame: Frame, box: Box) -> Iterator[Box]:
    yield box
    # Children that ran side by side can add up to more than their parent.
    whole = max(frame.total_ns, sum(child.total_ns for child in frame.children.values()), 1)
    left = box.left
    for child in sorted(frame.children.values(), key=lambda child: -child.total_ns):
        width = box.width * child.total_ns / whole
        if width >= 100 * _MIN_BOX_SHARE:
            label = _label(child.name, frame.name)
            inner = Box(child.name, label, child.total_ns, box.depth + 1, left, width)
            yield from _boxes(child, inner)
        left += width


def flame_graphs(model: ModelReport) -> Iterator[tuple[str, list[Box]]]:
    """Yield each graph's title and boxes. A model with a device has one for each side."""
    roots = {"Flame graph": model.flame}
    if model.device:
        roots = {
            "Flame graph of the host": _host_flame(model.flame),
            "Flame graph of the device": _device_flame(model.flame),
        }
    for title, root in roots.items():
        if root.children:
            yield title, list(_boxes(root, Box(root.name, root.name, root.total_ns, 0, 0, 100)))
