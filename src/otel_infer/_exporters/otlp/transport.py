"""What HTTP and gRPC have in common: sending one request, and reading the answer."""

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

PROTOBUF: Final = "application/x-protobuf"
JSON: Final = "application/json"
USER_AGENT: Final = f"otel-infer/{__version__}"
_TOO_LARGE: Final = re.compile(
    "HTTP 413|(HTTP 400|gRPC RESOURCE_EXHAUSTED).*(too large|larger than)"
)
# A success under any Content-Type: a short text that is no web page and rejects no span, such as
# "OK", or what is left of an empty `partial_success` once it is stripped.
_ACKNOWLEDGEMENT: Final = re.compile(rb"(?!<|.*rejected\w*\W+[1-9])[\s -~]{0,256}|\0", re.S)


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
        """Read it from the words: the Collector answers 400, and gRPC has no code for this."""
        return bool(_TOO_LARGE.match(self.reason))


class Transport(Protocol):
    def __init__(self, settings: OtlpSettings) -> None: ...
    def send(self, body: bytes | memoryview, timeout: float) -> Accepted | Refused: ...
    def close(self) -> None: ...


def decode(body: bytes, content_type: str, message_class: type[M]) -> M | None:
    """Decode an answer as its own Content-Type says, which need not be that of the request."""
    media_type = content_type.partition(";")[0].strip().lower()
    with suppress(DecodeError, ValueError, msgspec.DecodeError, RecursionError):
        if media_type in (PROTOBUF, "application/protobuf"):
            return message_class.FromString(body)
        if media_type == JSON or media_type.endswith("+json"):
            fields, message = msgspec.json.decode(body), message_class()
            with suppress(ParseError, TypeError):  # JSON of another shape says nothing to us.
                ParseDict(fields, message, ignore_unknown_fields=True)
            return message
    return None


def read_response(body: bytes, content_type: str) -> Accepted | Refused:
    """Read the body of a success. A web page is no success, but a word such as "OK" is."""
    response = decode(body, content_type, ExportTraceServiceResponse)
    if response is None:
        is_acknowledged = _ACKNOWLEDGEMENT.fullmatch(body.strip())
        return Accepted() if is_acknowledged else Refused("the answer is not OTLP")
    partial = response.partial_success
    return Accepted(max(0, partial.rejected_spans), partial.error_message)
