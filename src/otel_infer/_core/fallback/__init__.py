"""What stands in for the C core on a machine with no compiler.

It keeps runs, the jobs that Python times, and every exporter. Every run takes the Python path.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Any, Final, Self

from otel_infer._core.fallback.counters import RunCounters as RunCounters
from otel_infer._core.fallback.encode import encode_chrome as encode_chrome
from otel_infer._core.fallback.encode import encode_otlp as encode_otlp
from otel_infer._core.fallback.recorder import Recorder as Recorder
from otel_infer._core.fallback.stopwatch import Stopwatch as Stopwatch

NAME: Final = "pure-Python core"

# An object or a dict, the name of a member, and what that or its function must still be.
Guard = tuple[Any, str, object]


def guards_hold(guards: tuple[Guard, ...], /) -> bool:
    for owner, name, expected in guards:
        found = owner.get(name, guards) if type(owner) is dict else getattr(owner, name, guards)
        if (found.__func__ if type(found) is MethodType else found) is not expected:
            return False
    return True


def is_within_limit(limits: bytes, size: int, duration_ns: int, /) -> bool:
    return False


def retry_if_interrupted(method: Callable[..., Any], /) -> Callable[..., Any]:
    """Python runs signal handlers as a function begins, so only the C core's version has no gap."""

    @functools.wraps(method)
    def retrying(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except BaseException:
            method(*arguments)
            raise

    return retrying


class Run:
    _plan = _route = _outside = _parent = _span = _counters = None
    _buffer = _outer_buffer = _recorder = describe_jobs = None
    start_ns = end_ns = wall_offset_ns = _target = _trace_flags = _entered = 0
    detailed = takes_jobs = _tentative = _is_open = False
    _blocks = True

    def __init__(self, spec: object, shapes: object = None, source: object = None, /) -> None:
        self._spec, self._shapes, self._source = spec, shapes, source

    def __enter__(self: Any) -> Any:
        try:
            self._entered += 1
            self._warn_of_reentry() if self._entered > 1 else self._start()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    @retry_if_interrupted
    def __exit__(self: Any, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._entered > 1:
            self._entered -= 1
        else:
            self._end(error)

    def begin(self: Any, job: object, /) -> None:
        if self.takes_jobs:
            self._record_jobs().begin(job)

    def end(self: Any, job: object, /) -> None:
        if self.takes_jobs:
            self._record_jobs().end(job)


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
        run._target = id(arguments[0]) if arguments else 0
        with run:
            return function(*arguments, **keywords)
