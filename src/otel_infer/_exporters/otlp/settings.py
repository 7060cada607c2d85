"""Where and how to send OTLP: the endpoint, the credentials that are meant for it, and the rest."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from otel_infer._util import environment as env
from otel_infer._util.text import one_line, printable

OURS: Final = "OTEL_INFER_OTLP_"
FOR_TRACES: Final = "OTEL_EXPORTER_OTLP_TRACES_"
GENERAL: Final = "OTEL_EXPORTER_OTLP_"
_SIGNALS: Final = (FOR_TRACES, f"{GENERAL}METRICS_", f"{GENERAL}LOGS_")
_HOST_LABEL: Final = re.compile(r"\w[\w-]{0,62}|[0-9a-f]*:[0-9a-f:]*(%\w+)?")
_HEADER_NAME: Final = re.compile(r"[!#$%&'*+.^_`|~0-9a-z-]+")
_HEADER_VALUE: Final = re.compile(r"[\x20-\x7e]*")
T = TypeVar("T")

HTTP: Final = "http/protobuf"
HTTP_JSON: Final = "http/json"
GRPC: Final = "grpc"
PROTOCOLS: Final = (HTTP, GRPC, HTTP_JSON)
MAX_REQUEST_BYTES: Final = 4 * 2**20 - 1024  # The Collector takes 4 MiB over gRPC.
LEAST_REQUEST_BYTES: Final = 4096
_MOST_REQUEST_BYTES: Final = 2**30
_SHORTEST_SECRET: Final = 4
_TRACES_PATH: Final = "/v1/traces"
_STANDARD: Final = (FOR_TRACES, GENERAL)
_ALL: Final = (OURS, *_STANDARD)
# The SDK's names for its OTLP exporters, and the protocol that each implies.
_EXPORTERS: Final = {"otlp": HTTP, "otlp_proto_http": HTTP, "otlp_proto_grpc": GRPC}


def _without_secrets(url: str) -> str:
    """It may not parse, so a password may hold any character, and a query may hold an @."""
    scheme = found[0] if (found := re.match(r"\w+://", url)) else ""
    return scheme + url.partition("?")[0][max(len(scheme), url.rfind("@") + 1) :]


def parse_url(value: object, grpc: bool, insecure: bool) -> SplitResult:
    given = env.text(value).strip()
    example = "http://localhost:" + ("4317" if grpc else "4318")
    problem = ValueError(f"{_without_secrets(given)!r} is not a URL such as {example}")
    if grpc and "://" not in given:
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


def _origin(url: SplitResult) -> tuple[str, str | None, int]:
    return url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80)


def _same_origin(endpoint: str, url: SplitResult, insecure: bool) -> bool:
    try:
        return _origin(parse_url(endpoint, True, insecure)) == _origin(url)
    except ValueError:
        return False


def is_meant_for(prefix: str, word: str, url: SplitResult, insecure: bool) -> bool:
    """Whether the credentials in the variable `prefix + word` may go to `url`.

    They belong to the endpoints that are set beside them. If there are none, they are for us.
    """
    if prefix == OURS:
        own = env.read(f"{OURS}ENDPOINT")
        return not own or _same_origin(own, url, insecure)
    general = env.read(f"{GENERAL}ENDPOINT")
    endpoints = {signal: env.read(f"{signal}ENDPOINT") or general for signal in _SIGNALS}
    if not any(endpoints.values()):
        return True
    users = [prefix] if prefix == FOR_TRACES else [s for s in _SIGNALS if not env.read(s + word)]
    return any(_same_origin(endpoints[signal], url, insecure) for signal in users)


def parse_headers(value: object) -> dict[str, str]:
    """No message here quotes the credentials in the input, as `parse_env_headers` would."""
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


def readable_file(text: str) -> Path:
    if "-----BEGIN" in text:  # It may be a private key, so it must not be quoted.
        raise ValueError("expected the path of a PEM file, not its contents")
    path = env.path(text)
    if not os.access(path, os.R_OK) or not path.is_file():
        raise ValueError(f"{path} is not a readable file")
    return path


def authorities(text: str) -> Path:
    import ssl

    path = readable_file(text)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        raise ValueError(f"{path} is not a PEM certificate ({one_line(error)})") from None
    return path


def client_certificate(text: str, key: Path | None) -> Path:
    import ssl

    path = readable_file(text)
    try:
        # The empty password refuses an encrypted key, where OpenSSL would prompt for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(path, key, password=lambda: "")
    except OSError as error:
        raise ValueError(
            f"{path} is not a PEM certificate, or lacks its unencrypted key ({one_line(error)})"
        ) from None
    return path


class Timeout(NamedTuple):
    """The specification means milliseconds, but Python's SDK, sharing the variable, seconds."""

    seconds: float = 10.0
    other_reading: float | None = None  # of a number that makes sense in both units

    def __str__(self) -> str:
        if self.other_reading is None:
            return f"{self.seconds:g} s"
        return f"{self.seconds:g} s, or {self.other_reading:g} s once a request has timed out"


