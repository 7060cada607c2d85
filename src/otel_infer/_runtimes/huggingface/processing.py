"""Times the call of a pipeline or of a sentence model, and the work before and after its model."""

import time
from collections.abc import Generator, Iterator
from contextvars import ContextVar
from types import GeneratorType
from typing import Any, Final

from otel_infer._adapters import Stage
from otel_infer._runtimes.huggingface import streamers
from otel_infer._runtimes.huggingface.methods import Around, Call, Traced

_within_a_call: Final[ContextVar[bool]] = ContextVar("otel_infer.huggingface", default=False)


def whole_call(verb: str, ends_by_postprocessing: bool) -> Around:
    """With `ends_by_postprocessing`, that is what the time after the last run is taken for."""

    def around(traced: Traced, method: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stage = Stage(f"{verb} {traced.name}", traced.host.route, streamers.context_of(kwargs))
        before = _within_a_call.get()
        try:
            _within_a_call.set(True)
            with stage:
                output = method(*args, **kwargs)
                if ends_by_postprocessing and stage.last_run_end_ns:
                    _record(traced, "postprocess", stage.last_run_end_ns)
                return output
        finally:
            _within_a_call.set(before)

    return around


def step(verb: str, only_within_a_call: bool = False) -> Around:
    def around(traced: Traced, method: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if only_within_a_call and not _within_a_call.get():
            return method(*args, **kwargs)
        start_ns = time.monotonic_ns()
        try:
            output = method(*args, **kwargs)
        except BaseException as error:
            _record(traced, verb, start_ns, error)
            raise
        if type(output) is GeneratorType:  # A pipeline that cuts its input into chunks
            return _timing_each(traced, verb, output)
        _record(traced, verb, start_ns)
        return output

    return around


def _timing_each(traced: Traced, verb: str, chunks: Generator[Any, None, None]) -> Iterator[Any]:
    while True:
        start_ns = time.monotonic_ns()
        try:
            chunk = next(chunks)
        except StopIteration:
            return
        except BaseException as error:
            _record(traced, verb, start_ns, error)
            raise
        _record(traced, verb, start_ns)
        yield chunk


def _record(traced: Traced, verb: str, start_ns: int, error: BaseException | None = None) -> None:
    end_ns = time.monotonic_ns()
    Stage(f"{verb} {traced.name}", traced.host.route).record(start_ns, end_ns, error)
