"""Caps the spans of a run and of a trace, to a size that back ends accept."""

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

_MAX_TRACES: Final = 8192
# The share of a trace's cap that a stage's runs may fill, with their own spans or their jobs'.
# Routine runs come in thousands, and slow ones in hundreds on a busy machine. Both must leave room
# for a slower one that comes last.
ROUTINE_JOBS: Final = 0.4
SLOW_JOBS: Final = 0.55
ROUTINE_SPANS: Final = 0.8
SLOW_SPANS: Final = 0.85
NOTABLE_JOBS: Final = 0.95  # of the first runs, failed ones, and those far slower than the rest


@dataclass(slots=True)
class SpanQuota:
    """How many job spans the caps have promised one run."""

    granted: int = 0
    share: float = 1.0  # of the trace's cap, beyond which it is granted no more
    limit: int = sys.maxsize


class SpanCaps:
    """Shares out job spans, first come first served within a trace."""

    def __init__(self, per_run: int, per_trace: int) -> None:
        self._per_run = per_run
        self._per_trace = per_trace
        # More spans than this, if taken ahead of their runs, could cost a failed run its jobs.
        self.reservable = per_trace // 100
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = new_lock()
        self._used: OrderedDict[int, int] = OrderedDict()  # spans, by trace id

    def grant(self, trace_id: int, quota: SpanQuota, wanted: int) -> None:
        """Raise a run's quota toward `wanted` job spans."""
        with self._lock:
            missing = min(wanted, self._per_run, quota.limit) - quota.granted
            quota.granted += self.take(trace_id, quota.share, missing)

    def take(self, trace_id: int, share: float, wanted: int) -> int:
        """Count as many of those spans as fit in a share of the trace's cap, and say how many."""
        with self._lock:
            used = self._used.pop(trace_id, 0)
            taken = max(0, min(wanted, int(self._per_trace * share) - used))
            self._used[trace_id] = used + taken
            if len(self._used) > _MAX_TRACES:
                self._used.popitem(last=False)
            return taken

    def give_back(self, trace_id: int, unused: int) -> None:
        with self._lock:
            if trace_id in self._used:
                self._used[trace_id] -= unused


def _with_ancestors(indexes: Iterable[int], entries: list[Entry]) -> set[int]:
    found: set[int] = set()
    for index in indexes:
        while index != NO_PARENT and index not in found:
            found.add(index)
            index = entries[index][2]
    return found


def kept_entries(record: Record) -> set[int] | None:
    """Choose the entries that become exported spans, or return None if all of them do.

    First come those that other spans refer to, then failures, then those that hold a slow run's
    excess, then the longest. Each one's parent is kept too, since a parent is at least as long as
    its child, and comes before it.
    """
    if not record.capped_jobs:
        return None
    entries = list(record.unpacked())
    referred_to = _with_ancestors(record.referred_to, entries)
    annotations = record.annotations.items()
    failed = _with_ancestors((index for index, span in annotations if span.failed), entries)
    slow = (index for index, span in annotations if names.JOB_TYPICAL_NS in span.attributes)
    suspect = _with_ancestors(slow, entries)

    def rank(index: int) -> tuple[bool, bool, bool, int]:
        start, end, _, _ = entries[index]
        return index not in referred_to, index not in failed, index not in suspect, start - end

    return set(heapq.nsmallest(record.job_spans, range(len(entries)), key=rank))
