import pytest

from support.models import reshape_model


@pytest.fixture
def path(tmp_path):
    """The file of a model whose nodes are `ok` and `boom`."""
    return reshape_model(tmp_path / "tiny.onnx")
