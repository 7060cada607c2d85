"""Reads endpoints, and decides which of them the credentials in a variable are for."""

import re
from typing import Final
from urllib.parse import SplitResult, urlsplit

from otel_infer._util import environment as env

OURS: Final = "OTEL_INFER_OTLP_"
FOR_TRACES: Final = "OTEL_EXPORTER_OTLP_TRACES_"
GENERAL: Final = "OTEL_EXPORTER_OTLP_"
_SIGNALS: Final = (FOR_TRACES, f"{GENERAL}METRICS_", f"{GENERAL}LOGS_")
_HOST_LABEL: Final = re.compile(r"\w[\w-]{0,62}|[0-9a-f]*:[0-9a-f:]*(%\w+)?")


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
