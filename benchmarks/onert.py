"""A stack of dense layers on onert, on one thread; and whether its memory grows."""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import otel_infer as oi
from benchmarks.measuring import Result
from benchmarks.receiver import Receiver
from benchmarks.service import HAND_WRITTEN, Service, alternate

_BLOCKS, _RUNS = 9, 100
_LAYERS, _WIDTH, _ROWS = 48, 256, 16
_LOOKING_BACK = {"detail": oi.Detail(keep_if_slow="auto", keep_if_failed=True)}


def _session(layers: int, width: int, rows: int) -> tuple[Any, list[Any]]:
    import onert

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import onert_models

    with tempfile.TemporaryDirectory() as folder:
        model = onert_models.dense(layers, width, rows)
        session = onert.infer.session(onert_models.write(Path(folder, "dense.tflite"), model))
    return session, [np.ones((rows, width), np.float32)]


def _checked(session: Any, infer: Callable[..., Any], inputs: list[Any]) -> Callable[[], None]:
    expected = sys.modules["onert"].infer.session.infer(session, inputs)[0].tobytes()

    def call() -> None:
        if infer(session, inputs)[0].tobytes() != expected:
            raise SystemExit("an output changed: the measurement is void")

    return call


def _measure(receiver: Receiver, settings: dict[str, Any]) -> tuple[list[float], list[float]]:
    """One session serves both, since two differ by where their weights lie in memory. The rival's
    runs get no observer, so the hook costs them three tests a run.
    """
    session, inputs = _session(_LAYERS, _WIDTH, _ROWS)
    with Service(receiver, settings) as ours, Service(receiver) as theirs:
        theirs.call = _checked(session, type(session).infer, inputs)
        ours.call = _checked(session, type(ours.telemetry.instrument(session)).infer, inputs)
        costs = alternate(ours, theirs, _BLOCKS, _RUNS)
    receiver.expect(ours.spans + theirs.spans)
    # The first run is always kept.
    if ours.job_spans < 2 * _LAYERS * (1 if settings is _LOOKING_BACK else _BLOCKS * _RUNS):
        raise SystemExit("runs lack their jobs: the measurement is void")
    if min(costs[1]) < 5e6:
        print("onert's model takes under 5 ms here, so its target is harder.", file=sys.stderr)
    return costs


def _memory(receiver: Receiver) -> Result:
    """onert's own tracing would keep every job of every run."""
    session, inputs = _session(_LAYERS, 8, 1)
    resident = []
    with Service(receiver, _LOOKING_BACK) as service:
        service.call = _checked(session, type(service.telemetry.instrument(session)).infer, inputs)
        for blocks in (10, 40):
            for _ in range(blocks):
                for _ in range(500):
                    service.request()
                service.flush()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            resident.append(pages * os.sysconf("SC_PAGESIZE"))
    receiver.expect(service.spans)
    measure = "onert, resident memory after 25,000 recorded runs"
    return Result(measure, resident[1:], "after 5,000", resident[:1], 1.05, unit="bytes")


def results(receiver: Receiver) -> Iterator[Result]:
    if importlib.util.find_spec("onert") is None:
        print("onert is left out: it is not installed for this Python.", file=sys.stderr)
        return
    yield _memory(receiver)
    cases = (
        ("every run recorded, slow and failed runs kept", _LOOKING_BACK, 1.04),
        ("every job of every run, sent directly", {"otlp_endpoint": receiver.endpoint}, None),
    )
    for case, settings, at_most in cases:
        ours, rival = _measure(receiver, settings)
        yield Result(f"onert, {2 * _LAYERS} jobs, {case}", ours, HAND_WRITTEN, rival, at_most)
