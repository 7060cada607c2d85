"""The pure-Python core, which stands in for the C core on a machine with no compiler.

It keeps runs, the jobs that Python times, and every exporter. Every run takes the Python path.
`_native.pyi` documents what is not documented here.
"""

import functools
import time
from collections.abc import Callable
from contextvars import Context, ContextVar
from time import monotonic_ns
from types import MethodType
from typing import Any, Final, NamedTuple, Self

from otel_infer._core.fallback.encode import encode_chrome as encode_chrome
from otel_infer._core.fallback.encode import encode_otlp as encode_otlp
from otel_infer._core.fallback.recorder import Recorder as Recorder
from otel_infer._util import forks

# An open timing: its start (None once ended), the one around it, how many are open, and its value.
# Tasks and workers that were started within it share it.
OpenTiming = list[Any]
_MAX_DEPTH: Final = 4096  # so that starts that never end cannot pile up
_MAX_STEPS_IN_FLIGHT: Final = 64
NAME: Final = "pure-Python core"

# An object or a dict, the name of a member, and what that or its function must still be.
Guard = tuple[Any, str, object]


class Vitals(NamedTuple):
    """How much each counter grew. None where it is not known. Times are nanoseconds."""

    # Of the thread, if the run ended on the one that began it.
    cpu: float | None = None
    system: float | None = None  # the part of `cpu` in the kernel, which is only sampled
    queue_wait: float | None = None
    voluntary: float | None = None  # switches
    involuntary: float | None = None
    minor_faults: float | None = None
    major_faults: float | None = None
    own_gc: float | None = None
    denormals: float | None = None  # 1 if it computed with a subnormal number
    blocks_loop: float | None = None  # 1 if it has an asyncio loop, which ran no other task
    # Of the whole process.
    gc: float | None = None
    process_cpu: float | None = None
    process_involuntary: float | None = None
    overlap: float | None = None  # the time of the other runs that were under way, added up


# What a `RunCounters` times. A nested run needs no core beside that of the run around it, and a
# detached one goes on while its thread does other work. A remote one's work is another process's.
NO_RUN, NESTED_RUN, OUTERMOST_RUN, DETACHED_RUN, REMOTE_RUN = range(5)
_under_way: Final[set[int]] = set()
forks.register(after_in_child=_under_way.clear)


class RunCounters:
    """A run's clock, which starts as it is made. In the C core it reads the vitals too."""

    __slots__ = ("_concurrency", "end_ns", "start_ns")

    def __init__(self, kind: int, /) -> None:
        if kind != NO_RUN:
            _under_way.add(id(self))
        self._concurrency = len(_under_way)
        self.start_ns, self.end_ns = time.monotonic_ns(), 0

    def stop(self) -> None:
        """Stop the clock unless it has stopped."""
        self.end_ns = self.end_ns or time.monotonic_ns()
        _under_way.discard(id(self))

    def stop_elsewhere(self, at_ns: int) -> None:
        """Stop the clock at `at_ns`, if that is within the run, for other threads' work."""
        now_ns = time.monotonic_ns()
        self.end_ns = self.end_ns or (at_ns if self.start_ns <= at_ns < now_ns else now_ns)
        _under_way.discard(id(self))

    def figures(self) -> tuple[int | None, int | None, int]:
        """Return its CPU time, its wait for a core, and the runs under way as it began."""
        return None, None, self._concurrency

    def counts(self) -> tuple[float | None, ...]:
        """Return how much each counter grew, in the order of `Vitals`."""
        return Vitals()

    def collections(self) -> list[tuple[int, int]]:
        """Return the start and end of each long garbage collection on the run's thread."""
        return []


class Stopwatch:
    """Times an event, keeping open timings in the context, apart for each thread and task.

    The C core's `__exit__` tallies a timing that has no value and no listeners by itself, in the
    current run's `_recorder`. It calls `_stop` for the rest, as this one does for all.
    """

    def __init__(
        self, open_timing: ContextVar[OpenTiming | None], current_run: ContextVar[Any], /
    ) -> None:
        self._open_timing = open_timing
        self._listeners: tuple[Any, ...] = ()

    def __enter__(self) -> Self:
        outer = self._innermost()
        if outer is None or outer[2] >= _MAX_DEPTH:
            self._open_timing.set([monotonic_ns(), None, 1, None])
        else:
            self._open_timing.set([monotonic_ns(), outer, outer[2] + 1, None])
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop(monotonic_ns())

    def _innermost(self) -> OpenTiming | None:
        """Return the innermost open timing. Ended ones stay in the context, as `set` is slow."""
        timing = self._open_timing.get(None)
        while timing is not None and timing[0] is None:
            timing = timing[1]
        return timing

    def _stop(self, end_ns: int) -> None:
        raise NotImplementedError


