"""Sends records to an OTLP endpoint, and retries as the specification says."""

from collections.abc import Iterable
from typing import Final

from otel_infer._delivery.channel import Delivery, Exporter
from otel_infer._exporters.otlp.encoder import Encoded, OtlpEncoder, split_in_half
from otel_infer._exporters.otlp.settings import GRPC, HTTP_JSON, MIN_REQUEST_BYTES, OtlpSettings
from otel_infer._exporters.otlp.transport import Accepted, Refused, Transport
from otel_infer._model import ids
from otel_infer._model.limits import Limits
from otel_infer._model.records import Record
from otel_infer._util import forks
from otel_infer._util.log import warn
from otel_infer._util.threads import rest_if_due

_FIRST_BACKOFF_SECONDS: Final = 0.25
_MAX_BACKOFF_SECONDS: Final = 15.0
_MAX_RETRY_AFTER_SECONDS: Final = 600.0
_JSON_GROWTH: Final = 4  # JSON is up to about so many times as long as protobuf


def _transport_class(protocol: str) -> type[Transport]:
    if protocol == GRPC:
        from otel_infer._exporters.otlp.grpc import GrpcTransport

        return GrpcTransport
    from otel_infer._exporters.otlp.http import HttpTransport

    return HttpTransport


class Connection:
    """Sends single requests, by a transport that is made anew in a forked child."""

    def __init__(self, settings: OtlpSettings) -> None:
        self._settings, self._timeout = settings, settings.timeout
        # Imported now, since an import on a worker stalls inference. Connected when first used.
        self._connect = _transport_class(settings.protocol)
        self._transport: Transport | None = None
        self._inherited: list[Transport | None] = []
        forks.call_in_child(self._after_fork)

    def send(self, body: bytes | memoryview) -> Accepted | Refused:
        self._transport = self._transport or self._connect(self._settings)
        seconds, longer = self._timeout
        answer = self._transport.send(body, seconds)
        if longer and isinstance(answer, Refused) and answer.timed_out:
            warn(
                "otlp: a request timed out after %g ms, so the OTLP timeout is now taken to mean"
                " %g s, as Python's SDK reads it",
                longer,
                longer,
            )
            self._timeout = self._timeout._replace(seconds=longer, fallback_seconds=None)
            return self.send(body)
        return answer

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def _after_fork(self) -> None:
        # Kept, since freeing it would try to close what is still the parent's.
        self._inherited.append(self._transport)
        self._transport = None


class OtlpExporter(Exporter):
    def __init__(self, settings: OtlpSettings, limits: Limits, linger_seconds: float = 3.0) -> None:
        self.linger_seconds = linger_seconds
        self._settings = settings
        growth = _JSON_GROWTH if settings.protocol == HTTP_JSON else 1
        self._max_bytes = settings.max_request_bytes // growth
        self.set_limits(limits)
        self._connection = Connection(settings)

    def span_count(self, record: Record) -> int:
        return (
            record.job_spans + record.owns_run_span + len(record.grouped) + record.grouped_job_count
        )

    def capped_count(self, record: Record) -> int:
        return record.capped_jobs

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        for request in self._encoder.borrowed_requests(records):
            rest_if_due()  # Sending takes a whole slice.
            self._deliver(request, delivery)

    def close(self) -> None:
        self._connection.close()

    def _deliver(self, request: Encoded, delivery: Delivery) -> None:
        """Send a request, retrying without limit: an outage that fits the queue loses nothing."""
        if delivery.abandoned:
            return
        if len(request.body) > self._max_bytes and request.spans > 1:
            for half in split_in_half(request):
                self._deliver(half, delivery)
            return
        address, backoff = self._settings.address, _FIRST_BACKOFF_SECONDS
        can_split = request.spans > 1 and len(request.body) > MIN_REQUEST_BYTES
        while not isinstance(answer := self._connection.send(request.body), Accepted):
            if answer.is_too_large and can_split:
                self._max_bytes = len(request.body) // 2  # It holds for later requests too.
                self.set_limits(self._limits)
                self._deliver(request, delivery)
                return
            reason = self._settings.redact(answer.reason) + self._settings.note_on_withheld
            if not answer.retryable:
                warn("otlp: %s refused %d spans (%s)", address, request.spans, reason)
                return
            warn("otlp: cannot deliver to %s (%s); retrying", address, reason)
            seconds = backoff * ids.generator.uniform(0.5, 1.0)
            if retry_after := answer.retry_after_seconds:
                seconds = min(max(retry_after, _FIRST_BACKOFF_SECONDS), _MAX_RETRY_AFTER_SECONDS)
            if not delivery.pause(seconds, mandatory=bool(retry_after)):
                return
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
        rejected = min(answer.rejected_spans, request.spans)
        delivery.delivered(request.spans - rejected)
        if rejected or answer.message:
            reason = self._settings.redact(answer.message)
            warn("otlp: %s rejected %d spans (%s)", address, rejected, reason)

    def set_limits(self, limits: Limits) -> None:
        """Apply limits to later batches. The encoder is replaced, as the worker may be using it."""
        self._limits, self._encoder = limits, OtlpEncoder(self._max_bytes, limits)
