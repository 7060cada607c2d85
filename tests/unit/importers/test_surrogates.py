"""A lone surrogate, which no output can hold, is spelt out wherever it can enter."""

import json
import os

import pytest

from otel_infer import analysis
from otel_infer._exporters.otlp.as_json import json_lines
from support.profiles import ONERT_WHILE, read_records, refusal, write_cut_off

NOT_UTF8 = os.fsdecode(b"\xff")
LAYERS = [{"count": 1}, {"name": "a\ud800", "averageMs": 1}]
CONSOLE_SPAN = {
    "name": "a\ud800",
    "context": {"trace_id": "0x1", "span_id": "0x2"},
    "kind": "SpanKind.INTERNAL",
    "start_time": "2024-01-01T00:00:00Z",
    "end_time": "2024-01-01T00:00:01Z",
    "attributes": {"infer.input.shapes": "b\ud800"},
}


def json_report(*paths, **options):
    return json.loads(analysis.render(analysis.analyze(*paths, **options), "json"))


def test_in_a_models_name(save):
    path = save(ONERT_WHILE.read_bytes(), f"{NOT_UTF8}.json")
    assert json_report(path)["models"][0]["name"] == r"\udcff"
    assert json_report(path, model="m\ud800")["models"][0]["name"] == r"m\ud800"


def test_in_the_path_that_a_warning_gives(tmp_path):
    path = write_cut_off(tmp_path / f"{NOT_UTF8}.json", 5)
    assert r"\udcff.json: cut off" in json_report(path)["warnings"][0]


def test_in_the_path_that_tells_two_totals_apart(save):
    paths = save(LAYERS, f"{NOT_UTF8}.json"), save(LAYERS)
    assert json_report(*paths, model="m")["models"][0]["name"].endswith(r"\udcff.json)")


def test_in_a_layers_name(save):
    (model,) = json_report(save(LAYERS))["models"]
    assert model["totals"]["layers"][0]["name"] == r"a\ud800"


def test_in_a_console_spans_name_and_attributes(save):
    (model,) = json_report(save(CONSOLE_SPAN))["models"]
    assert model["name"] == r"a\ud800"
    assert model["input_shapes"][0]["name"] == r"b\ud800"


@pytest.mark.parametrize(
    "fields",
    [
        {"attributes": {"list": ["c\ud800"]}},
        {"events": [{"name": "c\ud800", "timestamp": "2024-01-01T00:00:00Z"}]},
        {"status": {"status_code": "ERROR", "description": "c\ud800"}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_in_the_rest_of_a_console_span(save, fields):
    (line,) = json_lines(read_records(save(CONSOLE_SPAN | fields)))
    assert rb'"c\\ud800"' in line


@pytest.mark.parametrize(
    "content",
    [
        [{"ph": "X", "name": "a\ud800", "ts": 1, "dur": 1}],
        [{"id": 1, "model_name": "a\ud800", "model_version": 1}],
    ],
    ids=["chrome", "triton"],
)
def test_any_other_json_that_holds_one_is_refused(save, content):
    assert "JSON is malformed" in refusal(save(content))
