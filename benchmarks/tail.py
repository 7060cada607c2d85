"""The slowest requests of a real FastAPI service: MiniLM with default threads, at mixed lengths.

Each side has the machine to itself in turn, so that no export of one's can delay the other.
"""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor

from benchmarks.measuring import Result
from benchmarks.receiver import Receiver
from benchmarks.server import App, running
from benchmarks.service import HAND_WRITTEN

_WARM_UP, _ROUNDS = 200, 5
_SHARE = 0.02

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

    def on_embed(self, length: int) -> None:
        if self.telemetry is not None:
            self._call(length)
            return
        with self._tracer.start_as_current_span("infer model"):
            self._call(length)


def _tails(make: Callable[[Any], App], is_traced: bool, requests: int) -> tuple[float, float]:
    """Return the mean time of the slowest, and the same once lengths are evened out."""
    chance, times = random.Random(1), list[tuple[int, int]]()
    with running(make, is_traced) as service:
        for _ in range(_WARM_UP + requests):
            length = min(60, 3 + int(chance.lognormvariate(0, 0.7) * 14))
            started = time.perf_counter_ns()
            service.get("embed", length=length)
            times.append((length, time.perf_counter_ns() - started))
        if is_traced and len(service.traces()) < requests * 0.9:
            raise SystemExit("requests lack their runs: the measurement is void")
    times = times[_WARM_UP:]
    usual = {n: statistics.median(ns for m, ns in times if m == n) for n in {n for n, _ in times}}
    typical = statistics.median(ns for _, ns in times)
    plain, scaled = [ns for _, ns in times], [typical * ns / usual[n] for n, ns in times]
    return tuple(statistics.mean(sorted(one)[-int(_SHARE * len(one)) :]) for one in (plain, scaled))


def results(receiver: Receiver) -> Iterator[Result]:
    for name, load, is_stock, requests, at_most in (
        ("ONNX Runtime", _onnxruntime, True, 1500, 1.05),
        ("sentence-transformers", _sentence_transformers, True, 1000, 1.05),
        ("ONNX Runtime with a custom processor", _onnxruntime, False, 1500, 1.15),
    ):
        found: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
        for is_traced in ([True, False, False, True] * _ROUNDS)[: 2 * _ROUNDS]:
            found[is_traced].append(
                _tails(partial(_Embedding, load, is_stock), is_traced, requests)
            )
        for place, measure in enumerate(("the slowest 2%", "the 2% slowest for their length")):
            ours, rival = ([one[place] for one in found[side]] for side in (True, False))
            yield Result(f"FastAPI on {name}, {measure}", ours, HAND_WRITTEN, rival, at_most)
