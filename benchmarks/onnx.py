"""MiniLM on ONNX Runtime, at 16 tokens and on one thread."""

import functools
import itertools
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import otel_infer as oi
from benchmarks.measuring import Result, alternate
from benchmarks.receiver import Receiver
from benchmarks.spans import stock_provider
from otel_infer import testing
from otel_infer._runtimes.onnxruntime.switch import find_switch

_BARE_RUN = onnxruntime.InferenceSession.run
_BURST, _BLOCKS = 15, 9
_IDS = np.arange(1000, 1016)[None]
FEEDS = {"input_ids": _IDS, "attention_mask": np.ones_like(_IDS), "token_type_ids": 0 * _IDS}


def load_session(profile_prefix: str | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, profile_prefix
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return onnxruntime.InferenceSession(path, options)


def _profiling(folder: str) -> Any:
    switch, options = find_switch(), onnxruntime.RunOptions()
    assert not isinstance(switch, str), switch
    switch.enable(options, f"{folder}/run")
    return options


def _checked(session: Any, run: Callable[[], Any]) -> Callable[[], None]:
    expected = _BARE_RUN(session, None, FEEDS)[0].tobytes()

    def call() -> None:
        if run()[0].tobytes() != expected:
            raise SystemExit("an output changed: the measurement is void")

    return call


def _measure(
    receiver: Receiver,
    session: Any,
    detail: oi.Detail | None,
    rival: Callable[[], Any],
    runs: int,
) -> tuple[list[float], list[float]]:
    """Without a `detail`, spans are replayed through a stock provider at the default budget.

    One session serves both rivals, since two differ by where their weights lie in memory.
    """
    ours, rival = _checked(session, lambda: session.run(None, FEEDS)), _checked(session, rival)
    with ExitStack() as stack:
        provider = None if detail else stock_provider(receiver, stack)
        settings = {"otlp_endpoint": receiver.endpoint, "detail": detail} if detail else {}
        telemetry = stack.enter_context(oi.configure(tracer_provider=provider, **settings))
        telemetry.instrument(session)

        def flush() -> None:
            if not telemetry.flush(60) or (provider and not provider.force_flush()):
                raise SystemExit("spans were dropped: the measurement is void")

        alternate(ours, rival, flush, 1, _BURST)  # the first burst
        costs = alternate(ours, rival, flush, _BLOCKS, runs)
    exported = telemetry.stats()["otlp" if detail else "provider"].exported
    receiver.expect(exported if detail else exported + _BURST + _BLOCKS * runs)
    return costs


def _sdk_alone(receiver: Receiver, session: Any, run: Callable[[], object]) -> Result:
    """The floor under replay, with no code of ours running: a stock span for each run, and each
    second the export of one run's job spans, which were made beforehand.
    """
    with testing.capture() as captured:
        captured.telemetry.instrument(session).run(None, FEEDS)
    jobs = [span for span in captured.spans if span.parent is not None]
    with ExitStack() as stack:
        provider = stock_provider(receiver, stack)
        tracer, attributes = provider.get_tracer("stock"), {"model": "m", "runtime": "r"}
        started, seconds = time.monotonic(), 0

        def in_a_span() -> None:
            nonlocal seconds
            with tracer.start_as_current_span("infer model", attributes=attributes):
                run()
            if time.monotonic() > started + seconds + 1:
                seconds += 1
                for span in jobs:
                    provider._active_span_processor.on_end(span)

        theirs, bare = alternate(in_a_span, run, provider.force_flush, _BLOCKS, 400)
    receiver.expect(_BLOCKS * 400 + seconds * len(jobs))
    return Result("The same spans through the SDK alone, for comparison", theirs, "bare", bare)


def _many_shapes(receiver: Receiver, session: Any, folder: str) -> Result:
    """As in a service. Each length makes jobs of its own, which the first block meets."""
    lengths = random.Random(0).sample(range(4, 68), 64)
    feeds = [{name: np.resize(ids, (1, n)) for name, ids in FEEDS.items()} for n in lengths]
    for_us, for_rival, options = itertools.cycle(feeds), itertools.cycle(feeds), _profiling(folder)
    with oi.configure(otlp_endpoint=receiver.endpoint) as telemetry:
        telemetry.instrument(session)
        ours, rival = alternate(
            lambda: session.run(None, next(for_us)),
            lambda: _BARE_RUN(session, None, next(for_rival), options),
            telemetry.flush,
            6,
            len(feeds),
        )
    receiver.expect(telemetry.stats()["otlp"].exported)
    return Result("The same, at 64 lengths from 4 to 67 tokens", ours[1:], "the same", rival[1:])


def results(receiver: Receiver) -> Iterator[Result]:
    session = load_session()

    def bare() -> object:
        return _BARE_RUN(session, None, FEEDS)

    ours, rival = _measure(receiver, session, oi.Detail(ratio=0.01), bare, 300)
    yield Result("ONNX Runtime MiniLM, detail on 1% of runs", ours, "bare", rival, at_most=1.04)
    ours, rival = _measure(receiver, session, None, bare, 400)
    yield Result("ONNX Runtime MiniLM, replayed at the default budget", ours, "bare", rival, 1.06)
    yield _sdk_alone(receiver, session, bare)
    with tempfile.TemporaryDirectory() as folder:
        profiled = functools.partial(_BARE_RUN, session, None, FEEDS, _profiling(folder))
        ours, rival = _measure(receiver, session, oi.Detail(), profiled, 50)
        name = "ONNX Runtime MiniLM, a detailed run"
        yield Result(name, ours, "its per-run profiler", rival, at_most=1.15)
        yield _many_shapes(receiver, session, folder)
