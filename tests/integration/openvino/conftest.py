import pytest

from support import openvino_models as models


@pytest.fixture
def ov(native):
    """OpenVINO, with the collector in place."""
    return models.need_collector()


@pytest.fixture
def file(tmp_path, monkeypatch):
    """Moves to an empty folder, and returns the file of a dense model there."""
    monkeypatch.chdir(tmp_path)
    models.need_openvino().save_model(models.dense(), tmp_path / "ranker.xml", False)
    return tmp_path / "ranker.xml"
