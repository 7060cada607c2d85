"""The C core, as Python sees it. The fallback has only what comes before `JobShares`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanContext

from otel_infer._core.fallback import Recorder as Recorder
from otel_infer._core.fallback import RunCounters as RunCounters
from otel_infer._core.fallback import Stopwatch as Stopwatch
from otel_infer._core.fallback import encode_chrome as encode_chrome
from otel_infer._core.fallback import encode_otlp as encode_otlp
from otel_infer._core.fallback import guards_hold as guards_hold
from otel_infer._model.jobs import Job
from otel_infer._model.records import GroupedJobs, GroupedRun, RunSpec
from otel_infer._model.shapes import NamedShapes
from otel_infer._model.symptoms import Symptoms
from otel_infer._util.threads import Thread

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Time = tuple[int, float]  # in one run, and as a share of an ordinary one

NAME: str

def retry_if_interrupted(method: _Method, /) -> _Method:
    """Wrap a method so that, if it raises, it is called once more before the exception goes on."""

class BaselineBase:
    """The part of a model's baseline that an ordinary run reads and writes."""

    limits: bytes | None
    large_size: float  # A run with a larger input is likely to be among the slowest.
    ended_ns: int  # when the latest run did
    is_slower: bool  # than its reference. The jobs' shares must then follow quickly.

    def is_within_limit(
        self, size: int, duration_ns: int, work_ns: float, pause_ns: float, /
    ) -> bool:
        """Say whether a run is surely not slow, by the limits that have been published.

        `work_ns` is its time on a core and in garbage collections. `pause_ns` is the most for
        which it may have been held up.
        """

class RunBase:
    """Starts and ends a run by its spec's plan, or else by the subclass's `_start` and `_end`."""

    start_ns: int
    end_ns: int
    wall_offset_ns: int
    detailed: bool
    takes_jobs: bool  # whether anything wants its jobs recorded
    describe_jobs: Callable[[Sequence[Job]], Sequence[Job]] | None
    _detail_undecided: bool  # whether its jobs are recorded in case it is slow, or fails
    _is_open: bool
    _is_notable: bool  # whether Python must end it, however long it takes
    _is_blocking: bool  # whether its thread waits for it
    _is_remote: bool  # whether another process does its work
    _target_id: int  # the id of what is run, by which a generation knows its steps
    _size: int  # of an engine's step, in place of the one that its shapes would give
    _spec: RunSpec
    _shapes: NamedShapes | None
    _source: Any
    _plan: Any  # set only if the C core started the run
    _route: Any
    _process: object  # `ids.process_token`, as the run began
    _thread: Thread
    _outer_context: Context | None  # the caller's
    _inner_context: Context | None  # in which its span is current, if the plan started it
    _parent: SpanContext | None
    _parent_start: int | None  # in Unix time, if the parent is a span of this process
    _trace_id: int
    _span_id: int
    _trace_flags: int
    _span: Span | None
    _counters: RunCounters | None
    _reading: Any  # the process sampler's latest, as the run began
    _buffer: Buffer | None
    _outer_buffer: int | None  # the handle to make current again
    _recorder: Recorder | None
    _in_stage: Any  # the stage, and the role that it gave the run
    _implicit_shapes: NamedShapes | None  # that role's
    def __new__(
        cls, spec: RunSpec, shapes: NamedShapes | None = None, source: Any = None, /
    ) -> Self: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, type: object, error: BaseException | None, traceback: object, /) -> None: ...
    def begin(self, job: Job, /) -> None: ...
    def end(self, job: Job, /) -> None: ...
    def _native_recorder(self) -> Recorder | None:
        """Return the recorder, if C code may write to it in place of `begin` and `end`."""
    def _as_grouped(self, step_index: int | None, jobs: GroupedJobs | None, /) -> GroupedRun:
        """Return its part of a shared record. The fallback groups no runs, and lacks this."""

class TracedFunction:
    """A method of which each call is a run. The run's buffer may come before the arguments."""

    def __new__(
        cls,
        function: Callable[..., Any],
        takes_buffer: bool,
        run_type: type[RunBase],
        spec: RunSpec,
        source: object,
        current_run: ContextVar[Any],
        find_shapes: Callable[..., NamedShapes | None],
        feed_position: int,
        feed_name: str,
        input_names: frozenset[str],
        symptoms: Symptoms,
        /,
    ) -> Self: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...

