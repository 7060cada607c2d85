"""Describes an exception in a span's terms, keeping no reference to it or its frames."""

import traceback
from collections.abc import Iterator

from opentelemetry.trace import Status, StatusCode

from otel_infer._model import attributes as names
from otel_infer._model.records import Annotations
from otel_infer._util.interrupts import reraise_signal_exception
from otel_infer._util.text import ATTRIBUTE_BYTES, encodable, truncate_attribute, truncate_middle

_PART_BYTES = 512
_MAX_CAUSES = 8


def as_failure(error: BaseException | None) -> BaseException | None:
    """Return the error, unless it only says that a generator's consumer stopped reading."""
    return None if isinstance(error, GeneratorExit) else error


def error_type(error: BaseException) -> str:
    """Return the value of `error.type`: the class, with its module unless it is built in."""
    cls = type(error)
    module = "" if cls.__module__ == "builtins" else f"{cls.__module__}."
    return encodable(module + cls.__qualname__)


def error_message(error: BaseException) -> str:
    try:
        return truncate_attribute(str(error))
    except Exception:
        reraise_signal_exception()
        return "<the exception's __str__ raised>"


def error_status(error: BaseException, with_message: bool) -> Status:
    name = type(error).__name__
    message = error_message(error) if with_message else ""
    # The SDK's form. `error.type` has the type too, so it is never said alone, nor twice.
    description = message if not message or message.startswith(name) else f"{name}: {message}"
    return Status(StatusCode.ERROR, description or None)


def mark_failed(annotations: Annotations, error: BaseException, with_message: bool) -> None:
    annotations.status = error_status(error, with_message)
    annotations.attributes[names.ERROR_TYPE] = error_type(error)


def exception_attributes(error: BaseException, with_message: bool) -> dict[str, str]:
    """Return the attributes of a span's `exception` event."""
    attributes = {"exception.type": error_type(error)}
    if with_message:
        attributes["exception.message"] = error_message(error)
    parts = traceback.format_exception(error) if with_message else _format_frames(error)
    # Each message is one part, and a long one must not crowd out the frames.
    stack = "".join(truncate_middle(part, _PART_BYTES) for part in parts)
    return attributes | {"exception.stacktrace": truncate_middle(stack, ATTRIBUTE_BYTES)}


def _format_frames(error: BaseException) -> Iterator[str]:
    """Format a traceback and its causes without messages or source, which can quote an input."""
    chain = [error]
    while (cause := _cause_of(chain[-1])) is not None and len(chain) < _MAX_CAUSES:
        chain.append(cause)
    for number, link in enumerate(reversed(chain)):
        yield "\nThe above exception led to this one:\n\n" if number else ""
        yield "Traceback (most recent call last):\n"
        for frame, line in traceback.walk_tb(link.__traceback__):
            yield f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
        yield f"{error_type(link)}\n"


def _cause_of(error: BaseException) -> BaseException | None:
    return error.__cause__ if error.__suppress_context__ else error.__context__
