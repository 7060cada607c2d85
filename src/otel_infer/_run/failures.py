"""Describes an exception in a span's terms, keeping no reference to it or its frames."""

from opentelemetry.trace import Status, StatusCode

from otel_infer._util.text import encodable, within_attribute_limit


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
        return "<the exception's __str__ raised>"


def error_status(error: BaseException, with_message: bool) -> Status:
    name = type(error).__name__
    message = error_message(error) if with_message else ""
    return Status(StatusCode.ERROR, f"{name}: {message}" if message else name)


def exception_attributes(error: BaseException, with_message: bool) -> dict[str, str]:
    """The attributes of a span's `exception` event. Source lines can quote an input too."""
    attributes = {"exception.type": error_type(error)}
    if with_message:
        import traceback

        attributes["exception.message"] = error_message(error)
        # Its end has the frames nearest the fault, and the message could crowd them out.
        frames = "".join(traceback.format_tb(error.__traceback__))
        attributes["exception.stacktrace"] = within_attribute_limit(frames, keep_end=True)
    return attributes
