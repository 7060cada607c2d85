"""A service with a tracer provider of its own, traced by otel-infer or by one hand-written span."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import SpanProcessor

import otel_infer as oi
from benchmarks.measuring import Result, thread_ns
from benchmarks.receiver import Receiver
from benchmarks.spans import stock_provider

HAND_WRITTEN = "a hand-written span"
DEFAULT, EVERY_RUN = "the default", "every job of every run sent"
WITH_METERS = "the default, with a meter provider on both sides"
LOOKING_BACK = {"detail": oi.Detail(keep_if_slow="auto", keep_if_failed=True, per_second=1)}
# These use up the budget's first burst and fill the baseline, as a service's first seconds do.
_WARM_UP_REQUESTS = 130
_ROUNDS = 21  # A full garbage collection falls on one side in about one of ten.


class Service:
    """Each request is a span around `call`. With `settings`, it has `telemetry`; without, it puts
    a span of its own around the call, as a team would by hand.
    """

    call: Callable[[], object]

    def __init__(
        self,
        receiver: Receiver,
        settings: dict[str, Any] | None = None,
        has_meters: bool = False,
        is_stock: bool = True,
    ) -> None:
        self._stack, self._requests = ExitStack(), list[None]()
        self._health_checks = 0
        before = set(threading.enumerate())
        self._provider = stock_provider(receiver, self._stack)
        (self._worker,) = set(threading.enumerate()) - before
        if not is_stock:
            self._provider.add_span_processor(SpanProcessor())
        meters = None
        if has_meters:
            exporter = OTLPMetricExporter(f"{receiver.endpoint}/v1/metrics")
            meters = MeterProvider([PeriodicExportingMetricReader(exporter)])
            self._stack.callback(meters.shutdown)
        self._tracer = self._provider.get_tracer("service")
        self.telemetry: Any = None
        if settings is not None:
            configured = oi.configure(
                tracer_provider=self._provider, meter_provider=meters, **settings
            )
            self.telemetry = self._stack.enter_context(configured)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def request(self) -> None:
        self._requests.append(None)
        with self._tracer.start_as_current_span("POST /embed"):
            if self.telemetry is not None:
                self.call()
                return
            attributes = {"infer.model.name": "model", "infer.runtime.name": "runtime"}
            with self._tracer.start_as_current_span("infer model", attributes=attributes):
                self.call()

    def check_health(self) -> None:
        self._health_checks += 1
        self._tracer.start_span("GET /health").end()

    def flush(self) -> None:
        is_whole = self.telemetry is None or self.telemetry.flush(60)
        if not (is_whole and self._provider.force_flush()):
            raise SystemExit("spans were dropped: the measurement is void")

    def worker_ns(self) -> int:
        """The CPU time of its provider's exporting thread."""
        return time.clock_gettime_ns(time.pthread_getcpuclockid(self._worker.ident))

    @property
    def requests(self) -> int:
        return len(self._requests)

    @property
    def spans(self) -> int:
        """How many must have arrived."""
        own = self.telemetry.stats() if self.telemetry else {}
        exported = sum(own[destination].exported for destination in own.keys() - {"metrics"})
        return (2 if self.telemetry is None else 1) * self.requests + self._health_checks + exported

    @property
    def job_spans(self) -> int:
        return self.spans - 2 * self.requests


def block_costs(
    ours: Service, rival: Service, serve: Callable[[int], int], requests: int
) -> tuple[float, float]:
    """The mean CPU time of a request in one block: ours, then the rival's.

    `serve` makes so many requests to each, and returns the CPU time of the rival's. The rival pays
    for those and for its export, and we for all else. Means, because a median would leave out the
    few runs that are detailed.
    """
    rival_ns, started = -rival.worker_ns(), time.process_time_ns()
    rival_ns += serve(requests)
    ours.flush()
    rival_ns += thread_ns(rival.flush) + rival.worker_ns()
    return (time.process_time_ns() - started - rival_ns) / requests, rival_ns / requests


def alternate(
    ours: Service,
    rival: Service,
    blocks: int,
    runs: int,
    threads: int = 1,
    warm_up: int = _WARM_UP_REQUESTS,
) -> tuple[list[float], list[float]]:
    """Our `block_costs`, then the rival's. Each thread alternates them, request by request."""

    def rivals_ns(each: int) -> int:
        sides = ([rival, ours, ours, rival] * each)[: 2 * each]
        return sum([thread_ns(side.request) * (side is rival) for side in sides])

    with ThreadPoolExecutor(threads) as pool:

        def serve(requests: int) -> int:
            return sum(pool.map(rivals_ns, [requests // threads] * threads))

        counts = [max(1, wanted // threads) * threads for wanted in [warm_up, *[runs] * blocks]]
        costs = [block_costs(ours, rival, serve, count) for count in counts][1:]
    return [own for own, _ in costs], [other for _, other in costs]


# From our settings, and whether both sides have a meter provider: our service and the rival, whose
# spans and outputs it checks afterwards.
Pair = Callable[[dict[str, Any], bool], AbstractContextManager[tuple[Service, Service]]]


def main_rows(
    name: str, pair: Pair, runs: int, targets: dict[str, float | None], threads: int = 1
) -> Iterator[Result]:
    """A row for each of the ways to export that `targets` names."""
    for way, at_most in targets.items():
        settings = {"detail": oi.Detail()} if way == EVERY_RUN else {}
        with pair(settings, way == WITH_METERS) as services:
            ours, rival = alternate(*services, _ROUNDS, runs, threads)
        case = f", {threads} threads" if threads > 1 else ""
        yield Result(f"{name}, {way}{case}", ours, HAND_WRITTEN, rival, at_most)