def guards_hold(guards: tuple[Guard, ...], /) -> bool:
    """Say whether each guard's member is still the object that it was."""
    for owner, name, expected in guards:
        found = owner.get(name, guards) if type(owner) is dict else getattr(owner, name, guards)
        if (found.__func__ if type(found) is MethodType else found) is not expected:
            return False
    return True


class BaselineBase:
    ended_ns, is_slower, large_size = 0, False, 0.0

    def is_within_limit(
        self, size: int, duration_ns: int, work_ns: float, pause_ns: float, /
    ) -> bool:
        return False


def is_large_run_open() -> bool:
    return False


def retry_if_interrupted(method: Callable[..., Any], /) -> Callable[..., Any]:
    """Wrap a clean-up as the C core does, but with a gap: a handler can run as it begins."""

    @functools.wraps(method)
    def retrying(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except BaseException:
            method(*arguments)
            raise

    return retrying


class RunBase:
    _plan = _route = _outer_context = _parent = _parent_start = _span = _counters = None
    _buffer = _outer_buffer = _recorder = _in_stage = _role = describe_jobs = None
    start_ns = end_ns = wall_offset_ns = _target_id = _size = _trace_flags = _entered = 0
    detailed = takes_jobs = _detail_undecided = _is_open = _is_remote = False
    _is_blocking = True

    def __init__(self, spec: object, shapes: object = None, source: object = None, /) -> None:
        self._spec, self._shapes, self._source = spec, shapes, source

    def __enter__(self: Any) -> Any:
        try:
            self._entered += 1
            if self._entered > 1:
                self._warn_of_reentry()
            else:
                self._start()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    @retry_if_interrupted
    def __exit__(
        self: Any, error_type: object, error: BaseException | None, traceback: object
    ) -> None:
        if self._entered > 1:
            self._entered -= 1
        else:
            self._end(error)

    def begin(self: Any, job: object, /) -> None:
        if self.takes_jobs:
            self._get_recording().begin(job)

    def end(self: Any, job: object, /) -> None:
        if self.takes_jobs:
            self._get_recording().end(job)


class StepBase:
    run = _variables = None

    def __init__(self, *members: Any) -> None:
        self._engine, self._tokens, self._context_tokens = members[:3]
        self._admitted, self._preempted, self._source = members[3:]

    def begin(self: Any) -> None:
        if self._variables is None:
            if len(in_flight := self._engine._in_flight) >= _MAX_STEPS_IN_FLIGHT:
                self._end_oldest()
            self._variables = Context()
            try:
                in_flight.append(self)
                if len(in_flight) == 1:
                    _start_first(in_flight)
            except BaseException as error:
                self.end(error)  # Its caller may never end it, and the next would wait for it.
                raise

    def end(self, error: BaseException | None = None) -> None:
        in_flight = self._engine._in_flight
        while self in in_flight:
            if (first := in_flight.pop(0)).run is not None:
                first._variables.run(first._stop, first.run, error)
            _start_first(in_flight)


def _start_first(in_flight: list[Any]) -> None:
    """Start the first step that computes anything. Those before it need not be ended."""
    while in_flight:
        in_flight[0]._variables.run(in_flight[0]._start)
        if in_flight[0].run is not None:
            return
        del in_flight[0]


class TracedFunction:
    def __init__(
        self,
        function: Callable[..., Any],
        takes_buffer: bool,
        run_type: Callable[..., Any],
        spec: object,
        source: object,
        current_run: ContextVar[Any],
        find_shapes: Callable[..., object],
        *_: object,
    ) -> None:
        function = functools.partial(function, 0) if takes_buffer else function
        self._parts = function, run_type, spec, source, current_run, find_shapes

    def __get__(self, instance: object, owner: object = None) -> Self | MethodType:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        function, run_type, spec, source, current_run, find_shapes = self._parts
        if (outer := current_run.get()) is not None and outer._is_open and outer._spec is spec:
            return function(*arguments, **keywords)
        run = run_type(spec, find_shapes(*arguments, **keywords), source)
        run._target_id = id(arguments[0]) if arguments else 0
        with run:
            return function(*arguments, **keywords)
