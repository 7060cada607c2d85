"""Reads the events of any Chrome trace into slices. `dialects` then finds the runs among them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Final, NamedTuple

import msgspec

from otel_infer._model.records import Annotations
from otel_infer._tools.importers.source import Source
from otel_infer._tools.importers.tree import TreeNode
from otel_infer._tools.importers.values import decode_float, limit_depth, parse_int, parse_time
from otel_infer._util.threads import Thread

_Time = int | float | str
_Id = int | float | str | None
_PHASES_WITHOUT_DURATION: Final = frozenset("CIiRcsftNODPVv()")
_MAX_CATEGORIES_LISTED: Final = 12
_HOST_DEVICE_TYPES: Final = (0, 2, 5)  # CPU, MKLDNN and IDEEP, in c10::DeviceType


class ChromeEvent(msgspec.Struct):
    ph: str = ""
    name: str | int | float | None = None
    cat: str | None = None
    ts: _Time | None = None
    dur: _Time | None = None
    pid: _Id = 0
    tid: _Id = 0
    args: Any = None


def decoder(head: bytes) -> Callable[[bytes], list[ChromeEvent]]:
    """Return the decoder for the trace that begins so. Only in ours is an argument's 2.0 not 2."""
    float_hook = None if b'"otel_infer"' in head else decode_float
    return msgspec.json.Decoder(list[ChromeEvent], float_hook=float_hook).decode


@dataclass(slots=True)
class Slice:
    node: TreeNode
    category: str
    pid: str
    tid: str


class Allocation(NamedTuple):
    """A `[memory]` event, which `torch.profiler` writes with `profile_memory=True`."""

    time: int
    size: int  # negative, for a release
    in_use: int  # after it; 0 in traces that do not say
    device: int | None  # None for the host


def _allocation(event: ChromeEvent) -> Allocation:
    args = _args(event)
    size = parse_int(args.get("Bytes"), "Bytes")
    in_use, device_type, index = (
        parse_int(args.get(key, 0), key) for key in ("Total Allocated", "Device Type", "Device Id")
    )
    if max(abs(size), in_use) >= 2**53:
        raise ValueError("its size is out of range")
    device = None if device_type in _HOST_DEVICE_TYPES else max(index, 0)
    return Allocation(parse_time(event.ts, "ts"), size, in_use, device)


def as_text(value: object) -> str:
    """Return the same text for an id of 7, 7.0, "7" or "7.0"."""
    if isinstance(value, str):
        return value[:-2] if value.endswith(".0") and value[:-2].isdecimal() else value
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


class ChromeReader:
    """Collects a trace's events. `add` raises ValueError for one that cannot be used."""

    def __init__(self) -> None:
        self.metadata: dict[tuple[str, str, str], dict[str, Any]] = {}  # by name, pid and tid
        self.skipped: Counter[str] = Counter()
        self.allocations: dict[tuple[str, str], list[Allocation]] = {}  # by pid, tid
        self._slices: list[Slice] = []
        self._unpaired: dict[tuple[str, str], list[tuple[int, ChromeEvent]]] = {}

    def add(self, event: ChromeEvent) -> None:
        pid, tid = as_text(event.pid), as_text(event.tid)
        if event.ph == "X":
            start, duration = parse_time(event.ts, "ts"), parse_time(event.dur or 0, "dur")
            if duration < 0:
                self.skipped["slices that never ended"] += 1
            else:
                self._slices.append(_make_slice(event, start, start + duration))
        elif event.ph in ("B", "E"):
            self._unpaired.setdefault((pid, tid), []).append((parse_time(event.ts, "ts"), event))
        elif event.ph == "M":
            self.metadata[str(event.name), pid, tid] = _args(event)
        elif event.name == "[memory]":
            try:
                allocation = _allocation(event)
                self.allocations.setdefault((pid, tid), []).append(allocation)
            except ValueError:
                self.skipped["memory events without a time or a size"] += 1
        elif event.dur or (event.ph and event.ph not in _PHASES_WITHOUT_DURATION):
            category = f" of the category {event.cat[:40]}" if event.cat else ""
            self.skipped[f"asynchronous or unknown events{category}"] += 1

    def metadata_of(self, name: str) -> dict[str, Any] | None:
        """Return the arguments of the metadata event of this name."""
        return next((args for key, args in sorted(self.metadata.items()) if key[0] == name), None)

    def processes(self) -> dict[str, str]:
        """Return the processes' names, by pid."""
        return {
            pid: str(args.get("name"))
            for (name, pid, _), args in self.metadata.items()
            if name == "process_name"
        }

    def last_read(self) -> TreeNode:
        return self._slices[-1].node

    def slices(self) -> list[Slice]:
        """Name the slices' threads, and return them in an order that is independent of the file."""
        for events in self._unpaired.values():
            self._pair(events)
        threads: dict[tuple[str, str], Thread] = {}
        many_pids = len({item.pid for item in self._slices}) > 1
        for number, (pid, tid) in enumerate(sorted({(s.pid, s.tid) for s in self._slices}), 1):
            name = str(self.metadata.get(("thread_name", pid, tid), {}).get("name") or tid).strip()
            usable = tid.isascii() and tid.isdecimal() and len(tid) < 10 and not many_pids
            threads[pid, tid] = Thread(int(tid) if usable else number, name)
        for item in self._slices:
            item.node.thread = threads[item.pid, item.tid]
        return sorted(self._slices, key=lambda s: (s.node.start, -s.node.end, s.node.name, s.tid))

    def _pair(self, events: list[tuple[int, ChromeEvent]]) -> None:
        """Pair a thread's B and E events: by name if possible, since equal times can mislead."""
        begun = {event.name for _, event in events if event.ph == "B"}
        by_name = all(event.name in begun and event.name for _, event in events if event.ph == "E")
        groups: dict[object, list[tuple[int, ChromeEvent]]] = {}
        for timed in events:
            groups.setdefault(timed[1].name if by_name else None, []).append(timed)
        for group in groups.values():
            self._pair_in_order(_ends_first(group) if by_name else sorted(group, key=itemgetter(0)))

    def _pair_in_order(self, events: Iterable[tuple[int, ChromeEvent]]) -> None:
        stack: list[tuple[int, ChromeEvent]] = []
        for time, event in events:
            if event.ph == "B":
                stack.append((time, event))
            elif stack:
                start, begin = stack.pop()
                begin.args = _args(begin) | _args(event)
                self._slices.append(_make_slice(begin, start, time))
            else:
                self.skipped["ends without a beginning"] += 1
        if stack:
            self.skipped["slices that never ended"] += len(stack)


