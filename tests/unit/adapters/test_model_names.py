"""How models are named when the program gives them no name."""

import pytest

from otel_infer._adapters.interface import ModelNames, model_id


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("owner/model", "owner/model"),
        ("/srv/model/", "model"),
        ("./model", "model"),
        ("/cache/models--owner--model/snapshots/abc", "owner/model"),
    ],
)
def test_a_hugging_face_model_is_named_by_its_id_or_its_folder(source, name):
    assert model_id(source) == name


def test_a_lone_surrogate_is_spelled_out():
    names = ModelNames()
    assert names.of_file("/a/m.onnx", "m\udc80") == "m\\udc80"
    assert names.of_file("/b\udcff/m.onnx", "m\udc80") == "b\\udcff/m\\udc80"


def test_past_the_limit_models_share_a_name(caplog):
    names = ModelNames()
    for number in range(1024):
        names.distinct(number, f"m{number}")
    assert names.distinct(0, "m0") == "m0"
    assert names.distinct("another", "m0") == "m0 #more"
    assert "further ones share names" in caplog.text
