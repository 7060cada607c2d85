"""MiniLM on ONNX Runtime, on one thread; and how true a run's own times are."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper

import otel_infer as oi
from benchmarks.measuring import Result
from benchmarks.receiver import Receiver
from benchmarks.service import (
    DEFAULT,
    EVERY_RUN,
    HAND_WRITTEN,
    RUNS_PER_BLOCK,
    WITH_METERS,
    Service,
    alternate,
    control_row,
    main_rows,
)
from otel_infer import testing

_BARE_RUN = onnxruntime.InferenceSession.run
_TINY = {"t0": np.ones(8, np.float32)}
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


def _checked(session: Any, run: Callable[..., Any], feeds: list[Any]) -> Callable[[], None]:
    cases = itertools.cycle([(one, _BARE_RUN(session, None, one)[0].tobytes()) for one in feeds])

    def call() -> None:
        given, expected = next(cases)
        if run(session, None, given)[0].tobytes() != expected:
            raise SystemExit("an output changed: the measurement is void")

    return call


@contextmanager
def _pair(
    receiver: Receiver,
    session: Any,
    feeds: list[Any],
    nodes: int,
    settings: dict[str, Any],
    has_meters: bool = False,
) -> Iterator[tuple[Service, Service]]:
    """One session serves both rivals, since two differ by where their weights lie in memory."""
    with (
        Service(receiver, settings, has_meters) as ours,
        Service(receiver, None, has_meters) as theirs,
    ):
        ours.call = _checked(session, type(ours.telemetry.instrument(session)).run, feeds)
        theirs.call = _checked(session, _BARE_RUN, feeds)
        yield ours, theirs
    receiver.expect(ours.spans + theirs.spans)
    # The first run is always kept.
    if ours.job_spans < nodes * (ours.requests if "detail" in settings else 1):
        raise SystemExit("runs lack their nodes: the measurement is void")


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


def _tiny_model(count: int) -> Any:
    kinds, tensor = itertools.cycle(["Sin", "Cos", "Tanh"]), helper.make_tensor_value_info
    nodes = [helper.make_node(next(kinds), [f"t{n}"], [f"t{n + 1}"]) for n in range(count)]
    ends = ([tensor(name, TensorProto.FLOAT, [8])] for name in ("t0", f"t{count}"))
    graph, opsets = helper.make_graph(nodes, "tiny", *ends), [helper.make_opsetid("", 17)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    return load_session(model.SerializeToString())


def _long_loop(receiver: Receiver) -> Result:
    tensor, number, flag = helper.make_tensor_value_info, TensorProto.INT64, TensorProto.BOOL
    steps = [helper.make_node("Sin", [f"b{n}"], [f"b{n + 1}"]) for n in range(5)]
    ends = [[tensor("go", flag, []), tensor(name, TensorProto.FLOAT, [8])] for name in ("b0", "b5")]
    body = helper.make_graph(steps, "body", [tensor("i", number, []), *ends[0]], ends[1])
    loop = helper.make_node("Loop", ["turns", "", "t0"], ["y"], body=body)
    given = [tensor("turns", number, []), tensor("t0", TensorProto.FLOAT, [8])]
    graph = helper.make_graph([loop], "loop", given, [tensor("y", TensorProto.FLOAT, [8])])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session, feeds = load_session(model.SerializeToString()), {**_TINY, "turns": np.array(100_000)}
    with Service(receiver, {}) as traced, Service(receiver) as theirs:
        traced.call = _checked(session, type(traced.telemetry.instrument(session)).run, [feeds])
        theirs.call = _checked(session, _BARE_RUN, [feeds])
        ours, rival = alternate(traced, theirs, 9, 8, warm_up=1)
    receiver.expect(traced.spans + theirs.spans)
    return Result(
        "ONNX Runtime, a Loop of 500,000 tiny nodes, the default", ours, HAND_WRITTEN, rival
    )


def _tiny_nodes() -> Result:
    spans, bare = _spans_and_bare_times(_tiny_model(60), _TINY, 1000)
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
    name, session = "ONNX Runtime MiniLM", load_session()
    pair = partial(_pair, receiver, session, [feeds_of(16)], MINILM_NODES)
    yield control_row(receiver, name, _checked(session, _BARE_RUN, [feeds_of(16)]))
    targets = {DEFAULT: 1, WITH_METERS: 1.01, EVERY_RUN: 1.02}
    yield from main_rows(name, pair, RUNS_PER_BLOCK, targets)
    yield from main_rows(name, pair, RUNS_PER_BLOCK, {DEFAULT: 1.02, EVERY_RUN: 1.03}, threads=8)
    mixed = list(map(feeds_of, random.Random(0).sample(range(4, 68), 64)))
    for way, settings in ((DEFAULT, {}), (EVERY_RUN, {"detail": oi.Detail()})):
        with _pair(receiver, session, mixed, MINILM_NODES, settings) as services:
            ours, rival = alternate(*services, 7, 128)
        yield Result(f"ONNX Runtime MiniLM, {way}, at 64 lengths", ours, HAND_WRITTEN, rival)
    with _pair(receiver, _tiny_model(20), [_TINY], 20, {}) as services:
        ours, rival = alternate(*services, 9, 900)  # More would overfill the rival's queue.
    yield Result("ONNX Runtime, 20 tiny nodes, the default", ours, HAND_WRITTEN, rival, 1)
    yield _long_loop(receiver)
    yield _uncovered(session)
    yield _tiny_nodes()