class StepBase:
    """A step's place among those of its engine that are in flight. `Step` has the rest."""

    run: Any
    _engine: Any
    _tokens: Mapping[Any, int]
    _context_tokens: int
    _admitted: Mapping[Any, tuple[int, int]]
    _preempted: Collection[Any]
    _source: Any
    _variables: object  # if it does not block

    def __new__(cls, *members: object) -> Self:
        """Take the members from `_engine` to `_source`."""

    def begin(self) -> None:
        """Start it now, or if other steps are in flight, as soon as those have ended."""

    def end(self, error: BaseException | None = None) -> None:
        """End it, and any that began before it. Only the first call counts."""

class JobShares:
    """The share of an ordinary run that is each job's own time."""

    def fold(self, source: Recorder | Buffer, start_ns: int, end_ns: int, /) -> None:
        """Learn from an ordinary run."""

    def compare(
        self, source: Recorder | Buffer, start_ns: int, end_ns: int, typical_ns: float, /
    ) -> tuple[_Time, _Time, list[tuple[int, float, int, int, int, int]]] | None:
        """Compare a run with the shares, or return None if there is nothing to compare.

        The result is the time in no job, the time before the first job, and the jobs furthest
        above their shares. Each has its time and share, and then the index, id, start and end of
        its longest entry.
        """

    def largest(self) -> tuple[float, float, dict[int, float]]:
        """Return the share in no job, that before the first, and those of all but tiny jobs.

        A job's key is its id in the buffer, or else the low 63 bits of its name's hash.
        """

def on_collection(phase: str, info: dict[str, int], /) -> None:
    """Time the garbage collector, as one of `gc.callbacks`."""

# The rest exists only on Linux.

API: int  # the address of otel_infer.h's table

class Buffer:
    """What a native hook writes one run's jobs to. Raises MemoryError if too many are open."""

    def __init__(self, is_throttled: bool = False, /) -> None:
        """A throttled one drops nested jobs after thousands, if they average under 2 µs."""

    def handle(self) -> int:
        """Return its `otel_infer_buffer`, or 0 once it is closed."""

    def close(self) -> tuple[int, int]:
        """Stop recording, and return how many jobs it holds and how many were dropped."""

    def read(
        self, start_ns: int, end_ns: int, split: bool = True, /
    ) -> tuple[bytes, Any, bytes, tuple[int, ...], bytes, bool]:
        """Close it, and return what it holds for a run with these times.

        That is the jobs' 32-bit ids, their notes, their packed entries, the threads' ids, a byte
        for each job (1 if it failed, 2 if it was left open), and whether each lies in its parent.
        Unless they are `split`, the notes are one key, which runs with the same jobs share.
        """

def encode_run(run: GroupedRun, fields: tuple[bytes, tuple[bytes, ...]], /) -> bytes:
    """Encode a run's span, given its shared fields and the key of each figure, or no bytes."""

def is_large_run_open() -> bool:
    """Say whether the latest run that a plan started is still open, and is over `large_size`.

    Only its own inputs count, so a decode is never large for its context.
    """

def are_buffers_scarce() -> bool:
    """Say whether so much of the buffers' memory is in use that none should wait to be read."""

def catch_sigterm(finish: Callable[[], object] | None, /) -> int:
    """Catch SIGTERM if it has its default action, or with None stop. `signal` sees nothing.

    Once it has come, this returns when the process will die, by `time.monotonic_ns()`, and until
    then 0. A thread of its own calls `finish`, and so does the main one if the process has
    signalled itself.
    """

def make_current(handle: int, /) -> int:
    """Set what `otel_infer_current` gives this thread, and return what it gave."""

def describe_job(id: int, /) -> bytes | None:
    """Return a registered job's description, as buffer.h lays it out."""

def read_counters(path: bytes, /) -> bytes:
    """Return a small file, or nothing if it cannot be read. It keeps the GIL."""

def thread_ids() -> list[int]:
    """Return the system's id of each thread of the process. It keeps the GIL."""

def thread_cpu(id: int, /) -> tuple[int, int]:
    """Return a thread's CPU time, which is 0 once it has ended, and how much of it was in runs."""
