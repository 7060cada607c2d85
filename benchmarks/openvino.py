"""MiniLM on OpenVINO, on one thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from huggingface_hub import hf_hub_download

from benchmarks.measuring import Result
from benchmarks.onnx import feeds_of
from benchmarks.receiver import Receiver
from benchmarks.service import DEFAULT, EVERY_RUN, RUNS_PER_BLOCK, WITH_METERS, Service, main_rows
from otel_infer._runtimes.openvino import early

_MINILM_NODES = 100  # or more, by the version's optimiser


def _load_request() -> Any:
    early.prepare(native_hooks=True)
    import openvino

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    return openvino.Core().compile_model(path, "CPU", settings).create_infer_request()


@contextmanager
def _pair(
    receiver: Receiver, request: Any, settings: dict[str, Any], has_meters: bool = False
) -> Iterator[tuple[Service, Service]]:
    """One request serves both rivals. For the rival's calls, the plugin reports no node to us."""
    bare, feeds = type(request).infer, feeds_of(16)
    expected = bare(request, feeds)[0].tobytes()

    def checked(infer: Callable[..., Any]) -> Callable[[], None]:
        def call() -> None:
            if infer(request, feeds)[0].tobytes() != expected:
                raise SystemExit("an output changed: the measurement is void")

        return call

    with (
        Service(receiver, settings, has_meters) as ours,
        Service(receiver, None, has_meters) as theirs,
    ):
        ours.call = checked(type(ours.telemetry.instrument(request)).infer)
        theirs.call = checked(bare)
        yield ours, theirs
        ours.telemetry.uninstrument(request)
    receiver.expect(ours.spans + theirs.spans)
    # The first run is always kept.
    if ours.job_spans < _MINILM_NODES * (ours.requests if "detail" in settings else 1):
        raise SystemExit("runs lack their nodes: the measurement is void")


def results(receiver: Receiver) -> Iterator[Result]:
    pair = partial(_pair, receiver, _load_request())
    targets = {DEFAULT: 1, WITH_METERS: 1.01, EVERY_RUN: None}
    yield from main_rows("OpenVINO MiniLM", pair, RUNS_PER_BLOCK, targets)
