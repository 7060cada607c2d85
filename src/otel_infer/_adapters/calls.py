"""`TracedModel` and `NativeCall`, by which an adapter turns each call of a model into a run."""

import contextvars
import functools
import inspect
import os
import struct
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Final, Self

from otel_infer._adapters.interface import Host
from otel_infer._core import core, native
from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, Operation, checked_count, checked_name
from otel_infer._model.records import Annotations, RunSpec
from otel_infer._model.shapes import NamedShapes, checked_shapes
from otel_infer._run.context import current_run
from otel_infer._run.device import DeviceRun
from otel_infer._run.job_sources import JobSource, NoJobs, NumberedJobs
from otel_infer._run.run import Run
from otel_infer._util.interrupts import reraise_signal_exception
from otel_infer._util.log import warn

Shapes = Mapping[str, Iterable[int]] | Iterable[Iterable[int] | tuple[str, Iterable[int]]]
FindShapes = Callable[..., Shapes | None]
Jobs = JobSource | Callable[[Sequence[int]], Sequence[Job]]

_SIZE_AND_QUANTIZED: Final = struct.Struct("=Q?")
_MAX_JOB_BYTES: Final = 2**63 - 1
_SIZE_UNKNOWN: Final = {names.SIZE_UNKNOWN: True}
_UNREGISTERED: Final = Job("(unregistered)", attributes=_SIZE_UNKNOWN)


def c_table() -> int:
    """Return the address to pass to `otel_infer_connect`, or 0 without the C core or Linux."""
    return getattr(native, "API", 0)


class _RegisteredJobs(JobSource):
    """Looks up jobs by the ids that `otel_infer_register` gave."""

    late = registered = True

    def jobs(self, ids: Sequence[int], notes: Sequence[bytes | None]) -> Sequence[Job]:
        jobs = tuple(map(_registered_job, ids))
        if _UNREGISTERED in jobs:
            warn("a native job has no name: it was registered before connecting, or past the limit")
        return jobs


@functools.lru_cache(maxsize=65536)
def _registered_job(id: int) -> Job:
    """Unpack a job from the C core: its name, its backend, and then each of its operations."""
    if (packed := native.describe_job(id)) is None:
        return _UNREGISTERED
    name, offset = _read_string(packed, 0)
    backend, offset = _read_string(packed, offset)
    name, parts = name or "(unnamed)", []
    while offset < len(packed):
        kind, offset = _read_string(packed, offset)
        size, quantized = _SIZE_AND_QUANTIZED.unpack_from(packed, offset)
        parts.append((kind or name, size, quantized))
        offset += _SIZE_AND_QUANTIZED.size
    is_sized = bool(parts) and sum(size for _, size, _ in parts) <= _MAX_JOB_BYTES
    operations = [Operation(kind, size if is_sized else 0, q) for kind, size, q in parts]
    return Job(name, backend or "cpu", operations, None if is_sized else _SIZE_UNKNOWN)


def _read_string(packed: bytes, offset: int) -> tuple[str, int]:
    end = packed.index(0, offset)
    return packed[offset:end].decode(errors="replace"), end + 1


_REGISTERED_JOBS: Final = _RegisteredJobs()
_NO_JOBS: Final = NoJobs()
_NO_CORE_REASON: Final = None if c_table() else "native jobs need otel-infer's C core, on Linux"
cached_shapes: Final = functools.lru_cache(maxsize=1024)(checked_shapes)


def _find_shapes(find: FindShapes | None, /, *args: Any, **kwargs: Any) -> NamedShapes | None:
    """Call an adapter's `input_shapes` and check its answer. Return None if either fails."""
    try:
        shapes = None if find is None else find(*args, **kwargs)
        if type(shapes) is tuple:
            try:
                return cached_shapes(shapes)
            except TypeError:
                pass  # It holds a list, and so cannot be a key.
        return None if shapes is None else checked_shapes(shapes)
    except Exception:
        reraise_signal_exception()
        return None  # The inputs are wrong, and the runtime will say so.


def _spec_without_jobs(spec: RunSpec, why: str) -> RunSpec:
    described = Annotations({**spec.initial_annotations.attributes, names.JOBS_MISSING: why})
    return replace(spec, initial_annotations=described, plan=None)


