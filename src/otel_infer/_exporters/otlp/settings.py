"""Where and how to send OTLP, from arguments and the standard variables."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from otel_infer._util import environment as env
from otel_infer._util.errors import ConfigurationError
from otel_infer._util.text import one_line, printable

T = TypeVar("T")

HTTP: Final = "http/protobuf"
GRPC: Final = "grpc"
_TRACES_PATH: Final = "/v1/traces"
_OUR_VARIABLE: Final = "OTEL_INFER_OTLP_ENDPOINT"
_EXACT_VARIABLE: Final = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
_HEADER_NAME: Final = re.compile(r"[!#$%&'*+.^_`|~0-9a-z-]+")
_HEADER_VALUE: Final = re.compile(r"[\x20-\x7e]*")
_HOST_LABEL: Final = re.compile(r"\w[\w-]{0,62}|[0-9a-f]*:[0-9a-f:]*(%\w+)?")


@dataclass(frozen=True, slots=True)
class OtlpSettings:
    url: SplitResult = field(repr=False)
    protocol: str
    # Only an endpoint named for otel-infer may bypass the application's span processors.
    named_for_us: bool
    headers: Mapping[str, str] = field(repr=False)
    timeout_seconds: float = 10.0
    gzip: bool = False
    certificate: Path | None = None
    client_certificate: Path | None = None
    client_key: Path | None = None

    def quotable(self, text: str) -> str:
        """A server's or a library's words, less any credentials of ours that they echo."""
        secrets = [*self.headers.values(), self.url.password, self.url.query]
        secrets += [value.rpartition(" ")[2] for value in self.headers.values()]
        for secret in filter(None, secrets):
            text = text.replace(secret, "***")
        return printable(text[:300])

    @property
    def address(self) -> str:
        """The endpoint without its password or query, for messages."""
        return f"{self.url.scheme}://{self.url.netloc.rpartition('@')[2]}{self.url.path}"


def _url(value: object, protocol: str, insecure: bool) -> SplitResult:
    given = env.text(value).strip()
    example = "http://localhost:" + ("4317" if protocol == GRPC else "4318")
    shown = re.sub(r"[^/]*@", "", given).partition("?")[0]
    problem = ValueError(f"{shown!r} is not a URL such as {example}")
    if protocol == GRPC and "://" not in given:
        given = f"{'http' if insecure else 'https'}://{given}"
    try:
        url = urlsplit(given)
        port = url.port
    except ValueError:
        raise problem from None
    host = url.hostname or ""
    if url.scheme not in ("http", "https") or port == 0 or re.search(r"\s", given):
        raise problem
    if len(host) > 253 or not all(map(_HOST_LABEL.fullmatch, host.rstrip(".").split("."))):
        raise problem
    return url


def _headers(value: object) -> dict[str, str]:
    """No message here quotes the input, which holds credentials."""
    if isinstance(value, str):
        items = [item.partition("=") for item in value.split(",") if item.strip()]
        if not all(equals for _, equals, _ in items):
            raise ValueError("expected name=value pairs with commas between them")
        value = {unquote(name): unquote(content) for name, _, content in items}
    if not isinstance(value, Mapping):
        raise TypeError(f"expected a mapping of names to values, not {type(value).__name__}")
    headers = {env.text(k).strip().lower(): env.text(v).strip() for k, v in value.items()}
    for position, (name, content) in enumerate(headers.items(), 1):
        if not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(content):
            raise ValueError(f"header number {position} holds a character that HTTP forbids")
    return headers


def _timeout_seconds(text: str) -> float:
    """The specification means milliseconds, but Python's SDK, sharing the variable, seconds."""
    number = env.number(text)
    if not 0 < number < 1e9:
        raise ValueError(f"expected a time above 0, not {text!r}")
    return number if number < 100 else number / 1000


def _file(text: str) -> Path:
    path = Path(text).expanduser().absolute()
    if not path.is_file() or not os.access(path, os.R_OK):
        raise ValueError(f"{path} is not a readable file")
    return path


def _check_tls_files(settings: OtlpSettings) -> None:
    """Otherwise a bad file would show only as endless retries."""
    import ssl

    if settings.client_key and not settings.client_certificate:
        raise ConfigurationError("OTLP has a client key, but no client certificate")
    context, path = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), settings.certificate
    try:
        if path:
            context.load_verify_locations(path)
        if path := settings.client_certificate:
            # The empty password refuses an encrypted key, where OpenSSL would prompt for one.
            context.load_cert_chain(path, settings.client_key, password=lambda: "")
    except OSError as error:
        raise ConfigurationError(
            f"{path} is not a PEM certificate, or lacks its unencrypted key ({one_line(error)})"
        ) from None


def read_otlp_settings(
    arguments: Mapping[str, Any], has_provider: bool, sources: env.Sources
) -> OtlpSettings | None:
    """None if there is no endpoint for us. The standard ones are for the provider, if any."""

    def pick(name: str, parse: Callable[[Any], T], default: T, *, ours: bool = False) -> T:
        word = name.upper()
        variables = [f"OTEL_INFER_OTLP_{word}"] if ours else []
        variables += [f"OTEL_EXPORTER_OTLP_TRACES_{word}", f"OTEL_EXPORTER_OTLP_{word}"]
        argument = arguments.get(f"otlp_{name}")
        return sources.pick(f"otlp_{name}", argument, *variables, parse=parse, default=default)

    given: str | None = pick("endpoint", env.text, None, ours=True)
    source = sources.chosen["otlp_endpoint"].source
    named_for_us = source in ("argument", _OUR_VARIABLE)
    exporter_off = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none"
    if given is None or ((has_provider or exporter_off) and not named_for_us):
        if arguments.get("otlp_protocol") is not None:
            pick("protocol", env.one_of(HTTP, GRPC), HTTP)
        return None

    protocol = pick("protocol", env.one_of(HTTP, GRPC), HTTP, ours=True)
    insecure = pick("insecure", env.boolean, False)
    url = pick("endpoint", lambda value: _url(value, protocol, insecure), urlsplit(""), ours=True)
    if protocol == HTTP and source != _EXACT_VARIABLE:
        base = url.path.rstrip("/").removesuffix(_TRACES_PATH)
        url = url._replace(path=base + _TRACES_PATH)
    no_headers: dict[str, str] = {}
    settings = OtlpSettings(
        url=url,
        protocol=protocol,
        named_for_us=named_for_us,
        headers=pick("headers", _headers, no_headers, ours=True),
        timeout_seconds=pick("timeout", _timeout_seconds, 10.0),
        gzip=pick("compression", env.one_of("gzip", "none"), "none") == "gzip",
        certificate=pick("certificate", _file, None),
        client_certificate=pick("client_certificate", _file, None),
        client_key=pick("client_key", _file, None),
    )
    if url.scheme == "https":
        _check_tls_files(settings)
    return settings
