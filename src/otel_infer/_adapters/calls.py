"""The runs of an instrumented model, with their jobs timed by Python or by native code."""

import contextvars
import functools
import inspect
import struct
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, Final, Self

from otel_infer._adapters.interface import Host
from otel_infer._core import core, native
from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, Operation, checked_name
from otel_infer._model.records import Annotations, RunSpec
from otel_infer._model.shapes import NamedShapes, checked_shapes
from otel_infer._run.context import current_run
from otel_infer._run.job_sources import JobSource, NoJobs, NumberedJobs
from otel_infer._run.run import Run
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import warn

_SIZE_AND_QUANTIZED: Final = struct.Struct("=Q?")
_MOST_BYTES: Final = 2**63 - 1
_UNSIZED: Final = {names.SIZE_UNKNOWN: True}
_UNREGISTERED: Final = Job("(unregistered)", attributes=_UNSIZED)


def c_table() -> int:
    """What to pass to `otel_infer_connect`. It is 0 without the C core, and off Linux."""
    return getattr(native, "API", 0)


class _RegisteredJobs(JobSource):
    """The jobs for ids that `otel_infer_register` gave."""

    late = registered = True

    def jobs(self, ids: Sequence[int], notes: Sequence[bytes | None]) -> Sequence[Job]:
        jobs = tuple(map(_job, ids))
        if _UNREGISTERED in jobs:
            warn("a native job has no name: it was registered before connecting, or past the limit")
        return jobs


REGISTERED: Final = _RegisteredJobs()


@functools.lru_cache(maxsize=65536)
def _job(id: int) -> Job:
    if (packed := native.describe_job(id)) is None:
        return _UNREGISTERED
    name, at = _text(packed, 0)
    backend, at = _text(packed, at)
    name, parts = name or "(unnamed)", []
    while at < len(packed):
        kind, at = _text(packed, at)
        size, quantized = _SIZE_AND_QUANTIZED.unpack_from(packed, at)
        parts.append((kind or name, size, quantized))
        at += _SIZE_AND_QUANTIZED.size
    is_sized = bool(parts) and sum(size for _, size, _ in parts) <= _MOST_BYTES
    operations = [Operation(kind, size * is_sized, quantized) for kind, size, quantized in parts]
    return Job(name, backend or "cpu", operations, None if is_sized else _UNSIZED)


def _text(packed: bytes, at: int) -> tuple[str, int]:
    end = packed.index(0, at)
    return packed[at:end].decode(errors="replace"), end + 1


Shapes = Mapping[str, Iterable[int]] | Iterable[Iterable[int] | tuple[str, Iterable[int]]]
FindShapes = Callable[..., Shapes | None]
Jobs = JobSource | Callable[[Sequence[int]], Sequence[Job]]

_NO_JOBS: Final = NoJobs()
_NO_CORE: Final = None if c_table() else "native jobs need otel-infer's C core, on Linux"
_MOST_REASONS: Final = 64
_checked_once: Final = functools.lru_cache(maxsize=1024)(checked_shapes)


def _shapes_by(find: FindShapes | None, /, *arguments: Any, **keywords: Any) -> NamedShapes | None:
    try:
        shapes = None if find is None else find(*arguments, **keywords)
        if type(shapes) is tuple:
            try:
                return _checked_once(shapes)
            except TypeError:
                pass  # It holds a list.
        return None if shapes is None else checked_shapes(shapes)
    except Exception:
        pass_on_interruption()
        return None  # The inputs are wrong, and the runtime will say so.


