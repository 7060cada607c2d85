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
    SynchronousMultiSpanProcessor,
    Tracer,
    TracerProvider,
)
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from otel_infer._exporters.otlp.settings import GRPC, HTTP, MAX_REQUEST_BYTES, OtlpSettings, Timeout
from otel_infer._util import otel_compat
from otel_infer._util.otel_compat import Guard

_FLUSH_MILLISECONDS: Final = 30_000
_SHUTDOWN_MILLISECONDS: Final = 10_000
_HOOK: Final = "_otel_infer_flush_hook"  # on a processor


Flush = Callable[[object, float], bool]  # takes the provider's exporter, and a deadline


class StockProvider(NamedTuple):
    # For each of the provider's exporters: where it sends, and how many seconds a span may wait.
    targets: dict[Any, tuple[OtlpSettings, float]]
    guards: tuple[Guard, ...]  # They fail once it may no longer be stock.


class _FlushHook:
    """Has a processor's `force_flush` and `shutdown`, and so its provider's, deliver ours too."""

    def __init__(self, processor: Any) -> None:
        self.flushes: set[weakref.WeakMethod[Flush]] = set()
        self._exporter = processor.span_exporter
        self._force_flush, self._shutdown = processor.force_flush, processor.shutdown
        processor.force_flush, processor.shutdown = self.force_flush, self.shutdown

    def force_flush(self, timeout_millis: int | None = None) -> bool:
        delivered = self._flush_ours(
            _FLUSH_MILLISECONDS if timeout_millis is None else timeout_millis
        )
        return bool(self._force_flush(timeout_millis)) and delivered

    def shutdown(self, *arguments: Any, **keywords: Any) -> None:
        self._flush_ours(_SHUTDOWN_MILLISECONDS)
        self._shutdown(*arguments, **keywords)

    def _flush_ours(self, milliseconds: float) -> bool:
        deadline = time.monotonic() + milliseconds / 1000
        flushes = filter(None, (each() for each in self.flushes.copy()))
        return all([flush(self._exporter, deadline) for flush in flushes])  # noqa: C419


def inspect_provider(provider: Any, tracer: Any, flush: Flush) -> StockProvider | None:
    """Return None on any doubt. Otherwise the provider's processors will call `flush`."""
    if not (
        type(provider) is TracerProvider
        and type(tracer) is Tracer
        and type(tracer.id_generator) is RandomIdGenerator
        and type(tracer.span_processor) is SynchronousMultiSpanProcessor
        and otel_compat.sampling_bounds(tracer.sampler)
        and (guards := otel_compat.guard_tracer(tracer))
    ):
        return None
    # The guard first, since another thread may add a processor meanwhile.
    targets, guards = {}, guards + otel_compat.guard_processors(tracer)
    processors = otel_compat.processors_in(tracer.span_processor)
    for processor in processors:
        own = type(processor) is BatchSpanProcessor and otel_compat.guard_batching(processor)
        if not own or (target := _target_of(processor.span_exporter)) is None:
            return None
        targets[processor.span_exporter] = target, otel_compat.batch_delay(processor)
        guards += own
    for processor in processors:
        hook = vars(processor)[_HOOK] = vars(processor).get(_HOOK) or _FlushHook(processor)
        hook.flushes.add(weakref.WeakMethod(flush, hook.flushes.discard))
    return StockProvider(targets, tuple(guards)) if targets else None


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