@dataclass(frozen=True, slots=True)
class OtlpSettings:
    url: SplitResult = field(repr=False)
    protocol: str
    # Only an endpoint named for otel-infer may bypass the application's span processors.
    named_for_us: bool
    headers: Mapping[str, str] = field(repr=False)
    timeout: Timeout
    compression: str
    certificate: Path | None
    client_certificate: Path | None
    client_key: Path | None
    withheld: tuple[str, ...] = ()  # variables whose credentials are for another endpoint
    max_request_bytes: int = MAX_REQUEST_BYTES
    # For gRPC, in place of the URL and the files: opens a channel, given our options for it.
    open_channel: Callable[[Any], Any] | None = None

    def redact(self, text: str) -> str:
        """A server's or a library's words, less any credentials of ours that they echo."""
        secrets = [*self.headers.values(), self.url.password, self.url.query]
        secrets += [value.rpartition(" ")[2] for value in self.headers.values()]
        # Longest first, since hiding a secret within another would keep that from matching.
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            # A value such as "1" is hidden only where it stands alone, and not within "HTTP 401".
            edges = (r"(?<!\w)", r"(?!\w)") if len(secret) < _SHORTEST_SECRET else ("", "")
            text = re.sub(re.escape(secret).join(edges), "***", text)
        return printable(text[:300])

    @property
    def address(self) -> str:
        """The endpoint without its password or query, for messages."""
        return f"{self.url.scheme}://{self.url.netloc.rpartition('@')[2]}{self.url.path}"

    @property
    def note_on_withheld(self) -> str:
        """To follow the reason for a refusal, which this may explain."""
        names = ", ".join(self.withheld)
        return names and f"; not sent, being for another endpoint: {names}"


def _timeout(text: str) -> Timeout:
    number = env.number(text)
    if not 0 < number < 1e9:
        raise ValueError(f"expected a time above 0, not {text!r}")
    if number < 100:
        return Timeout(number)
    return Timeout(number / 1000, number if number < 1000 else None)


def _compression(text: str, protocol: str) -> str:
    word = env.one_of("gzip", "deflate", "none")(text)
    # The Collector refuses deflate over gRPC. Every receiver must take gzip.
    return "gzip" if (word, protocol) == ("deflate", GRPC) else word


def _request_bytes(value: object) -> int:
    if not LEAST_REQUEST_BYTES <= (size := env.positive_integer(value)) <= _MOST_REQUEST_BYTES:
        raise ValueError(
            f"expected from {LEAST_REQUEST_BYTES} to {_MOST_REQUEST_BYTES}, not {size}"
        )
    return size


def read_max_request_bytes(arguments: Mapping[str, Any], sources: env.Sources) -> int:
    name, variable = "otlp_max_request_bytes", f"{OURS}MAX_REQUEST_BYTES"
    given = arguments.get(name)
    return sources.pick(name, given, variable, parse=_request_bytes, default=MAX_REQUEST_BYTES)


