"""Recognises a provider in which no Python code could look at a span, and reads where it sends.

Such a provider's spans need never be objects: we encode them, and send them to the same place.
"""

import functools
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, NamedTuple
from urllib.parse import urlsplit

from opentelemetry.sdk.trace import (
    SpanProcessor,
    SynchronousMultiSpanProcessor,
    Tracer,
    TracerProvider,
)
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from otel_infer._exporters.otlp.settings import GRPC, HTTP, MAX_REQUEST_BYTES, OtlpSettings, Timeout
from otel_infer._util import otel_compat
from otel_infer._util.otel_compat import Guard

_SHUTDOWN_MILLISECONDS: Final = 10_000


class StockProvider(NamedTuple):
    targets: dict[Any, OtlpSettings]  # by the provider's exporter
    guards: tuple[Guard, ...]  # They fail once it may no longer be stock.


class _FlushHook(SpanProcessor):
    """Has a provider's `force_flush` and `shutdown` deliver our spans too. It sees no span."""

    # A function in C that takes any arguments, so that the application's spans cost no more.
    on_start = _on_ending = on_end = staticmethod("".format)  # type: ignore[assignment]

    def __init__(self) -> None:
        self.flushes: set[weakref.WeakMethod[Callable[[float], bool]]] = set()

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        deadline = time.monotonic() + timeout_millis / 1000
        delivered = [flush(deadline) for each in self.flushes.copy() if (flush := each())]
        return all(delivered)

    def shutdown(self) -> None:
        self.force_flush(_SHUTDOWN_MILLISECONDS)


def inspect_provider(
    provider: Any, tracer: Any, flush: Callable[[float], bool]
) -> StockProvider | None:
    """Return None on any doubt. Otherwise the provider will call `flush`, with a deadline."""
    if not (
        type(provider) is TracerProvider
        and type(tracer) is Tracer
        and type(tracer.id_generator) is RandomIdGenerator
        and type(tracer.span_processor) is SynchronousMultiSpanProcessor
        and otel_compat.sampling_bounds(tracer.sampler)
        and (guards := otel_compat.guard_tracer(tracer))
    ):
        return None
    targets, hook = {}, None
    listed = otel_compat.processors_in(tracer.span_processor)
    for processor in listed:
        if type(processor) is _FlushHook:
            hook = processor
            continue
        own = type(processor) is BatchSpanProcessor and otel_compat.guard_batching(processor)
        if not own or (target := _target_of(processor.span_exporter)) is None:
            return None
        targets[processor.span_exporter] = target
        guards += own
    if not targets:
        return None
    if hook is None:
        provider.add_span_processor(hook := _FlushHook())
    hook.flushes.add(weakref.WeakMethod(flush, hook.flushes.discard))
    guards += otel_compat.guard_processors(tracer)
    # Another thread may have added a processor meanwhile.
    now = set(map(id, otel_compat.processors_in(tracer.span_processor)))
    return StockProvider(targets, tuple(guards)) if now == {*map(id, listed), id(hook)} else None


def _target_of(exporter: Any) -> OtlpSettings | None:
    for protocol, read in (("http", _over_http), ("grpc", _over_grpc)):
        module = sys.modules.get(f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter")
        if type(exporter) is getattr(module, "OTLPSpanExporter", None):
            with suppress(ValueError):  # Its endpoint is no URL.
                return read(exporter)
    return None


def _over_http(exporter: Any) -> OtlpSettings | None:
    from requests.utils import get_netrc_auth

    target = otel_compat.http_target(exporter)
    if target is None or target.verify is False or get_netrc_auth(target.url):
        return None
    if (url := urlsplit(target.url)).scheme not in ("http", "https") or not url.hostname:
        return None
    identity = target.identity if isinstance(target.identity, tuple) else (target.identity, None)
    files = None if target.verify is True else target.verify, *identity
    trusted, certificate, key = (Path(file) if file else None for file in files)
    headers = {k: v for k, v in target.headers.items() if not k.startswith("content-")}
    sending = url, HTTP, False, headers, Timeout(target.seconds), target.compression
    most_bytes = min(target.most_bytes or MAX_REQUEST_BYTES, MAX_REQUEST_BYTES)
    return OtlpSettings(*sending, trusted, certificate, key, max_request_bytes=most_bytes)


def _over_grpc(exporter: Any) -> OtlpSettings | None:
    target = otel_compat.grpc_target(exporter)
    if target is None or len(headers := dict(target.headers)) < len(target.headers):
        return None
    url = urlsplit(f"{'https' if target.credentials else 'http'}://{target.address}")
    sending = url, GRPC, False, headers, Timeout(target.seconds), "none"
    open_channel = functools.partial(_open_channel, target)
    return OtlpSettings(*sending, None, None, None, open_channel=open_channel)


def _open_channel(target: otel_compat.GrpcTarget, ours: Any) -> Any:
    import grpc

    options = list((dict(ours) | dict(target.options)).items())
    if target.credentials is None:
        return grpc.insecure_channel(target.address, options, target.compression)
    return grpc.secure_channel(target.address, target.credentials, options, target.compression)
