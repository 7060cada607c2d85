"""The suite for adapters, on ONNX Runtime's and PyTorch's. The others' tests have their own."""

import numpy as np
import pytest

from otel_infer import testing
from support.models import reshape_model
from support.needs import need_module


class TestOnnxRuntime(testing.AdapterConformance):
    @pytest.fixture(autouse=True)
    def _model(self, step_hook, tmp_path):
        from support.sessions import open_session

        path = reshape_model(tmp_path / "m.onnx")
        self.make_model = lambda: open_session(path)

    def call(self, model, size=4):
        return model.run(None, {"x": np.arange(4, dtype=np.float32), "shape": np.array([size])})

    def call_wrongly(self, model):
        return self.call(model, size=5)


class TestTorch(testing.AdapterConformance):
    @pytest.fixture(autouse=True)
    def _torch(self):
        self.torch = need_module("torch", "PyTorch")

    def make_model(self):
        nn = self.torch.nn
        self.torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.ReLU(), nn.Linear(8, 2))).eval()

    def call(self, model, width=4):
        return model(self.torch.ones(1, width)).tolist()

    def call_wrongly(self, model):
        return self.call(model, width=5)


class TestTorchOperators(TestTorch):
    @pytest.fixture(autouse=True)
    def _operators(self, native, monkeypatch):
        init = testing.Capture.__init__

        def with_operators(capture, *args):
            init(capture, *args)
            object.__setattr__(capture.telemetry._host, "operators", True)

        monkeypatch.setattr(testing.Capture, "__init__", with_operators)
