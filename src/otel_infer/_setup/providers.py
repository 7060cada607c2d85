"""Gives spans of our own what a provider would: limits, a resource and a sampler.

The SDK raises for a bad standard variable. So it is always told what to use in place of one.
"""

import socket
import sys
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


def _parse_limit(text: str) -> int:
    if not text.removeprefix("+").isdecimal():
        raise ValueError(f"expected a whole number, not {text!r}")
    return int(text)


def _check_sampler_argument(text: str) -> None:
    takes_ratio = env.read(standard.OTEL_TRACES_SAMPLER).lower().endswith("traceidratio")
    if takes_ratio and not 0 <= env.number(text) <= 1:
        raise ValueError(f"expected a number from 0 to 1, not {text!r}")


_SAMPLERS: Final = ("always_on", "always_off", "traceidratio")
SAMPLER: Final[Checks] = {
    standard.OTEL_TRACES_SAMPLER: env.one_of(*_SAMPLERS, *(f"parentbased_{s}" for s in _SAMPLERS)),
    standard.OTEL_TRACES_SAMPLER_ARG: _check_sampler_argument,
}
# Each limit's variable, with its argument of `SpanLimits`.
_LIMIT_ARGUMENTS: Final = {
    standard.OTEL_ATTRIBUTE_COUNT_LIMIT: "max_attributes",
    standard.OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT: "max_attribute_length",
    standard.OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT: "max_span_attributes",
    standard.OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT: "max_span_attribute_length",
    standard.OTEL_SPAN_EVENT_COUNT_LIMIT: "max_events",
    standard.OTEL_SPAN_LINK_COUNT_LIMIT: "max_links",
    standard.OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT: "max_event_attributes",
    standard.OTEL_LINK_ATTRIBUTE_COUNT_LIMIT: "max_link_attributes",
}
LIMITS: Final[Checks] = dict.fromkeys(_LIMIT_ARGUMENTS, _parse_limit)
READ_AT_IMPORT: Final[Checks] = {standard.OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT: _parse_limit}
_DEFAULT_COUNT: Final = 128


def unusable(checks: Checks) -> dict[str, str]:
    """Warn of each variable that fails its check, and return them with the reasons."""
    sources = env.Sources()
    for variable, check in checks.items():
        sources.pick(variable, None, variable, parse=check, default=None)
    return sources.ignored


@contextmanager
def hiding_bad_variables(checks: Checks) -> Iterator[None]:
    """Let the SDK be imported in spite of a bad variable, which its import reads and raises for.

    Meanwhile the SDK's constant for that variable names another. `os.environ` is every thread's.
    """
    hidden = unusable(checks)
    vars(standard).update({variable: f"_IGNORED_{variable}" for variable in hidden})
    try:
        yield
    finally:
        for variable in hidden:
            for module in filter(None, (standard, sys.modules.get("opentelemetry.sdk.trace"))):
                setattr(module, variable, variable)


with hiding_bad_variables(READ_AT_IMPORT):
    from opentelemetry.sdk.trace import SpanLimits, TracerProvider, sampling
    from opentelemetry.sdk.trace.id_generator import IdGenerator

_SAMPLED = TraceFlags.SAMPLED
_FLAGS = tuple(map(TraceFlags, range(4)))


class OwnIdGenerator(IdGenerator):
    """Makes ids without drawing on the application's global `random`."""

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
    """Return the limits that the standard variables set, taking a bad variable as unset."""
    ignored = unusable(LIMITS)

    def general(variable: str, default: int) -> int:
        return default if variable in ignored else int(env.read(variable) or default)

    # An unset limit on attributes is the general one, and the rest have a fixed default.
    count = general(standard.OTEL_ATTRIBUTE_COUNT_LIMIT, _DEFAULT_COUNT)
    length = general(standard.OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT, SpanLimits.UNSET)
    defaults = {"max_events": _DEFAULT_COUNT, "max_links": _DEFAULT_COUNT}
    defaults |= {"max_attribute_length": length, "max_span_attribute_length": length}
    arguments = [_LIMIT_ARGUMENTS[variable] for variable in ignored]
    return SpanLimits(**{argument: defaults.get(argument, count) for argument in arguments})


def _substitute_sampler() -> sampling.Sampler | None:
    """Return the sampler to use if one of its variables is bad. None lets the SDK read them."""
    if not unusable(SAMPLER):
        return None
    # Without its ratio, a sampler keeps everything.
    ignores_parent = env.read(standard.OTEL_TRACES_SAMPLER).lower() == "traceidratio"
    return sampling.ALWAYS_ON if ignores_parent else sampling.DEFAULT_ON


def limits_of(provider: object) -> Limits:
    """Return the provider's limits if it shows them, or else those of the standard variables."""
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
    """Make a provider for an application that has none. It renews the resource after a fork."""
    sampler, limits = _substitute_sampler(), standard_limits()
    return TracerProvider(sampler, resource, shutdown_on_exit=False, span_limits=limits)


class OwnSampler:
    """Gives our own spans their ids, and asks the provider's sampler about them."""

    def __init__(self, sampler: sampling.Sampler) -> None:
        self._sampler = sampler
        self._follows_parent = sampler is sampling.DEFAULT_ON
        self.bounds = bounds = otel_compat.sampling_bounds(sampler)
        # The last two are for a local parent that is sampled, and one that is not.
        self.children_follow = bounds is not None and (
            bounds[-2:] == (2**64 - 1, None) or len(set(bounds)) == 1
        )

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
            flags = (flags & RANDOM_TRACE_ID) | (_SAMPLED if sampled else 0)
            state = result.trace_state
        return SpanContext(trace_id, ids.new_span_id(), False, _FLAGS[flags], state)
