"""Where a run's jobs come from when they are timed outside Python, and how they are read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from types import MappingProxyType
from typing import Final

from otel_infer._core import native
from otel_infer._model.jobs import Job
from otel_infer._model.records import Annotations, EventSlice
from otel_infer._util.threads import Thread

_FAILED: Final = 1  # as in buffer.h
_LEFT_OPEN: Final = 2
_MOST_RUNS_REMEMBERED: Final = 128
_LONGEST_RUN_REMEMBERED: Final = 2000  # jobs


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
    # A job that has None failed with the run's own exception.
    failures: Mapping[int, BaseException | None] = field(default_factory=dict)
    unfinished: Sequence[int] = ()
    annotations: dict[int, Annotations] = field(default_factory=dict)
    events: Sequence[EventSlice] = ()
    referred_to: set[int] = field(default_factory=set)  # by spans that must keep their parent


class JobSource:
    """Turns the ids that a runtime writes to a run's buffer into jobs. Subclass it."""

    # Whether `jobs` always gives the same answer, so that it can be asked later, on another thread.
    # Otherwise a detailed run pays for it.
    late = False
    needs_gil = False  # whether Python runs between and within the jobs
    has_buffer = True
    registered = False  # whether the ids are those of `otel_infer_register`
    _known_runs: Mapping[bytes, Sequence[Job]] = MappingProxyType({})

    def jobs(self, ids: Sequence[int], notes: Sequence[bytes | None]) -> Sequence[Job]:
        """Return the job of each entry, given its id and what `otel_infer_note` attached."""
        raise NotImplementedError

    def name_of(self, id: int) -> str:
        return self.jobs([id], [None])[0].name

    def errors(
        self, failed: Sequence[int], ids: Sequence[int], entries: bytes, run_failed: bool
    ) -> Mapping[int, BaseException | None]:
        """Return the exception of each entry that failed, or None for that of the run."""
        return dict.fromkeys(failed, None if run_failed else JobFailedError())

    def read(
        self, buffer: "native.Buffer | None", run: "RunTimes", runtime: str, run_failed: bool
    ) -> TimedJobs:
        if buffer is None:
            return TimedJobs()
        packed, key, entries, thread_ids, outcomes, is_nested = buffer.read(*run[:2], False)
        ids, own, known = memoryview(packed).cast("I"), run[2], self._known_runs
        if (jobs := known.get(key)) is None:
            jobs = tuple(self.jobs(ids, buffer.read(0, 0)[1]))
            if len(jobs) != len(ids) or not all(map(isinstance, jobs, repeat(Job))):
                raise ValueError(f"expected a Job for each of {len(ids)} ids")
            if self.late and len(jobs) <= _LONGEST_RUN_REMEMBERED:
                others = known if len(known) < _MOST_RUNS_REMEMBERED else {}
                self._known_runs = {**others, key: jobs}
        threads = [own if id == own.id else Thread(id, f"{runtime} {id}") for id in thread_ids]
        timed = TimedJobs(jobs, entries, threads, buffer.close()[1], is_nested)
        if _FAILED in outcomes or _LEFT_OPEN in outcomes:
            # The run's exception skipped the end of any job that is left open.
            bad = (_FAILED, _LEFT_OPEN) if run_failed else (_FAILED,)
            failed = [at for at, outcome in enumerate(outcomes) if outcome in bad]
            timed.failures = self.errors(failed, ids, entries, run_failed)
            timed.unfinished = [at for at, one in enumerate(outcomes) if one and one not in bad]
        return timed


RunTimes = tuple[int, int, Thread]  # its start, its end and its thread


class NoJobs(JobSource):
    """For a call that records none. It still hides an outer call's buffer from native code."""

    late = True
    has_buffer = False


class NumberedJobs(JobSource):
    def __init__(self, find: Callable[[Sequence[int]], Sequence[Job]]) -> None:
        self._find = find

    def jobs(self, ids: Sequence[int], notes: Sequence[bytes | None]) -> Sequence[Job]:
        return self._find(ids)