class TracedModel:
    """Make one as a model is instrumented, and ask it for a run at each of the model's calls.

    `input_shapes` is a function, so that a wrong input raises from the runtime and not from it.
    """

    def __init__(
        self,
        host: Host,
        name: str,
        runtime: str,
        *,
        jobs_are_cheap: bool = True,
        detail_slows: bool = False,
        compile_ns: Callable[[int, int], int] | None = None,
    ) -> None:
        self.name = checked_name(name, "a model's name")
        self.runtime = checked_name(runtime, "a runtime's name")
        described = Annotations({names.MODEL_NAME: self.name, names.RUNTIME_NAME: self.runtime})
        described.attributes.update(host.attributes)
        how = host.memory, detail_slows, jobs_are_cheap, compile_ns
        self._spec = RunSpec(self.name, described, host.route, False, *how)
        self._without_jobs: dict[str, RunSpec] = {}

    def run(
        self,
        input_shapes: FindShapes | None = None,
        *,
        jobs: JobSource | None = None,
        target: object = None,
    ) -> Run:
        """A context manager for a call whose jobs are timed from Python, or written to `buffer`."""
        run = Run(self._spec, _shapes_by(input_shapes), jobs)
        run._target = id(target)
        return run

    def native_call(
        self,
        input_shapes: FindShapes | None = None,
        *,
        jobs: Jobs = REGISTERED,
        why_no_jobs: str | None = None,
        target: object = None,
    ) -> "NativeCall":
        """For a call whose jobs are written through `otel_infer.h`.

        `jobs` turns the ids that were written into jobs, and only if they are wanted. With
        `why_no_jobs` nothing is recorded, and the run's span says why.
        """
        spec, source = self._choose(jobs, why_no_jobs)
        run = Run(spec, _shapes_by(input_shapes), source)
        run._target = id(target)
        return NativeCall(run)

    def wrap(
        self,
        method: Callable[..., Any],
        input_shapes: FindShapes | None = None,
        *,
        call: Callable[..., Any] | None = None,
        feed: str | None = None,
        input_names: Iterable[str] = (),
        jobs: Jobs = REGISTERED,
        why_no_jobs: str | None = None,
    ) -> Callable[..., Any]:
        """Return a method of which each call is a native call, and an ordinary one runs no Python.

        `call` is called in its place, with the buffer and then the arguments. `feed` names an
        argument that is a dict of NumPy arrays by `input_names`. Where there is no such dict,
        `input_shapes` is called with the arguments.
        """
        spec, source = self._choose(jobs, why_no_jobs)
        position = -1 if feed is None else list(inspect.signature(method).parameters).index(feed)
        traced = core.TracedFunction(
            call or method,
            call is not None,
            Run,
            spec,
            source,
            current_run,
            functools.partial(_shapes_by, input_shapes),
            position,
            feed or "",
            frozenset(input_names),
        )
        return functools.update_wrapper(traced, method, updated=())

    def _choose(self, jobs: Jobs, why_no_jobs: str | None) -> tuple[RunSpec, JobSource]:
        if not (why := why_no_jobs or _NO_CORE):
            return self._spec, jobs if isinstance(jobs, JobSource) else NumberedJobs(jobs)
        if (spec := self._without_jobs.get(why)) is None:
            described = Annotations({**self._spec.described.attributes, names.JOBS_MISSING: why})
            spec = replace(self._spec, described=described, plan=None)
            if len(self._without_jobs) < _MOST_REASONS:
                self._without_jobs[why] = spec
        return spec, _NO_JOBS


class NativeCall:
    """A context manager around a call that blocks. Within it, `otel_infer_current` is its buffer,
    if that takes registered jobs, and is otherwise 0.

    For a call that ends in a callback, use `begin` and `end` instead, and hand `buffer` to the
    runtime.
    """

    _context: contextvars.Context | None = None
    _polls: dict[object, Callable[[], None]] | None = None

    def __init__(self, run: Run) -> None:
        self.run = run

    @property
    def buffer(self) -> int:
        """An `otel_infer_buffer`, which is 0 if nobody wants the jobs."""
        return self.run.buffer

    def __enter__(self) -> Self:
        try:
            self.run.__enter__()
        except BaseException as error:
            self.run.__exit__(None, error, None)
            raise
        return self

    @core.retry_if_interrupted
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.run.__exit__(kind, error, traceback)

    def begin(self, poll: Callable[[], None] | None = None) -> None:
        """Start the run in a context of its own, so that the caller's stays as it is.

        Until it ends, `poll` is called five times a second and at each flush, on any thread. It
        can call `end` for work that is over, which the program may never wait for.
        """
        self.run._blocks = False
        self._turns, self._context = threading.Lock(), contextvars.copy_context()
        self._context.run(self.run.__enter__)
        if poll is not None and self.run._is_open and (worker := self.run._route.worker):
            self._polls = worker.polls
            self._polls[self] = poll

    def end(self, error: BaseException | None = None, at_ns: int = 0) -> None:
        """From any thread. Only the first call counts.

        `at_ns` is when the work ended, by `time.monotonic_ns()`, if that was a while ago.
        """
        if self._polls is not None:
            self._polls.pop(self, None)
        if self._context is not None and self._turns.acquire(blocking=False):
            run = self.run
            if run._buffer is not None:
                run._buffer.close()
            if run._counters is not None:
                run._counters.stop_elsewhere(at_ns)
            self._context.run(run.__exit__, None, error, None)

    def discard_jobs(self, why: str) -> None:
        """Call it before the end if the jobs cannot be trusted. The run's span says why."""
        self.run.discard_jobs(why)
