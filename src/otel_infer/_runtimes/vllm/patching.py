"""Patches vLLM's classes, so that each engine that this process makes is traced."""

import functools
from collections.abc import Callable
from typing import Any, Final

import wrapt

from otel_infer._adapters import Host
from otel_infer._runtimes.vllm import compat
from otel_infer._runtimes.vllm.propagation import patch_front_end
from otel_infer._runtimes.vllm.scheduler import TracedScheduler, tracer_of
from otel_infer._util.log import warn

_GRACE_SECONDS: Final = 5.0  # as vLLM gives an offline engine
_FLUSH_SECONDS: Final = 3.0


def trace_engines(find_host: Callable[[], Host | None], flush: Callable[[float], object]) -> None:
    """Trace each new scheduler. Raise LookupError, with nothing patched, for an unknown version."""
    compat.check()

    def attach(scheduler: Any) -> None:
        if (host := find_host()) is not None:
            TracedScheduler(host, scheduler)

    _after_init(compat.SCHEDULER.load(), attach)
    core = compat.CORE.load()
    for name in compat.STEP_METHODS:
        setattr(core, name, _reporting_failure(getattr(core, name)))
    core.shutdown = _delivering_first(core.shutdown, flush)
    patch_front_end()
    try:
        wrapt.wrap_function_wrapper(*compat.GRACE, _with_grace)
    except (ImportError, AttributeError):
        warn("vLLM may end its engine's process before the last spans are sent")


def call_in_worker(callback: Callable[[], None]) -> None:
    """Call back before this process loads vLLM's model, or at once if that cannot be foreseen."""
    try:
        _after_init(compat.WORKER.load(), lambda worker: callback())
    except LookupError:
        callback()


def _after_init(cls: Any, callback: Callable[[Any], None]) -> None:
    initialize = cls.__init__

    @functools.wraps(initialize)
    def wrapper(instance: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(instance, *args, **kwargs)
        try:
            callback(instance)
        except Exception as error:
            warn("vLLM cannot be traced: %s", error, traceback=True)

    cls.__init__ = wrapper


def _reporting_failure(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def wrapper(core: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return step(core, *args, **kwargs)
        except BaseException as error:
            if (traced := tracer_of(compat.scheduler_of(core))) is not None:
                # After an interruption the requests may go on, but the step gets no output.
                end = traced.end_all if isinstance(error, Exception) else traced.end_steps
                end(error)
            raise

    return wrapper


def _with_grace(timeout: Any, instance: object, args: Any, kwargs: Any) -> Any:
    """Let the engine's process end by itself. By default, `vllm serve` would kill it at once."""
    seconds = timeout(*args, **kwargs)
    return _GRACE_SECONDS if seconds == 0 else seconds


def _delivering_first(
    shutdown: Callable[..., Any], flush: Callable[[float], object]
) -> Callable[..., Any]:
    """Send the spans before the slow teardown, during which vLLM may kill the engine's process."""

    @functools.wraps(shutdown)
    def wrapper(core: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if (traced := tracer_of(compat.scheduler_of(core))) is not None:
                traced.end_all()
                flush(_FLUSH_SECONDS)
        except Exception:
            warn("the last spans could not be sent", traceback=True)
        return shutdown(core, *args, **kwargs)

    return wrapper
