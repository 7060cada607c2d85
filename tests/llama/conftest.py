import functools

import pytest
from llama_cpp import Llama

from otel_infer._adapters import subclassing
from support import smollm


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    path = smollm.write(tmp_path_factory.mktemp("models") / "smol.gguf")
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def load(model_file):
    settings = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    return functools.partial(Llama, str(model_file), **settings)


@pytest.fixture(scope="session")
def _shared(load):
    return load()


@pytest.fixture
def bare(_shared):
    """The model that the tests share, with an empty context."""
    _shared.reset()
    yield _shared
    subclassing.restore_class(_shared)


@pytest.fixture
def llama(bare, captured):
    return captured.telemetry.instrument(bare)
