"""Reads where and how to send OTLP: the endpoint, the credentials meant for it, and the rest."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from otel_infer._util import environment as env
from otel_infer._util.text import one_line, printable

OWN_PREFIX: Final = "OTEL_INFER_OTLP_"
_TRACES_PREFIX: Final = "OTEL_EXPORTER_OTLP_TRACES_"
GENERAL_PREFIX: Final = "OTEL_EXPORTER_OTLP_"
_SIGNAL_PREFIXES: Final = (_TRACES_PREFIX, f"{GENERAL_PREFIX}METRICS_", f"{GENERAL_PREFIX}LOGS_")
_HOST_LABEL: Final = re.compile(r"\w[\w-]{0,62}|[0-9a-f]*:[0-9a-f:]*(%\w+)?")
_HEADER_NAME: Final = re.compile(r"[!#$%&'*+.^_`|~0-9a-z-]+")
_HEADER_VALUE: Final = re.compile(r"[\x20-\x7e]*")
T = TypeVar("T")

HTTP: Final = "http/protobuf"
HTTP_JSON: Final = "http/json"
GRPC: Final = "grpc"
PROTOCOLS: Final = (HTTP, GRPC, HTTP_JSON)
MAX_REQUEST_BYTES: Final = 4 * 2**20 - 1024  # The Collector takes 4 MiB over gRPC.
MIN_REQUEST_BYTES: Final = 4096
_MAX_SETTABLE_BYTES: Final = 2**30
_MIN_SECRET_LENGTH: Final = 4
_TRACES_PATH: Final = "/v1/traces"
_STANDARD_PREFIXES: Final = (_TRACES_PREFIX, GENERAL_PREFIX)
_ALL_PREFIXES: Final = (OWN_PREFIX, *_STANDARD_PREFIXES)
# The SDK's names for its OTLP exporters, and the protocol that each implies.
_EXPORTERS: Final = {"otlp": HTTP, "otlp_proto_http": HTTP, "otlp_proto_grpc": GRPC}


def _redact_url(url: str) -> str:
    """Remove a URL's password and query. It may not parse, so either may hold any character."""
    scheme = found[0] if (found := re.match(r"\w+://", url)) else ""
    return scheme + url.partition("?")[0][max(len(scheme), url.rfind("@") + 1) :]


def _parse_url(value: object, grpc: bool, insecure: bool) -> SplitResult:
    text = env.text(value).strip()
    example = "http://localhost:" + ("4317" if grpc else "4318")
    problem = ValueError(f"{_redact_url(text)!r} is not a URL such as {example}")
    if grpc and "://" not in text:
        text = f"{'http' if insecure else 'https'}://{text}"
    try:
        url = urlsplit(text)
        port = url.port
    except ValueError:
        raise problem from None
    host = url.hostname or ""
    if url.scheme not in ("http", "https") or port == 0 or re.search(r"\s", text):
        raise problem
    if len(host) > 253 or not all(map(_HOST_LABEL.fullmatch, host.rstrip(".").split("."))):
        raise problem
    return url


def _origin(url: SplitResult) -> tuple[str, str | None, int]:
    return url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80)


def _same_origin(endpoint: str, url: SplitResult, insecure: bool) -> bool:
    try:
        return _origin(_parse_url(endpoint, True, insecure)) == _origin(url)
    except ValueError:
        return False


def _may_send_to(prefix: str, suffix: str, url: SplitResult, insecure: bool) -> bool:
    """Say whether the credentials in the variable `prefix + suffix` may go to `url`.

    They belong to the endpoints that are set beside them. If there are none, they are for us.
    """
    if prefix == OWN_PREFIX:
        endpoint = env.read(f"{OWN_PREFIX}ENDPOINT")
        return not endpoint or _same_origin(endpoint, url, insecure)
    general = env.read(f"{GENERAL_PREFIX}ENDPOINT")
    endpoints = {signal: env.read(f"{signal}ENDPOINT") or general for signal in _SIGNAL_PREFIXES}
    if not any(endpoints.values()):
        return True
    users = [prefix]
    if prefix == GENERAL_PREFIX:  # It serves each signal that has no such variable of its own.
        users = [signal for signal in _SIGNAL_PREFIXES if not env.read(signal + suffix)]
    return any(_same_origin(endpoints[signal], url, insecure) for signal in users)


