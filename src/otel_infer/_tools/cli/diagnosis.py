"""Sends `doctor`'s test trace, and finds the likely cause if the receiver refuses it."""

import dataclasses
import re
from contextlib import closing
from typing import Final

from otel_infer._exporters.otlp.encoder import OtlpEncoder
from otel_infer._exporters.otlp.exporter import Connection
from otel_infer._exporters.otlp.settings import (
    GENERAL_PREFIX,
    GRPC,
    HTTP,
    HTTP_JSON,
    OWN_PREFIX,
    OtlpSettings,
    Timeout,
)
from otel_infer._exporters.otlp.transport import Accepted, Refused
from otel_infer._model.jobs import Job
from otel_infer._model.records import Record
from otel_infer._setup.settings import Settings
from otel_infer._tools.telemetry import CommandTelemetry

_PROBE_SECONDS: Final = 2.0
_DENIED: Final = r"HTTP 40[13]|UNAUTHENTICATED|PERMISSION_DENIED"
_UNTRUSTED: Final = r"CERTIFICATE_VERIFY_FAILED|[Hh]ostname [Vv]erification|not in peer certificate"
# A pattern in the reason for a refusal, and the cause that it shows.
_CAUSES: Final = (
    (
        _UNTRUSTED,
        "TLS: the server's certificate is not trusted for this host name;"
        " give its authority in OTEL_EXPORTER_OTLP_CERTIFICATE",
    ),
    (r"HTTP 407|Tunnel connection|HTTP proxy", "a proxy refused: check HTTPS_PROXY and NO_PROXY"),
    (
        r"Connection refused",
        "nothing listens there: is the collector up? HTTP's port is 4318, gRPC's 4317",
    ),
    (
        r"not known|name resolution|No address|DNS|errors resolving",
        "the host's name does not resolve",
    ),
    (
        r"HTTP (40[45]|30.)|UNIMPLEMENTED|not OTLP",
        "this is no OTLP traces receiver: check the port and the path",
    ),
    (r"HTTP (429|503)|RESOURCE_EXHAUSTED", "the receiver is overloaded; a service would retry"),
)


def send_test_trace(settings: Settings, otlp: OtlpSettings) -> tuple[bool, list[tuple[str, str]]]:
    """Return whether a service's trace would arrive, and the rows to print about it."""
    records: list[Record] = []
    telemetry = CommandTelemetry(
        Settings(settings.service_name or "otel-infer"), doctor=records.append
    )
    with telemetry, telemetry.run("doctor") as run, run.job(Job("check")):
        pass
    (request,) = OtlpEncoder().requests(records)
    answer, context = _send_once(otlp, request.body), records[0].span_context
    rows = [("sent to", f"{otlp.address} by {otlp.protocol}")]
    if isinstance(answer, Refused):
        rows.append(("outcome", f"failed: {otlp.redact(answer.reason)}{otlp.note_on_withheld}"))
        return False, [*rows, ("likely cause", _likely_cause(otlp, answer))]
    if answer.rejected_spans:
        return False, [*rows, ("outcome", f"rejected: {otlp.redact(answer.message)}")]
    rows.append(("outcome", f"accepted; look for trace {context.trace_id:032x}"))
    if not context.trace_flags.sampled:
        rows.append(("but", "OTEL_TRACES_SAMPLER would have dropped this trace in a service"))
    return context.trace_flags.sampled, rows


def _send_once(settings: OtlpSettings, body: bytes | memoryview) -> Accepted | Refused:
    with closing(Connection(settings)) as connection:
        return connection.send(body)


def _probe(settings: OtlpSettings, protocol: str, scheme: str) -> bool:
    """Return whether the same port speaks OTLP this way. No span and no credential is sent."""
    url = settings.url
    netloc = url.netloc.rpartition("@")[2]
    if url.port is None:
        return False  # Each way would imply another port.
    path = url.path if protocol == settings.protocol else "/v1/traces"
    other = dataclasses.replace(
        settings,
        url=url._replace(scheme=scheme, netloc=netloc, path=path, query=""),
        protocol=protocol,
        headers={},
        timeout=Timeout(_PROBE_SECONDS),
    )
    answer = _send_once(other, b"")
    return isinstance(answer, Accepted) or bool(re.search(f"{_DENIED}|{_UNTRUSTED}", answer.reason))


def _likely_cause(settings: OtlpSettings, refusal: Refused) -> str:
    prefix = OWN_PREFIX if settings.is_own_endpoint else GENERAL_PREFIX
    if re.search(_DENIED, refusal.reason):
        return f"authentication: check the credentials in {prefix}HEADERS"
    if "HTTP 415" in refusal.reason:
        other = HTTP if settings.protocol == HTTP_JSON else HTTP_JSON
        return f"the receiver does not take this encoding: try {other}, or no compression"
    for pattern, cause in _CAUSES:
        if re.search(pattern, refusal.reason):
            return cause
    secure = settings.url.scheme == "https"
    other_protocol = HTTP if settings.protocol == GRPC else GRPC
    if _probe(settings, other_protocol, settings.url.scheme):
        return f"wrong port for the protocol: this one speaks {other_protocol}"
    if _probe(settings, settings.protocol, "http" if secure else "https"):
        problem = "does not use it; write http://" if secure else "needs https://"
        return f"TLS: the port {problem}"
    if refusal.timed_out:
        return "no answer in time: a firewall may be dropping packets, or the receiver is stuck"
    if secure and refusal.retryable:
        return (
            "TLS: the server may want a client certificate; see"
            f" {prefix}CLIENT_CERTIFICATE and {prefix}CLIENT_KEY"
        )
    return "unknown; the receiver's log may say more"
