"""Tells the user when runs, or the metrics that were asked for, reach nobody."""

import time
from collections.abc import Iterator
from typing import Final

from opentelemetry import trace

from otel_infer._delivery.worker import Worker
from otel_infer._setup.routing import global_meters, global_provider
from otel_infer._setup.settings import Settings
from otel_infer._util import environment as env
from otel_infer._util import process
from otel_infer._util.log import logger

# A program may warm its model up before it sets its provider.
_PATIENCE_SECONDS: Final = 10.0


def warn_if_nowhere(worker: Worker, settings: Settings) -> None:
    if any(_warnings(settings)):
        worker.chores.append(_Check(worker, settings).make_if_due)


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


class _Check:
    """Is made once: when runs have gone on for a while, or else at exit."""

    def __init__(self, worker: Worker, settings: Settings) -> None:
        self._worker, self._settings = worker, settings
        self._due: float | None = None
        self._is_made = False
        process.call_first_at_exit(self._make)

    def make_if_due(self) -> None:
        self._due = self._due or time.monotonic() + _PATIENCE_SECONDS
        if time.monotonic() >= self._due:
            self._make()

    def _make(self) -> None:
        # A process's first run starts the worker.
        if self._worker.has_started and not self._is_made:
            self._is_made = True
            for warning in _warnings(self._settings):
                logger.warning(warning)
