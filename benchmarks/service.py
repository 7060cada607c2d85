"""A service with a tracer provider of its own, traced by otel-infer or by one hand-written span."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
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
# With 256, the rival's 512th span would start its export just as a block ends, beside our flush.
RUNS_PER_BLOCK = 240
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
    ours: Service, rival: Service, serve: Callable[[], int], requests: int, we_lead: bool
) -> tuple[float, float]:
    """The mean CPU time of a request in one block: ours, then the rival's.

    `serve` makes so many requests to each, and returns the CPU time of the rival's. The rival pays
    for those and for its export, and we for all else. Means, because a median would leave out the
    few runs that are detailed. The side that leads flushes first, which costs more.
    """
    rival_ns, started = -rival.worker_ns(), time.process_time_ns()
    rival_ns += serve()
    for side in (ours, rival) if we_lead else (rival, ours):
        rival_ns += thread_ns(side.flush) * (side is rival)
    rival_ns += rival.worker_ns()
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

    def rivals_ns(first: Service, second: Service, each: int) -> int:
        sides, started = ([first, second, second, first] * each)[: 2 * each], time.thread_time_ns()
        timed = [thread_ns(side.request) for side in sides]
        of_the_timing = time.thread_time_ns() - started - sum(timed)
        own = (ns for ns, side in zip(timed, sides, strict=True) if side is rival)
        return sum(own) + of_the_timing // 2

    with ThreadPoolExecutor(threads) as pool:

        def block(wanted: int, we_lead: bool) -> tuple[float, float]:
            each = max(1, wanted // threads)
            work = partial(rivals_ns, *((ours, rival) if we_lead else (rival, ours)))
            return block_costs(
                ours, rival, lambda: sum(pool.map(work, [each] * threads)), each * threads, we_lead
            )

        block(warm_up, False)
        costs = [block(runs, number % 2 == 0) for number in range(blocks)]
    return [own for own, _ in costs], [other for _, other in costs]


# From our settings, and whether both sides have a meter provider: our service and the rival, whose
# spans and outputs it checks afterwards.
Pair = Callable[[dict[str, Any], bool], AbstractContextManager[tuple[Service, Service]]]


def control_row(receiver: Receiver, name: str, call: Callable[[], object]) -> Result:
    """Two sides that are the same, whose ratio shows the method's own bias and spread."""
    with Service(receiver) as one, Service(receiver) as other:
        one.call = other.call = call
        costs = alternate(one, other, _ROUNDS, RUNS_PER_BLOCK)
    receiver.expect(one.spans + other.spans)
    return Result(f"{name}, {HAND_WRITTEN}, as a control", costs[0], HAND_WRITTEN, costs[1])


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
