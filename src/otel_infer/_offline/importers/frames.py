"""Python's stack frames, which a profiler records beside its other slices."""

from collections.abc import Sequence

from otel_infer._offline.importers.tree import Node
from otel_infer._util.threads import Thread


def without_crossing(nodes: Sequence[Node], frames: set[Node]) -> list[Node]:
    """Leave out the frames that lie partly within another slice, since the two cannot nest.

    A step or an annotation begins in one call, such as `__enter__`, and ends in another.
    """
    if not frames:
        return list(nodes)
    crossing = _running_over([(n.start, n.end, n) for n in nodes], frames)
    crossing |= _running_over([(-n.end, -n.start, n) for n in nodes], frames)
    return [node for node in nodes if node not in crossing]


def _running_over(spans: list[tuple[int, int, Node]], frames: set[Node]) -> set[Node]:
    """The frames that begin within another slice and end after it."""
    found = set()
    open_ends: dict[Thread, list[int]] = {}
    for start, end, node in sorted(spans, key=lambda s: (s[0], s[2] not in frames, -s[1])):
        ends = open_ends.setdefault(node.thread, [])
        while ends and ends[-1] <= start:
            ends.pop()
        if node not in frames:
            ends.append(end)
        elif ends and end > ends[-1]:
            found.add(node)
    return found
