"""Chooses the route, which depends on who owns the tracer provider."""

from dataclasses import replace

from opentelemetry import trace

from otel_infer._delivery.detail import BUDGETED, DetailPolicy
from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._setup.destinations import Destinations
from otel_infer._setup.settings import Settings
from otel_infer._version import __version__


def global_provider() -> trace.TracerProvider | None:
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else provider


def route_through(
    provider: trace.TracerProvider | None,
    settings: Settings,
    destinations: Destinations,
    before: Route,
) -> Route:
    """It keeps the caps, counts and metrics of the route `before`."""
    from otel_infer._setup.providers import PrivateProvider, limits_of

    spans, detail = destinations.channels.get("otlp"), settings.default_detail
    if isinstance(provider, trace.NoOpTracerProvider):
        spans = None
    elif provider is not None and not (settings.otlp and settings.otlp.named_for_us):
        from otel_infer._exporters.replay.exporter import ReplayExporter

        spans, detail = destinations.add("provider", ReplayExporter(provider)), BUDGETED
    private = PrivateProvider(before.default_resource) if provider is None else None
    return replace(
        before,
        error_messages=settings.error_messages,
        draws_events=settings.chrome_trace is not None,
        provider=private or provider,
        tracer=None if provider is None else provider.get_tracer(names.SCOPE_NAME, __version__),
        new_span_context=None if private is None else private.new_span_context,
        limits=limits_of(provider),
        policy=DetailPolicy(settings.detail or detail),
        spans=spans,
        local=destinations.local,
        every=destinations.every,
    )
