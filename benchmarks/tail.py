"""The slowest requests of a service: MiniLM with default threads, at mixed lengths.

Each side has a process of its own, so that no export of one's can delay the other.
"""

import multiprocessing
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import onnxruntime
from huggingface_hub import hf_hub_download

from benchmarks.measuring import Result
from benchmarks.onnx import feeds_of
from benchmarks.receiver import Receiver
from benchmarks.service import HAND_WRITTEN, Service

_REQUESTS, _WARM_UP, _ROUNDS = 3000, 200, 5
_SHARE = 0.02


def _serve(receiver: Receiver, is_traced: bool, is_stock: bool) -> tuple[float, float, int]:
    """Return the mean of the slowest, the same once lengths are evened out, and the spans."""
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    )
    chance, times = random.Random(1), list[tuple[int, int]]()
    with Service(receiver, {} if is_traced else None, is_stock) as service:
        if is_traced:
            service.telemetry.instrument(session)
        for _ in range(_WARM_UP + _REQUESTS):
            length = min(60, 3 + int(chance.lognormvariate(0, 0.7) * 14))
            feeds = feeds_of(length)
            service.call = lambda feeds=feeds: session.run(None, feeds)
            started = time.perf_counter_ns()
            service.request()
            times.append((length, time.perf_counter_ns() - started))
        service.flush()
    times = times[_WARM_UP:]
    usual = {n: statistics.median(ns for m, ns in times if m == n) for n in {n for n, _ in times}}
    typical = statistics.median(ns for _, ns in times)
    plain, scaled = [ns for _, ns in times], [typical * ns / usual[n] for n, ns in times]
    tails = (statistics.mean(sorted(one)[-int(_SHARE * len(one)) :]) for one in (plain, scaled))
    return *tails, service.spans


def results(receiver: Receiver) -> Iterator[Result]:
    for case, is_stock, at_most in (("", True, 1.05), (", with a custom processor", False, 1.15)):
        found: dict[bool, list[tuple[float, float, int]]] = {True: [], False: []}
        for is_traced in ([True, False, False, True] * _ROUNDS)[: 2 * _ROUNDS]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found[is_traced].append(pool.submit(_serve, receiver, is_traced, is_stock).result())
            receiver.expect(found[is_traced][-1][2])
        for place, measure in enumerate(("the slowest 2%", "the 2% slowest for their length")):
            ours, rival = ([one[place] for one in found[side]] for side in (True, False))
            yield Result(
                f"ONNX Runtime MiniLM, {measure}{case}", ours, HAND_WRITTEN, rival, at_most
            )
