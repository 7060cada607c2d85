"""Finding a file in a folder, and reading it however it was saved."""

import gzip
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import otel_infer as oi
from otel_infer import analysis
from otel_infer._tools.importers import json_stream, source
from support.profiles import (
    SAMPLES,
    XPLANE,
    analysis_error,
    events_of,
    gzipped_trace,
    outline,
    read_records,
    refusal,
)
from support.traces import write_runs

SESSION = "logs/train/plugins/profile/2026_01_02_03_04_05"


@given(
    sample=st.sampled_from(SAMPLES),
    generator=st.randoms(use_true_random=True),
    strings=st.booleans(),
    indent=st.sampled_from([None, 0, 2, "\t"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    compress=st.booleans(),
    chunk=st.sampled_from([2, 61, 4096, 2**20]),
)
def test_a_file_gives_the_same_however_it_was_saved(
    save, monkeypatch, sample, generator, strings, indent, encoding, compress, chunk
):
    expected = outline(read_records(sample), times=True)
    document, events = events_of(sample)
    generator.shuffle(events)
    for event in events:
        event.update(
            {k: str(event[k]) for k in ("ts", "dur", "pid", "tid") if strings and k in event}
        )
    content = (
        json.dumps(document, indent=indent, sort_keys=strings)
        .replace("\n", "\r\n")
        .encode(encoding)
    )
    with monkeypatch.context() as patch:
        patch.setattr(source, "_CHUNK_BYTES", chunk)
        assert (
            outline(read_records(save(gzip.compress(content) if compress else content)), True)
            == expected
        )


@pytest.mark.parametrize(
    ("module", "limit"), [(source, "MAX_BYTES"), (json_stream, "MAX_ELEMENT_BYTES")]
)
def test_sizes_are_limited(save, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 2**20)
    with pytest.raises(oi.ProfileError, match="the limit of"):
        read_records(save([{"name": "x" * 2**23}]))


@pytest.mark.parametrize("levels", range(1, 6))
def test_any_level_of_a_profilers_folder_stands_for_its_trace(levels, save, tmp_path):
    save(gzipped_trace(7), f"{SESSION}/host.trace.json.gz")
    save(gzipped_trace(9), f"{SESSION}/perfetto_trace.json.gz")
    save(XPLANE, f"{SESSION}/host.xplane.pb")
    report = analysis.analyze(tmp_path.joinpath(*SESSION.split("/")[:levels]))
    assert report.models[0].run_durations_ns == [7000]
    assert report.warnings == []


def test_the_model_is_named_after_the_log_and_not_the_host(save, tmp_path):
    operators = [{"ph": "X", "name": "add", "ts": 1, "dur": 7}]
    file = save(json.dumps(operators), f"{SESSION}/vm.trace.json.gz")
    for path in (file, tmp_path / "logs"):
        assert analysis.analyze(path).models[0].name == "train"


def test_the_newest_is_read_and_the_others_are_counted(save, tmp_path):
    newest = save(gzipped_trace(7), f"{SESSION}/host.trace.json.gz")
    save(gzipped_trace(9), f"{SESSION.replace('2026', '2025')}/host.trace.json.gz")
    os.utime(newest, (0, 0))
    report = analysis.analyze(tmp_path / "logs")
    assert report.models[0].run_durations_ns == [7000]
    assert report.warnings[0].endswith(f"2 profiles, only the newest is read: {newest}")


def test_pytorchs_handler_writes_into_the_folder_itself(save, tmp_path):
    save(gzipped_trace(7), "host_1.1790000000.pt.trace.json.gz")
    assert analysis.analyze(tmp_path).models[0].run_durations_ns == [7000]


def test_a_folder_without_a_json_trace(save, tmp_path):
    assert "holds no trace.json and no profiler's trace" in analysis_error(tmp_path)
    save(XPLANE, f"{SESSION}/host.xplane.pb")
    assert "xspace_to_tool_data" in refusal(tmp_path / "logs")


def test_a_folder_with_more_traces_than_are_read_earns_a_warning(tmp_path):
    write_runs(tmp_path / "trace.json", [{"a": 1}])
    assert analysis.analyze(tmp_path).warnings == []
    write_runs(tmp_path / "trace.pid7.json", [{"a": 1}])
    (warning,) = analysis.analyze(tmp_path).warnings
    assert "1 rotated or other processes' traces are not read" in warning
