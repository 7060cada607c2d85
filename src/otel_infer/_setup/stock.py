"""Recognises a provider's stock processors, which only batch and export, and reads where they send.

We encode our spans for those ourselves. If no other Python code could look at a span, the provider
is stock too, and they need never be objects.
"""

import functools
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Final, NamedTuple
from urllib.parse import urlsplit

from opentelemetry.sdk.trace import SynchronousMultiSpanProcessor, Tracer, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from otel_infer._exporters.otlp.settings import GRPC, HTTP, MAX_REQUEST_BYTES, OtlpSettings, Timeout
from otel_infer._util import otel_compat
from otel_infer._util.otel_compat import Guard

_FLUSH_MILLISECONDS: Final = 30_000
_SHUTDOWN_MILLISECONDS: Final = 10_000
_HOOK_ATTRIBUTE: Final = "_otel_infer_flush_hook"  # on a processor

FlushCallback = Callable[[object, float], bool]  # takes the provider's exporter, and a deadline


class StockProcessors(NamedTuple):
    # For each one's exporter: where it sends, and how many seconds a span may wait.
    targets: dict[Any, tuple[OtlpSettings, float]]
    exporters: dict[int, Any]  # by the processor's id
    is_provider_stock: bool
    guards: tuple[Guard, ...]  # They fail once any of that may no longer be so.


class _FlushHook:
    """Has a processor's `force_flush` and `shutdown`, and so its provider's, deliver ours too."""

    def __init__(self, processor: Any) -> None:
        self.flushes: set[weakref.WeakMethod[FlushCallback]] = set()
        self._exporter = processor.span_exporter
        self._force_flush, self._shutdown = processor.force_flush, processor.shutdown
        processor.force_flush, processor.shutdown = self.force_flush, self.shutdown
        setattr(processor, _HOOK_ATTRIBUTE, self)

    def force_flush(self, timeout_millis: int | None = None) -> bool:
        milliseconds = _FLUSH_MILLISECONDS if timeout_millis is None else timeout_millis
        delivered = self._flush_ours(milliseconds)
        return bool(self._force_flush(timeout_millis)) and delivered

    def shutdown(self, *arguments: Any, **keywords: Any) -> None:
        self._flush_ours(_SHUTDOWN_MILLISECONDS)
        self._shutdown(*arguments, **keywords)

    def _flush_ours(self, milliseconds: float) -> bool:
        deadline = time.monotonic() + milliseconds / 1000
        flushes = filter(None, (reference() for reference in self.flushes.copy()))
        delivered = [flush(self._exporter, deadline) for flush in flushes]
        return all(delivered)


def find_stock_processors(
    provider: Any, tracer: Any, flush: FlushCallback
) -> StockProcessors | None:
    """Describe a provider's stock processors and have them call `flush`. None on any doubt."""
    if not (
        type(provider) is TracerProvider
        and type(tracer) is Tracer
        and type(tracer.span_processor) is SynchronousMultiSpanProcessor
        and (guards := otel_compat.guard_tracer(tracer))
    ):
        return None
    # The guard first, since another thread may add a processor meanwhile.
    targets, exporters, guards = {}, {}, guards + otel_compat.guard_processors(tracer)
    processors = otel_compat.processors_in(tracer.span_processor)
    for processor in processors:
        is_batching = type(processor) is BatchSpanProcessor
        processor_guards = otel_compat.guard_batching(processor) if is_batching else []
        if processor_guards and (target := _settings_of(processor.span_exporter)):
            exporters[id(processor)] = processor.span_exporter
            targets[processor.span_exporter] = target, otel_compat.batch_delay(processor)
            guards += processor_guards
            hook = vars(processor).get(_HOOK_ATTRIBUTE) or _FlushHook(processor)
            hook.flushes.add(weakref.WeakMethod(flush, hook.flushes.discard))
    ids = tracer.id_generator
    id_guards = otel_compat.guard_methods(ids, "generate_trace_id", "generate_span_id")
    is_stock = bool(
        len(exporters) == len(processors)
        and otel_compat.sampling_bounds(tracer.sampler)
        and type(ids) is RandomIdGenerator
        and id_guards
    )
    guards += id_guards if is_stock else []
    return StockProcessors(targets, exporters, is_stock, tuple(guards)) if targets else None


def _settings_of(exporter: Any) -> OtlpSettings | None:
    """Return where one of the SDK's OTLP exporters sends, or None for any other exporter."""
    for protocol, read in (("http", _http_settings), ("grpc", _grpc_settings)):
        module = sys.modules.get(f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter")
        if type(exporter) is getattr(module, "OTLPSpanExporter", None):
            with suppress(ValueError):  # Its endpoint is no URL.
                return read(exporter)
    return None


def _http_settings(exporter: Any) -> OtlpSettings | None:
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
    timeout, tls = Timeout(target.seconds), (trusted, certificate, key)
    max_bytes = min(target.max_bytes or MAX_REQUEST_BYTES, MAX_REQUEST_BYTES)
    settings = OtlpSettings(url, HTTP, False, headers, timeout, target.compression, *tls)
    return replace(settings, max_request_bytes=max_bytes)


def _grpc_settings(exporter: Any) -> OtlpSettings | None:
    target = otel_compat.grpc_target(exporter)
    if target is None or len(headers := dict(target.headers)) < len(target.headers):
        return None  # A header that is repeated would be lost.
    url = urlsplit(f"{'https' if target.credentials else 'http'}://{target.address}")
    timeout, open_channel = Timeout(target.seconds), functools.partial(_open_channel, target)
    return OtlpSettings(url, GRPC, False, headers, timeout, "none", open_channel=open_channel)


def _open_channel(target: otel_compat.GrpcTarget, our_options: Any) -> Any:
    import grpc

    options = list((dict(our_options) | dict(target.options)).items())
    if target.credentials is None:
        return grpc.insecure_channel(target.address, options, target.compression)
    return grpc.secure_channel(target.address, target.credentials, options, target.compression)
