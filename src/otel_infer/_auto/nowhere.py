"""Tells the user when runs, or the metrics that were asked for, reach nobody."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Final

from opentelemetry import trace

from otel_infer._adapters import Host, Run, RunRequest
from otel_infer._setup.routing import global_meters, global_provider
from otel_infer._setup.settings import Settings
from otel_infer._util import environment as env
from otel_infer._util import process
from otel_infer._util.log import logger

# A program may warm its model up before it sets its provider.
_PATIENCE_SECONDS: Final = 10.0


def warning_if_nowhere(host: Host, settings: Settings) -> Host:
    """The host itself, if everything has a destination already."""
    if not any(_warnings(settings)):
        return host
    return dataclasses.replace(host, run=_Watch(host, settings).run)


def _warnings(settings: Settings) -> Iterator[str]:
    # The API's stand-in and its no-op provider have nothing to shut down.
    if hasattr(global_meters(), "shutdown"):
        return
    named = settings.otlp or settings.chrome_trace or settings.exec_time or settings.summary
    if not named and isinstance(global_provider(), trace.NoOpTracerProvider | None):
        yield (
            "otel-infer has nowhere to send this program's runs, as it has set no tracer"
            " provider: give `otel-infer run` --otlp-endpoint, --chrome-trace or --summary"
        )
    if env.read("OTEL_METRICS_EXPORTER").lower() not in ("", "none"):
        yield (
            "otel-infer records no metrics, though OTEL_METRICS_EXPORTER is set, as this program"
            " has set no meter provider: start it with `opentelemetry-instrument`, from"
            " otel-infer[auto], which sets one up"
        )


class _Watch:
    """Judges once: when runs have gone on for a while, or else at exit."""

    def __init__(self, host: Host, settings: Settings) -> None:
        self._run = host.run
        self._settings = settings
        self._due: float | None = None
        self._judged = False
        process.call_first_at_exit(self._judge)

    def run(self, request: RunRequest) -> Run:
        if self._due is None:
            self._due = time.monotonic() + _PATIENCE_SECONDS
            process.watch_forks(self)
        elif not self._judged and time.monotonic() >= self._due:
            self._judge()
        return self._run(request)

    def _after_fork(self) -> None:
        self._due = None  # The parent speaks for its own runs.

    def _judge(self) -> None:
        if self._due is None or self._judged:
            return
        self._judged = True
        for warning in _warnings(self._settings):
            logger.warning(warning)
