"""A service with a tracer provider of its own, traced by otel-infer or by one hand-written span."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self

import otel_infer as oi
from benchmarks.measuring import Result
from benchmarks.receiver import Receiver
from benchmarks.spans import stock_provider

HAND_WRITTEN = "a hand-written span"
LOOKING_BACK = {"detail": oi.Detail(keep_if_slow="auto", keep_if_failed=True, per_second=1)}
# These use up the budget's first burst and fill the baseline, as a service's first seconds do.
_WARM_UP_REQUESTS = 130
_THREADS = 8
_LATENCY_SECONDS = 6  # for each turn, in which a BatchSpanProcessor exports at least once


class Service:
    """Each request is a span around `call`. With `settings`, it has `telemetry`; without, it puts
    a span of its own around the call, as a team would by hand.
    """

    call: Callable[[], object]

    def __init__(self, receiver: Receiver, settings: dict[str, Any] | None = None) -> None:
        self._stack, self._requests = ExitStack(), list[None]()
        before = set(threading.enumerate())
        self._provider = stock_provider(receiver, self._stack)
        (self._worker,) = set(threading.enumerate()) - before
        self._tracer = self._provider.get_tracer("service")
        self.telemetry: Any = None
        if settings is not None:
            configured = oi.configure(tracer_provider=self._provider, **settings)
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

    def flush(self) -> None:
        if (self.telemetry and not self.telemetry.flush(60)) or not self._provider.force_flush():
            raise SystemExit("spans were dropped: the measurement is void")

    def worker_ns(self) -> int:
        """The CPU time of its provider's exporting thread."""
        return time.clock_gettime_ns(time.pthread_getcpuclockid(self._worker.ident))

    @property
    def requests(self) -> int:
        return len(self._requests)

    @property
    def job_spans(self) -> int:
        stats = self.telemetry.stats() if self.telemetry else {}
        return sum(destination.exported for destination in stats.values())

    @property
    def spans(self) -> int:
        """How many must have arrived."""
        return 2 * self.requests + self.job_spans


def alternate(
    ours: Service,
    rival: Service,
    blocks: int,
    runs: int,
    threads: int = 1,
    warm_up: int = _WARM_UP_REQUESTS,
) -> tuple[list[float], list[float]]:
    """The mean CPU time of a request in each block: ours, then the rival's.

    Each thread alternates between them, request by request. Means, because a median would leave
    out the few runs that are detailed. The rival pays for its requests and its export, and we for
    all else.
    """

    def rivals_ns(steps: list[Any]) -> int:
        spent = 0
        for step in steps:
            before = time.thread_time_ns()
            step()
            if step.__self__ is rival:
                spent += time.thread_time_ns() - before
        return spent

    our_costs, rival_costs = [], []
    with ThreadPoolExecutor(threads) as pool:
        for wanted in [warm_up, *[runs] * blocks]:
            each = max(1, wanted // threads)
            steps = ([rival.request, ours.request, ours.request, rival.request] * each)[: 2 * each]
            rival_ns, started = -rival.worker_ns(), time.process_time_ns()
            rival_ns += sum(pool.map(rivals_ns, [steps] * threads))
            rival_ns += rivals_ns([ours.flush, rival.flush]) + rival.worker_ns()
            our_costs.append((time.process_time_ns() - started - rival_ns) / (each * threads))
            rival_costs.append(rival_ns / (each * threads))
    return our_costs[1:], rival_costs[1:]


def tail_latencies(ours: Service, rival: Service, turns: int) -> tuple[list[float], list[float]]:
    """The 99th percentile of each turn, in wall time, so that a worker which holds the GIL shows.

    They take long turns, each ended by a flush, or one's export would delay the other too.
    """
    found: dict[Service, list[float]] = {ours: [], rival: []}
    for service in found:
        for _ in range(_WARM_UP_REQUESTS):
            service.request()
        service.flush()
    for service in ([ours, rival, rival, ours] * turns)[: 2 * turns]:
        times, until = [], time.monotonic() + _LATENCY_SECONDS
        while time.monotonic() < until:
            started = time.perf_counter_ns()
            service.request()
            times.append(time.perf_counter_ns() - started)
        service.flush()
        found[service].append(statistics.quantiles(times, n=100, method="inclusive")[98])
    return found[ours], found[rival]


# From our settings: our service and the rival, whose spans and outputs it checks afterwards.
Pair = Callable[[dict[str, Any]], AbstractContextManager[tuple[Service, Service]]]


def main_rows(
    name: str, pair: Pair, receiver: Receiver, runs: int, targets: tuple[float, float, float]
) -> Iterator[Result]:
    """The three ways to export jobs: with one thread calling, with several, and at the tail."""
    direct = {"otlp_endpoint": receiver.endpoint}
    ways = {"slow and failed runs": LOOKING_BACK, "the default": {}, "every run, directly": direct}
    for threads, case in ((1, ""), (_THREADS, f", {_THREADS} threads")):
        for (way, settings), at_most in zip(ways.items(), targets, strict=True):
            with pair(settings) as services:
                ours, rival = alternate(*services, 7 if threads == 1 else 5, runs, threads)
            yield Result(f"{name}, {way}{case}", ours, HAND_WRITTEN, rival, at_most)
    for way, settings in ways.items():
        with pair(settings) as services:
            ours, rival = tail_latencies(*services, 3)
        yield Result(f"{name}, {way}, p99 latency", ours, HAND_WRITTEN, rival, 1.05)
