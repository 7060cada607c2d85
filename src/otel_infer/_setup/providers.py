"""What spans of our own need of a provider: its limits, its resource and its sampler."""

import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Final

from opentelemetry.context import Context
from opentelemetry.sdk import environment_variables as standard
from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import SpanContext, TraceFlags

from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._model.ids import RANDOM_TRACE_ID
from otel_infer._model.limits import Limits
from otel_infer._util import environment as env
from otel_infer._util import otel_compat

Checks = Mapping[str, Callable[[str], object]]


def _limit(text: str) -> None:
    if not text.removeprefix("+").isdecimal():
        raise ValueError(f"expected a whole number, not {text!r}")


def _sampler_argument(text: str) -> None:
    takes_ratio = env.read(standard.OTEL_TRACES_SAMPLER).lower().endswith("traceidratio")
    if takes_ratio and not 0 <= env.number(text) <= 1:
        raise ValueError(f"expected a number from 0 to 1, not {text!r}")


_SAMPLERS: Final = ("always_on", "always_off", "traceidratio")
SAMPLER: Final[Checks] = {
    standard.OTEL_TRACES_SAMPLER: env.one_of(*_SAMPLERS, *(f"parentbased_{s}" for s in _SAMPLERS)),
    standard.OTEL_TRACES_SAMPLER_ARG: _sampler_argument,
}
READ_AT_IMPORT: Final[Checks] = {standard.OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT: _limit}
LIMITS: Final[Checks] = {
    standard.OTEL_ATTRIBUTE_COUNT_LIMIT: _limit,
    standard.OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT: _limit,
    standard.OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT: _limit,
    standard.OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT: _limit,
    standard.OTEL_SPAN_EVENT_COUNT_LIMIT: _limit,
    standard.OTEL_SPAN_LINK_COUNT_LIMIT: _limit,
    standard.OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT: _limit,
    standard.OTEL_LINK_ATTRIBUTE_COUNT_LIMIT: _limit,
}


def unusable(checks: Checks) -> dict[str, str]:
    """The variables that fail their check, with the reasons. Each gets a warning."""
    sources = env.Sources()
    for variable, check in checks.items():
        sources.pick(variable, None, variable, parse=check, default=None)
    return sources.ignored


@contextmanager
def without_unusable(checks: Checks) -> Iterator[None]:
    """Unset for a moment, because the SDK cannot be told to pass over a variable."""
    hidden = {variable: os.environ.pop(variable, "") for variable in unusable(checks)}
    try:
        yield
    finally:
        os.environ.update({variable: text for variable, text in hidden.items() if text})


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
    limits = otel_compat.span_limits_of(provider) or standard_limits()
    return Limits(
        limits.max_span_attributes,
        limits.max_events,
        limits.max_links,
        limits.max_event_attributes,
        limits.max_link_attributes,
        limits.max_span_attribute_length,
        limits.max_attribute_length,
    )


def private_provider(resource: Resource) -> TracerProvider:
    """For an application that has none. It reads the sampler's variables, and renews the resource
    after a fork.
    """
    with without_unusable({**SAMPLER, **LIMITS}):
        return TracerProvider(resource=resource, shutdown_on_exit=False)


class OwnSampler:
    """Gives our own spans their ids, and asks the provider's sampler about them."""

    def __init__(self, sampler: sampling.Sampler) -> None:
        self._sampler = sampler
        self._follows_parent = sampler is sampling.DEFAULT_ON
        self.bounds = otel_compat.sampling_bounds(sampler)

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
