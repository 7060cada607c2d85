"""The runs of an instrumented model, with their jobs timed by Python or by native code."""

import contextvars
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Final, Self

from otel_infer._adapters.interface import Host
from otel_infer._adapters.registered_jobs import c_table, registered_jobs
from otel_infer._core import core, native
from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, checked_name
from otel_infer._model.request import RunRequest
from otel_infer._model.shapes import checked_shapes
from otel_infer._run.recording import TimedJobs
from otel_infer._run.run import Run
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import warn
from otel_infer._util.threads import Thread

Shapes = Mapping[str, Iterable[int]] | Iterable[Iterable[int]]
FindShapes = Callable[[], Shapes | None]
FindJobs = Callable[[Sequence[int]], Sequence[Job]]

_make_current: Final[Callable[[int], int]] = getattr(native, "make_current", int)
_HAS_TABLE: Final = bool(c_table())
_FAILED: Final = 1  # as in buffer.h
_LEFT_OPEN: Final = 2


class JobFailedError(Exception):
    """A native job failed, in a run that raised nothing."""

    __module__ = "otel_infer"


class TracedModel:
    """Make one as a model is instrumented, and ask it for a run at each of the model's calls.

    `input_shapes` is a function, so that a wrong input raises from the runtime and not from it.
    """

    def __init__(self, host: Host, name: str, runtime: str) -> None:
        self.name = checked_name(name, "a model's name")
        self.runtime = checked_name(runtime, "a runtime's name")
        self._host = host
        self._request = RunRequest.of_adapter(self.name, self.runtime)

    def run(self, input_shapes: FindShapes | None = None) -> Run:
        """A context manager for a call whose jobs are timed from Python."""
        run = self._host.run(self._request)
        try:
            if input_shapes is not None and (shapes := input_shapes()) is not None:
                run.shapes = checked_shapes(shapes)
        except Exception:
            pass_on_interruption()  # Otherwise the inputs are wrong, and the runtime will say so.
        return run

    def native_call(
        self,
        input_shapes: FindShapes | None = None,
        *,
        jobs: FindJobs = registered_jobs,
        why_no_jobs: str | None = None,
    ) -> "NativeCall":
        """For a call whose jobs are written through `otel_infer.h`.

        `jobs` turns the ids that were written into jobs. It is called as the run ends, and only if
        they are wanted. With `why_no_jobs` nothing is recorded, and the run's span says why.
        """
        if not (why_no_jobs or _HAS_TABLE):
            why_no_jobs = "native jobs need otel-infer's C core, on Linux"
        return NativeCall(self.run(input_shapes), self.runtime, jobs, why_no_jobs)


class NativeCall:
    """A context manager around a call that blocks. Within it, `otel_infer_current` is its buffer,
    if that takes registered jobs, and is otherwise 0.

    For a call that ends in a callback, use `begin` and `end` instead, and hand `buffer` to the
    runtime.
    """

    buffer = 0  # an `otel_infer_buffer`, which is 0 if nobody wants the jobs
    _written: Any = None
    _outer: int | None = None  # what was current on the thread
    _context: contextvars.Context | None = None

    def __init__(self, run: Run, runtime: str, jobs: FindJobs, why_no_jobs: str | None) -> None:
        self.run = run
        self._runtime = runtime
        self._jobs = jobs
        self._why_no_jobs = why_no_jobs

    def __enter__(self) -> Self:
        try:
            self._begin()
            # Any other buffer's ids would be mistaken for registered ones, and the other way round.
            self._outer = _make_current(self.buffer if self._jobs is registered_jobs else 0)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    @core.insisting
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        run, written = self.run, self._written
        if self._outer is not None:
            _make_current(self._outer)
        if written is not None:
            written.close()  # First, so that a job that is left open ends within the run.
        run.stop(error)
        self._written = None
        try:
            if written is not None and run.takes_jobs:
                run.add_jobs(self._read(written, error))
        except Exception:
            warn("the jobs of a run of %r could not be read", run.model, traceback=True)
            run.set_attribute(names.JOBS_MISSING, "they could not be read")
        run.finish()

    def begin(self) -> None:
        """The run is current in a context of its own, so the caller's stays as it is."""
        self._turns, self._context = threading.Lock(), contextvars.copy_context()
        self._context.run(self._begin)

    def end(self, error: BaseException | None = None, at_ns: int = 0) -> None:
        """From any thread. Only the first call counts.

        `at_ns` is when the work ended, by `time.monotonic_ns()`, if that was a while ago.
        """
        if self._context is not None and self._turns.acquire(blocking=False):
            if self._written is not None:
                self._written.close()
            self.run.ended_elsewhere(at_ns)
            self._context.run(self.__exit__, None, error, None)

    def discard_jobs(self, why: str) -> None:
        """Call it before the end if the jobs cannot be trusted. The run's span says why."""
        self.run.watch_buffer(None, self._name_of, needs_gil=False)
        written, self._written, self.buffer = self._written, None, 0
        if written is not None:
            written.close()
        self.run.set_attribute(names.JOBS_MISSING, why)

    def _begin(self) -> None:
        run = self.run
        run.prepare()
        try:
            if self._why_no_jobs:
                self.discard_jobs(self._why_no_jobs)
            elif run.takes_jobs:
                self._written = written = native.Buffer()
                self.buffer = written.handle()
                run.watch_buffer(written, self._name_of, needs_gil=False)
        except Exception:
            warn("the jobs of a run of %r cannot be recorded", run.model, traceback=True)
            self.discard_jobs("too many runs were being recorded at once")
        run.start()

    def _name_of(self, id: int) -> str:
        return self._jobs([id])[0].name

    def _read(self, written: Any, error: BaseException | None) -> TimedJobs:
        ids, entries, thread_ids, outcomes, dropped = written.read()
        own, runtime = self.run.thread, self._runtime
        threads = tuple(own if id == own.id else Thread(id, f"{runtime} {id}") for id in thread_ids)
        jobs = tuple(self._jobs(memoryview(ids).cast("I")))
        if _FAILED not in outcomes and _LEFT_OPEN not in outcomes:
            return TimedJobs(jobs, entries, threads, dropped=dropped)
        # The run's exception skipped the end of any job that is left open.
        odd = [at for at, outcome in enumerate(outcomes) if outcome]
        unfinished = [at for at in odd if error is None and outcomes[at] == _LEFT_OPEN]
        failure = JobFailedError() if error is None else error
        failures = dict.fromkeys(set(odd).difference(unfinished), failure)
        return TimedJobs(jobs, entries, threads, failures, dropped, unfinished)
