"""A service with a tracer provider of its own, traced by otel-infer or by one hand-written span."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import otel_infer as oi
from benchmarks.receiver import Receiver
from benchmarks.spans import stock_provider

HAND_WRITTEN = "a hand-written span"
_WARM_UP_REQUESTS = 15  # These use up the budget's first burst.


class Service:
    """Each request is a span around `call`. With `settings`, it has `telemetry`; without, it puts
    a span of its own around the call, as a team would by hand.
    """

    call: Callable[[], object]

    def __init__(self, receiver: Receiver, settings: dict[str, Any] | None = None) -> None:
        self._stack, self._requests = ExitStack(), 0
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
        self._requests += 1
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
    def job_spans(self) -> int:
        stats = self.telemetry.stats() if self.telemetry else {}
        return sum(destination.exported for destination in stats.values())

    @property
    def spans(self) -> int:
        """How many must have arrived."""
        return 2 * self._requests + self.job_spans


def alternate(
    ours: Service, rival: Service, blocks: int, runs: int
) -> tuple[list[float], list[float]]:
    """The mean CPU time of a request in each block: ours, then the rival's.

    They alternate request by request. Means, because a median would leave out the few runs that
    are detailed. The rival pays for its requests and its export, and we for all else.
    """
    our_costs, rival_costs = [], []
    for count in [_WARM_UP_REQUESTS, *[runs] * blocks]:
        rival_ns, started = -rival.worker_ns(), time.process_time_ns()
        steps = [rival.request, ours.request, ours.request, rival.request] * count
        for step in [*steps[: 2 * count], ours.flush, rival.flush]:
            before = time.thread_time_ns()
            step()
            if step.__self__ is rival:
                rival_ns += time.thread_time_ns() - before
        rival_ns += rival.worker_ns()
        our_costs.append((time.process_time_ns() - started - rival_ns) / count)
        rival_costs.append(rival_ns / count)
    return our_costs[1:], rival_costs[1:]