def _parse_headers(value: object) -> dict[str, str]:
    """Parse headers. Unlike the SDK's `parse_env_headers`, it quotes no credentials in an error."""
    pairs: list[tuple[object, object]]
    if isinstance(value, str):
        items = [item.partition("=") for item in value.split(",") if item.strip()]
        pairs = [(unquote(name) if equals else "", unquote(text)) for name, equals, text in items]
    elif isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        raise TypeError(f"expected a mapping of names to values, not {type(value).__name__}")
    usable, faults = {}, []
    for position, (key, item) in enumerate(pairs, 1):
        name, content = env.text(key).strip().lower(), env.text(item).strip()
        if not name:
            faults.append(f"header number {position} is not of the form name=value")
        elif not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(content):
            faults.append(f"header number {position} holds a character that HTTP forbids")
        else:
            usable[name] = content
    if faults:
        raise env.PartlyUsableError("; ".join(faults), usable)
    return usable


def _readable_file(text: str) -> Path:
    if "-----BEGIN" in text:  # It may be a private key, so it must not be quoted.
        raise ValueError("expected the path of a PEM file, not its contents")
    path = env.path(text)
    if not os.access(path, os.R_OK) or not path.is_file():
        raise ValueError(f"{path} is not a readable file")
    return path


def _parse_certificate(text: str) -> Path:
    import ssl

    path = _readable_file(text)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        raise ValueError(f"{path} is not a PEM certificate ({one_line(error)})") from None
    return path


def _parse_identity(text: str, key: Path | None) -> Path:
    """Return the path of a client certificate, once it is known to load with its key."""
    import ssl

    path = _readable_file(text)
    try:
        # The empty password refuses an encrypted key, where OpenSSL would prompt for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(path, key, password=lambda: "")
    except OSError as error:
        raise ValueError(
            f"{path} is not a PEM certificate, or lacks its unencrypted key ({one_line(error)})"
        ) from None
    return path


class Timeout(NamedTuple):
    """The OTLP timeout. The specification means milliseconds, but Python's SDK reads seconds."""

    seconds: float = 10.0
    fallback_seconds: float | None = None  # for a number that makes sense in both units

    def __str__(self) -> str:
        if self.fallback_seconds is None:
            return f"{self.seconds:g} s"
        return f"{self.seconds:g} s, or {self.fallback_seconds:g} s once a request has timed out"


@dataclass(frozen=True, slots=True)
class OtlpSettings:
    url: SplitResult = field(repr=False)
    protocol: str
    # Only an endpoint named for otel-infer may bypass the application's span processors.
    is_own_endpoint: bool
    headers: Mapping[str, str] = field(repr=False)
    timeout: Timeout
    compression: str
    certificate: Path | None = None
    client_certificate: Path | None = None
    client_key: Path | None = None
    withheld: tuple[str, ...] = ()  # variables whose credentials are for another endpoint
    max_request_bytes: int = MAX_REQUEST_BYTES
    # For gRPC, in place of the URL and the files: opens a channel, given our options for it.
    open_channel: Callable[[Any], Any] | None = None
    is_for_traces_alone: bool = False  # whether its variable says so
    carries_metrics: bool = False  # in place of spans

    def redact(self, text: str) -> str:
        """Hide any credentials of ours that a server's or a library's message echoes."""
        secrets = [*self.headers.values(), self.url.password, self.url.query]
        secrets += [value.rpartition(" ")[2] for value in self.headers.values()]
        # Longest first, since hiding a secret within another would keep that from matching.
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            # A value such as "1" is hidden only where it stands alone, and not within "HTTP 401".
            edges = (r"(?<!\w)", r"(?!\w)") if len(secret) < _MIN_SECRET_LENGTH else ("", "")
            text = re.sub(re.escape(secret).join(edges), "***", text)
        return printable(text[:300])

    @property
    def address(self) -> str:
        """The endpoint without its password or query, for messages."""
        return f"{self.url.scheme}://{self.url.netloc.rpartition('@')[2]}{self.url.path}"

    @property
    def note_on_withheld(self) -> str:
        """A clause to follow the reason for a refusal, naming any credentials not sent."""
        names = ", ".join(self.withheld)
        return names and f"; not sent, being for another endpoint: {names}"


def _parse_timeout(text: str) -> Timeout:
    number = env.number(text)
    if not 0 < number < 1e9:
        raise ValueError(f"expected a time above 0, not {text!r}")
    if number < 100:
        return Timeout(number)
    return Timeout(number / 1000, number if number < 1000 else None)


def _parse_compression(text: str, protocol: str) -> str:
    word = env.one_of("gzip", "deflate", "none")(text)
    # The Collector refuses deflate over gRPC. Every receiver must take gzip.
    return "gzip" if (word, protocol) == ("deflate", GRPC) else word


def _parse_size(value: object) -> int:
    if not MIN_REQUEST_BYTES <= (size := env.positive_integer(value)) <= _MAX_SETTABLE_BYTES:
        raise ValueError(f"expected from {MIN_REQUEST_BYTES} to {_MAX_SETTABLE_BYTES}, not {size}")
    return size


