"""The `short_names` setting, which puts a job's type first in its span's name."""

import pytest

import otel_infer as oi
from otel_infer._model.jobs import short_name
from support.spans import named, tree

QUERY = oi.Job("encoder.layer.0.attention.self.query", "cpu", [oi.Operation("Linear", 8)])


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("0", "Transformer", "Transformer 0"),
        ("1.0", "ReLU", "ReLU 1.0"),
        ("encoder.layer.11", "BertLayer", "BertLayer layer.11"),
        (QUERY.name, "Linear", "Linear layer.0/query"),
        ("/encoder/layer.3/attention/self/key/MatMul_1", "MatMul", "MatMul layer.3/key"),
        ("aten::linear", "aten::linear", "aten::linear"),
        ("...", "C++", "C++"),
    ],
)
def test_the_type_comes_first_and_the_place_is_kept(name, kind, expected):
    assert short_name(name, kind) == expected


def infer(telemetry):
    with telemetry.run("m") as run:
        run.begin(QUERY)
        run.end(QUERY)
        with run.job(QUERY):
            pass
    assert telemetry.flush()


@pytest.mark.parametrize("route", ["private", "replay"])
@pytest.mark.parametrize("short", [True, False])
def test_it_is_a_setting(configure, http, app, monkeypatch, route, short):
    if short:
        monkeypatch.setenv("OTEL_INFER_SHORT_NAMES", "true")
    infer(configure(**(http.settings if route == "private" else {"tracer_provider": app.provider})))
    spans = [*http.spans, *app.spans]
    assert tree(spans)[1:] == ["  Linear layer.0/query" if short else f"  {QUERY.name}"] * 2
    jobs = [span for span in spans if span is not named(spans, "infer m")]
    assert {job.attributes.get("infer.job.name") for job in jobs} == {QUERY.name if short else None}
