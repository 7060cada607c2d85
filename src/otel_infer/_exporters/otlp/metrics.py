"""Sends otel-infer's metrics to the endpoint of its spans, for a program with no meter provider."""

import uuid
from dataclasses import replace
from typing import Final

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import SERVICE_INSTANCE_ID, Resource

from otel_infer._exporters.otlp.exporter import Connection
from otel_infer._exporters.otlp.settings import OtlpSettings
from otel_infer._exporters.otlp.transport import Refused
from otel_infer._util import forks, otel_compat, process
from otel_infer._util.log import logger, warn
from otel_infer._util.threads import Wakeups

_NOT_FOR_METRICS: Final = ("HTTP 404", "HTTP 405", "gRPC UNIMPLEMENTED")


class MetricsSender:
    """A private meter provider, and the thread that sends its totals. A fork renews both."""

    def __init__(self, settings: OtlpSettings, resource: Resource, seconds: float) -> None:
        url = settings.url._replace(path=settings.url.path.replace("/v1/traces", "/v1/metrics"))
        self._settings = replace(settings, url=url, carries_metrics=True)
        self._resource, self._seconds = resource, seconds
        self._connection = Connection(self._settings)
        self._is_closed = False
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        # Each process's totals must be a series of their own.
        resource = self._resource.merge(Resource({SERVICE_INSTANCE_ID: str(uuid.uuid4())}))
        self._reader = InMemoryMetricReader()
        self.provider = MeterProvider([self._reader], resource, shutdown_on_exit=False)
        self._changed, self._has_thread = Wakeups(), False
        self._asked = self._answered = 0

    def start(self) -> None:
        if not (self._has_thread or self._is_closed):
            self._has_thread = process.start_worker("metrics", self._work) is not None

    def flush(self, seconds: float) -> None:
        """Send the totals so far, and wait for that for at most so long."""
        self._asked = asked = self._asked + 1
        self._changed.notify()
        if self._has_thread:
            self._changed.wait_for(lambda: self._answered >= asked or self._is_closed, seconds)

    def close(self) -> None:
        self._is_closed = True
        self._changed.notify()

    def _work(self) -> None:
        otel_compat.suppress_instrumentation()
        while not self._is_closed:
            self._changed.wait_for(
                lambda: self._asked > self._answered or self._is_closed, self._seconds
            )
            asked = self._asked
            try:
                self._send()
            except Exception:
                warn("otlp: the metrics could not be sent", traceback=True)
            self._answered = asked
            self._changed.notify()
        self._connection.close()

    def _send(self) -> None:
        """Send once. The totals are cumulative, so the next request makes up for a lost one."""
        if self._is_closed or (data := self._reader.get_metrics_data()) is None:
            return
        answer = self._connection.send(encode_metrics(data).SerializeToString())
        if not isinstance(answer, Refused):
            return
        address, reason = self._settings.address, self._settings.redact(answer.reason)
        if answer.reason.startswith(_NOT_FOR_METRICS):  # as Jaeger and Tempo answer
            logger.info("otlp: %s takes no metrics (%s), so none are sent", address, reason)
            self.close()
        else:
            warn("otlp: cannot deliver metrics to %s (%s)", address, reason)
