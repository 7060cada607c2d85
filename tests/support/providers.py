"""An application's provider that is as the SDK's own documentation sets one up."""

from contextlib import contextmanager

from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor


def exporter_class(receiver):
    return (over_grpc if receiver.protocol == "grpc" else over_http).OTLPSpanExporter


def exporter_to(receiver, kind=None, **arguments):
    path = "" if receiver.protocol == "grpc" else "/v1/traces"
    return (kind or exporter_class(receiver))(receiver.endpoint + path, **arguments)


@contextmanager
def stock_provider(receiver=None, *exporters, kind=TracerProvider, **arguments):
    provider = kind(shutdown_on_exit=False, **arguments)
    for exporter in [exporter_to(receiver)] if receiver else exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    try:
        yield provider
    finally:
        provider.shutdown()
