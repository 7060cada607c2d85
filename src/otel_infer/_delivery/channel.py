"""`Channel`, the bounded queue and thread of one destination, and the interface of exporters."""

import sys
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Final, Protocol

from otel_infer._core import core
from otel_infer._model.jobs import Job
from otel_infer._model.records import Record
from otel_infer._util import forks, process, threads
from otel_infer._util.interrupts import new_lock
from otel_infer._util.log import warn
from otel_infer._util.otel_compat import suppress_instrumentation
from otel_infer._util.threads import Wakeups

_SIZE: Final = attrgetter("_size_in_memory")
_SAMPLE_SIZE: Final = 64
_BATCH_BYTES: Final = 512 * 1024  # of records, which is about 3 MiB encoded
_BACKLOG_BYTES: Final = 4 * _BATCH_BYTES  # One delivery of the ring can be more than a batch.
_LEISURELY_SECONDS: Final = 3.0  # A destination that cannot wait so long gets only the usual rests.
_SENDING_SECONDS: Final = 0.4  # So do the last moments before a batch is due.
_MIN_PAUSE_SECONDS: Final = 0.1


class Delivery(Protocol):
    """One batch on its way. Whatever of it is not reported as delivered counts as dropped."""

    @property
    def abandoned(self) -> bool:
        """Whether shutdown's deadline has passed, so that the exporter should give up."""

    def delivered(self, spans: int) -> None:
        """Report that so many spans have reached the destination."""

    def pause(self, seconds: float, *, mandatory: bool) -> bool:
        """Wait before a retry, and return whether to go on. A flush ends it, unless `mandatory`."""


class Exporter(ABC):
    """Takes batches of records to one destination. Only its own worker calls `export`."""

    queue_bytes = 32 * 2**20
    queue_spans = sys.maxsize
    # How long after a run's end its batch may wait for more. A batch costs far more than a run.
    linger_seconds = 5.0

    @abstractmethod
    def span_count(self, record: Record) -> int:
        """Return how many spans this exporter would make of a record."""

    def lost_count(self, record: Record) -> int:
        """Return how many more it would make, had every job been recorded."""
        return record.dropped_jobs

    def capped_count(self, record: Record) -> int:
        """Return how many the caps leave out. They count as dropped, but fail no flush."""
        return 0

    @abstractmethod
    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        """Export a batch. Take each record only when ready for it: the thread rests in between."""

    def close(self) -> None:  # noqa: B027
        """Release files and connections."""


