"""The known faults of PyTorch and ONNX Runtime are mended, and no other."""

import json

import pytest

import otel_infer as oi
from otel_infer._tools.importers import source
from support.slices import TRACES, Read, event, write

LAYOUTS = {
    "one line": '{"ph": "X", "cat": "cpu_op", "name": "%s", "pid": 1, "tid": 1,\n'
    '"ts": %d, "dur": 1}',
    "a line each": '{\r\n"ph": "X",\r\n"cat": "cpu_op",\r\n"name": "%s",\r\n"pid": 1,\r\n'
    '"tid": 1,\r\n"ts": %d,\r\n"dur": 1\r\n}',
}
NAMES = ['a "b" c', '5" disk', "C:\\Users\\new\\", 'x["k"]}] \\u', 'f({"a": 1})', "tab\there"]


def trace(names, layout="one line", after=""):
    events = ",\n".join(LAYOUTS[layout] % (name, 2 * n) for n, name in enumerate(names))
    return '{"traceEvents": [\n' + events + "\n]" + after + "}"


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
    read = Read(write(tmp_path, trace(NAMES * 1500, layout)), "whole-file")
    assert (read.jobs, len(read.warnings)) == ([NAMES * 1500], 1)


def test_sound_names_beside_a_broken_one_keep_their_escapes(tmp_path):
    text = trace(['a \\"b\\" \\\\', 'c "d"'], after=',\n"traceName": "C:\\Users\\t.json"')
    assert Read(write(tmp_path, text)).jobs == [['a "b" \\', 'c "d"']]


def test_a_frames_windows_path_that_happens_to_be_valid_json_is_read_as_written(tmp_path):
    path = r"torch\nn\functional.py(9): relu"
    events = [event("PATH", 0, 9, "python_function"), event("aten::relu", 2, 5, "cpu_op")]
    text = json.dumps({"traceEvents": events}).replace("PATH", path)
    assert Read(write(tmp_path, text), "whole-file").jobs == [[path, "aten::relu"]]


def test_a_sound_file_with_its_keys_in_another_order_is_left_alone(tmp_path):
    first = {"cat": "cpu_op", "name": "a", "ph": "X", "ts": 1, "dur": 1, "tid": "t", "pid": 1}
    last = {"ph": "X", "ts": 3, "dur": 1, "cat": "cpu_op", "name": "b"}
    read = Read(write(tmp_path, [first, last, event("c", 5, 1, "cpu_op")]))
    assert (read.jobs, read.warnings) == ([["a", "b", "c"]], [])


@pytest.mark.parametrize(
    "text",
    [
        trace(['a "b"', "c"]).replace("cpu_op", "other"),
        trace(["a\nb", "c"]),
        trace(['a "b"', "c"]).replace('"dur": 1', '"dur": one'),
    ],
)
def test_other_damage_is_still_refused(tmp_path, text):
    with pytest.raises(oi.ProfileError, match="JSON is malformed"):
        Read(write(tmp_path, text))


@pytest.mark.parametrize("args", [{}, {"args": None}, {"args": {}}])
def test_an_onnx_runtime_node_without_args_is_a_job(tmp_path, args):
    node = {"cat": "Node", "name": "proj_kernel_time", "ts": 1, "dur": 5, "tid": 1, **args}
    read = Read(write(tmp_path, json.dumps([node, event("model_run", 0, 9, "Session")])))
    ((job,),) = (run.jobs for run in read.runs)
    assert (job.name, job.operation_type, dict(job.attributes)) == (
        "proj",
        "unknown",
        {"infer.operation.size_unknown": True},
    )
    assert read.warnings == ["nodes without args, whose operator type is unknown: 1"]
