from contextlib import ExitStack

import pytest

from support.needs import need_module
from support.pretrained import MINILM, pretrained


@pytest.fixture(autouse=True)
def _torch():
    with need_module("torch", "PyTorch").no_grad():
        yield


@pytest.fixture
def leave_calls_to_python(monkeypatch):
    """Return a function after which the C code makes no outermost call."""
    from otel_infer._runtimes.torch import calls

    def leave():
        monkeypatch.setattr(calls, "call_outermost", calls._call_outermost)
        (earlier := calls.OutermostCall(None)).ended, earlier.skips_jobs = True, False
        calls.outermost.set(earlier)

    yield leave
    calls.outermost.set(None)


@pytest.fixture(scope="session")
def minilm():
    """It is shared, so a test that instruments it has to undo that."""
    return pretrained("AutoModel", MINILM)


@pytest.fixture
def model(_torch):
    from torch import nn

    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU(), nn.Linear(4, 4))).eval()


@pytest.fixture
def x(_torch):
    import torch

    return torch.randn(2, 4)


@pytest.fixture
def instrument_all(_torch):
    """Turns zero-code mode on for a capture, until the test ends or calls what this returns."""
    from otel_infer._runtimes.torch import adapter

    with ExitStack() as stack:
        yield lambda captured: stack.callback(adapter.instrument_all(captured.telemetry._host))
