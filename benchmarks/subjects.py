"""The models that causes are planted in."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download

import otel_infer as oi
from benchmarks.onnx import feeds_of
from benchmarks.plants import Work, seconds_of
from otel_infer._tools.cli.demo_service import BOXES, add_suppression, write_demo_model


class Subject:
    """`within` and `before` are done by the next run: in one of its jobs, and before them all."""

    name: str
    fixed, mixed, longest = 16, range(8, 49), 512
    runs_python = True
    within: Work | None = None
    before: Work | None = None

    def do(self, place: str) -> None:
        if work := getattr(self, place):
            setattr(self, place, None)
            work()

    def during_the_next_run(self, work: Work) -> None:
        if self.runs_python:
            self.within = work
        else:
            self.before = work

    def call(self, length: int) -> object:
        raise NotImplementedError


class _OnOnnxRuntime(Subject):
    """With a detector's last step beside it, whose time depends on an input's value."""

    runs_python = False
    feeds: Callable[[int], dict[str, Any]]

    def _open(self, model: onnx.ModelProto, telemetry: oi.Telemetry, threads: int) -> None:
        add_suppression(model.graph)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        self._most = 1
        quick, slow = (seconds_of(lambda n=n: self._with(n), 5) for n in (1, BOXES // 4))
        self._a_pair = (slow - quick) / (BOXES // 4) ** 2
        telemetry.instrument(self._session, name=self.name)

    def _with(self, most: int) -> None:
        self._most = most
        self.call(self.fixed)

    def slow_a_node(self, seconds: float) -> None:
        self._most = int((seconds / self._a_pair) ** 0.5)

    def call(self, length: int) -> object:
        most, self._most = self._most, 1
        feeds = {**self.feeds(length), "most": np.array([most])}
        self.do("before")
        return self._session.run(None, feeds)


class OnnxMiniLm(_OnOnnxRuntime):
    name, feeds = "MiniLM, ONNX Runtime", staticmethod(feeds_of)

    def __init__(self, telemetry: oi.Telemetry, threads: int) -> None:
        model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        self._open(model, telemetry, threads)


class OnnxClassifier(_OnOnnxRuntime):
    name = "An image classifier, ONNX Runtime"
    fixed, mixed, longest = 8, range(4, 17), 128

    def __init__(self, telemetry: oi.Telemetry, threads: int) -> None:
        self._images = np.random.default_rng(0).random((128, 3, 96, 96), np.float32)
        with TemporaryDirectory() as folder:
            write_demo_model(path := Path(folder, "demo.onnx"))
            self._open(onnx.load(path), telemetry, threads)

    def feeds(self, length: int) -> dict[str, Any]:
        return {"image": self._images[:length]}


class TorchMiniLm(Subject):
    name = "MiniLM, PyTorch"

    def __init__(self, telemetry: oi.Telemetry, threads: int) -> None:
        torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        model.register_forward_pre_hook(lambda *_: self.do("before"))
        model.encoder.layer[2].output.LayerNorm.register_forward_hook(lambda *_: self.do("within"))
        self._model = telemetry.instrument(model.eval(), name=self.name)

    def call(self, length: int) -> object:
        with torch.inference_mode():
            return self._model(torch.arange(1000, 1000 + length)[None])


class OwnRuntime(Subject):
    name, fixed, mixed = "A perceptron, a runtime of your own", 32, range(16, 65)

    def __init__(self, telemetry: oi.Telemetry, threads: int) -> None:
        torch.set_num_threads(threads)
        self._telemetry = telemetry
        self._layers = [(oi.Job(f"dense{n}"), torch.randn(1024, 1024) / 32) for n in range(8)]

    def call(self, length: int) -> object:
        values = torch.ones(length, 1024)
        with self._telemetry.run(self.name, input_shapes=[values.shape]) as run:
            self.do("before")
            for job, weights in self._layers:
                run.begin(job)
                values = torch.tanh(values @ weights)
                if job.name == "dense3":
                    self.do("within")
                run.end(job)
        return values


SUBJECTS = (OnnxMiniLm, OnnxClassifier, TorchMiniLm, OwnRuntime)
