"""Chooses the route, which depends on who owns the tracer provider."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from opentelemetry import trace

from otel_infer._delivery.channel import Channel
from otel_infer._delivery.detail import BUDGETED, DetailPolicy
from otel_infer._delivery.route import Route
from otel_infer._exporters.prepared import Prepared
from otel_infer._model import attributes as names
from otel_infer._model.short_names import with_short_name
from otel_infer._setup.destinations import Destinations
from otel_infer._setup.settings import Settings
from otel_infer._util import environment as env
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import logger, warn
from otel_infer._verdict.judge import Judge
from otel_infer._version import __version__

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

Provider = TypeVar("Provider")


def _loaded(find: Callable[[], Provider], variable: str) -> Provider | None:
    """The API raises if the variable names a provider that is not installed."""
    try:
        return find()
    except Exception:
        pass_on_interruption()
        warn("%s is ignored: %r cannot be loaded", variable, env.read(variable), topic=variable)
        return None


def global_provider() -> trace.TracerProvider | None:
    provider = _loaded(trace.get_tracer_provider, "OTEL_PYTHON_TRACER_PROVIDER")
    return None if isinstance(provider, trace.ProxyTracerProvider) else provider


def global_meters() -> "MeterProvider | None":
    from opentelemetry import metrics

    return _loaded(metrics.get_meter_provider, "OTEL_PYTHON_METER_PROVIDER")


def _replay_through(provider: trace.TracerProvider, destinations: Destinations) -> Channel | None:
    from otel_infer._exporters.replay.exporter import ReplayExporter

    try:
        exporter = ReplayExporter(provider)
    except TypeError as error:
        pass_on_interruption()
        # With ids of its making, the application's spans within a job would lose their parent.
        logger.warning(
            "%s.%s gets a span for each run but none for jobs, as %s. To send jobs directly, set"
            " otlp_endpoint or OTEL_INFER_OTLP_ENDPOINT",
            type(provider).__module__,
            type(provider).__qualname__,
            error,
        )
        return None
    return destinations.add("provider", exporter)


def route_through(
    provider: trace.TracerProvider | None,
    settings: Settings,
    destinations: Destinations,
    before: Route,
) -> Route:
    """It keeps the caps, counts and metrics of the route `before`."""
    from otel_infer._exporters.replay.tracer import sdk_tracer_in
    from otel_infer._setup.providers import PrivateProvider, limits_of

    tracer = None if provider is None else provider.get_tracer(names.SCOPE_NAME, __version__)
    # A provider that wraps the SDK's may show its limits and resource only in its tracers.
    sdk = sdk_tracer_in(tracer)
    limits = limits_of(sdk or provider)
    destinations.set_limits(limits)
    spans, detail = destinations.channels.get("otlp"), settings.default_detail
    if isinstance(tracer, trace.NoOpTracer):
        spans = None
    elif provider is not None and not (settings.otlp and settings.otlp.named_for_us):
        spans = _replay_through(provider, destinations)
        detail = detail if spans is None else BUDGETED
    private = PrivateProvider(before.default_resource) if provider is None else None
    return replace(
        before,
        error_messages=settings.error_messages,
        draws_events=settings.chrome_trace is not None,
        rename_jobs=Prepared(with_short_name).of if settings.short_names else None,
        provider=private or (provider if hasattr(provider, "resource") else sdk),
        tracer=tracer,
        new_span_context=None if private is None else private.new_span_context,
        jobs_can_be_parents=bool(private or sdk) or isinstance(tracer, trace.NoOpTracer),
        limits=limits,
        judge=before.judge or Judge(),
        policy=DetailPolicy(settings.detail or detail),
        spans=spans,
        local=destinations.local,
        every=destinations.every,
    )
