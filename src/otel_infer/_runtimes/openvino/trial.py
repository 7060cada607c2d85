"""Checks the collector against OpenVINO's profiler. trial_host.py runs this in its own process."""

import os
from typing import Any, Final

NOT_IMPORTED: Final = ("openvino.tools.ovc",)  # It is slow to import.


def _compile_model(openvino: Any, hint: str) -> Any:
    opset = openvino.opset13
    x = opset.parameter([2, 8], openvino.Type.f32)
    last = opset.softmax(opset.cum_sum(x, 1, name="first"), 1, name="last")
    settings = {"PERF_COUNT": True, "PERFORMANCE_HINT": hint, "INFERENCE_NUM_THREADS": 2}
    settings["INFERENCE_PRECISION_HINT"] = "f32"  # so that no conversions are added
    return openvino.Core().compile_model(openvino.Model([last], [x]), "CPU", settings)


def _check_nodes(compiled: Any, core: Any, collector: Any) -> None:
    """Raise unless the collector records the nodes that the profiler does, of one request only."""
    untraced = compiled.create_infer_request()
    request, handles = collector.capture_requests(compiled.create_infer_request)
    if len(handles) != 1:
        raise RuntimeError("it does not name its requests to ITT; 2026.4 and later do")
    for start in (request.infer, request.start_async):
        buffer = core.Buffer()
        claim = collector.claim(handles[0], buffer.handle())
        untraced.infer()  # It must leave no trace.
        start()
        request.wait()
        inferences, ended_ns = collector.outcome(claim)
        del claim
        ids, _, _, _, outcomes, _ = buffer.read(0, 0)
        # Its profiler calls a node that took under a microsecond "not run".
        expected = [
            collector.key(node.node_name.encode())
            for node in request.profiling_info
            if node.node_name in ("first", "last") or node.status == node.Status.EXECUTED
        ]
        seen = memoryview(ids).cast("I").tolist()
        if inferences != 1 or not ended_ns or any(outcomes) or not seen or seen != expected:
            # From 2026.1 to 2026.3, every node goes by the name of the first that ever ran.
            raise RuntimeError("ITT and its profiler name different nodes, as before 2026.4")


def main(openvino: Any, core: Any, collector: Any, plugin: str) -> None:
    collector.attach(os.fsencode(plugin), core.API)
    for hint in ("LATENCY", "THROUGHPUT"):
        _check_nodes(_compile_model(openvino, hint), core, collector)
