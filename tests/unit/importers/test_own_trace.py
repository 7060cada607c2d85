"""otel-infer's own Chrome trace."""

import pytest

import otel_infer as oi
from otel_infer import analysis
from otel_infer._exporters.otlp.as_json import json_lines
from otel_infer._model import attributes as names
from support.processes import DATA
from support.profiles import outline, own_events, read_records, read_with_warnings


def test_the_stored_trace_of_format_1_still_opens():
    assert outline(read_records(DATA / "formats" / "trace-1.json")) == [
        *("load toy", "infer toy", "  scale+relu", "  pool")
    ]
    assert analysis.analyze(DATA / "formats" / "trace-1.json").models[0].events[0].value == 3


def test_a_compressed_trace_whose_writer_was_killed_at_any_byte_keeps_its_runs(
    configure, save, tmp_path
):
    path, states = tmp_path / "t.json.gz", []
    telemetry = configure(chrome_trace=path)
    for _ in range(3):
        with telemetry.run("m") as run, run.job(oi.Job("a")):
            pass
        assert telemetry.flush()
        states.append(path.read_bytes())
    before, after = states[1:]
    for written in range(before.rindex(b"\x1f\x8b\x08"), len(after) + 1):
        # A write begins over the end that the last one left.
        lines = outline(read_records(save(after[:written] + before[written:])))
        assert lines[:4] == ["infer m", "  a"] * 2
    assert len(lines) == 6
    torn = save(after[: len(before) - 6] + before[-6:])
    records, warnings = read_with_warnings(torn)
    assert "cut off" in warnings[0]
    assert outline(records) == ["infer m", "  a"] * 2


@pytest.mark.parametrize("kind", ["chrome", "otlp"])
def test_the_run_that_a_cut_fell_in_is_the_one_left_out(configure, save, tmp_path, kind):
    with configure(chrome_trace=tmp_path / "t.json") as telemetry, telemetry.run("outer") as run:
        with run.job(oi.Job("first")), telemetry.run("inner"):
            pass
        with run.job(oi.Job("lost")):
            pass
    content = (tmp_path / "t.json").read_bytes()
    if kind == "otlp":
        content = b"".join(json_lines(reversed(read_records(tmp_path / "t.json"))))
    report = analysis.analyze(save(content[: content.index(b"lost")]))
    assert [model.name for model in report.models] == ["inner"]


def test_a_device_time_saved_as_text_is_a_number(save):
    run = read_records(save(own_events(**{names.DEVICE_NS: "5000"})))[-1]
    assert run.annotations[1].attributes[names.DEVICE_NS] == 5000