def _ends_first(events: list[tuple[int, ChromeEvent]]) -> Iterable[tuple[int, ChromeEvent]]:
    """Order events of equal time: ends of open slices, beginnings, and ends of instants."""
    by_time: dict[int, tuple[list[ChromeEvent], list[ChromeEvent]]] = {}
    for time, event in events:
        by_time.setdefault(time, ([], []))[event.ph == "E"].append(event)
    depth = 0
    for time, (begins, ends) in sorted(by_time.items()):
        closing = min(depth, len(ends))
        yield from ((time, event) for event in (*ends[:closing], *begins, *ends[closing:]))
        depth = max(0, depth + len(begins) - len(ends))


def _args(event: ChromeEvent) -> dict[str, Any]:
    return limit_depth(event.args) if isinstance(event.args, dict) else {}


def _make_slice(event: ChromeEvent, start: int, end: int) -> Slice:
    if not isinstance(name := event.name, str):
        name = "" if name is None else as_text(name)
    node = TreeNode(name, start, end, Thread(0, ""), Annotations(_args(event)))
    return Slice(node, event.cat or "", as_text(event.pid), as_text(event.tid))


def without_crossing_frames(nodes: Sequence[TreeNode], frames: set[TreeNode]) -> list[TreeNode]:
    """Leave out the Python frames that lie partly within another slice, and so cannot nest.

    A step or an annotation begins in one call, such as `__enter__`, and ends in another.
    """
    if not frames:
        return list(nodes)
    crossing = _overrunning([(n.start, n.end, n) for n in nodes], frames)
    crossing |= _overrunning([(-n.end, -n.start, n) for n in nodes], frames)
    return [node for node in nodes if node not in crossing]


def _overrunning(spans: list[tuple[int, int, TreeNode]], frames: set[TreeNode]) -> set[TreeNode]:
    """Find the frames that begin within another slice and end after it."""
    crossing = set()
    open_ends: dict[Thread, list[int]] = {}
    for start, end, node in sorted(spans, key=lambda s: (s[0], s[2] not in frames, -s[1])):
        ends = open_ends.setdefault(node.thread, [])
        while ends and ends[-1] <= start:
            ends.pop()
        if node not in frames:
            ends.append(end)
        elif ends and end > ends[-1]:
            crossing.add(node)
    return crossing


def warn_of_unused(counts: Counter[str], source: Source) -> None:
    """Warn of the events that have a duration and are in no run, by their category."""
    ordered = sorted((+counts).items(), key=lambda pair: (-pair[1], pair[0]))
    parts = [f"{name[:60] or '(unnamed)'} ({count})" for name, count in ordered]
    if rest := sum(count for _, count in ordered[_MAX_CATEGORIES_LISTED:]):
        parts[_MAX_CATEGORIES_LISTED:] = [f"others ({rest})"]
    if parts:
        source.warn(f"left out events with a duration: {', '.join(parts)}")
