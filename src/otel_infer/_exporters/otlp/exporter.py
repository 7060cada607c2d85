"""Sends records to an OTLP endpoint, and retries as the specification says."""

from collections.abc import Iterable
from typing import Final

from otel_infer._delivery.exporter import Delivery, Exporter
from otel_infer._exporters.otlp.encoder import Encoded, OtlpEncoder
from otel_infer._exporters.otlp.settings import GRPC, OtlpSettings
from otel_infer._exporters.otlp.transport import Accepted, Transport
from otel_infer._model import ids
from otel_infer._model.limits import Limits
from otel_infer._model.records import Record
from otel_infer._util.log import warn

_FIRST_BACKOFF_SECONDS: Final = 0.25
_LONGEST_BACKOFF_SECONDS: Final = 15.0
_LONGEST_RETRY_AFTER_SECONDS: Final = 600.0


def transport_class(protocol: str) -> type[Transport]:
    if protocol == GRPC:
        from otel_infer._exporters.otlp.grpc import GrpcTransport

        return GrpcTransport
    from otel_infer._exporters.otlp.http import HttpTransport

    return HttpTransport


class OtlpExporter(Exporter):
    linger_seconds = 2.0  # A request costs as much CPU as thousands of spans.

    def __init__(self, settings: OtlpSettings, limits: Limits) -> None:
        self._settings = settings
        self._encoder = OtlpEncoder(limits=limits)
        # Imported now, since an import on a worker stalls inference. Connected when first used.
        self._connect = transport_class(settings.protocol)
        self._transport: Transport | None = None
        self._inherited: list[Transport | None] = []

    def span_count(self, record: Record) -> int:
        return record.job_spans + record.owns_run_span

    def capped_count(self, record: Record) -> int:
        return record.capped_jobs

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        for request in self._encoder.requests(records):
            if not delivery.abandoned:
                self._deliver(request, delivery)

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def after_fork(self) -> None:
        # Kept, since freeing it would try to close what is still the parent's.
        self._inherited.append(self._transport)
        self._transport = None

    def _deliver(self, request: Encoded, delivery: Delivery) -> None:
        """Retries have no limit, so an outage that fits the queue loses nothing."""
        self._transport = self._transport or self._connect(self._settings)
        address, backoff = self._settings.address, _FIRST_BACKOFF_SECONDS
        while not isinstance(answer := self._transport.send(request.body), Accepted):
            reason = self._settings.quotable(answer.reason)
            if not answer.retryable:
                warn("otlp: %s refused %d spans (%s)", address, request.spans, reason)
                return
            warn("otlp: cannot deliver to %s (%s); retrying", address, reason)
            seconds = backoff * ids.generator.uniform(0.5, 1.0)
            if asked := answer.retry_after_seconds:
                seconds = min(max(asked, _FIRST_BACKOFF_SECONDS), _LONGEST_RETRY_AFTER_SECONDS)
            if not delivery.pause(seconds, firm=bool(asked)):
                return
            backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)
        rejected = min(answer.rejected_spans, request.spans)
        delivery.delivered(request.spans - rejected)
        if rejected or answer.message:
            warn(
                "otlp: %s rejected %d spans (%s)",
                address,
                rejected,
                self._settings.quotable(answer.message),
            )

    def set_limits(self, limits: Limits) -> None:
        """For batches from now on. The encoder is replaced, as the worker may be using it."""
        self._encoder = OtlpEncoder(limits=limits)