class _JobMemoryEstimator:
    """Estimates the memory that a queued record keeps alive through its jobs.

    Jobs that a runtime reuses cost nothing. A record is charged for as many jobs as were made since
    the last one, at the mean size of a sample of its own.
    """

    def __init__(self) -> None:
        self._charged_until = Job._instance_count

    def estimate(self, record: Record) -> int:
        jobs = record.jobs
        new = min(Job._instance_count - self._charged_until, len(jobs))
        if new <= 0:
            return 0
        self._charged_until += new
        sample = jobs[:: max(1, len(jobs) // _SAMPLE_SIZE)]
        size: int = new * sum(map(_SIZE, sample)) // len(sample)
        return size


@dataclass(frozen=True, slots=True)
class Stats:
    """Spans, by what became of them. Each span is in exactly one of the three."""

    exported: int = 0
    pending: int = 0
    dropped: int = 0


@dataclass(eq=False)
class Flush:
    """A pending flush. Its channel holds it weakly, so one that is cut short leaves no trace."""

    mark: int  # how many records had been accepted


class Channel:
    """Queues records for one exporter, and exports them in batches on a thread of its own."""

    def __init__(self, name: str, exporter: Exporter) -> None:
        self.name = name
        self._exporter = exporter
        self._job_memory = _JobMemoryEstimator()
        self._closed = False
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        """Start with an empty queue. After a fork, the parent exports what was queued."""
        self._lock = new_lock()
        self._wakeups = Wakeups()
        self._queue: deque[tuple[Record, int, int]] = deque()  # with its spans and its bytes
        self._queued_bytes = self._sending_bytes = self._sending_spans = 0
        self._exported = self._pending = self._dropped = self._dropped_at_last_flush = 0
        # Running totals of records, by which a flush knows that its own have gone.
        self._accepted = self._processed = self._flush_target = self._due_target = 0
        self._batch_deadline = 0.0  # when the first record of the latest batch was due to be sent
        self._flushes: weakref.WeakSet[Flush] = weakref.WeakSet()
        self._has_worker = False
        self._worker: threading.Thread | None = None

    def stats(self) -> Stats:
        with self._lock:
            return Stats(self._exported, self._pending, self._dropped)

    def put(self, record: Record) -> None:
        """Queue a record without blocking. One that does not fit is dropped whole, and counted."""
        exporter, lost, capped = self._exporter, 0, 0
        spans = exporter.span_count(record)
        if record.dropped_jobs or record.capped_jobs:
            lost, capped = exporter.lost_count(record), exporter.capped_count(record)
            if capped:  # The caps would have left out as many more, had they been recorded.
                lost, capped = 0, capped + lost
        if not (spans or lost or capped):
            return
        size = record.size_in_memory + (self._job_memory.estimate(record) if record.jobs else 0)
        with self._lock:
            refusal = self._why_refused(spans, size) if spans else None
            self._dropped += lost + capped
            self._dropped_at_last_flush += capped
            if refusal:
                self._dropped += spans
            elif spans:
                self._pending += spans
                self._accepted += 1
                self._queued_bytes += size
                self._queue.append((record, spans, size))
                after, before = self._queued_bytes, self._queued_bytes - size
                has_filled = before < _BATCH_BYTES <= after or before < _BACKLOG_BYTES <= after
                if len(self._queue) == 1 or has_filled:
                    self._wakeups.notify()
        if capped and not record.is_pruned:
            warn("%s: the span caps left out %d jobs of a run", self.name, capped, topic=self.name)
        if refusal:
            warn("%s: dropped a run's %d spans: %s", self.name, spans, refusal, topic=self.name)

    def _why_refused(self, spans: int, size: int) -> str | None:
        """Return why a record cannot be queued, or None. It starts the thread if need be."""
        if self._closed:
            return "telemetry has shut down"
        held = self._queued_bytes + self._sending_bytes
        too_many = self._pending + spans > self._exporter.queue_spans
        if held and (too_many or held + size > self._exporter.queue_bytes):
            return "the queue is full, as the destination cannot keep up"
        # Started late, so that a server that configures and then forks has no threads yet.
        if self._worker is None:
            self._worker = process.start_worker(self.name, self._work)
        return None if self._worker else "no thread could be started"

    def stop_lingering(self) -> int:
        """Have what is queued now exported, with the usual rests. Return a mark for `wait_for`."""
        self._due_target = mark = self._accepted
        self._wakeups.notify()
        return mark

    def start_flush(self) -> Flush:
        """Have what is queued now exported at once."""
        with self._lock:
            self._flush_target = self._accepted
            self._flushes.add(flush := Flush(self._accepted))
            self._wakeups.notify()
            return flush

    def finish_flush(self, flush: Flush, deadline: float) -> bool:
        """Wait for a flush. Return whether it ended, with nothing dropped since the last one."""
        is_processed = self.wait_for(flush.mark, deadline)
        with self._lock:
            self._flushes.discard(flush)
            is_complete = self._dropped == self._dropped_at_last_flush
            if not self._flushes:
                self._dropped_at_last_flush = self._dropped
            return is_processed and is_complete

    def wait_for(self, mark: int, deadline: float) -> bool:
        """Wait for the first `mark` records, leaving any drops for the next flush to report."""
        left = deadline - time.monotonic()
        return self._wakeups.wait_for(lambda: self._processed >= mark, left)

    def close(self, deadline: float) -> bool:
        """Stop, count what is still pending as dropped, and return whether nothing was."""
        with self._lock:
            if self._closed:
                return True
            self._closed = True
            lost, self._pending = self._pending, 0
            self._dropped += lost
            self._processed = self._accepted
            self._queue.clear()
            self._wakeups.notify()
        if lost:
            warn("%s: %d spans were not delivered by shutdown", self.name, lost, topic=self.name)
        if self._worker is None:
            self._close_exporter()
        elif self._worker is not threading.current_thread():
            self._worker.join(max(0.0, deadline - time.monotonic()))
        return not lost

    @property
    def abandoned(self) -> bool:
        return self._closed

    def delivered(self, spans: int) -> None:
        with self._lock:
            if not self._closed:
                self._sending_spans -= spans
                self._pending -= spans
                self._exported += spans

    def pause(self, seconds: float, *, mandatory: bool) -> bool:
        shortest = seconds if mandatory else min(seconds, _MIN_PAUSE_SECONDS)
        self._wakeups.wait_for(lambda: self._closed, shortest)
        self._wakeups.wait_for(lambda: self._closed or self._flushes, seconds - shortest)
        return not self._closed

    def _work(self) -> None:
        with self._lock:
            if self._has_worker:
                return  # A signal cut the first one's start short, so a second was started.
            self._has_worker, self._worker = True, threading.current_thread()
        suppress_instrumentation()  # Or an instrumented client would trace each export.
        while self._export_next_batch():
            pass
        self._close_exporter()

    def _export_next_batch(self) -> bool:
        records = self._take_batch()
        if not records:
            return False
        try:
            self._exporter.export(self._paced(records), self)
        except Exception:
            warn("%s: the exporter failed", self.name, topic=self.name, traceback=True)
        with self._lock:
            if not self._closed:
                self._pending -= self._sending_spans
                self._dropped += self._sending_spans
                self._sending_spans = self._sending_bytes = 0
                self._processed += len(records)
                self._wakeups.notify()
        threads.end_work()
        return True

    def _paced(self, records: list[Record]) -> Iterator[Record]:
        """Yield records with rests in between, except during a flush or when falling behind."""
        rest = partial(self._wakeups.wait_for, self._must_hurry)
        self._batch_deadline = records[0].end_ns / 1e9 + self._exporter.linger_seconds
        leisure_ends = self._batch_deadline - _SENDING_SECONDS if self._is_leisurely else 0
        threads.begin_work(rest, leisure_ends, core.is_large_run_open)
        for record in records:
            threads.rest_if_due()
            yield record

    def _take_batch(self) -> list[Record]:
        """Wait for the next batch, which is empty only once the channel is closed."""
        records: list[Record] = []
        self._wakeups.wait_for(lambda: self._queue or self._closed)
        self._wakeups.wait_for(self._batch_is_due, self._seconds_to_linger())
        with self._lock:
            while self._queue and self._sending_bytes < _BATCH_BYTES:
                record, spans, size = self._queue.popleft()
                records.append(record)
                self._queued_bytes -= size
                self._sending_bytes += size
                self._sending_spans += spans
        return records

    def _seconds_to_linger(self) -> float:
        with self._lock:
            age_ns = time.monotonic_ns() - self._queue[0][0].end_ns if self._queue else 0
        for_rests = threads.HANDOVER_SECONDS if self._is_leisurely else 0
        return self._exporter.linger_seconds - for_rests - max(0, age_ns) / 1e9

    @property
    def _is_leisurely(self) -> bool:
        return self._exporter.linger_seconds >= _LEISURELY_SECONDS

    def _batch_is_due(self) -> bool:
        is_full = self._queued_bytes >= _BATCH_BYTES
        return is_full or self._due_target > self._processed or self._must_hurry()

    def _must_hurry(self) -> bool:
        hurried = self._closed or self._flush_target > self._processed
        is_behind = self._pending > self._exporter.queue_spans // 4
        is_overdue = time.monotonic() > self._batch_deadline
        backlog_bytes = _BATCH_BYTES if is_overdue else _BACKLOG_BYTES
        return hurried or is_behind or self._queued_bytes >= backlog_bytes

    def _close_exporter(self) -> None:
        try:
            self._exporter.close()
        except Exception:
            warn("%s: the exporter could not be closed", self.name, topic=self.name, traceback=True)
