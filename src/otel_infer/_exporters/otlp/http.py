"""Sends OTLP requests over HTTP, with protobuf or JSON bodies."""

import time
import zlib
from typing import Final, cast

import requests
import urllib3
from google.rpc.status_pb2 import Status
from requests.adapters import HTTPAdapter
from requests.cookies import extract_cookies_to_jar

from otel_infer._exporters.otlp import transport
from otel_infer._exporters.otlp.as_json import as_json, metrics_as_json
from otel_infer._exporters.otlp.settings import HTTP_JSON, OtlpSettings
from otel_infer._exporters.otlp.transport import JSON, PROTOBUF, Accepted, Refused
from otel_infer._util.text import one_line

_MAX_ANSWER_BYTES: Final = 64 * 1024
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


def _read_body(response: urllib3.BaseHTTPResponse, deadline: float) -> bytes:
    """Read a bounded part of the answer, so that an endless or trickling one does no harm."""
    body = b""
    while part := response.read1(_MAX_ANSWER_BYTES, decode_content=True):
        body += part
        if len(body) > _MAX_ANSWER_BYTES or time.monotonic() > deadline:
            break
    return body


class HttpTransport:
    """Has `requests` work out the proxy, the TLS settings and the headers, and posts by urllib3.

    That costs a quarter less than sending by `requests`, which works them out each time.
    """

    def __init__(self, settings: OtlpSettings) -> None:
        self._settings = settings
        self._url = settings.url.geturl()
        self._session = session = requests.Session()
        session.headers.update({"User-Agent": transport.USER_AGENT, **settings.headers})
        session.headers["Content-Type"] = JSON if settings.protocol == HTTP_JSON else PROTOBUF
        if settings.compression in _WINDOW_BITS:
            session.headers["Content-Encoding"] = settings.compression
        # Proxies and the CA bundle are looked up once. Then ~/.netrc cannot replace our headers.
        trusted = str(settings.certificate) if settings.certificate else None
        environment = session.merge_environment_settings(self._url, {}, None, trusted, None)
        session.proxies, session.verify = dict(environment["proxies"]), environment["verify"]
        session.trust_env = False
        if certificate := settings.client_certificate:
            session.cert = (str(certificate), str(settings.client_key or certificate))
        self._blank: requests.PreparedRequest | None = None
        self._pool: urllib3.HTTPConnectionPool | None = None

    def _connect(self, blank: requests.PreparedRequest) -> urllib3.HTTPConnectionPool:
        session, adapter = self._session, cast(HTTPAdapter, self._session.get_adapter(self._url))
        verify, proxies, cert = session.verify, session.proxies, session.cert
        pool = adapter.get_connection_with_tls_context(blank, verify, proxies, cert)
        adapter.cert_verify(pool, self._url, verify, cert)  # type: ignore[no-untyped-call]
        self._target = adapter.request_url(blank, proxies)
        return cast(urllib3.HTTPConnectionPool, pool)

    def _post(self, body: bytes | memoryview, timeout: float) -> urllib3.BaseHTTPResponse:
        if self._blank is None or self._session.cookies or "Cookie" in self._blank.headers:
            self._blank = self._session.prepare_request(requests.Request("POST", self._url))
        self._pool = self._pool or self._connect(self._blank)
        self._blank.headers["Content-Length"] = str(len(body))
        response = self._pool.urlopen(
            "POST",
            self._target,
            cast(bytes, body),
            self._blank.headers,
            retries=False,
            redirect=False,  # It could turn the POST into a GET, whose 200 would pass for success.
            assert_same_host=False,
            timeout=timeout,
            preload_content=False,
        )
        if "Set-Cookie" in response.headers:
            extract_cookies_to_jar(self._session.cookies, self._blank, response)  # type: ignore[no-untyped-call]
        return response

    def send(self, body: bytes | memoryview, timeout: float) -> Accepted | Refused:
        if self._settings.protocol == HTTP_JSON:
            body = (metrics_as_json if self._settings.carries_metrics else as_json)(bytes(body))
        if bits := _WINDOW_BITS.get(self._settings.compression):
            body = zlib.compress(body, level=1, wbits=bits)
        try:
            with self._post(body, timeout) as response:
                answer = _read_body(response, time.monotonic() + timeout)
        except (OSError, urllib3.exceptions.HTTPError) as error:
            cause = _root_cause(error)
            return Refused(one_line(cause), True, timed_out=isinstance(cause, TimeoutError))
        content_type = response.headers.get("Content-Type", "")
        if 200 <= response.status < 300:
            return transport.read_response(answer, content_type)
        status = transport.decode(answer, content_type, Status)
        explanation = f": {status.message}" if status is not None and status.message else ""
        return Refused(
            f"HTTP {response.status}{explanation}",
            response.status in _RETRYABLE,
            _retry_after(response.headers.get("Retry-After")),
        )

    def close(self) -> None:
        self._session.close()
        if self._pool is not None:
            self._pool.close()
