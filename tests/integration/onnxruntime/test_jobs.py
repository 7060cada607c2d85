"""Each node's shapes, types and size are those of the very run that is exported."""

import copy
import json
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

import otel_infer as oi
from otel_infer import testing
from otel_infer._runtimes.onnxruntime.jobs import StepJobs
from otel_infer._util import caches
from support.models import save_model
from support.processes import DATA, cli
from support.sessions import each_way, feeds, open_session, plainly, tokens

pytestmark = pytest.mark.usefixtures("step_hook")

INPUTS, OUTPUTS, SIZE = "infer.input.shapes", "infer.output.shapes", "infer.operation.size"


def shapes_of(captured, name="ok", key=INPUTS):
    return [span.attributes.get(key) for span in captured.spans if span.name == name]


@each_way
def test_each_run_has_its_own_shapes_and_needs_no_temporary_folder(path, call, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(path.with_name("missing")))
    with testing.capture(oi.Detail(keep_if_slow=0)) as captured:
        session = captured.telemetry.instrument(open_session(path))
        for size in (4, 4, 300, 0, 4):
            call(session, {**feeds(size), "shape": np.array([-1 if size else 0])})
    assert shapes_of(captured) == [f"float[{size}]" for size in (4, 4, 300, 0, 4)]
    assert shapes_of(captured, key=SIZE) == [32, 32, 2400, 0, 32]


def profiled(path, inputs, folder):
    """What ONNX Runtime's own profiler says of each node, in the order in which they ended."""

    def text(tensors):
        pairs = [pair for tensor in tensors for pair in tensor.items()]
        return ", ".join(f"{kind}[{','.join(map(str, shape))}]" for kind, shape in pairs) or None

    session = open_session(path, enable_profiling=True, profile_file_prefix=str(folder / "p"))
    session.run(None, inputs)
    events = json.loads(Path(session.end_profiling()).read_text())
    sizes = "activation_size", "parameter_size", "output_size"
    return [
        (text(a["input_type_shape"]), text(a["output_type_shape"]), sum(int(a[k]) for k in sizes))
        for a in (event["args"] for event in events if event["name"].endswith("_kernel_time"))
    ]


def assert_as_profiled(captured, path, inputs, folder):
    captured.clear()
    captured.telemetry.instrument(open_session(path)).run(None, inputs)
    jobs = sorted(captured.spans[1:], key=lambda job: job.end_time)
    seen = [tuple(map(job.attributes.get, (INPUTS, OUTPUTS, SIZE))) for job in jobs]
    assert seen == profiled(path, inputs, folder)
    assert seen


def test_minilms_shapes_are_those_of_the_runtimes_own_profile(captured, minilm_onnx, tmp_path):
    assert_as_profiled(captured, minilm_onnx, tokens(21), tmp_path)


def test_shapes_in_a_loop_and_an_if_are_as_profiled(captured, tmp_path):
    path = DATA / "onnxruntime" / "loop_if.onnx"
    kinds = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": bool}
    inputs = {i.name: np.full(i.shape, 2, kinds[i.type]) for i in open_session(path).get_inputs()}
    assert_as_profiled(captured, path, inputs, tmp_path)


def test_all_element_types_and_ranks_beside_sequences_are_as_profiled(captured, tmp_path):
    kinds = [f"{sign}INT{bits}" for bits in (8, 16, 32, 64) for sign in ("U", "")]
    kinds += ["STRING", "BOOL", "FLOAT16", "DOUBLE"]
    graph = [helper.make_node("Cast", ["x"], [k], to=getattr(TensorProto, k)) for k in kinds]
    graph += [
        helper.make_node("SplitToSequence", ["x"], ["parts"]),
        helper.make_node("ConcatFromSequence", ["parts"], ["FLOAT"], axis=0),
    ]
    shape = [2, 1, 1, 1, 1, 1, 130]
    outputs = {kind: (kind, None) for kind in (*kinds, "FLOAT")}
    path = save_model(tmp_path / "m.onnx", graph, {"x": ("FLOAT", shape)}, outputs)
    assert_as_profiled(captured, path, {"x": np.ones(shape, np.float32)}, tmp_path)


def test_shapes_that_follow_the_inputs_values(captured, tmp_path):
    graph = [helper.make_node("NonZero", ["x"], ["y"]), helper.make_node("Abs", ["y"], ["z"], "ok")]
    path = save_model(tmp_path / "m.onnx", graph, {"x": ("FLOAT", [3])}, {"z": ("INT64", None)})
    session = captured.telemetry.instrument(open_session(path))
    for values in ([1, 1, 1], [0, 1, 0], [0, 0, 0]):
        plainly(session, {"x": np.array(values, np.float32)})
    assert shapes_of(captured) == ["int64[1,3]", "int64[1,1]", "int64[1,0]"]