def read_max_request_bytes(arguments: Mapping[str, Any], sources: env.Sources) -> int:
    name, variable = "otlp_max_request_bytes", f"{OWN_PREFIX}MAX_REQUEST_BYTES"
    value = arguments.get(name)
    return sources.pick(name, value, variable, parse=_parse_size, default=MAX_REQUEST_BYTES)


def _implied_protocol() -> str | None:
    """Return the protocol that OTEL_TRACES_EXPORTER implies, or None if it leaves OTLP out."""
    names = (env.read("OTEL_TRACES_EXPORTER") or "otlp").lower().split(",")
    return next((_EXPORTERS[name] for name in map(str.strip, names) if name in _EXPORTERS), None)


def why_no_endpoint(sources: env.Sources) -> str:
    """Explain why `read_otlp_settings` gave None to a process that has no provider."""
    for prefix in _STANDARD_PREFIXES:
        if reason := sources.ignored.get(f"{prefix}ENDPOINT"):
            return f"{prefix}ENDPOINT cannot be used: {reason}"
    if _implied_protocol() is None:
        return f"OTEL_TRACES_EXPORTER is {env.read('OTEL_TRACES_EXPORTER')}, which leaves OTLP out"
    return "no endpoint is set: give --otlp-endpoint or OTEL_EXPORTER_OTLP_ENDPOINT"


def read_otlp_settings(
    arguments: Mapping[str, Any], has_provider: bool, sources: env.Sources
) -> OtlpSettings | None:
    """Return None if there is no endpoint for us. The standard ones are the provider's, if any."""

    def pick(name: str, parse: Callable[[Any], T], default: T, *prefixes: str) -> T:
        variables = [prefix + name.upper() for prefix in prefixes]
        argument = arguments.get(f"otlp_{name}")
        return sources.pick(f"otlp_{name}", argument, *variables, parse=parse, default=default)

    endpoint: str | None = pick("endpoint", env.text, None, *_ALL_PREFIXES)
    source = sources.chosen["otlp_endpoint"].source
    is_own_endpoint, implied = source in ("argument", f"{OWN_PREFIX}ENDPOINT"), _implied_protocol()
    if endpoint is None or ((has_provider or implied is None) and not is_own_endpoint):
        if arguments.get("otlp_protocol") is not None:
            pick("protocol", env.one_of(*PROTOCOLS), HTTP)
        return None

    default_protocol = HTTP if is_own_endpoint else implied or HTTP
    protocol = pick("protocol", env.one_of(*PROTOCOLS), default_protocol, *_ALL_PREFIXES)
    insecure = pick("insecure", env.boolean, False, *_STANDARD_PREFIXES)
    try:
        url = _parse_url(endpoint, protocol == GRPC, insecure)
    except ValueError as error:
        # No other endpoint stands in for it: the spans were not meant to go there.
        sources.refuse("otlp_endpoint" if source == "argument" else source, str(error))
        return None
    if protocol != GRPC and source != f"{_TRACES_PREFIX}ENDPOINT":
        base = url.path.rstrip("/").removesuffix(_TRACES_PATH)
        url = url._replace(path=base + _TRACES_PATH)

    withheld: list[str] = []

    def pick_secret(name: str, parse: Callable[[Any], T], default: T) -> T:
        suffix = name.upper()
        allowed = [p for p in _ALL_PREFIXES if _may_send_to(p, suffix, url, insecure)]
        value = pick(name, parse, default, *allowed)
        if sources.chosen[f"otlp_{name}"].source == "default":
            others = [prefix + suffix for prefix in _ALL_PREFIXES if prefix not in allowed]
            withheld.extend(filter(env.read, others))
        return value

    no_headers: dict[str, str] = {}
    headers = pick_secret("headers", _parse_headers, no_headers)
    key = pick_secret("client_key", _readable_file, None)
    identity = pick_secret("client_certificate", partial(_parse_identity, key=key), None)
    if key and not identity:
        sources.refuse(sources.chosen["otlp_client_key"].source, "there is no client certificate")
        key, sources.chosen["otlp_client_key"] = None, env.Choice(None, "default")
    timeout = pick("timeout", _parse_timeout, Timeout(), *_STANDARD_PREFIXES)
    parse_compression = partial(_parse_compression, protocol=protocol)
    return OtlpSettings(
        url=url,
        protocol=protocol,
        is_own_endpoint=is_own_endpoint,
        headers=headers,
        timeout=timeout,
        compression=pick("compression", parse_compression, "none", *_STANDARD_PREFIXES),
        certificate=pick("certificate", _parse_certificate, None, *_ALL_PREFIXES),
        client_certificate=identity,
        client_key=key,
        withheld=tuple(withheld),
        is_for_traces_alone=source == f"{_TRACES_PREFIX}ENDPOINT",
        max_request_bytes=read_max_request_bytes(arguments, sources),
    )
