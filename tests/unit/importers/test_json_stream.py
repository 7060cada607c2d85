"""JSON that is cut off or deeply nested, and names that PyTorch did not escape."""

import json
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import otel_infer as oi
from otel_infer import analysis
from otel_infer._exporters.otlp.as_json import json_lines
from otel_infer._tools.importers import source
from otel_infer._tools.importers.files import ProfileFile
from support.profiles import (
    DEEP_PLACES,
    ORT_SESSION,
    SAMPLES,
    events_of,
    otlp,
    otlp_span,
    outline,
    read_records,
)
from support.slices import TRACES, Read, event, write_trace
from support.traces import write_runs

LAYOUTS = {
    "one line": '{"ph": "X", "cat": "cpu_op", "name": "%s", "pid": 1, "tid": 1,\n'
    '"ts": %d, "dur": 1}',
    "a line each": '{\r\n"ph": "X",\r\n"cat": "cpu_op",\r\n"name": "%s",\r\n"pid": 1,\r\n'
    '"tid": 1,\r\n"ts": %d,\r\n"dur": 1\r\n}',
}
NAMES = ['a "b" c', '5" disk', "C:\\Users\\new\\", 'x["k"]}] \\u', 'f({"a": 1})', "tab\there"]


def torch_trace(names, layout="one line", after=""):
    events = ",\n".join(LAYOUTS[layout] % (name, 2 * n) for n, name in enumerate(names))
    return '{"traceEvents": [\n' + events + "\n]" + after + "}"


@given(sample=st.sampled_from(SAMPLES), share=st.floats(0.3, 0.95), compress=st.booleans())
def test_a_file_cut_anywhere_gives_its_whole_events_and_their_count(save, sample, share, compress):
    texts = [json.dumps(event) for event in events_of(sample)[1]]
    content = ("[" + ",".join(texts) + "]").encode()
    cut = int(len(content) * share)
    whole = sum(len(",".join(texts[: n + 1])) + 1 <= cut for n in range(len(texts)))
    packer = zlib.compressobj(wbits=31)
    content = (
        packer.compress(content[:cut]) + packer.flush(zlib.Z_SYNC_FLUSH)
        if compress
        else content[:cut]
    )
    file = ProfileFile(save(content), "m")
    found = outline(file.records(), times=True)
    assert f"{file.path}: cut off; read the {whole} events that are whole" in file.warnings
    assert found == outline(read_records(save(f"[{','.join(texts[:whole])}]".encode())), times=True)


def test_an_unfinished_run_stays_out_of_a_report(save):
    content = ORT_SESSION.read_bytes()
    report = analysis.analyze(save(content[: content.rindex(b"SequentialExecutor")]))
    assert report.models[0].runs.count == 1
    cut_off, left_out = report.warnings
    assert "cut off" in cut_off
    assert left_out.endswith("left out 1 run that may be unfinished")


def test_a_cut_in_any_format_keeps_the_whole_runs_whole(save, tmp_path):
    content = write_runs(tmp_path / "t.json", [{"a": 5, "b": 5}] * 10).read_bytes()
    (model,) = analysis.analyze(save(content[:-20])).models
    assert model.runs.count == 9
    assert model.runs.p99_ns == 12_000
    content = json.dumps(otlp(*(otlp_span("s", n, 0, 0, 1, k="v") for n in range(1, 11)))).encode()
    assert len(read_records(save(content[:-20]))) == 9


def test_deep_and_non_finite_arguments_convert(save):
    deep = json.loads("[" * 150 + "]" * 150)
    events = [
        {"ph": "X", "name": "NaN", "ts": 1, "dur": 1, "args": {"deep": deep, "x": float("-inf")}}
    ]
    (line,) = json_lines(read_records(save(events)))
    assert b'"-Infinity"' in line
    assert b'"name":"NaN"' in line


@pytest.mark.parametrize("place", DEEP_PLACES)
def test_nesting_has_one_limit_wherever_it_is(save, place):
    def nested(levels):
        return save(DEEP_PLACES[place] % (b"[" * levels + b"]" * levels))

    assert len(read_records(nested(194))) == 1
    for levels in (201, 985):
        with pytest.raises(oi.ProfileError, match="nested deeper than the limit of 200"):
            read_records(nested(levels))


def test_brackets_within_names_are_not_nesting(save):
    name = '\\"[{' * 300
    (run,) = read_records(save([{"ph": "X", "name": name, "ts": 1}]))
    assert run.jobs[0].name == name


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("torch_unescaped_name", 'predict "fast" path'),
        ("torch_windows_path", r"pkg\cuda\__init__.py(12): load"),
    ],
)
def test_an_unescaped_name_is_read_with_a_warning(file, name):
    read = Read(TRACES / f"{file}.json", "whole-file")
    assert read.jobs[0][0] == name
    assert read.warnings == [f"repaired names that PyTorch wrote unescaped, such as {name}"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("chunk", [997, 2**20])
def test_names_are_repaired_wherever_a_chunk_ends(tmp_path, monkeypatch, layout, chunk):
    monkeypatch.setattr(source, "_CHUNK_BYTES", chunk)
    read = Read(write_trace(tmp_path, torch_trace(NAMES * 1500, layout)), "whole-file")
    assert read.jobs == [NAMES * 1500]
    assert len(read.warnings) == 1


def test_sound_names_beside_a_broken_one_keep_their_escapes(tmp_path):
    text = torch_trace(['a \\"b\\" \\\\', 'c "d"'], after=',\n"traceName": "C:\\Users\\t.json"')
    assert Read(write_trace(tmp_path, text)).jobs == [['a "b" \\', 'c "d"']]


def test_a_frames_windows_path_that_happens_to_be_valid_json_is_read_as_written(tmp_path):
    path = r"torch\nn\functional.py(9): relu"
    events = [event("PATH", 0, 9, "python_function"), event("aten::relu", 2, 5, "cpu_op")]
    text = json.dumps({"traceEvents": events}).replace("PATH", path)
    assert Read(write_trace(tmp_path, text), "whole-file").jobs == [[path, "aten::relu"]]


def test_a_sound_file_with_its_keys_in_another_order_is_left_alone(tmp_path):
    first = {"cat": "cpu_op", "name": "a", "ph": "X", "ts": 1, "dur": 1, "tid": "t", "pid": 1}
    last = {"ph": "X", "ts": 3, "dur": 1, "cat": "cpu_op", "name": "b"}
    read = Read(write_trace(tmp_path, [first, last, event("c", 5, 1, "cpu_op")]))
    assert read.jobs == [["a", "b", "c"]]
    assert read.warnings == []


@pytest.mark.parametrize(
    "text",
    [
        torch_trace(['a "b"', "c"]).replace("cpu_op", "other"),
        torch_trace(["a\nb", "c"]),
        torch_trace(['a "b"', "c"]).replace('"dur": 1', '"dur": one'),
    ],
)
def test_other_damage_is_still_refused(tmp_path, text):
    with pytest.raises(oi.ProfileError, match="JSON is malformed"):
        Read(write_trace(tmp_path, text))
