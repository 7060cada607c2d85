"""The standard variables that the SDK reads for us. It raises for some values that are bad."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Final

from opentelemetry.sdk import environment_variables as standard

from otel_infer._util import environment as env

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
