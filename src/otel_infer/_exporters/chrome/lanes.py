"""Puts slices on lanes where they nest or are disjoint: Perfetto drops any that overlap."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Final

from otel_infer._model.records import NO_PARENT, Entry, EventSlice
from otel_infer._util.threads import Thread

_MAX_INTERVALS: Final = 512
# Searching every lane for each slice would be quadratic where thousands overlap.
_MAX_SEARCHED_LANES: Final = 32
# Where a finished piece of work lies, and the id of its parent span.
Interval = tuple[int, int, int | None]


@dataclass(slots=True)
class Lane:
    """One track. It remembers its outermost slices, as a parent is written after its children."""

    tid: int
    starts: list[int]
    intervals: list[Interval]

    def place(self, new: Interval, can_hold: Callable[[Interval], bool]) -> bool:
        """Put `new` here, if all that it overlaps lies inside it and passes `can_hold`."""
        start, end, _ = new
        first = bisect_right(self.starts, start)
        if first and self.intervals[first - 1][1] > start:
            first -= 1
        last = max(first, bisect_left(self.starts, end))
        for index in range(first, last):
            old = self.intervals[index]
            if old[0] < start or end < old[1] or not can_hold(old):
                return False
        self.starts[first:last] = [start]
        self.intervals[first:last] = [new]
        if len(self.intervals) > _MAX_INTERVALS:  # Merge the two oldest.
            oldest, second = self.intervals[:2]
            parent = oldest[2] if oldest[2] == second[2] else None
            self.intervals[:2] = [(oldest[0], max(oldest[1], second[1]), parent)]
            del self.starts[1]
        return True


class ThreadLanes:
    """One thread's lanes. Only the first few are searched for gaps, and for children to hold."""

    def __init__(self) -> None:
        self._searched: list[Lane] = []
        self._others: list[tuple[int, int]] = []  # sorted: the end of each one's work, and its tid

    def __len__(self) -> int:
        return len(self._searched) + len(self._others)

    def place(self, work: Interval, can_hold: Callable[[Interval], bool]) -> int | None:
        """Put the work on a lane that has room and return that lane's tid, or return None."""
        for lane in self._searched:
            if lane.place(work, can_hold):
                return lane.tid
        start, end, _ = work
        if not (free := bisect_left(self._others, (start + 1,))):
            return None
        # The one that fell free last, which keeps the rest for work that began earlier.
        _, tid = self._others.pop(free - 1)
        insort(self._others, (end, tid))
        return tid

    def add(self, tid: int, work: Interval) -> None:
        """Add a lane, with its first work."""
        if len(self._searched) < _MAX_SEARCHED_LANES:
            self._searched.append(Lane(tid, [work[0]], [work]))
        else:
            insort(self._others, (work[1], tid))


@dataclass(slots=True)
class Block:
    """Slices of one run and one thread that nest among themselves, and so share a lane."""

    thread: Thread
    start: int
    end: int


def is_one_block(entries: Sequence[Entry], run_thread: int) -> bool:
    """Say whether all entries ran on the run's thread and no siblings overlap, as is usual."""
    busy_until: dict[int, int] = {}
    for start, end, parent, thread in entries:
        if thread != run_thread or start < busy_until.get(parent, start):
            return False
        busy_until[parent] = end
    return True


def split_into_blocks(
    entries: Sequence[Entry], threads: Sequence[Thread], run: Block
) -> tuple[list[Block], list[int]]:
    """Group entries into blocks. Return the blocks, `run` first, and each entry's block."""
    blocks = [run]
    stacks: list[list[tuple[int, int]]] = [[(NO_PARENT, run.end + 1)]]  # open (index, end)
    # Heaps of each thread's other blocks: the busy by their end, and the idle by their number.
    spare: dict[Thread, tuple[list[tuple[int, int]], list[int]]] = {}
    block_of = [0] * len(entries)

    def nests(block: int, parent: int, start: int, end: int) -> bool:
        stack = stacks[block]
        while stack and stack[-1][1] <= start and stack[-1][0] != parent:
            stack.pop()
        return bool(stack) and stack[-1][0] == parent and end <= stack[-1][1]

    def spare_block(thread: Thread, start: int, end: int) -> int:
        busy, idle = spare.setdefault(thread, ([], []))
        while busy and busy[0][0] <= start:
            heappush(idle, heappop(busy)[1])
        if idle:
            block = heappop(idle)
            blocks[block].end, stacks[block] = end, []
        else:
            block = len(blocks)
            blocks.append(Block(thread, start, end))
            stacks.append([])
        heappush(busy, (end, block))
        return block

    # The sort is stable, so a parent stays ahead of a child that starts with it.
    for index in sorted(range(len(entries)), key=lambda index: entries[index][0]):
        start, end, parent, thread_index = entries[index]
        thread = threads[thread_index]
        block = 0 if parent == NO_PARENT else block_of[parent]
        if blocks[block].thread != thread or not nests(block, parent, start, end):
            block = spare_block(thread, start, end)
        stacks[block].append((index, end))
        block_of[index] = block
    return blocks, block_of


def split_events(slices: Sequence[EventSlice]) -> list[list[EventSlice]]:
    """Split one thread's slices into groups, in each of which they nest or are disjoint."""
    groups: list[list[EventSlice]] = []
    stacks: list[list[int]] = []  # the open ends of the groups that are searched
    for event in sorted(slices, key=lambda event: (event.start_ns, -event.end_ns)):
        for members, open_ends in zip(groups, stacks, strict=False):
            while open_ends and open_ends[-1] <= event.start_ns:
                open_ends.pop()
            if not open_ends or event.end_ns <= open_ends[-1]:
                members.append(event)
                open_ends.append(event.end_ns)
                break
        else:
            groups.append([event])
            if len(stacks) < _MAX_SEARCHED_LANES:
                stacks.append([event.end_ns])
    return groups
