"""What stands in for a tracer provider where the application has none."""

import socket

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import SpanContext, TraceFlags

from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._model.ids import RANDOM_TRACE_ID
from otel_infer._model.limits import Limits
from otel_infer._setup.sdk_variables import LIMITS, READ_AT_IMPORT, SAMPLER, without_unusable

with without_unusable(READ_AT_IMPORT):
    from opentelemetry.sdk.trace import SpanLimits, TracerProvider, sampling
    from opentelemetry.sdk.trace.id_generator import IdGenerator

_SAMPLED = TraceFlags.SAMPLED
_FLAGS = tuple(map(TraceFlags, range(4)))


class OwnIds(IdGenerator):
    def generate_span_id(self) -> int:
        return ids.new_span_id()

    def generate_trace_id(self) -> int:
        return ids.new_trace_id()

    def is_trace_id_random(self) -> bool:
        return True


def default_resource(service_name: str | None) -> Resource:
    # Without a host name, Jaeger "corrects" children for clock skew.
    host = Resource({names.HOST_NAME: socket.gethostname()})
    return host.merge(Resource.create({names.SERVICE_NAME: service_name} if service_name else {}))


def standard_limits() -> SpanLimits:
    with without_unusable(LIMITS):
        return SpanLimits()


def limits_of(provider: object) -> Limits:
    """The provider's, where it shows them, or else those that the standard variables set."""
    limits = getattr(provider, "_span_limits", None) or standard_limits()
    return Limits(
        limits.max_span_attributes,
        limits.max_events,
        limits.max_links,
        limits.max_event_attributes,
        limits.max_link_attributes,
        limits.max_span_attribute_length,
        limits.max_attribute_length,
    )


class PrivateProvider:
    """Gives runs their ids and asks the sampler. Their spans are our own, and travel in records."""

    def __init__(self, resource: Resource) -> None:
        # The SDK's provider reads the sampler's variables, and renews the resource after a fork.
        with without_unusable({**SAMPLER, **LIMITS}):
            self._sdk = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._sampler = self._sdk.sampler
        self._follows_parent = self._sampler is sampling.DEFAULT_ON

    @property
    def resource(self) -> Resource:
        return self._sdk.resource

    def new_span_context(
        self, name: str, context: Context, parent: SpanContext | None
    ) -> SpanContext:
        if parent is None:
            trace_id, flags, state = ids.new_trace_id(), RANDOM_TRACE_ID | _SAMPLED, None
        else:
            trace_id, flags, state = parent.trace_id, parent.trace_flags, parent.trace_state
            flags &= RANDOM_TRACE_ID | _SAMPLED
        if not self._follows_parent:  # The default sampler would say what the flags already do.
            result = self._sampler.should_sample(context, trace_id, name)
            sampled = result.decision is sampling.Decision.RECORD_AND_SAMPLE
            flags, state = flags & RANDOM_TRACE_ID | _SAMPLED * sampled, result.trace_state
        return SpanContext(trace_id, ids.new_span_id(), False, _FLAGS[flags], state)
