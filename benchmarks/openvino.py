"""MiniLM on OpenVINO, on one thread."""

from collections.abc import Callable, Iterator
from typing import Any

from huggingface_hub import hf_hub_download

import otel_infer as oi
from benchmarks.measuring import Result
from benchmarks.onnx import feeds_of
from benchmarks.receiver import Receiver
from benchmarks.service import HAND_WRITTEN, Service, alternate
from otel_infer._runtimes.openvino import early

_BLOCKS = 9
_MINILM_NODES = 100  # or more, by the version's optimiser


def _load_request() -> Any:
    early.prepare(native_hooks=True)
    import openvino

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    return openvino.Core().compile_model(path, "CPU", settings).create_infer_request()


def _measure(
    receiver: Receiver, request: Any, settings: dict[str, Any], runs: int
) -> tuple[list[float], list[float]]:
    """One request serves both rivals. For the rival's calls, the plugin reports no node to us."""
    bare, feeds = type(request).infer, feeds_of(16)
    expected = bare(request, feeds)[0].tobytes()

    def checked(infer: Callable[..., Any]) -> Callable[[], None]:
        def call() -> None:
            if infer(request, feeds)[0].tobytes() != expected:
                raise SystemExit("an output changed: the measurement is void")

        return call

    with Service(receiver, settings) as ours, Service(receiver) as theirs:
        ours.call = checked(type(ours.telemetry.instrument(request)).infer)
        theirs.call = checked(bare)
        costs = alternate(ours, theirs, _BLOCKS, runs)
        ours.telemetry.uninstrument(request)
    receiver.expect(ours.spans + theirs.spans)
    if "otlp_endpoint" in settings and ours.job_spans < _BLOCKS * runs * _MINILM_NODES:
        raise SystemExit("not every run has its nodes: the measurement is void")
    return costs


def results(receiver: Receiver) -> Iterator[Result]:
    request = _load_request()
    looking_back = oi.Detail(keep_if_slow="auto", keep_if_failed=True)
    cases = (
        # First, since it checks that the nodes are being recorded.
        ("every node of every run, sent directly", {"otlp_endpoint": receiver.endpoint}, 100, None),
        ("every run recorded, slow and failed runs kept", {"detail": looking_back}, 200, 1.04),
    )
    for case, settings, runs, at_most in cases:
        ours, rival = _measure(receiver, request, settings, runs)
        yield Result(f"OpenVINO MiniLM, {case}", ours, HAND_WRITTEN, rival, at_most)
