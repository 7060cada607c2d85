"""What the inference thread pays, and what a slice costs."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from viztracer import VizTracer

import otel_infer as oi
from benchmarks.measuring import Result, Round, cpu_ns, interleave
from benchmarks.pure_python import in_python
from benchmarks.receiver import Receiver
from benchmarks.spans import infer, make_jobs

_RUNS, _JOBS = 40, make_jobs(1000)
_CALLS = _RUNS * len(_JOBS)


def _thread_ns(loop: Callable[[], object]) -> int:
    started = time.thread_time_ns()
    loop()
    return time.thread_time_ns() - started


def _added_ns(loop: Callable[[], object], without: Callable[[], object]) -> float:
    return (_thread_ns(loop) - _thread_ns(without)) / len(_JOBS)


def _operator() -> None:
    pass


def _empty_loop() -> None:
    for _ in _JOBS:
        pass


def _calling_loop() -> None:
    for _ in _JOBS:
        _operator()


def _clock_loop(now: Callable[[], int] = time.monotonic_ns) -> None:
    for _ in _JOBS:
        now()
        now()


def _pair(receiver: Receiver, telemetry: oi.Telemetry | None = None) -> Round:
    telemetry = telemetry or oi.configure(otlp_endpoint=receiver.endpoint)

    def one_run() -> float:
        with telemetry.run("model") as run:

            def loop(
                begin: Callable[..., None] = run.begin, end: Callable[..., None] = run.end
            ) -> None:
                for job in _JOBS:
                    begin(job)
                    end(job)

            return _added_ns(loop, _empty_loop)

    def measure() -> float:
        cost = sum(one_run() for _ in range(_RUNS)) / _RUNS
        telemetry.flush(60)
        receiver.expect(_CALLS + _RUNS)
        return cost

    return measure


def _viztracer_call() -> float:
    tracer, added = VizTracer(verbose=0, register_global=False), 0
    for _ in range(_RUNS):
        added -= _thread_ns(_calling_loop)
        tracer.start()
        added += _thread_ns(_calling_loop)
        tracer.stop()
    return added / _CALLS


def _expect_slices(path: Path, at_least: int) -> None:
    document = json.loads(path.read_bytes())
    events = document["traceEvents"] if isinstance(document, dict) else document
    if sum(event["ph"] == "X" for event in events) < at_least:
        raise SystemExit(f"{path.name} lacks slices: the measurement is void")


def _our_file(path: Path) -> float:
    with oi.configure(chrome_trace=path) as telemetry:
        cost = cpu_ns(lambda: (infer(telemetry, _JOBS, _RUNS), telemetry.flush(60)), _CALLS)
    _expect_slices(path, _CALLS)
    return cost


def _viztracer_file(path: Path) -> float:
    tracer = VizTracer(verbose=0, register_global=False, file_info=False)

    def work() -> None:
        tracer.start()
        for _ in range(_RUNS):
            _calling_loop()
        tracer.stop()
        tracer.save(str(path))

    cost = cpu_ns(work, _CALLS)
    _expect_slices(path, _CALLS)
    return cost


def results(receiver: Receiver) -> Iterator[Result]:
    with ExitStack() as stack, tempfile.TemporaryDirectory() as folder:
        telemetry = stack.enter_context(oi.configure(otlp_endpoint=receiver.endpoint))
        rivals = {
            "pair": _pair(receiver, telemetry),
            "pair in Python": in_python(stack, _pair, receiver),
            "call": _viztracer_call,
            "floor": lambda: sum(_added_ns(_clock_loop, _empty_loop) for _ in range(_RUNS)) / _RUNS,
            "file": lambda: _our_file(Path(folder, "ours.json")),
            "file in Python": in_python(stack, partial, _our_file, Path(folder, "ours.json")),
            "their file": lambda: _viztracer_file(Path(folder, "viztracer.json")),
        }
        costs = interleave(rivals, 9)
    pair, added, saved = (
        "`begin` + `end`",
        "what VizTracer adds to a call",
        "VizTracer's record and save",
    )
    for measure, ours, name, rival, target in (
        (pair, "pair", added, "call", 0.5),
        (pair, "pair", "the floor: two clock reads from Python", "floor", None),
        (f"{pair}, pure Python", "pair in Python", added, "call", None),
        ("A slice to a Chrome trace", "file", saved, "their file", 1.0),
        ("A slice to a Chrome trace, pure Python", "file in Python", saved, "their file", None),
    ):
        yield Result(measure, costs[ours], name, costs[rival], at_most=target)
