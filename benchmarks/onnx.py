"""MiniLM on ONNX Runtime, on one thread; and how true a run's own times are."""

import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper

import otel_infer as oi
from benchmarks.measuring import Result
from benchmarks.receiver import Receiver
from benchmarks.service import HAND_WRITTEN, Service, alternate
from otel_infer import testing
from otel_infer._core import core

_BARE_RUN = onnxruntime.InferenceSession.run
_BLOCKS = 9
MINILM_NODES = 180  # or more, by the version's optimiser


def feeds_of(tokens: int) -> dict[str, Any]:
    ids = np.arange(1000, 1000 + tokens)[None]
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def load_session(model: bytes | None = None, profile_prefix: str | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, profile_prefix
    source = model or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return onnxruntime.InferenceSession(source, options)


def _checked(session: Any, run: Callable[..., Any], lengths: list[int]) -> Callable[[], None]:
    feeds = map(feeds_of, lengths)
    cases = itertools.cycle([(one, _BARE_RUN(session, None, one)[0].tobytes()) for one in feeds])

    def call() -> None:
        given, expected = next(cases)
        if run(session, None, given)[0].tobytes() != expected:
            raise SystemExit("an output changed: the measurement is void")

    return call


def _measure(
    receiver: Receiver, session: Any, settings: dict[str, Any], runs: int, lengths: list[int]
) -> tuple[list[float], list[float]]:
    """One session serves both rivals, since two differ by where their weights lie in memory."""
    with Service(receiver, settings) as ours, Service(receiver) as theirs:
        ours.call = _checked(session, type(ours.telemetry.instrument(session)).run, lengths)
        theirs.call = _checked(session, _BARE_RUN, lengths)
        costs = alternate(ours, theirs, _BLOCKS, runs)
    receiver.expect(ours.spans + theirs.spans)
    if list(settings) == ["otlp_endpoint"] and ours.job_spans < _BLOCKS * runs * MINILM_NODES:
        raise SystemExit("not every run has its nodes: the measurement is void")
    return costs


class _ClockAlone:
    """Stands in for the gauge, and reads no vitals."""

    def __init__(self, brief_ns: int = 0) -> None:
        self.start_ns = time.monotonic_ns()

    def stop(self) -> None:
        self.end_ns = time.monotonic_ns()


def _with_gauge(gauge: type, call: Callable[[], None]) -> None:
    core.Gauge = gauge
    call()


def cost_of_verdicts(receiver: Receiver) -> Result:
    """Both sides record every node, and export none. The rival has no judge and no gauge."""
    session, settings = load_session(), {"detail": oi.Detail(keep_if_failed=True)}
    with (
        Service(receiver, settings) as ours,
        Service(receiver, settings) as theirs,
        patch.object(core, "Gauge", core.Gauge),
    ):
        theirs.telemetry._route.judge = None
        for service, gauge in ((ours, core.Gauge), (theirs, _ClockAlone)):
            call = _checked(session, type(service.telemetry.instrument(session)).run, [16])
            service.call = partial(_with_gauge, gauge, call)
        costs = alternate(ours, theirs, _BLOCKS, 300)
    receiver.expect(ours.spans + theirs.spans)
    measure = "ONNX Runtime MiniLM, with vitals, baseline and verdict"
    return Result(measure, costs[0], "the same without them", costs[1], 1.015)


def _spans_and_bare_times(session: Any, feeds: Any, runs: int) -> tuple[list[Any], list[float]]:
    """With every run detailed, beneath a request's span."""
    bare: list[float] = []
    with testing.capture() as captured:
        captured.telemetry.instrument(session)
        for _ in range(runs):
            with captured.tracer.start_as_current_span("request"):
                started = time.monotonic_ns()
                _BARE_RUN(session, None, feeds)
                bare.append(time.monotonic_ns() - started)
            with captured.tracer.start_as_current_span("request"):
                session.run(None, feeds)
    return [span for span in captured.spans if span.name != "request"], bare


def _tiny_nodes() -> Result:
    kinds, tensor = itertools.cycle(["Sin", "Cos", "Tanh"]), helper.make_tensor_value_info
    nodes = [helper.make_node(next(kinds), [f"t{n}"], [f"t{n + 1}"]) for n in range(60)]
    ends = ([tensor(name, TensorProto.FLOAT, [8])] for name in ("t0", "t60"))
    graph, opsets = helper.make_graph(nodes, "tiny", *ends), [helper.make_opsetid("", 17)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    spans, bare = _spans_and_bare_times(load_session(model), {"t0": np.ones(8, np.float32)}, 1000)
    if len(spans) != 61 * len(bare):
        raise SystemExit("not every run has its nodes: the measurement is void")
    own = statistics.median(s.end_time - s.start_time for s in spans if s.name == "infer tiny")
    measure = "ONNX Runtime, the median run span of 60 tiny nodes"
    return Result(measure, [own], "the bare call", [statistics.median(bare)], at_most=1.25)


def _uncovered(session: Any) -> Result:
    whole: dict[int, float] = {}
    outside: dict[int, float] = {}
    for span in _spans_and_bare_times(session, feeds_of(16), 100)[0]:
        trace, duration = span.context.trace_id, span.end_time - span.start_time
        if span.name == "infer model":
            whole[trace] = outside[trace] = duration
        else:
            outside[trace] -= duration
    measure = "ONNX Runtime MiniLM, time in no node"
    return Result(measure, list(outside.values()), "the run's span", list(whole.values()), 0.05)


def results(receiver: Receiver) -> Iterator[Result]:
    session, direct = load_session(), {"otlp_endpoint": receiver.endpoint}
    looking_back = oi.Detail(keep_if_slow="auto", keep_if_failed=True, per_second=1)
    many = random.Random(0).sample(range(4, 68), 64)
    cases = (
        ("every node of every run, sent directly", direct, 200, [16], 1.15),
        ("the same at 64 lengths from 4 to 67 tokens", direct, 64, many, None),
        ("slow and failed runs, replayed", {"detail": looking_back}, 300, [16], None),
        ("1% of runs, sent directly", {**direct, "detail": oi.Detail(ratio=0.01)}, 300, [16], 1.04),
        ("replayed at the default budget", {}, 400, [16], 1.06),
    )
    for case, settings, runs, lengths, at_most in cases:
        ours, rival = _measure(receiver, session, settings, runs, lengths)
        yield Result(f"ONNX Runtime MiniLM, {case}", ours, HAND_WRITTEN, rival, at_most)
    with patch.dict(os.environ, OTEL_INFER_NATIVE_HOOKS="false"):
        ours, rival = _measure(receiver, session, direct, 50, [16])
    measure = "ONNX Runtime MiniLM, every run, without the step hook"
    yield Result(measure, ours, HAND_WRITTEN, rival)
    yield _uncovered(session)
    yield _tiny_nodes()
