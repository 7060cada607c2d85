from pathlib import Path

import pytest

from support import litert_models
from support.litert_interpreters import interpreter_of
from support.needs import need_module


@pytest.fixture(autouse=True)
def litert():
    return need_module("ai_edge_litert.interpreter", "LiteRT")


@pytest.fixture(autouse=True)
def np(litert):
    return need_module("numpy", "NumPy")


@pytest.fixture
def hook(native):
    return need_module("otel_infer._runtimes.litert._delegate", "Linux and a C++ compiler")


@pytest.fixture
def traced(hook, captured):
    """Makes an instrumented interpreter, named "m", from a model's bytes."""
    return lambda model, **settings: captured.telemetry.instrument(
        interpreter_of(model, **settings), name="m"
    )


@pytest.fixture
def without_xnnpack(litert):
    """The settings that leave XNNPACK out."""
    resolver = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return {"experimental_op_resolver_type": resolver}


@pytest.fixture
def model_file(litert, tmp_path, monkeypatch):
    """Moves to an empty folder, and puts `model.tflite` there."""
    monkeypatch.chdir(tmp_path)
    Path("model.tflite").write_bytes(litert_models.lookup())
