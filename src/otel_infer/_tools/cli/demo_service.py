"""The demo's model, and a small service in which a few requests are really slowed."""

import asyncio
import gc
import textwrap
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Final

import click
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from otel_infer._model import attributes as names
from otel_infer._model.records import Record
from otel_infer._setup.telemetry import Telemetry
from otel_infer._tools.analysis.breakdown import make_report
from otel_infer._tools.analysis.samples import Samples
from otel_infer._tools.cli import common
from otel_infer._tools.cli.measurement import Measurement
from otel_infer._tools.profiling.loading import LoadOptions
from otel_infer._tools.profiling.onnxruntime import open_session
from otel_infer._tools.telemetry import CommandTelemetry
from otel_infer._util.text import printable

BOXES: Final = 12_000
_MIN_BASELINE_RUNS: Final = 20
_BATCH_SIZE: Final = 8
_BLOCKING_REQUESTS: Final = 24


def add_suppression(graph: onnx.GraphProto) -> None:
    """Add a detector's last step, whose time grows with the square of the new input `most`."""
    corners = np.arange(BOXES, dtype=np.float32)[None, :, None] * 2 + np.array([0, 0, 1, 1], "f")
    constants = {"boxes": corners, "scores": np.ones((1, 1, BOXES), np.float32)}
    graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in constants.items())
    graph.node.append(
        helper.make_node("NonMaxSuppression", [*constants, "most"], ["found"], "suppress")
    )
    graph.input.append(helper.make_tensor_value_info("most", TensorProto.INT64, [1]))
    graph.output.append(helper.make_tensor_value_info("found", TensorProto.INT64, [None, 3]))


def write_demo_model(path: Path, with_suppression: bool = False) -> None:
    """Write a small convolutional classifier with random weights, as an ONNX file."""
    generator = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[TensorProto] = []

    def weight(name: str, *shape: int) -> str:
        values = generator.normal(0, 0.05, shape).astype(np.float32)
        weights.append(numpy_helper.from_array(values, name))
        return name

    def node(op_type: str, name: str, *inputs: str, **attributes: list[int]) -> str:
        nodes.append(
            helper.make_node(op_type, inputs, [name], name, None, None, None, **attributes)
        )
        return name

    tensor, channels = "image", 3
    for stage, width in enumerate((16, 32, 64), 1):
        kernel = weight(f"conv{stage}.weight", width, channels, 3, 3)
        tensor = node("Conv", f"conv{stage}", tensor, kernel, pads=[1, 1, 1, 1])
        tensor = node("Relu", f"relu{stage}", tensor)
        tensor = node("MaxPool", f"pool{stage}", tensor, kernel_shape=[2, 2], strides=[2, 2])
        channels = width
    tensor = node("Flatten", "flatten", tensor)
    tensor = node("Gemm", "hidden", tensor, weight("hidden.weight", channels * 12 * 12, 128))
    tensor = node("Tanh", "tanh", tensor)
    tensor = node("Gemm", "logits", tensor, weight("logits.weight", 128, 10))
    tensor = node("Softmax", "probabilities", tensor)

    graph = helper.make_graph(
        nodes,
        "demo",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 96, 96])],
        [helper.make_tensor_value_info(tensor, TensorProto.FLOAT, ["batch", 10])],
        weights,
    )
    if with_suppression:
        add_suppression(graph)
    # Pinned, since the onnx package can be newer than ONNX Runtime.
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path)


class _DemoService:
    def __init__(self, measurement: Measurement, path: Path, telemetry: Telemetry) -> None:
        session = open_session(LoadOptions(path, measurement.threads or 1, (), True))
        self._session = telemetry.instrument(session, name=measurement.name)
        self._images = np.random.default_rng(0).random((8 * _BATCH_SIZE, 3, 96, 96), np.float32)

    def request(self, images: int = _BATCH_SIZE, boxes: int = 1) -> None:
        self._session.run(None, {"image": self._images[:images], "most": np.array([boxes])})

    def request_beside(self, background: Callable[[], object]) -> None:
        """Make a request while another thread calls `background`.

        That thread may get no core until the run is over, and then the request is made again.
        """
        started, is_working = threading.Event(), threading.Event()

        def work() -> None:
            started.wait()
            is_working.set()
            background()

        (thread := threading.Thread(target=work, name="parser")).start()
        started.set()
        self.request()
        while not is_working.is_set():
            self.request()
        thread.join()

    def request_during_gc(self) -> None:
        heap: list[list[int]] = [[] for _ in range(500_000)]
        self.request_beside(gc.collect)
        del heap

    async def requests_from_a_coroutine(self) -> None:
        for _ in range(_BLOCKING_REQUESTS):
            self.request(images=8 * _BATCH_SIZE)


def serve(measurement: Measurement, path: Path) -> None:
    """Serve ordinary requests with a slow one after each stretch, and print the verdicts."""
    settings, samples, records = measurement.checked_settings(), Samples(), list[Record]()
    telemetry = CommandTelemetry(settings, report=samples.add, verdicts=records.append)
    telemetry.open_files()
    try:
        service = _DemoService(measurement, path, telemetry)
        slow_requests: dict[str, Callable[[], None]] = {
            "A batch of eight times the usual size": lambda: service.request(
                images=8 * _BATCH_SIZE
            ),
            "A garbage collection": service.request_during_gc,
            "A busy Python thread": lambda: service.request_beside(lambda: sum(range(4_000_000))),
            "Thousands of boxes to keep": lambda: service.request(boxes=BOXES),
        }
        ordinary = max(measurement.runs, _MIN_BASELINE_RUNS)
        click.echo(f"Serving {measurement.name}: {ordinary} ordinary requests before each slow one")
        ends_ns = {}
        for description, slow_request in slow_requests.items():
            for _ in range(ordinary):
                service.request()
            slow_request()
            ends_ns[description] = time.monotonic_ns()
        asyncio.run(service.requests_from_a_coroutine())
    finally:
        delivered = telemetry.shutdown()
    measurement.write_page(make_report(samples), [], telemetry, settings)
    click.echo(f"To look into the slowest request: otel-infer explain {measurement.out}")
    records.sort(key=lambda record: record.start_ns)
    click.echo("\nWhat was done to four requests, and the verdict on each one's span:")
    for description, end_ns in ends_ns.items():
        attributes = [one for one in records if one.start_ns < end_ns][-1].run.attributes
        cause = attributes.get(names.SLOW_CAUSE, "not called slow")
        _print_paragraph(f"{description}: {cause}", attributes.get(names.SLOW_EXPLANATION, ""))
    click.echo(f"\nThen {_BLOCKING_REQUESTS} requests were made from a coroutine. The findings:")
    for finding in telemetry.findings():
        _print_paragraph(f"{finding.kind}:", finding.explanation, finding.remedy)
    measurement.check_delivered(telemetry, delivered)


def _print_paragraph(heading: str, *sentences: object) -> None:
    click.echo(f"\n{heading}")
    for sentence in filter(None, sentences):
        text, width = printable(str(sentence)), common.terminal_width()
        click.echo(textwrap.fill(text, width, initial_indent="  ", subsequent_indent="  "))
