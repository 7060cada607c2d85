"""MobileNet v1 on LiteRT, on one thread."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import interpreter as litert

import otel_infer as oi
from benchmarks.measuring import Result
from benchmarks.receiver import Receiver
from benchmarks.service import HAND_WRITTEN, Service, alternate
from otel_infer.litert import Interpreter

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.litert_models import mobilenet

_BLOCKS = 7
_IMAGE = np.random.default_rng(0).uniform(-1, 1, (1, 224, 224, 3)).astype(np.float32)
_XNNPACK = litert.OpResolverType.AUTO
_BUILTIN = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


def _classifier(kind: Any, resolver: Any) -> tuple[Any, Callable[[], bytes]]:
    made = kind(model_content=mobilenet(), num_threads=1, experimental_op_resolver_type=resolver)
    made.allocate_tensors()
    image, scores = made.get_input_details()[0]["index"], made.get_output_details()[0]["index"]

    def classify() -> bytes:
        made.set_tensor(image, _IMAGE)
        made.invoke()
        return made.get_tensor(scores).tobytes()

    return made, classify


def _checked(classify: Callable[[], bytes], expected: bytes) -> Callable[[], None]:
    def call() -> None:
        if classify() != expected:
            raise SystemExit("an output changed: the measurement is void")

    return call


def _measure(
    receiver: Receiver, settings: dict[str, Any], resolver: Any, runs: int
) -> tuple[list[float], list[float]]:
    """The rival has an interpreter of its own, without our delegate."""
    timed, classify = _classifier(Interpreter, resolver)
    _, plain = _classifier(litert.Interpreter, resolver)
    if not timed._delegates:
        raise SystemExit("the delegate is missing: the measurement is void")
    with Service(receiver, settings) as ours, Service(receiver) as theirs:
        ours.telemetry.instrument(timed, name="model")
        ours.call, theirs.call = _checked(classify, plain()), _checked(plain, plain())
        costs = alternate(ours, theirs, _BLOCKS, runs)
    receiver.expect(ours.spans + theirs.spans)
    jobs = 31 if resolver is _BUILTIN else 1
    if "otlp_endpoint" in settings and ours.job_spans < _BLOCKS * runs * jobs:
        raise SystemExit("not every run has its nodes: the measurement is void")
    return costs


def results(receiver: Receiver) -> Iterator[Result]:
    direct = {"otlp_endpoint": receiver.endpoint}
    looking_back = {"detail": oi.Detail(keep_if_slow="auto", keep_if_failed=True)}
    cases = (
        ("every run recorded and slow runs kept", looking_back, _XNNPACK, 80, 1.04),
        ("every run sent directly", direct, _XNNPACK, 40, None),
        ("the same without XNNPACK, as 31 nodes", direct, _BUILTIN, 20, None),
    )
    for case, settings, resolver, runs, at_most in cases:
        ours, rival = _measure(receiver, settings, resolver, runs)
        yield Result(f"LiteRT MobileNet, {case}", ours, HAND_WRITTEN, rival, at_most)
