"""What HTTP and gRPC have in common: one request, and what came of it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Final, Protocol, TypeVar

import msgspec
from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otel_infer._exporters.otlp.settings import OtlpSettings
from otel_infer._version import __version__

M = TypeVar("M", bound=Message)

USER_AGENT: Final = f"otel-infer/{__version__}"
_TOO_LARGE: Final = re.compile(
    "HTTP 413|(HTTP 400|gRPC RESOURCE_EXHAUSTED).*(too large|larger than)"
)
_FEW_WORDS: Final = re.compile(rb"[A-Za-z][\w .!]{0,63}\s*|\s+")


@dataclass(frozen=True, slots=True)
class Accepted:
    rejected_spans: int = 0
    message: str = ""


@dataclass(frozen=True, slots=True)
class Refused:
    reason: str
    retryable: bool = False
    retry_after_seconds: float | None = None
    timed_out: bool = False

    @property
    def is_too_large(self) -> bool:
        """The Collector answers 400 over HTTP, and gRPC has no code of its own for this."""
        return bool(_TOO_LARGE.match(self.reason))


class Transport(Protocol):
    def __init__(self, settings: OtlpSettings) -> None: ...
    def send(self, body: bytes | memoryview, timeout: float) -> Accepted | Refused: ...
    def close(self) -> None: ...


def decoded(body: bytes, kind: type[M]) -> M | None:
    """Receivers answer in protobuf or JSON, whatever they were sent and whatever they call it."""
    message = kind()
    try:
        fields = msgspec.json.decode(body)
    except (ValueError, msgspec.DecodeError, RecursionError):
        try:
            return kind.FromString(body)
        except DecodeError:
            return None
    with suppress(ParseError, TypeError):  # JSON of another shape says nothing to us.
        ParseDict(fields, message, ignore_unknown_fields=True)
    return message


def read_response(body: bytes) -> Accepted | Refused:
    """For the body of a success. A web page is none, but a word such as "OK" is."""
    if (response := decoded(body, ExportTraceServiceResponse)) is None:
        return Accepted() if _FEW_WORDS.fullmatch(body) else Refused("the answer is not OTLP")
    partial = response.partial_success
    return Accepted(max(0, partial.rejected_spans), partial.error_message)
