"""The slowest requests to MiniLM, with default threads and mixed lengths, in a loop and in FastAPI.

Each side has the machine to itself in turn, so that no export of one's can delay the other.
"""

import gc
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor

from benchmarks.measuring import Result
from benchmarks.receiver import Receiver
from benchmarks.server import App, running
from benchmarks.service import HAND_WRITTEN, Service

_WARM_UP = 200
_SHARE = 0.02
_HEALTH_CHECKS = 0.01  # for each request

Load = Callable[[], tuple[Any, Callable[[int], object]]]  # gives a model, and a call by length


def _onnxruntime() -> tuple[Any, Callable[[int], object]]:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    from benchmarks.onnx import feeds_of

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path)
    return session, lambda length: session.run(None, feeds_of(length))


def _sentence_transformers() -> tuple[Any, Callable[[int], object]]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    return model, lambda length: model.encode("word " * (length - 2))


class _Embedding(App):
    def __init__(self, load: Load, is_stock: bool, telemetry: Any) -> None:
        super().__init__(telemetry)
        if not is_stock:
            trace.get_tracer_provider().add_span_processor(SpanProcessor())
        self._tracer = trace.get_tracer("service")
        model, self._call = load()
        if telemetry is not None:
            telemetry.instrument(model)
        # Start-up leaves a full collection owing, at a time that depends on each side's imports.
        # With PyTorch, it alone adds a fifth to the tail of the side whose timed requests meet it.
        gc.collect()

    def on_embed(self, length: int) -> None:
        if self.telemetry is not None:
            self._call(length)
            return
        with self._tracer.start_as_current_span("infer model"):
            self._call(length)


def _tails(
    serve: Callable[[int], object], check_health: Callable[[], object], requests: int, seed: int
) -> tuple[float, float]:
    """Return the mean time of the slowest, and the same once lengths are evened out."""
    chance, times = random.Random(seed), list[tuple[int, int]]()
    for _ in range(_WARM_UP + requests):
        # The SDK exports at each 512th span. If every request had two or four, that would always
        # be at the same point in one, and which point it is moves the tail by several percent.
        if chance.random() < _HEALTH_CHECKS:
            check_health()
        length = min(60, 3 + int(chance.lognormvariate(0, 0.7) * 14))
        started = time.perf_counter_ns()
        serve(length)
        times.append((length, time.perf_counter_ns() - started))
    times = times[_WARM_UP:]
    usual = {n: statistics.median(ns for m, ns in times if m == n) for n in {n for n, _ in times}}
    typical = statistics.median(ns for _, ns in times)
    plain, scaled = [ns for _, ns in times], [typical * ns / usual[n] for n, ns in times]
    return tuple(statistics.mean(sorted(one)[-int(_SHARE * len(one)) :]) for one in (plain, scaled))


def _in_fastapi(
    load: Load, is_stock: bool, requests: int, is_traced: bool, seed: int
) -> tuple[float, float]:
    with running(partial(_Embedding, load, is_stock), is_traced) as service:
        check_health = partial(service.get, "ping")
        tails = _tails(lambda n: service.get("embed", length=n), check_health, requests, seed)
        if is_traced and len(service.traces()) < requests * 0.9:
            raise SystemExit("requests lack their runs: the measurement is void")
    return tails


def _loop(receiver: Receiver, is_stock: bool, is_traced: bool, seed: int) -> tuple[float, float]:
    session, call = _onnxruntime()
    with Service(receiver, {} if is_traced else None, is_stock=is_stock) as service:
        if is_traced:
            service.telemetry.instrument(session)

        def serve(length: int) -> None:
            service.call = partial(call, length)
            service.request()

        tails = _tails(serve, service.check_health, 1500, seed)
        service.flush()
    receiver.expect(service.spans)
    return tails


def _in_a_loop(
    receiver: Receiver, is_stock: bool, is_traced: bool, seed: int
) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_loop, receiver, is_stock, is_traced, seed).result()


def results(receiver: Receiver) -> Iterator[Result]:
    custom = "ONNX Runtime with a custom processor"
    in_fastapi = partial(_in_fastapi, _onnxruntime, True, 1500)
    embedding = partial(_in_fastapi, _sentence_transformers, True, 1000)
    for name, measure, rounds, at_most in (
        ("FastAPI on ONNX Runtime", in_fastapi, 21, 1.05),
        ("FastAPI on sentence-transformers", embedding, 21, 1.05),
        (f"FastAPI on {custom}", partial(_in_fastapi, _onnxruntime, False, 1500), 11, 1.15),
        ("A loop on ONNX Runtime", partial(_in_a_loop, receiver, True), 11, 1.05),
        (f"A loop on {custom}", partial(_in_a_loop, receiver, False), 11, 1.15),
    ):
        found: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
        for seed in range(rounds):
            # In a fixed order, one side can keep meeting a neighbour whose load comes and goes.
            for is_traced in random.sample([True, False], 2):
                found[is_traced].append(measure(is_traced, seed))
        for place, which in enumerate(("the slowest 2%", "the 2% slowest for their length")):
            ours, rival = ([one[place] for one in found[side]] for side in (True, False))
            yield Result(f"{name}, {which}", ours, HAND_WRITTEN, rival, at_most)
