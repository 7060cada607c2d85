import sys

import pytest

from support.needs import need, need_module


@pytest.fixture(autouse=True)
def onert(tmp_path, monkeypatch):
    if sys.version_info[:2] != (3, 11):
        pytest.skip("onert has wheels for Python 3.11 only")
    monkeypatch.chdir(tmp_path)
    return need_module("onert", "onert")


@pytest.fixture
def hook(native):
    need(sys.platform == "linux", "Linux")
    return need_module("otel_infer._runtimes.onert._observer_hook", "a C++ compiler")


@pytest.fixture
def models():
    return need_module("support.onert_models", "NumPy")


@pytest.fixture
def make(onert, models, tmp_path):
    """Writes one of the models to a file of its name, and returns a session of it."""

    def session(name="dense", backends="cpu", **sizes):
        path = models.write(tmp_path / f"{name}.tflite", getattr(models, name)(**sizes))
        return onert.infer.session(path, backends)

    return session
