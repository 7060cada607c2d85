"""The models that causes are planted in."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import otel_infer as oi
from benchmarks.onnx import feeds_of
from benchmarks.plants import Work, seconds_of, spin
from otel_infer._tools.cli.demo_service import BOXES, add_suppression, write_demo_model


class _Plant(threading.local):
    """What the next run on a thread is to do, since other threads serve other requests."""

    within: Work | None = None
    before: Work | None = None
    most = 1
    device_seconds = compile_seconds = 0.0


class Subject:
    """`plant.within` and `plant.before` are done in one of a run's jobs, and before them all."""

    name: str
    fixed, mixed, longest = 16, range(8, 49), 512
    runs_python = True
    own_causes: tuple[str, ...] = ()
    plant = _Plant()

    def do(self, place: str) -> None:
        if work := getattr(self.plant, place):
            setattr(self.plant, place, None)
            work()

    def during_the_next_run(self, work: Work) -> None:
        if self.runs_python:
            self.plant.within = work
        else:
            self.plant.before = work

    def call(self, length: int) -> object:
        raise NotImplementedError


class _OnOnnxRuntime(Subject):
    """With a detector's last step beside it, whose time depends on an input's value."""

    runs_python = False
    feeds: Callable[[int], dict[str, Any]]

    def _open(self, model: onnx.ModelProto, telemetry: oi.Telemetry) -> None:
        add_suppression(model.graph)
        self._session = onnxruntime.InferenceSession(model.SerializeToString())
        quick, slow = (seconds_of(lambda n=n: self._with(n), 5) for n in (1, BOXES // 4))
        self._a_pair = (slow - quick) / (BOXES // 4) ** 2
        telemetry.instrument(self._session, name=self.name)

    def _with(self, most: int) -> None:
        self.plant.most = most
        self.call(self.fixed)

    def slow_a_node(self, seconds: float) -> None:
        self.plant.most = int((seconds / self._a_pair) ** 0.5)

    def call(self, length: int) -> object:
        most, self.plant.most = self.plant.most, 1
        feeds = {**self.feeds(length), "most": np.array([most])}
        self.do("before")
        return self._session.run(None, feeds)


class OnnxMiniLm(_OnOnnxRuntime):
    name, feeds = "MiniLM, ONNX Runtime", staticmethod(feeds_of)

    def __init__(self, telemetry: oi.Telemetry) -> None:
        model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        self._open(model, telemetry)


class OnnxClassifier(_OnOnnxRuntime):
    name = "An image classifier, ONNX Runtime"
    fixed, mixed, longest = 8, range(4, 17), 128

    def __init__(self, telemetry: oi.Telemetry) -> None:
        self._images = np.random.default_rng(0).random((128, 3, 96, 96), np.float32)
        with TemporaryDirectory() as folder:
            write_demo_model(path := Path(folder, "demo.onnx"))
            self._open(onnx.load(path), telemetry)

    def feeds(self, length: int) -> dict[str, Any]:
        return {"image": self._images[:length]}


class TorchMiniLm(Subject):
    name, own_causes = "MiniLM, PyTorch", ("new_shape",)

    def __init__(self, telemetry: oi.Telemetry) -> None:
        import torch
        import transformers

        self._torch = torch
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        model.register_forward_pre_hook(lambda *_: self.do("before"))
        model.encoder.layer[2].output.LayerNorm.register_forward_hook(lambda *_: self.do("within"))
        self._model = telemetry.instrument(model.eval(), name=self.name)

    def call(self, length: int) -> object:
        with self._torch.inference_mode():
            return self._model(self._torch.arange(1000, 1000 + length)[None])


class OwnRuntime(Subject):
    name, fixed, mixed = "A perceptron, a runtime of your own", 32, range(16, 65)
    own_causes = ("new_shape", "compile", "device")

    def __init__(self, telemetry: oi.Telemetry) -> None:
        import torch

        self._torch, self._telemetry = torch, telemetry
        self._layers = [(oi.Job(f"dense{n}"), torch.randn(1024, 1024) / 32) for n in range(8)]
        self._launch = oi.Job("copy to the host", "acted", attributes={"infer.time.kind": "launch"})

    def call(self, length: int) -> object:
        values = self._torch.ones(length, 1024)
        with self._telemetry.run(self.name, input_shapes=[values.shape]) as run:
            self.do("before")
            for job, weights in self._layers:
                run.begin(job)
                values = self._torch.tanh(values @ weights)
                if job.name == "dense3":
                    self.do("within")
                run.end(job)
            # A CPU has no device to wait for, and this runtime has no compiler, so both are acted.
            with run.job(self._launch):
                if self.plant.device_seconds:
                    time.sleep(self.plant.device_seconds)
            spin(self.plant.compile_seconds)
            run.note_compilation(self.plant.compile_seconds * 1e9)
            self.plant.device_seconds = self.plant.compile_seconds = 0
        return values