class TracedModel:
    """Makes the runs of one model. Create it as the model is instrumented, and use it in each call.

    `input_shapes` is a function, so that a wrong input raises from the runtime and not from it.
    `loaded` is the object that holds the model, by which one that keeps being loaded is noticed.
    `has_pool` says that its threads were started as it was loaded, and so do not survive a fork.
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
        version: str | None = None,
        runtime_version: str | None = None,
        threads: int | None = None,
        loaded: object = None,
        has_pool: bool = False,
    ) -> None:
        self.name = checked_name(name, "a model's name")
        self.runtime = checked_name(runtime, "a runtime's name")
        described = Annotations({names.MODEL_NAME: self.name, names.RUNTIME_NAME: self.runtime})
        facts = {names.MODEL_VERSION: version, names.RUNTIME_VERSION: runtime_version}
        described.attributes.update({key: str(text) for key, text in facts.items() if text})
        described.attributes.update(host.attributes)
        self.symptoms = host.symptoms.of(self.name)
        if loaded is not None:
            self.symptoms.note_copy(loaded)
        self._spec = RunSpec(
            self.name,
            described,
            host.route,
            memory=host.memory,
            detail_slows=detail_slows,
            jobs_are_cheap=jobs_are_cheap,
            compile_ns=compile_ns,
            symptoms=self.symptoms,
            pool_process=os.getpid() if has_pool else 0,
        )
        self.set_threads(threads)

    def set_threads(self, threads: int | None) -> None:
        """Say how many threads the runtime now has for one operator. Call it before any `wrap`."""
        self.threads = None if threads is None else checked_count(threads, "threads", 2**31)
        if self.threads:
            described = self._spec.initial_annotations.attributes
            annotations = Annotations({**described, names.RUNTIME_THREADS: self.threads})
            self._spec = replace(self._spec, initial_annotations=annotations, plan=None)
        # Cached, because a spec holds the plan by which the C core makes its runs.
        self._without_jobs = functools.lru_cache(64)(partial(_spec_without_jobs, self._spec))

    def run(
        self,
        input_shapes: FindShapes | None = None,
        *,
        jobs: JobSource | None = None,
        target: object = None,
    ) -> Run:
        """Return a run for one call, whose jobs are timed from Python or written to its buffer."""
        run = Run(self._spec, _find_shapes(input_shapes), jobs)
        run._target_id = id(target)
        return run

    def device_run(self, input_shapes: FindShapes | None, target: object) -> DeviceRun:
        """Return a run for a call that is timed on its device, and ends once that has finished."""
        run = DeviceRun(self._spec, _find_shapes(input_shapes), None)
        run._target_id, run._is_notable = id(target), True  # The C core must not end it.
        return run

    def native_call(
        self,
        input_shapes: FindShapes | None = None,
        *,
        jobs: Jobs = _REGISTERED_JOBS,
        why_no_jobs: str | None = None,
        target: object = None,
    ) -> "NativeCall":
        """Return a `NativeCall` for one call whose jobs are written through `otel_infer.h`.

        `jobs` turns the ids that were written into jobs, and only if they are wanted. With
        `why_no_jobs` nothing is recorded, and the run's span says why.
        """
        spec, source = self._spec_and_source(jobs, why_no_jobs)
        run = Run(spec, _find_shapes(input_shapes), source)
        run._target_id = id(target)
        return NativeCall(run)

    def wrap(
        self,
        method: Callable[..., Any],
        input_shapes: FindShapes | None = None,
        *,
        call: Callable[..., Any] | None = None,
        feed: str | None = None,
        input_names: Iterable[str] = (),
        jobs: Jobs = _REGISTERED_JOBS,
        why_no_jobs: str | None = None,
    ) -> Callable[..., Any]:
        """Wrap a method so that each call is a native call. An ordinary run executes no Python.

        `call` is called in its place, with the buffer and then the arguments. `feed` names an
        argument that is a dict with a NumPy array for each of `input_names`. Where there is no
        such dict, `input_shapes` is called with the arguments.
        """
        spec, source = self._spec_and_source(jobs, why_no_jobs)
        position = -1 if feed is None else list(inspect.signature(method).parameters).index(feed)
        traced = core.TracedFunction(
            call or method,
            call is not None,
            Run,
            spec,
            source,
            current_run,
            partial(_find_shapes, input_shapes),
            position,
            feed or "",
            frozenset(input_names),
            self.symptoms,
        )
        return functools.update_wrapper(traced, method, updated=())

    def _spec_and_source(self, jobs: Jobs, why_no_jobs: str | None) -> tuple[RunSpec, JobSource]:
        if why := why_no_jobs or _NO_CORE_REASON:
            return self._without_jobs(why), _NO_JOBS
        return self._spec, jobs if isinstance(jobs, JobSource) else NumberedJobs(jobs)


class NativeCall:
    """One call into a runtime that writes its jobs through `otel_infer.h`.

    Use `with` for a call that blocks. Within it, `otel_infer_current` returns the run's buffer if
    that takes registered jobs, and otherwise 0. For a call that ends in a callback, use `begin`
    and `end` instead, and hand `buffer` to the runtime.
    """

    _context: contextvars.Context | None = None
    _polls: dict[object, Callable[[], None]] | None = None

    def __init__(self, run: Run) -> None:
        self.run = run

    @property
    def buffer(self) -> int:
        """The run's `otel_infer_buffer`, which is 0 if nobody wants the jobs."""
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
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.run.__exit__(error_type, error, traceback)

    def begin(self, poll: Callable[[], None] | None = None) -> None:
        """Start the run in a context of its own, so that the caller's stays as it is.

        Until it ends, `poll` is called five times a second and at each flush, on any thread. It
        can call `end` for work that is over, which the program may never wait for.
        """
        self.run._is_blocking = False
        self._ended = threading.Lock()  # taken by the first call of `end`, and never released
        self._context = contextvars.copy_context()
        self._context.run(self.run.__enter__)
        if poll is not None and self.run._is_open and (worker := self.run._route.worker):
            worker.keep_ticking()
            self._polls = worker.polls
            self._polls[self] = poll

    def end(self, error: BaseException | None = None, at_ns: int = 0) -> None:
        """End the run, from any thread. Only the first call counts.

        `at_ns` is when the work ended, by `time.monotonic_ns()`, if that was a while ago.
        """
        if self._polls is not None:
            self._polls.pop(self, None)
        if self._context is not None and self._ended.acquire(blocking=False):
            run = self.run
            if run._buffer is not None:
                run._buffer.close()
            if run._counters is not None:
                run._counters.stop_elsewhere(at_ns)
            self._context.run(run.__exit__, None, error, None)

    def discard_jobs(self, why: str) -> None:
        """Drop jobs that cannot be trusted, before the run ends. Its span then says why."""
        self.run.discard_jobs(why)
