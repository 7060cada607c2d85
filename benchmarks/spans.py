"""The cost of a span, from its creation to the wire."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import otel_infer as oi
from benchmarks.measuring import Result, Round, cpu_ns, interleave
from benchmarks.pure_python import in_python
from benchmarks.receiver import Receiver
from otel_infer._model.jobs import span_attributes

_LEVEL = 1.25  # what counts as staying level


def make_jobs(count: int) -> list[oi.Job]:
    return [
        oi.Job(f"/encoder/layer.{n}/MatMul", "cpu", [oi.Operation("MatMul", 4096 + n)])
        for n in range(count)
    ]


def stock_provider(
    receiver: Receiver, stack: ExitStack, queue: int | None = None
) -> TracerProvider:
    provider = TracerProvider(shutdown_on_exit=False)
    exporter = OTLPSpanExporter(f"{receiver.endpoint}/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=queue))
    stack.callback(provider.shutdown)
    return provider


def stock_round(receiver: Receiver, stack: ExitStack, jobs: list[oi.Job], runs: int) -> Round:
    """The same spans with the same attributes. Only its queue is enlarged, so as to drop none."""
    spans = runs * (len(jobs) + 1)
    provider = stock_provider(receiver, stack, max(spans, 2048))
    tracer = provider.get_tracer("stock")
    model = {"infer.model.name": "model"}
    described = [(job.name, {**span_attributes(job), **model, "thread.id": 12345}) for job in jobs]

    def work() -> None:
        for _ in range(runs):
            with tracer.start_as_current_span("infer model", attributes=model):
                for name, attributes in described:
                    tracer.start_span(name, attributes=attributes).end()
        provider.force_flush()

    def measure() -> float:
        cost = cpu_ns(work, spans)
        receiver.expect(spans)
        return cost

    return measure


def infer(telemetry: oi.Telemetry, jobs: list[oi.Job], runs: int) -> None:
    for _ in range(runs):
        with telemetry.run("model") as run:
            for job in jobs:
                run.begin(job)
                run.end(job)


def our_round(
    receiver: Receiver, telemetry: oi.Telemetry, jobs: list[oi.Job], runs: int, threads: int = 1
) -> Round:
    spans = runs * (len(jobs) + 1)

    def work() -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda _: infer(telemetry, jobs, runs // threads), range(threads)))
        telemetry.flush(60)

    def measure() -> float:
        cost = cpu_ns(work, spans)
        receiver.expect(spans)
        return cost

    return measure


def _round_of_1000(receiver: Receiver) -> Round:
    return our_round(receiver, oi.configure(otlp_endpoint=receiver.endpoint), make_jobs(1000), 50)


def results(receiver: Receiver) -> Iterator[Result]:
    jobs = make_jobs(1000)
    with ExitStack() as stack:

        def configure(**settings: Any) -> oi.Telemetry:
            return stack.enter_context(oi.configure(otlp_endpoint=receiver.endpoint, **settings))

        telemetry = configure()
        uncapped = configure(max_spans_per_run=10**6, max_spans_per_trace=10**6)
        rivals = {
            "1,000": our_round(receiver, telemetry, jobs, 192),
            "stock 1,000": stock_round(receiver, stack, jobs, 4),
            "200": our_round(receiver, telemetry, jobs[:200], 500),
            "stock 200": stock_round(receiver, stack, jobs[:200], 15),
            "python": in_python(stack, _round_of_1000, receiver),
            "no jobs": our_round(receiver, configure(detail=oi.Detail(ratio=0)), [], 2000),
            "stock no jobs": stock_round(receiver, stack, [], 2000),
            "100,000": our_round(receiver, uncapped, jobs * 100, 2),
            "16 threads": our_round(receiver, telemetry, jobs, 192, threads=16),
        }
        costs = interleave(rivals, 9)
    for measure, ours, stock, target in (
        ("runs of 1,000 jobs", "1,000", "stock 1,000", 130),
        ("runs of 200 jobs", "200", "stock 200", 110),
        ("1,000 jobs, pure Python", "python", "stock 1,000", 25),
    ):
        measure = f"A span to the wire, {measure}"
        yield Result(measure, costs[ours], "stock SDK", costs[stock], times_cheaper=target)
    for measure, ours, name, rival, target in (
        ("A span to the wire, runs of 100,000 jobs", "100,000", "runs of 1,000", "1,000", _LEVEL),
        ("A span to the wire, 16 threads", "16 threads", "one thread", "1,000", _LEVEL),
        ("A run without job spans", "no jobs", "a stock span", "stock no jobs", 1.3),
    ):
        yield Result(measure, costs[ours], name, costs[rival], at_most=target)
