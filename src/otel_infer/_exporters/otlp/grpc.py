"""Sends OTLP requests over gRPC, in a way that is safe across forks and under gevent."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from otel_infer._exporters.otlp import transport
from otel_infer._exporters.otlp.settings import OtlpSettings
from otel_infer._exporters.otlp.transport import Accepted, Refused
from otel_infer._util import forks
from otel_infer._util.process import patched_gevent

_GRACE_SECONDS: Final = 0.5
_METHOD: Final = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_METRICS_METHOD: Final = "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export"
_DEFAULT_PORT: Final = {"http": 4317, "https": 443}
_RETRYABLE: Final = (
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DATA_LOSS,
)
_OPTIONS: Final = (
    ("grpc.primary_user_agent", transport.USER_AGENT),
    # gRPC's own back-off grows to two minutes, during which our retries would fail unsent.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Or a forked child would share its parent's connection.
    ("grpc.use_local_subchannel_pool", 1),
)


class ForkGate:
    """Keeps a fork from happening while one of our workers is inside gRPC."""

    def __init__(self) -> None:
        self._reset()
        forks.register(before=self._close, after_in_parent=self._open, after_in_child=self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._interrupts: list[Callable[[], None]] = []  # one for each worker calling_grpc
        self._forks = 0

    @contextmanager
    def calling_grpc(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Hold off forks. If one has to wait too long it calls `interrupt`, to end the call."""
        with self._changed:
            self._changed.wait_for(lambda: not self._forks)
            self._interrupts.append(interrupt)
        try:
            yield
        finally:
            with self._changed:
                self._interrupts.remove(interrupt)
                self._changed.notify_all()

    def _close(self) -> None:
        with self._changed:
            self._forks += 1
            if not self._changed.wait_for(lambda: not self._interrupts, _GRACE_SECONDS):
                for interrupt in self._interrupts:
                    interrupt()
                self._changed.wait_for(lambda: not self._interrupts, _GRACE_SECONDS)

    def _open(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


_fork_gate: Final = ForkGate()
_idle_channels: Final[list[grpc.Channel]] = []


def _retry_after(error: grpc.RpcError) -> float | None:
    for key, value in error.trailing_metadata() or ():  # type: ignore[misc]
        if key == "grpc-status-details-bin":  # type: ignore[has-type]
            info = RetryInfo()
            try:
                if any(detail.Unpack(info) for detail in Status.FromString(value).details):  # type: ignore[has-type]
                    return float(info.retry_delay.seconds + info.retry_delay.nanos / 1e9)
            except DecodeError:
                return None
    return None


def _connect(settings: OtlpSettings) -> grpc.Channel:
    if settings.open_channel is not None:
        channel: grpc.Channel = settings.open_channel(_OPTIONS)
        return channel
    url = settings.url
    target = url.netloc.rpartition("@")[2]
    if url.port is None:
        target = f"{target.rstrip(':')}:{_DEFAULT_PORT[url.scheme]}"
    compression = grpc.Compression.Gzip if settings.compression == "gzip" else None
    if url.scheme != "https":
        return grpc.insecure_channel(target, _OPTIONS, compression)
    key = settings.client_key or settings.client_certificate
    files = (settings.certificate, key, settings.client_certificate)
    credentials = grpc.ssl_channel_credentials(*(f.read_bytes() if f else None for f in files))
    return grpc.secure_channel(target, credentials, _OPTIONS, compression)


def _keep_grpc_running(settings: OtlpSettings) -> None:
    """Open a channel that is never used, so never connects, and is never closed.

    When its last channel closes, gRPC shuts down on a thread that its fork handlers do not wait
    for. A fork at that moment hangs, or else leaves the child a lock that nobody will release.
    """
    if not _idle_channels:
        _idle_channels.append(_connect(settings))


def _without_blocking_greenlets(call: Callable[[], Accepted | Refused]) -> Accepted | Refused:
    """Make the call in gevent's thread pool, if any: gRPC waits in C, stopping all greenlets."""
    if (gevent := patched_gevent()) is None:
        return call()
    answer: Accepted | Refused = gevent.get_hub().threadpool.apply(call)
    return answer


class GrpcTransport:
    def __init__(self, settings: OtlpSettings) -> None:
        self._settings = settings
        self._channel: grpc.Channel | None = None

    def send(self, body: bytes | memoryview, timeout: float) -> Accepted | Refused:
        with _fork_gate.calling_grpc(interrupt=self._disconnect):
            _keep_grpc_running(self._settings)
            channel = self._channel = self._channel or _connect(self._settings)
            return _without_blocking_greenlets(lambda: self._export(channel, bytes(body), timeout))

    def _export(self, channel: grpc.Channel, body: bytes, timeout: float) -> Accepted | Refused:
        try:
            method = _METRICS_METHOD if self._settings.carries_metrics else _METHOD
            # With no serializers, it takes and gives bytes.
            export: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
            response = export(body, timeout, tuple(self._settings.headers.items()))
            return transport.read_response(response, transport.PROTOBUF)
        except grpc.RpcError as error:
            code, delay = error.code(), _retry_after(error)
            throttled = code is grpc.StatusCode.RESOURCE_EXHAUSTED and delay is not None
            reason = f"gRPC {code.name}: {error.details()}"
            timed_out = code is grpc.StatusCode.DEADLINE_EXCEEDED
            return Refused(reason, code in _RETRYABLE or throttled, delay, timed_out)
        except ValueError:
            if channel is self._channel:
                raise
            return Refused("a fork closed the connection", retryable=True)

    def close(self) -> None:
        with _fork_gate.calling_grpc(interrupt=self._disconnect):
            self._disconnect()

    def _disconnect(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()
