"""The `[memory]` events that `torch.profiler` writes with `profile_memory=True`."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any, Final, NamedTuple

from otel_infer._model import attributes as names
from otel_infer._tools.importers.tree import Node, whole_number
from otel_infer._util.threads import Thread

EVENT: Final = "[memory]"
_HOST_DEVICE_TYPES: Final = (0, 2, 5)  # CPU, MKLDNN and IDEEP, in c10::DeviceType


class Allocation(NamedTuple):
    time: int
    size: int  # negative, for a release
    in_use: int  # after it; 0 in traces that do not say
    device: int | None  # None for the host


def allocation(time: int, args: dict[str, Any]) -> Allocation:
    """Raises ValueError."""
    size, in_use, kind, index = (
        whole_number(args.get(key, default), key)
        for key, default in (
            ("Bytes", None),
            ("Total Allocated", 0),
            ("Device Type", 0),
            ("Device Id", 0),
        )
    )
    if max(abs(size), in_use) >= 2**53:
        raise ValueError("its size is out of range")
    return Allocation(time, size, in_use, None if kind in _HOST_DEVICE_TYPES else max(index, 0))


def _owner(time: int, nodes: Sequence[Node], operators: Container[Node]) -> Node | None:
    """The outermost operator, since the innermost is nearly always `aten::empty`."""
    owner = None
    while owner not in operators:
        index = bisect_right(nodes, time, key=lambda node: node.start)
        if not index or time > nodes[index - 1].end:
            break
        owner = nodes[index - 1]
        nodes = owner.children
    return owner


def give(
    allocations: Iterable[tuple[Thread | None, list[Allocation]]],
    roots: Iterable[Node],
    operators: Container[Node],
    accelerator: str,
) -> int:
    """Sets the nodes' attributes. Returns how many allocations were in no node."""
    threads: dict[Thread | None, list[Node]] = {}
    for root in roots:
        threads.setdefault(root.thread, []).append(root)
    held, unplaced = Counter[tuple[Node, str]](), 0
    for thread, own in allocations:
        for one in sorted(own, key=lambda one: one.time):
            if (node := _owner(one.time, threads.get(thread, ()), operators)) is None:
                unplaced += one.size > 0
                continue
            device = "cpu" if one.device is None else f"{accelerator}:{one.device}"
            held[node, device] += one.size
            for key, size in (
                (names.ALLOCATED_PREFIX + device, held[node, device]),
                (names.PEAK_PREFIX + device, one.in_use),
            ):
                if one.size > 0 and size > node.own.attributes.get(key, 0):
                    node.own.attributes[key] = size
    return unplaced