def _exporters_protocol() -> str | None:
    """None if OTEL_TRACES_EXPORTER leaves OTLP out."""
    names = (env.read("OTEL_TRACES_EXPORTER") or "otlp").lower().split(",")
    return next((_EXPORTERS[name] for name in map(str.strip, names) if name in _EXPORTERS), None)


def why_no_endpoint(sources: env.Sources) -> str:
    """Why `read_otlp_settings` gave None to a process that has no provider."""
    for prefix in _STANDARD:
        if reason := sources.ignored.get(f"{prefix}ENDPOINT"):
            return f"{prefix}ENDPOINT cannot be used: {reason}"
    if _exporters_protocol() is None:
        return f"OTEL_TRACES_EXPORTER is {env.read('OTEL_TRACES_EXPORTER')}, which leaves OTLP out"
    return "no endpoint is set: give --otlp-endpoint or OTEL_EXPORTER_OTLP_ENDPOINT"


def read_otlp_settings(
    arguments: Mapping[str, Any], has_provider: bool, sources: env.Sources
) -> OtlpSettings | None:
    """None if there is no endpoint for us. The standard ones are for the provider, if any."""

    def pick(name: str, parse: Callable[[Any], T], default: T, *prefixes: str) -> T:
        variables = [prefix + name.upper() for prefix in prefixes]
        argument = arguments.get(f"otlp_{name}")
        return sources.pick(f"otlp_{name}", argument, *variables, parse=parse, default=default)

    given: str | None = pick("endpoint", env.text, None, *_ALL)
    source = sources.chosen["otlp_endpoint"].source
    named_for_us, implied = source in ("argument", f"{OURS}ENDPOINT"), _exporters_protocol()
    if given is None or ((has_provider or implied is None) and not named_for_us):
        if arguments.get("otlp_protocol") is not None:
            pick("protocol", env.one_of(*PROTOCOLS), HTTP)
        return None

    usual = HTTP if named_for_us else implied or HTTP
    protocol = pick("protocol", env.one_of(*PROTOCOLS), usual, *_ALL)
    insecure = pick("insecure", env.boolean, False, *_STANDARD)
    try:
        url = parse_url(given, protocol == GRPC, insecure)
    except ValueError as error:
        # No other endpoint stands in for it: the spans were not meant to go there.
        sources.refuse("otlp_endpoint" if source == "argument" else source, str(error))
        return None
    if protocol != GRPC and source != f"{FOR_TRACES}ENDPOINT":
        base = url.path.rstrip("/").removesuffix(_TRACES_PATH)
        url = url._replace(path=base + _TRACES_PATH)

    withheld: list[str] = []

    def pick_secret(name: str, parse: Callable[[Any], T], default: T) -> T:
        word = name.upper()
        allowed = [prefix for prefix in _ALL if is_meant_for(prefix, word, url, insecure)]
        value = pick(name, parse, default, *allowed)
        if sources.chosen[f"otlp_{name}"].source == "default":
            withheld.extend(p + word for p in _ALL if p not in allowed and env.read(p + word))
        return value

    no_headers: dict[str, str] = {}
    headers = pick_secret("headers", parse_headers, no_headers)
    key = pick_secret("client_key", readable_file, None)
    identity = pick_secret("client_certificate", lambda text: client_certificate(text, key), None)
    if key and not identity:
        sources.refuse(sources.chosen["otlp_client_key"].source, "there is no client certificate")
        key, sources.chosen["otlp_client_key"] = None, env.Choice(None, "default")
    return OtlpSettings(
        url=url,
        protocol=protocol,
        named_for_us=named_for_us,
        headers=headers,
        timeout=pick("timeout", _timeout, Timeout(), *_STANDARD),
        compression=pick(
            "compression", lambda text: _compression(text, protocol), "none", *_STANDARD
        ),
        certificate=pick("certificate", authorities, None, *_ALL),
        client_certificate=identity,
        client_key=key,
        withheld=tuple(withheld),
        max_request_bytes=read_max_request_bytes(arguments, sources),
    )
