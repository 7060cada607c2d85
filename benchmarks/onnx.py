"""MiniLM on ONNX Runtime, on one thread; and how true a run's own times are."""

import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
from benchmarks.service import HAND_WRITTEN, LOOKING_BACK, Service, alternate, main_rows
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


@contextmanager
def _pair(
    receiver: Receiver, session: Any, lengths: list[int], settings: dict[str, Any]
) -> Iterator[tuple[Service, Service]]:
    """One session serves both rivals, since two differ by where their weights lie in memory."""
    with Service(receiver, settings) as ours, Service(receiver) as theirs:
        ours.call = _checked(session, type(ours.telemetry.instrument(session)).run, lengths)
        theirs.call = _checked(session, _BARE_RUN, lengths)
        yield ours, theirs
    receiver.expect(ours.spans + theirs.spans)
    # The first run is always kept.
    if ours.job_spans < MINILM_NODES * (ours.requests if "otlp_endpoint" in settings else 1):
        raise SystemExit("runs lack their nodes: the measurement is void")


def _fixed_cost(receiver: Receiver, session: Any) -> Result:
    """The same runs, less the time inside ONNX Runtime, which leaves the caches as cold."""
    inside: dict[bool, int] = {True: 0, False: 0}
    outside: dict[bool, list[float]] = {True: [], False: []}
    native, feeds = session._sess, feeds_of(16)

    class Timed:
        def __getattr__(self, name: str) -> Any:
            return getattr(native, name)

        def run(self, *given: Any) -> Any:
            inside[traced] -= time.thread_time_ns()
            outputs = native.run(*given)
            inside[traced] += time.thread_time_ns()
            return outputs

    with (
        patch.object(session, "_sess", Timed()),
        Service(receiver, LOOKING_BACK) as ours,
        Service(receiver) as theirs,
    ):
        ours.call = partial(ours.telemetry.instrument(session).run, None, feeds)
        theirs.call = partial(_BARE_RUN, session, None, feeds)
        for _ in range(1 + _BLOCKS):
            whole = dict(inside)
            for traced in [True, False, False, True] * 75:
                whole[traced] -= time.thread_time_ns()
                (ours if traced else theirs).request()
                whole[traced] += time.thread_time_ns()
            for side, costs in outside.items():
                costs.append((whole[side] - inside[side]) / 150)
        ours.flush()
        theirs.flush()
    receiver.expect(ours.spans + theirs.spans)
    measure = "ONNX Runtime MiniLM, a request's CPU time outside the runtime, before export"
    return Result(measure, outside[True][1:], HAND_WRITTEN, outside[False][1:])


class _ClockAlone:
    """Stands in for the gauge, and reads no vitals."""

    def __init__(self, brief_ns: int = 0) -> None:
        self.start_ns = time.monotonic_ns()

    def stop(self) -> None:
        self.end_ns = time.monotonic_ns()


def _with_gauge(gauge: type, call: Callable[[], None]) -> None:
    core.RunCounters = gauge
    call()


def cost_of_verdicts(receiver: Receiver) -> Result:
    """Both sides record every node, and export none. The rival has no judge and no gauge."""
    session, settings = load_session(), {"detail": oi.Detail(keep_if_failed=True)}
    with (
        Service(receiver, settings) as ours,
        Service(receiver, settings) as theirs,
        patch.object(core, "RunCounters", core.RunCounters),
    ):
        theirs.telemetry._route.judge = None
        for service, gauge in ((ours, core.RunCounters), (theirs, _ClockAlone)):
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
    pair = partial(_pair, receiver, session, [16])
    yield from main_rows("ONNX Runtime MiniLM", pair, receiver, 256, (1.03, 1.07, 1.08))
    yield _fixed_cost(receiver, session)
    with _pair(receiver, session, random.Random(0).sample(range(4, 68), 64), direct) as services:
        ours, rival = alternate(*services, 7, 64)
    measure = "ONNX Runtime MiniLM, every run, directly, at 64 lengths from 4 to 67 tokens"
    yield Result(measure, ours, HAND_WRITTEN, rival)
    with patch.dict(os.environ, OTEL_INFER_NATIVE_HOOKS="false"), pair(direct) as services:
        ours, rival = alternate(*services, 5, 50)
    measure = "ONNX Runtime MiniLM, every run, directly, without the step hook"
    yield Result(measure, ours, HAND_WRITTEN, rival)
    yield _uncovered(session)
    yield _tiny_nodes()
