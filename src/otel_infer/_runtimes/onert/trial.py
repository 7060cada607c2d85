"""Proves the observer hook. trial_host.py runs this in a process of its own."""

import base64
import json
import os
import sys
import zlib
from collections import Counter
from pathlib import Path
from typing import Any, Final

# Reshape(Dequantize(Quantize(While(x < 2, x + 1))), shape), as a compressed TFLite file.
MODEL: Final = zlib.decompress(
    base64.b64decode(
        "eNqFUz1PAkEQfQcLucAGiSGEgsLCQhMLPzAxNFoQK0oLC00s/AGGkEDpD7CwpDTG0sKCwtLfYG1hYWlpYYGsb3dn"
        "jwO5CJnczs282Xlv5poATo67e3C/CmqoIobmWdEDPaBJa9HyYrcKGEXAA89F2gX9CQMvtBvaB2PvkqtywKerBtSm"
        "xth6NVpD6jIVI3nm5AnBXtK2Bat+PFZJTsjv74LdVqVj37l9vyb31I0xSnDA9eEcdgc4y6rLiyvE1nw75dBzwcYm"
        "xgxpITcnPVv/O4PjOIPjlWgb9JH7ist5rs7xtLENucNOImakGPTydY4W+Xan2Xzt/BtuAzTKMn/pZ7Mpmlpcn5rd"
        "0do+1l6mg5Y6ticte2Tx67QtqfPFxDFtSOtEHldYqGP5aB7e+HyinQpni2/IfFRK14TPPnBgMri2Zru+wlMsXC3H"
        "joym5Tho5wQOsegR5odUn392i1/Us/lvZ8suqmc651QqL8xMOx2R5GbN7573hZ2zu9WhX/d162ltA/Y1le9q0C/K"
        "/kWpvLx7VUrmWVrY7Ufieh7XC/lRMseK45beqYbPPbcaHzhdfd04NUct6gTOA48ZLH5Dyv2BXxdJaT0="
    )
)
_FILE: Final = "trial.tflite"
_TEST: Final = [(1, None), (1, (0, "Comparison", "cpu", 9, 0, "[1], [1]", "[1]"))]
_JOBS: Final = [
    (0, (0, "While", "builtin", 8, 0, "[1]", "[1]")),
    *_TEST,
    (2, None),
    (2, (0, "Add", "cpu", 12, 0, "[1], [1]", "[1]")),
    *_TEST,
    (0, (1, "Quantize", "cpu", 5, 0, "[1]", "[1]")),
    (0, (2, "Dequantize", "cpu", 5, 1, "[1]", "[1]")),
    (0, (3, "Reshape", "cpu", -1, 0, "[1], [2]", "[1,1]")),
]


def _feeds(rows: int = 1) -> list[Any]:
    import numpy as np

    return [np.ones(1, np.float32), np.array([rows, 1], np.int32)]


class _Session:
    def __init__(self, onert: Any, core: Any, hook: Any) -> None:
        self.onerts, self._core, self._hook = onert.infer.session(_FILE), core, hook
        self._graphs = hook.new_graphs()
        if hook.model_path(self.onerts.session) != _FILE:
            raise RuntimeError("its sessions have an unknown layout")

    def run_async(self) -> None:
        self.onerts.run_async()
        self.onerts.wait()

    def fail(self) -> None:
        try:
            self.onerts.infer(_feeds(rows=3))
        except Exception:
            return
        raise RuntimeError("a run that must fail did not")

    def expect(self, call: Any, *given: Any, failures: int = 0) -> None:
        hook, graphs, buffer = self._hook, self._graphs, self._core.Buffer()
        hook.call(graphs, self.onerts.session, buffer.handle(), call, given, {})
        ids, _, _, _, outcomes, _ = buffer.read(0, 0)
        jobs = Counter(hook.describe(graphs, id) for id in memoryview(ids).cast("I"))
        if jobs != Counter(_JOBS) or sum(outcomes) != failures or any(hook.latest_run(graphs)):
            raise RuntimeError("the hook does not see the jobs that its model has")


def _compare_with_trace() -> None:
    events = json.loads(Path("trace.chrome.json").read_bytes())["traceEvents"]
    begun = [event for event in events if event.get("ph") == "B" and event["name"][0] == "@"]
    theirs = Counter(f"{event['tid'].partition(', ')[2]} {event['name']}" for event in begun)
    ours = Counter(f"${graph} subg, {job[2]} @{job[0]} {job[1]}" for graph, job in _JOBS if job)
    if theirs != ours:
        raise RuntimeError("the hook and its own trace do not see the same jobs")


def main(onert: Any, core: Any, hook: Any, folder: str) -> None:
    sys.path[:] = [str(Path(entry).absolute()) for entry in sys.path]  # It works in `folder`.
    os.environ.clear()  # onert's settings are all variables, and the program's must not count.
    os.chdir(folder)
    Path(_FILE).write_bytes(MODEL)
    hook.install(core.API)
    for executor in ("Linear", "Dataflow", "Parallel"):
        os.environ["EXECUTOR"] = executor
        session = _Session(onert, core, hook)
        session.expect(session.onerts.infer, _feeds())
        session.expect(session.run_async)
        if executor == "Linear":  # The others do not survive a failure.
            session.expect(session.fail, failures=1)
    if not os.fork():  # onert finishes writing its trace only as a process exits.
        os.environ["TRACING_MODE"] = "1"
        session = _Session(onert, core, hook)
        session.expect(session.onerts.infer, _feeds())
        return
    if os.wait()[1]:
        raise RuntimeError("the hook does not work beside its own tracing")
    _compare_with_trace()
    print("proven hook", flush=True)
