"""The trace and the summary, when something else touches the same file."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import otel_infer as oi
from support.trace_files import models_in, traces_in


def infer(telemetry, model, times=1):
    for _ in range(times):
        with telemetry.run(model) as run, run.job(oi.Job("a")):
            pass
    assert telemetry.flush()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.json"


def test_configuring_again_writes_the_files_that_were_named(configure, tmp_path, path):
    files = {"chrome_trace": path, "summary": tmp_path / "s.md"}
    first = configure(**files)
    infer(first, "one")
    second = configure(**files)
    infer(first, "two")
    infer(second, "three")
    assert first.shutdown()
    infer(second, "four")
    assert traces_in(tmp_path) == {"t.json": ["one", "two", "three", "four"]}
    assert [file.read_text().count("|1|ok") for file in tmp_path.glob("s.*")] == [4]

    assert second.shutdown()
    infer(configure(**files), "afresh")
    assert traces_in(tmp_path) == {"t.json": ["afresh"]}
    assert [file.read_text().count("|1|ok") for file in tmp_path.glob("s.*")] == [1]


def test_writers_share_a_file_by_any_name_and_at_once(configure, tmp_path, path):
    (tmp_path / "link.json").symlink_to(path)
    both = [configure(chrome_trace=name) for name in (path, tmp_path / "link.json")]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(infer, both, "xy", (500, 500)))
    assert sorted(models_in(path)) == ["x"] * 500 + ["y"] * 500


def test_a_span_exporter_shares_the_file_too(configure, tmp_path, path):
    telemetry, provider = configure(chrome_trace=path), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(oi.ChromeTraceExporter(path)))
    provider.get_tracer("app").start_span("theirs").end()
    provider.shutdown()
    provider.shutdown()
    infer(telemetry, "ours")
    assert traces_in(tmp_path) == {"t.json": ["theirs", "ours"]}


def rotate_and_create(path):
    path.rename(path.with_name("old"))
    path.touch()


def truncate_in_mid_write(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("name", ["t.json", "t.json.gz"])
@pytest.mark.parametrize(
    "disturb",
    [
        pytest.param(os.unlink, id="delete"),
        pytest.param(lambda path: shutil.rmtree(path.parent), id="delete_folder"),
        pytest.param(lambda path: path.rename(path.with_name("old")), id="rename"),
        pytest.param(lambda path: os.truncate(path, 0), id="truncate"),
        rotate_and_create,
        truncate_in_mid_write,
    ],
)
def test_a_trace_that_is_taken_away_begins_again(configure, tmp_path, caplog, name, disturb):
    path = tmp_path / "traces" / name
    telemetry = configure(chrome_trace=path, chrome_trace_max_files=1)
    infer(telemetry, "before")
    disturb(path)
    infer(telemetry, "after", 2)
    assert traces_in(path.parent) == {name: ["after", "after"]}
    assert caplog.text.count("the trace goes on in") == 1


def test_a_file_that_has_taken_the_traces_place_is_kept(configure, tmp_path, path):
    telemetry = configure(chrome_trace=path)
    path.unlink()
    path.write_text('[{"cat": "run", "name": "theirs"}]')
    infer(telemetry, "ours")
    assert traces_in(tmp_path) == {"t.json": ["theirs"], "t.pid.json": ["ours"]}


def test_a_trace_that_cannot_begin_again_counts_its_losses_until_it_can(configure, path, caplog):
    telemetry = configure(chrome_trace=path)
    path.unlink()
    path.symlink_to(path.with_name("missing") / "t.json")
    with telemetry.run("lost"):
        pass
    assert not telemetry.flush()
    assert telemetry.stats()["chrome_trace"].dropped == 1
    assert "cannot write" in caplog.text
    path.unlink()
    infer(telemetry, "after")
    assert models_in(path) == ["after"]


def test_a_trace_deleted_after_its_last_run_is_reported(configure, path, caplog):
    telemetry = configure(chrome_trace=path)
    infer(telemetry, "m")
    path.unlink()
    telemetry.shutdown()
    assert f"{path} was deleted" in caplog.text


def test_a_new_trace_replaces_the_files_that_the_last_rotated_into(configure, tmp_path):
    (tmp_path / "t.9.json.gz").write_text("somebody else's")
    for runs in (4, 1):
        telemetry = configure(chrome_trace=tmp_path / "t.json.gz", chrome_trace_max_bytes=1)
        for _ in range(runs):
            with telemetry.run("m"):
                pass
        assert telemetry.shutdown()
        assert len(list(tmp_path.iterdir())) == runs + 1
