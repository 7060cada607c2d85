"""OTLP over HTTP, with protobuf or JSON bodies."""

import time
import zlib
from typing import Final, cast

import requests
import urllib3
from google.rpc.status_pb2 import Status

from otel_infer._exporters.otlp.as_json import as_json
from otel_infer._exporters.otlp.settings import HTTP_JSON, OtlpSettings
from otel_infer._exporters.otlp.transport import (
    USER_AGENT,
    Accepted,
    Refused,
    decoded,
    read_response,
)
from otel_infer._util.text import one_line

_LONGEST_ANSWER_BYTES: Final = 64 * 1024
_RETRYABLE: Final = (429, 502, 503, 504)
_WINDOW_BITS: Final = {"gzip": 31, "deflate": 15}  # by which zlib chooses the format


def _retry_after(header: str | None) -> float | None:
    try:
        return urllib3.Retry().parse_retry_after(header) if header else None
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return None


def _root_cause(error: BaseException) -> BaseException:
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    return error


def _explanation(body: bytes) -> str:
    status = decoded(body, Status)
    return f": {status.message}" if status is not None and status.message else ""


def _read_body(response: requests.Response, deadline: float) -> bytes:
    """An endless or trickling answer must cost neither memory nor the worker."""
    body = b""
    while part := response.raw.read1(_LONGEST_ANSWER_BYTES, decode_content=True):
        body += part
        if len(body) > _LONGEST_ANSWER_BYTES or time.monotonic() > deadline:
            break
    return body


class HttpTransport:
    def __init__(self, settings: OtlpSettings) -> None:
        self._settings = settings
        self._url = settings.url.geturl()
        self._session = session = requests.Session()
        session.headers.update({"User-Agent": USER_AGENT, **settings.headers})
        encoding = "json" if settings.protocol == HTTP_JSON else "x-protobuf"
        session.headers["Content-Type"] = f"application/{encoding}"
        if settings.compression in _WINDOW_BITS:
            session.headers["Content-Encoding"] = settings.compression
        # Proxies and the CA bundle are looked up once. Then ~/.netrc cannot replace our headers.
        trusted = str(settings.certificate) if settings.certificate else None
        found = session.merge_environment_settings(self._url, {}, None, trusted, None)
        session.proxies, session.verify = dict(found["proxies"]), found["verify"]
        session.trust_env = False
        if certificate := settings.client_certificate:
            session.cert = (str(certificate), str(settings.client_key or certificate))

    def send(self, body: bytes | memoryview, timeout: float) -> Accepted | Refused:
        if self._settings.protocol == HTTP_JSON:
            body = as_json(bytes(body))
        if bits := _WINDOW_BITS.get(self._settings.compression):
            body = zlib.compress(body, level=1, wbits=bits)
        try:
            # Following a redirect can turn the POST into a GET, whose 200 would pass for success.
            with self._session.post(
                self._url, cast(bytes, body), timeout=timeout, allow_redirects=False, stream=True
            ) as response:
                answer = _read_body(response, time.monotonic() + timeout)
        except (OSError, urllib3.exceptions.HTTPError) as error:
            cause = _root_cause(error)
            return Refused(one_line(cause), True, timed_out=isinstance(cause, TimeoutError))
        if 200 <= response.status_code < 300:
            return read_response(answer)
        return Refused(
            f"HTTP {response.status_code}{_explanation(answer)}",
            response.status_code in _RETRYABLE,
            _retry_after(response.headers.get("Retry-After")),
        )

    def close(self) -> None:
        self._session.close()
