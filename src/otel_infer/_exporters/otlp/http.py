"""OTLP over HTTP, with protobuf bodies."""

import time
import zlib
from email.utils import parsedate_to_datetime
from typing import Final

import requests
import urllib3
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status

from otel_infer._exporters.otlp.settings import OtlpSettings
from otel_infer._exporters.otlp.transport import USER_AGENT, Accepted, Refused, read_response
from otel_infer._util.text import one_line

_LONGEST_ANSWER_BYTES: Final = 64 * 1024
_RETRYABLE: Final = (429, 502, 503, 504)


def _retry_after(header: str | None) -> float | None:
    if header is None:
        return None
    try:
        if header.strip().isdecimal():
            return float(header)
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


def _root_cause(error: BaseException) -> str:
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    return one_line(error)


def _explanation(body: bytes) -> str:
    try:
        message = Status.FromString(body).message
    except DecodeError:
        return ""
    return f": {message}" if message else ""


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
        session.headers["Content-Type"] = "application/x-protobuf"
        if settings.gzip:
            session.headers["Content-Encoding"] = "gzip"
        # Proxies and the CA bundle are looked up once. Then ~/.netrc cannot replace our headers.
        trusted = str(settings.certificate) if settings.certificate else None
        found = session.merge_environment_settings(self._url, {}, None, trusted, None)
        session.proxies, session.verify = dict(found["proxies"]), found["verify"]
        session.trust_env = False
        if certificate := settings.client_certificate:
            session.cert = (str(certificate), str(settings.client_key or certificate))

    def send(self, body: bytes) -> Accepted | Refused:
        if self._settings.gzip:
            body = zlib.compress(body, level=1, wbits=31)
        timeout = self._settings.timeout_seconds
        try:
            # Following a redirect can turn the POST into a GET, whose 200 would pass for success.
            with self._session.post(
                self._url, body, timeout=timeout, allow_redirects=False, stream=True
            ) as response:
                answer = _read_body(response, time.monotonic() + timeout)
        except (OSError, urllib3.exceptions.HTTPError) as error:
            return Refused(_root_cause(error), retryable=True)
        if 200 <= response.status_code < 300:
            return read_response(answer)
        return Refused(
            f"HTTP {response.status_code}{_explanation(answer)}",
            response.status_code in _RETRYABLE,
            _retry_after(response.headers.get("Retry-After")),
        )

    def close(self) -> None:
        self._session.close()
