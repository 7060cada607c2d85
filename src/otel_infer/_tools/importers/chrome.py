"""The warning about events that have a duration and are in no run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Final

import msgspec

from otel_infer._model.records import Annotations
from otel_infer._tools.importers import torch_memory
from otel_infer._tools.importers.source import Source
from otel_infer._tools.importers.tree import LARGEST_TIME_NS, Node, shallow
from otel_infer._util.threads import Thread

_Time = int | float | str
_Id = int | float | str | None
_NOT_SLICES: Final = frozenset("CIiRcsftNODPVv()")
_CATEGORIES_LISTED: Final = 12


class Event(msgspec.Struct):
    ph: str = ""
    name: str | int | float | None = None
    cat: str | None = None
    ts: _Time | None = None
    dur: _Time | None = None
    pid: _Id = 0
    tid: _Id = 0
    args: Any = None


decode: Final = msgspec.json.Decoder(list[Event]).decode


@dataclass(slots=True)
class Slice:
    node: Node
    category: str
    pid: str
    tid: str


def nanoseconds(microseconds: _Time | None, field: str) -> int:
    if microseconds is None:
        raise ValueError(f"it has no {field}")
    try:
        if isinstance(microseconds, int):
            time = microseconds * 1000
        else:
            # Through its digits: at the scale of Unix time, a float times 1000 is inexact.
            time = round(Decimal(str(microseconds)) * 1000)
    except (ArithmeticError, ValueError):
        raise ValueError(f"its {field} is {str(microseconds)[:40]!r}, not a number") from None
    if abs(time) >= LARGEST_TIME_NS:
        raise ValueError(f"its {field} is out of range")
    return time


def word(value: object) -> str:
    """The same for 7, 7.0 and "7"."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


class ChromeReader:
    """`add` raises ValueError for an event that cannot be used."""

    def __init__(self) -> None:
        self.metadata: dict[tuple[str, str, str], dict[str, Any]] = {}  # by name, pid and tid
        self.skipped: Counter[str] = Counter()
        self.allocations: dict[tuple[str, str], list[torch_memory.Allocation]] = {}  # by pid, tid
        self._slices: list[Slice] = []
        self._halves: dict[tuple[str, str], list[tuple[int, Event]]] = {}

    def add(self, event: Event) -> None:
        pid, tid = word(event.pid), word(event.tid)
        if event.ph == "X":
            start, duration = nanoseconds(event.ts, "ts"), nanoseconds(event.dur or 0, "dur")
            if duration < 0:
                self.skipped["slices that never ended"] += 1
            else:
                self._slices.append(_slice(event, start, start + duration))
        elif event.ph in ("B", "E"):
            self._halves.setdefault((pid, tid), []).append((nanoseconds(event.ts, "ts"), event))
        elif event.ph == "M":
            self.metadata[str(event.name), pid, tid] = _args(event)
        elif event.name == torch_memory.EVENT:
            try:
                one = torch_memory.allocation(nanoseconds(event.ts, "ts"), _args(event))
                self.allocations.setdefault((pid, tid), []).append(one)
            except ValueError:
                self.skipped["memory events without a time or a size"] += 1
        elif event.dur or (event.ph and event.ph not in _NOT_SLICES):
            category = f" of the category {event.cat[:40]}" if event.cat else ""
            self.skipped[f"asynchronous or unknown events{category}"] += 1

    def about(self, name: str) -> dict[str, Any] | None:
        """The arguments of a metadata event."""
        return next((args for key, args in sorted(self.metadata.items()) if key[0] == name), None)

    def processes(self) -> dict[str, str]:
        """Their names, by pid."""
        return {
            pid: str(args.get("name"))
            for (name, pid, _), args in self.metadata.items()
            if name == "process_name"
        }

    def last_read(self) -> Node:
        return self._slices[-1].node

    def slices(self) -> list[Slice]:
        """In an order that does not depend on the file's, and with their threads named."""
        for halves in self._halves.values():
            self._pair(halves)
        threads: dict[tuple[str, str], Thread] = {}
        several = len({one.pid for one in self._slices}) > 1
        for number, (pid, tid) in enumerate(sorted({(s.pid, s.tid) for s in self._slices}), 1):
            name = str(self.metadata.get(("thread_name", pid, tid), {}).get("name") or tid).strip()
            usable = tid.isascii() and tid.isdecimal() and len(tid) < 10 and not several
            threads[pid, tid] = Thread(int(tid) if usable else number, name)
        for one in self._slices:
            one.node.thread = threads[one.pid, one.tid]
        return sorted(self._slices, key=lambda s: (s.node.start, -s.node.end, s.node.name, s.tid))

    def _pair(self, halves: list[tuple[int, Event]]) -> None:
        """By name, if every end has one, since then equal times cannot mislead."""
        begun = {event.name for _, event in halves if event.ph == "B"}
        named = all(event.name in begun and event.name for _, event in halves if event.ph == "E")
        groups: dict[object, list[tuple[int, Event]]] = {}
        for half in halves:
            groups.setdefault(half[1].name if named else None, []).append(half)
        for group in groups.values():
            self._pair_in_order(_ends_first(group) if named else sorted(group, key=lambda h: h[0]))

    def _pair_in_order(self, halves: Iterable[tuple[int, Event]]) -> None:
        stack: list[tuple[int, Event]] = []
        for time, event in halves:
            if event.ph == "B":
                stack.append((time, event))
            elif stack:
                start, begin = stack.pop()
                begin.args = _args(begin) | _args(event)
                self._slices.append(_slice(begin, start, time))
            else:
                self.skipped["ends without a beginning"] += 1
        if stack:
            self.skipped["slices that never ended"] += len(stack)


def _ends_first(halves: list[tuple[int, Event]]) -> Iterable[tuple[int, Event]]:
    """At each time, end what is open before beginning more; other ends close instants."""
    by_time: dict[int, tuple[list[Event], list[Event]]] = {}
    for time, event in halves:
        by_time.setdefault(time, ([], []))[event.ph == "E"].append(event)
    depth = 0
    for time, (begins, ends) in sorted(by_time.items()):
        closing = min(depth, len(ends))
        yield from ((time, event) for event in (*ends[:closing], *begins, *ends[closing:]))
        depth = max(0, depth + len(begins) - len(ends))


def _args(event: Event) -> dict[str, Any]:
    return shallow(event.args) if isinstance(event.args, dict) else {}


def _slice(event: Event, start: int, end: int) -> Slice:
    name = "" if event.name is None else word(event.name)
    node = Node(name, start, end, Thread(0, ""), Annotations(_args(event)))
    return Slice(node, event.cat or "", word(event.pid), word(event.tid))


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


def warn_of_unused(counts: Counter[str], source: Source) -> None:
    ordered = sorted((+counts).items(), key=lambda pair: (-pair[1], pair[0]))
    parts = [f"{name[:60] or '(unnamed)'} ({count})" for name, count in ordered]
    if rest := sum(count for _, count in ordered[_CATEGORIES_LISTED:]):
        parts[_CATEGORIES_LISTED:] = [f"others ({rest})"]
    if parts:
        source.warn(f"left out events with a duration: {', '.join(parts)}")