def test_each_turn_of_a_loop_has_its_own_shapes(captured, tmp_path):
    value = helper.make_tensor_value_info
    go = value("go", TensorProto.BOOL, [])
    body = helper.make_graph(
        [helper.make_node("Concat", ["a", "a"], ["b"], "ok", axis=0)],
        "body",
        [value("i", TensorProto.INT64, []), go, value("a", TensorProto.FLOAT, None)],
        [go, value("b", TensorProto.FLOAT, None)],
    )
    loop = helper.make_node("Loop", ["n", "", "x"], ["y"], body=body)
    inputs = {"x": ("FLOAT", [1]), "n": ("INT64", [])}
    path = save_model(tmp_path / "m.onnx", [loop], inputs, {"y": ("FLOAT", None)})
    session = captured.telemetry.instrument(open_session(path))
    plainly(session, {"x": np.ones(1, np.float32), "n": np.array(3)})
    assert shapes_of(captured, key=OUTPUTS) == ["float[2]", "float[4]", "float[8]"]


def test_an_output_that_is_bound_beforehand_is_no_input(captured, path):
    session = captured.telemetry.instrument(open_session(path))
    binding = copy.copy(session.io_binding())
    for size in (4, 5):
        inputs, output = feeds(size), np.empty(size, np.float32)
        binding.clear_binding_inputs()
        binding.bind_input("x", "cpu", 0, np.float32, [size], inputs["x"].ctypes.data)
        binding.bind_ortvalue_input("shape", ort.OrtValue.ortvalue_from_numpy(inputs["shape"]))
        binding.bind_output("z", "cpu", 0, np.float32, [size], output.ctypes.data)
        session.run_with_iobinding(binding)
    assert shapes_of(captured, "boom") == ["float[4], int64[1]", "float[5], int64[1]"]
    assert shapes_of(captured, "boom", OUTPUTS) == ["float[4]", "float[5]"]
    assert shapes_of(captured, "infer tiny") == ["x[4], shape[1]", "x[5], shape[1]"]


def test_inputs_that_are_lists_or_that_a_subclass_changes(captured, path):
    class Trimming(ort.InferenceSession):
        def run(self, size):
            return super().run(None, feeds(size))

    plainly(captured.telemetry.instrument(open_session(path)), {"x": [1.0] * 2, "shape": [2]})
    captured.telemetry.instrument(Trimming(str(path))).run(3)
    assert shapes_of(captured) == ["float[2]", "float[3]"]


def test_a_node_with_too_many_inputs_for_a_note_has_no_size(captured, tmp_path):
    graph = [helper.make_node("Concat", ["x"] * 2000, ["y"], "ok", axis=0)]
    path = save_model(tmp_path / "m.onnx", graph, {"x": ("FLOAT", [1])}, {"y": ("FLOAT", None)})
    plainly(captured.telemetry.instrument(open_session(path)), {"x": np.ones(1, np.float32)})
    job = captured.span("ok").attributes
    assert job["infer.operation.size_unknown"]
    assert SIZE not in job
    assert INPUTS not in job


def test_with_several_providers_each_node_has_its_own_backend(captured, path):
    providers = ort.get_available_providers()
    plainly(captured.telemetry.instrument(open_session(path, providers=providers)), feeds())
    assert shapes_of(captured, key="infer.backend") == ["CPUExecutionProvider"]


def test_endless_shapes_keep_few_jobs(captured, path, monkeypatch):
    monkeypatch.setattr(caches, "_MAX_ENTRIES", 10)
    sources = []
    monkeypatch.setattr(StepJobs, "late", property(lambda self: sources.append(self) or True))
    session = captured.telemetry.instrument(open_session(path))
    for size in range(1, 101):
        plainly(session, feeds(size))
    assert shapes_of(captured) == [f"float[{size}]" for size in range(1, 101)]
    assert len(sources[0]._by_note) <= 12


def test_exec_time_is_the_same_live_and_from_its_trace(configure, path, tmp_path):
    files = {"exec_time": tmp_path / "live.json", "chrome_trace": tmp_path / "trace.json"}
    telemetry = configure(**files, detail=oi.Detail(keep_if_slow=0))
    session = telemetry.instrument(open_session(path))
    for size in (4, 4, 4, 9):
        plainly(session, feeds(size))
    assert telemetry.shutdown()
    cli("convert", files["chrome_trace"], "--to", "exec-time", "-o", tmp_path / "read.json")
    live, read = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("live", "read"))
    sizes = {
        kind: [size for size, _ in times["0"]]
        for kind, times in live["CPUExecutionProvider"].items()
    }
    assert sizes == {"Relu": [32, 72], "Reshape": [40, 80]}
    assert read == live
