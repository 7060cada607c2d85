"""Job sources, which turn what native code wrote to a run's buffer into jobs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Final

from otel_infer._core import native
from otel_infer._model.jobs import Job
from otel_infer._model.records import Annotations, EventSlice
from otel_infer._util.caches import ShapeCache
from otel_infer._util.threads import Thread

_FAILED: Final = 1  # as in buffer.h
_LEFT_OPEN: Final = 2
_MAX_JOBS_CACHED: Final = 2000  # of one run
_JOBS_PER_CACHE_ENTRY: Final = 8  # A cached run only refers to its jobs, which is far cheaper.

RunTimes = tuple[int, int, Thread]  # its start, its end and its thread


class JobFailedError(Exception):
    """A native job failed, in a run that raised nothing."""

    __module__ = "otel_infer"


@dataclass(slots=True)
class TimedJobs:
    """The jobs of one run. An entry's parent and thread are indexes into these."""

    jobs: Sequence[Job] = ()
    entries: bytes = b""
    threads: Sequence[Thread] = ()
    dropped: int = 0
    is_nested: bool = False  # whether each is known to lie within its parent, and the run
    # By index. None stands for the run's own exception.
    failures: Mapping[int, BaseException | None] = field(default_factory=dict)
    unfinished: Sequence[int] = ()
    annotations: dict[int, Annotations] = field(default_factory=dict)
    events: Sequence[EventSlice] = ()
    referred_to: set[int] = field(default_factory=set)  # the parents of other spans
    ids: Sequence[int] = ()  # in the buffer that they came from


class JobSource:
    """Turns the ids that a runtime writes to a run's buffer into jobs. Subclass it."""

    # Whether `jobs` always gives the same answer, so that it can be asked later, on another thread.
    # Otherwise a detailed run pays for it.
    late = False
    needs_gil = False  # whether Python runs between and within the jobs
    has_buffer = True
    registered = False  # whether the ids are those of `otel_infer_register`
    _jobs_by_key: ShapeCache[bytes, Sequence[Job]] | None = None  # only if `late`

    def jobs(self, ids: Sequence[int], notes: Sequence[bytes | None]) -> Sequence[Job]:
        """Return the job of each entry, given its id and what `otel_infer_note` attached."""
        raise NotImplementedError

    def name_of(self, id: int) -> str:
        """Return the name of the job with this id."""
        return self.jobs([id], [None])[0].name

    def errors(
        self, failed: Sequence[int], ids: Sequence[int], entries: bytes, run_failed: bool
    ) -> Mapping[int, BaseException | None]:
        """Return the exception of each entry that failed, or None for that of the run."""
        return dict.fromkeys(failed, None if run_failed else JobFailedError())

    def read(
        self, buffer: "native.Buffer | None", run: RunTimes, runtime: str, run_failed: bool
    ) -> TimedJobs:
        """Read the buffer of a run that has ended. `runtime` names any other thread in it."""
        if buffer is None:
            return TimedJobs()
        start_ns, end_ns, caller = run
        packed, key, entries, thread_ids, outcomes, is_nested = buffer.read(start_ns, end_ns, False)
        ids = memoryview(packed).cast("I")
        if self.late and self._jobs_by_key is None:
            self._jobs_by_key = ShapeCache()
        cache = self._jobs_by_key
        if cache is None or (jobs := cache.get(key)) is None:
            jobs = tuple(self.jobs(ids, buffer.read(0, 0)[1]))
            if len(jobs) != len(ids) or not all(map(isinstance, jobs, repeat(Job))):
                raise ValueError(f"expected a Job for each of {len(ids)} ids")
            if cache is not None and len(jobs) <= _MAX_JOBS_CACHED:
                cache.put(key, jobs, weight=1 + len(jobs) // _JOBS_PER_CACHE_ENTRY)
        threads = [
            caller if id == caller.id else Thread(id, f"{runtime} {id}") for id in thread_ids
        ]
        timed = TimedJobs(jobs, entries, threads, buffer.close()[1], is_nested, ids=ids)
        if _FAILED in outcomes or _LEFT_OPEN in outcomes:
            failed = [index for index, outcome in enumerate(outcomes) if outcome == _FAILED]
            left_open = [index for index, outcome in enumerate(outcomes) if outcome == _LEFT_OPEN]
            if run_failed:  # Its exception skipped their ends.
                failed, left_open = sorted(failed + left_open), []
            timed.failures = self.errors(failed, ids, entries, run_failed)
            timed.unfinished = left_open
        return timed


class NoJobs(JobSource):
    """The source of a call that records no jobs. It still hides an outer call's buffer."""

    late = True
    has_buffer = False


class NumberedJobs(JobSource):
    """Wraps an adapter's function from ids to jobs."""

    def __init__(self, find: Callable[[Sequence[int]], Sequence[Job]]) -> None:
        self._find = find

    def jobs(self, ids: Sequence[int], notes: Sequence[bytes | None]) -> Sequence[Job]:
        return self._find(ids)
