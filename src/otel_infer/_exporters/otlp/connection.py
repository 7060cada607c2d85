"""Sends requests by the chosen protocol, and settles which unit the timeout was meant in."""

from otel_infer._exporters.otlp.settings import GRPC, OtlpSettings, Timeout
from otel_infer._exporters.otlp.transport import Accepted, Refused, Transport
from otel_infer._util.log import warn


def _transport_class(protocol: str) -> type[Transport]:
    if protocol == GRPC:
        from otel_infer._exporters.otlp.grpc import GrpcTransport

        return GrpcTransport
    from otel_infer._exporters.otlp.http import HttpTransport

    return HttpTransport


class Connection:
    def __init__(self, settings: OtlpSettings) -> None:
        self._settings, self._timeout = settings, settings.timeout
        # Imported now, since an import on a worker stalls inference. Connected when first used.
        self._connect = _transport_class(settings.protocol)
        self._transport: Transport | None = None
        self._inherited: list[Transport | None] = []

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
            self._timeout = Timeout(longer)
            return self.send(body)
        return answer

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def after_fork(self) -> None:
        # Kept, since freeing it would try to close what is still the parent's.
        self._inherited.append(self._transport)
        self._transport = None
