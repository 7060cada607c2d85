"""Keeps exported traces to a size that back ends accept."""

import heapq
import sys
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from otel_infer._model import attributes as names
from otel_infer._model.records import NO_PARENT, Entry, Record
from otel_infer._util import forks
from otel_infer._util.interrupts import new_lock

_TRACES_REMEMBERED: Final = 8192
# How full a trace may be for more of each kind, within a stage. Routine runs come in thousands, and
# slow ones in hundreds on a busy machine. Both must leave room for a slower one that comes last.
ROUTINE_JOBS: Final = 0.4
SLOW_JOBS: Final = 0.55
ROUTINE_SPANS: Final = 0.8
SLOW_SPANS: Final = 0.85
NOTABLE_JOBS: Final = 0.95  # of the first runs, failed ones, and those far slower than the rest


@dataclass(slots=True)
class SpanQuota:
    """How many job spans the caps have promised one run."""

    spans: int = 0
    share: float = 1.0  # of the trace's cap, that it may fill
    most: int = sys.maxsize


class SpanCaps:
    """Shares out job spans, first come first served within a trace."""

    def __init__(self, per_run: int, per_trace: int) -> None:
        self._per_run = per_run
        self._per_trace = per_trace
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = new_lock()
        self._used: OrderedDict[int, int] = OrderedDict()

    def grant(self, trace_id: int, quota: SpanQuota, wanted: int) -> None:
        """Raise a run's quota toward `wanted` job spans."""
        with self._lock:
            used = self._used.pop(trace_id, 0)
            room = int(self._per_trace * quota.share) - used
            more = max(0, min(min(wanted, self._per_run, quota.most) - quota.spans, room))
            quota.spans += more
            self._used[trace_id] = used + more
            if len(self._used) > _TRACES_REMEMBERED:
                self._used.popitem(last=False)


def _with_ancestors(indexes: Iterable[int], entries: list[Entry]) -> set[int]:
    found: set[int] = set()
    for index in indexes:
        while index != NO_PARENT and index not in found:
            found.add(index)
            index = entries[index][2]
    return found


def kept_entries(record: Record) -> set[int] | None:
    """The entries that become exported spans, or None for all. Each one's parent is among them.

    First come those that other spans refer to, then failures, then those that hold a slow run's
    excess, then the longest. A parent is at least as long as its child, and comes before it.
    """
    if not record.capped_jobs:
        return None
    entries = list(record.unpacked())
    referred_to = _with_ancestors(record.referred_to, entries)
    failed = _with_ancestors((i for i, own in record.annotations.items() if own.failed), entries)

    marked = (i for i, own in record.annotations.items() if names.JOB_TYPICAL_NS in own.attributes)
    suspect = _with_ancestors(marked, entries)

    def rank(index: int) -> tuple[bool, bool, bool, int]:
        start, end, _, _ = entries[index]
        return index not in referred_to, index not in failed, index not in suspect, start - end

    return set(heapq.nsmallest(record.job_spans, range(len(entries)), key=rank))
