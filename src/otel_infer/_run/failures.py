"""Describes an exception in a span's terms, keeping no reference to it or its frames."""

from opentelemetry.trace import Status, StatusCode

from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.text import ATTRIBUTE_BYTES, encodable, within_attribute_limit, within_bytes

_PART_BYTES = 512


def as_failure(error: BaseException | None) -> BaseException | None:
    """A consumer that stops reading a generator is no failure of the run inside it."""
    return None if isinstance(error, GeneratorExit) else error


def error_type(error: BaseException) -> str:
    kind = type(error)
    module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
    return encodable(module + kind.__qualname__)


def error_message(error: BaseException) -> str:
    try:
        return within_attribute_limit(str(error))
    except Exception:
        pass_on_interruption()
        return "<the exception's __str__ raised>"


def error_status(error: BaseException, with_message: bool) -> Status:
    name = type(error).__name__
    message = error_message(error) if with_message else ""
    # The SDK's form. `error.type` has the type too, so it is never said alone, nor twice.
    described = message if not message or message.startswith(name) else f"{name}: {message}"
    return Status(StatusCode.ERROR, described or None)


def exception_attributes(error: BaseException, with_message: bool) -> dict[str, str]:
    """The attributes of a span's `exception` event. Source lines can quote an input too."""
    attributes = {"exception.type": error_type(error)}
    if with_message:
        import traceback

        attributes["exception.message"] = error_message(error)
        # Each message is one part, and a long one must not crowd out the frames.
        parts = (within_bytes(part, _PART_BYTES) for part in traceback.format_exception(error))
        attributes["exception.stacktrace"] = within_bytes("".join(parts), ATTRIBUTE_BYTES)
    return attributes
