"""Chooses the route of runs and jobs, which depends on who owns the tracer provider."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Final, TypeVar

from opentelemetry import trace

from otel_infer._delivery.channel import Channel
from otel_infer._delivery.detail import BUDGETED, SPANS_PER_RUN, DetailPolicy, with_defaults
from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._model.job_cache import JobCache
from otel_infer._model.jobs import with_short_name
from otel_infer._setup.destinations import Destinations
from otel_infer._setup.settings import Settings
from otel_infer._util import environment as env
from otel_infer._util import otel_compat
from otel_infer._util.interrupts import reraise_signal_exception
from otel_infer._util.log import logger, warn
from otel_infer._version import __version__

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

# Replayed spans are encoded in Python, which holds up requests, so the default makes few of them.
_REPLAYED_SPANS_PER_RUN: Final = 16
_THROTTLED_JOBS: Final = 5400  # that even a throttled buffer takes: BURST_CHUNKS in buffer.c

Provider = TypeVar("Provider")


def _load_global(find: Callable[[], Provider], variable: str) -> Provider | None:
    """Return a global provider. The API raises if `variable` names one that is not installed."""
    try:
        return find()
    except Exception:
        reraise_signal_exception()
        warn("%s is ignored: %r cannot be loaded", variable, env.read(variable), topic=variable)
        return None


def global_provider() -> trace.TracerProvider | None:
    provider = _load_global(trace.get_tracer_provider, "OTEL_PYTHON_TRACER_PROVIDER")
    return None if isinstance(provider, trace.ProxyTracerProvider) else provider


def global_meters() -> "MeterProvider | None":
    from opentelemetry import metrics

    return _load_global(metrics.get_meter_provider, "OTEL_PYTHON_METER_PROVIDER")


def _replay_channels(provider: Any, destinations: Destinations) -> Sequence[Channel]:
    from otel_infer._exporters.replay import ReplayExporter

    try:
        return [destinations.provider_channel(None, lambda: ReplayExporter(provider))]
    except TypeError as error:
        reraise_signal_exception()
        # With ids of its making, the application's spans within a job would lose their parent.
        logger.warning(
            "%s.%s gets a span for each run but none for jobs, as %s. To send jobs directly, set"
            " otlp_endpoint or OTEL_INFER_OTLP_ENDPOINT",
            type(provider).__module__,
            type(provider).__qualname__,
            error,
        )
        return ()


def route_through(
    provider: Any, settings: Settings, destinations: Destinations, before: Route
) -> Route:
    """Choose a route for the application's provider, or None, keeping the rest of `before`."""
    from otel_infer._exporters.replay import sdk_tracer_in
    from otel_infer._setup.diversion import Diversion
    from otel_infer._setup.providers import OwnSampler, limits_of, private_provider
    from otel_infer._setup.stock import find_stock_processors

    tracer = None if provider is None else provider.get_tracer(names.SCOPE_NAME, __version__)
    # A provider that wraps the SDK's may show its limits and resource only in its tracers.
    sdk_tracer, is_no_op = sdk_tracer_in(tracer), isinstance(tracer, trace.NoOpTracer)
    limits = limits_of(sdk_tracer or provider)
    destinations.set_limits(limits)

    # A run's span is our own if we have a sampler for it, and otherwise the tracer's.
    sampler, divert, guards = None, None, tuple(otel_compat.guard_processors(sdk_tracer))
    run_channels: Sequence[Channel] = ()
    direct: Sequence[Channel] = [destinations.otlp] if destinations.otlp else ()
    if provider is None:
        provider = private_provider(before.default_resource)
        sampler, run_channels = OwnSampler(provider.sampler), direct
    elif sdk_tracer is not None:
        # Once we have shut down, the provider must get the runs' spans again.
        flush = destinations.flush_for_provider
        stock = None if destinations.closed else find_stock_processors(provider, tracer, flush)
        if stock is not None:
            channels, guards = destinations.stock_channels(stock.targets, limits), stock.guards
            if stock.is_provider_stock:
                sampler, run_channels = OwnSampler(sdk_tracer.sampler), list(channels.values())
            else:
                replaced = {key: channels[exporter] for key, exporter in stock.exporters.items()}
                divert = Diversion(
                    provider, sdk_tracer.span_processor, replaced, destinations.worker
                )

    # Jobs go to an endpoint of ours, else where a stock provider sends, else through its tracer.
    detail, is_default_replay = settings.default_detail, False
    is_default = with_defaults(settings.detail, BUDGETED) is not settings.detail
    if tracer is None or (settings.otlp and settings.otlp.is_own_endpoint):
        job_channels = () if is_no_op else direct
    else:
        job_channels = () if is_no_op else run_channels or _replay_channels(provider, destinations)
        detail = BUDGETED if job_channels else detail
        is_default_replay = bool(job_channels) and not run_channels and is_default
    spans_per_run = _REPLAYED_SPANS_PER_RUN if is_default_replay else SPANS_PER_RUN
    return replace(
        before,
        error_messages=settings.error_messages,
        draws_events=settings.chrome_trace is not None,
        rename_jobs=JobCache(with_short_name).of if settings.short_names else None,
        provider=provider if hasattr(provider, "resource") else sdk_tracer,
        tracer=tracer if sampler is None else None,
        sampler=sampler,
        divert=divert,
        guards=guards,
        jobs_can_be_parents=bool(sampler or sdk_tracer) or is_no_op,
        limits=limits,
        policy=DetailPolicy(with_defaults(settings.detail, detail), spans_per_run),
        max_kept_jobs=_REPLAYED_SPANS_PER_RUN if is_default_replay else sys.maxsize,
        sends_few_jobs=is_default and settings.max_spans_per_run <= _THROTTLED_JOBS,
        run_channels=run_channels,
        job_channels=job_channels,
    )
