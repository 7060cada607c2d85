"""Shapes and sizes come from as few profiled runs as will do, and are never another run's."""

import copy
import json
import threading

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import otel_infer as oi
from otel_infer import testing
from otel_infer._runtimes.onnxruntime import nodes, schedule
from support.models import reshape_model, save_model
from support.processes import cli, python
from support.sessions import each_way, feeds, open_session, plainly, tokens

pytestmark = pytest.mark.usefixtures("step_hook")

PROFILED, SHAPES = "infer.time.profiled", "infer.input.shapes"


@pytest.fixture
def path(tmp_path):
    return reshape_model(tmp_path / "tiny.onnx")


def outcomes(captured):
    """For each run: whether it was profiled, and its first node's shapes."""
    firsts = {s.parent.span_id: s for s in captured.spans if s.name == "ok"}
    return [
        (
            PROFILED in run.attributes,
            (job := firsts.get(run.context.span_id)) and job.attributes.get(SHAPES),
        )
        for run in captured.spans
        if run.parent is None
    ]


@each_way
def test_each_signature_is_profiled_once(captured, path, call):
    session = captured.telemetry.instrument(open_session(path))
    for size in (4, 4, 5, 4, 5):
        call(session, feeds(size))
    assert outcomes(captured) == [
        (True, "float[4]"),
        (False, "float[4]"),
        (True, "float[5]"),
        (False, "float[4]"),
        (False, "float[5]"),
    ]


def test_a_run_that_was_not_picked_is_profiled_only_if_its_signature_has_come_before(path):
    with testing.capture(oi.Detail(keep_if_slow=0)) as captured:
        session = captured.telemetry.instrument(open_session(path))
        for size in (4, 4, 4, 5):
            plainly(session, feeds(size))
    assert outcomes(captured) == [
        (False, None),
        (True, "float[4]"),
        (False, "float[4]"),
        (False, None),
    ]


def test_nothing_is_profiled_for_runs_that_nobody_could_get(path):
    with testing.capture(oi.Detail(ratio=0)) as captured:
        session = captured.telemetry.instrument(open_session(path))
        for _ in range(3):
            plainly(session, feeds())
    assert outcomes(captured) == [(False, None)] * 3


def test_all_of_minilm_is_described_as_its_profiled_run_was(captured, minilm_onnx):
    session = captured.telemetry.instrument(open_session(minilm_onnx))
    described = []
    for _ in range(2):
        session.run(None, tokens(16))
        run, *jobs = captured.spans
        described.append((PROFILED in run.attributes, [(job.name, job.attributes) for job in jobs]))
        captured.clear()
    assert described == [(True, described[0][1]), (False, described[0][1])]
    assert all(attributes["infer.operation.size"] for _, attributes in described[1][1])


def node(kind, *inputs, **attributes):
    return helper.make_node(kind, list(inputs), [kind], kind, **attributes)


def constant(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))


@pytest.mark.parametrize(
    ("middle", "known"),
    [
        ([node("NonZero", "Relu")], ["Relu"]),
        ([node("Cast", "Relu", to=7), node("ConstantOfShape", "Cast")], ["Relu", "Cast"]),
        ([node("Cast", "Relu", to=7), node("Tile", "x", "Cast")], ["Relu", "Cast"]),
        (
            [
                node("Cast", "Relu", to=7),
                node("ReduceSum", "Cast", keepdims=0),
                constant("one", 1),
                node("Range", "one", "ReduceSum", "one"),
            ],
            ["Relu", "Cast", "ReduceSum"],
        ),
        (
            [node("Shape", "Relu"), node("ConstantOfShape", "Shape")],
            ["Relu", "Shape", "ConstantOfShape", "Size"],
        ),
    ],
)
def test_shapes_that_follow_the_inputs_values_are_left_out(captured, tmp_path, middle, known):
    graph = [node("Relu", "x"), *middle, node("Size", middle[-1].output[0])]
    model = save_model(tmp_path / "m.onnx", graph, {"x": ("FLOAT", ["n"])}, {"Size": ("INT64", [])})
    unoptimised = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = captured.telemetry.instrument(
        open_session(model, graph_optimization_level=unoptimised)
    )
    plainly(session, {"x": np.array([3], np.float32)})
    assert all(SHAPES in job.attributes for job in captured.spans[1:])
    captured.clear()
    plainly(session, {"x": np.array([0], np.float32)})
    jobs = {job.name: job.attributes for job in captured.spans[1:]}
    assert [name for name in jobs if SHAPES in jobs[name]] == known
    for name in jobs.keys() - known:
        assert (
            jobs[name]["infer.operation.size_unknown"],
            "infer.operation.size" in jobs[name],
        ) == (True, False)


def test_a_binding_that_is_bound_again_has_its_new_shapes(captured, path):
    session = captured.telemetry.instrument(open_session(path))
    binding, kept = session.io_binding(), []
    for size in (4, 5, 4, 5):
        kept.append(inputs := feeds(size))
        binding.clear_binding_inputs()
        binding.bind_input("x", "cpu", 0, np.float32, [size], inputs["x"].ctypes.data)
        binding.bind_ortvalue_input("shape", ort.OrtValue.ortvalue_from_numpy(inputs["shape"]))
        binding.bind_output("z")
        session.run_with_iobinding(binding)
    assert [shapes for _, shapes in outcomes(captured)] == ["float[4]", "float[5]"] * 2


def test_inputs_whose_shapes_cannot_be_told_borrow_none(captured, path):
    session = captured.telemetry.instrument(open_session(path))
    for size in (2, 3, 2):
        plainly(session, {"x": [1.0] * size, "shape": [size]})
    assert outcomes(captured) == [(True, "float[2]"), (False, None), (False, None)]


def test_a_subclass_that_changes_the_inputs_borrows_none(captured, path):
    class Trimming(ort.InferenceSession):
        def run(self, output_names, input_feed, run_options=None):
            return super().run(output_names, feeds(int(input_feed["shape"][0])), run_options)

    session = captured.telemetry.instrument(Trimming(str(path)))
    for size in (2, 3):
        plainly(session, feeds(4, shape=size))
    assert outcomes(captured) == [(True, "float[2]"), (False, None)]


@pytest.mark.parametrize("bad", [feeds(4, shape=3), feeds() | {"x": np.zeros(4)}])
def test_bad_requests_are_profiled_once_and_leave_the_budget_to_good_ones(captured, path, bad):
    session = captured.telemetry.instrument(open_session(path))
    for _ in range(6):
        with pytest.raises(Exception, match=r"boom|data type"):
            plainly(session, bad)
        assert captured.telemetry.flush()
    for _ in range(3):
        plainly(session, feeds())
    assert [profiled for profiled, _ in outcomes(captured)[:6]] == [True] + [False] * 5
    assert outcomes(captured)[-2:] == [(True, "float[4]"), (False, "float[4]")]


def test_profiled_runs_leave_the_budget_that_is_held_for_slow_ones(path):
    with testing.capture(
        oi.Detail(keep_if_slow=0, keep_if_failed=True, per_second=1e-9)
    ) as captured:
        session = captured.telemetry.instrument(
            open_session(path, enable_profiling=True, profile_file_prefix=str(path))
        )
        for _ in range(20):
            plainly(session, feeds())
        session.end_profiling()
        plainly(session, feeds(9))
    assert captured.tree().count("boom") == 5 + 1


def test_a_branch_with_no_nodes_hides_which_was_taken(captured, tmp_path):
    def branch(size):
        given = helper.make_tensor_value_info(f"c{size}", 1, [size])
        return helper.make_graph([constant(f"c{size}", np.ones(size, "f"))], "b", [], [given])

    graph = [node("If", "c", then_branch=branch(3), else_branch=branch(50)), node("Sin", "If")]
    model = save_model(tmp_path / "m.onnx", graph, {"c": ("BOOL", [])}, {"Sin": ("FLOAT", [None])})
    session = captured.telemetry.instrument(open_session(model))
    for taken in (True, False):
        plainly(session, {"c": np.array(taken)})
    assert [s.attributes.get(SHAPES) for s in captured.spans if s.name == "Sin"] == [
        "float[3]",
        None,
    ]


def test_options_that_may_hold_an_adapter_borrow_no_shapes(captured, tmp_path):
    model = onnx.load(
        save_model(
            tmp_path / "m.onnx",
            [helper.make_node("Sin", ["w"], ["z"], "ok")],
            {"w": ("FLOAT", ["n"])},
            {"z": ("FLOAT", ["n"])},
        )
    )
    model.graph.initializer.append(numpy_helper.from_array(np.ones(2, "f"), "w"))
    onnx.save(model, tmp_path / "m.onnx")
    session = captured.telemetry.instrument(open_session(tmp_path / "m.onnx"))
    for options in ([], [], [ort.RunOptions()], [ort.RunOptions()]):
        plainly(session, {}, *options)
    assert [shapes for _, shapes in outcomes(captured)] == ["float[2]"] * 3 + [None]


def test_a_run_that_shares_options_with_a_later_profiled_one_says_so(captured, path):
    class Waiting(ort.InferenceSession):
        def run(self, output_names, input_feed, run_options=None):
            began.set()
            assert go_on.wait(30)

    began, go_on, options = threading.Event(), threading.Event(), ort.RunOptions()
    with testing.capture(oi.Detail(ratio=0)) as other:
        waiting = other.telemetry.instrument(Waiting(str(path)))
        (thread := threading.Thread(target=waiting.run, args=(None, {}, options))).start()
        assert began.wait(30)
        plainly(captured.telemetry.instrument(open_session(path)), feeds(), options)
        go_on.set()
        thread.join()
    assert outcomes(other) == [(True, None)]


def test_a_copied_binding_and_a_subclasss_own_arguments_still_work(captured, path):
    class Own(ort.InferenceSession):
        def io_binding(self, device=None):
            return super().io_binding()

        def end_profiling(self, answer):
            return answer

    session = captured.telemetry.instrument(Own(str(path)))
    binding = session.io_binding(device="cpu")
    for name, value in feeds(5).items():
        copy.copy(binding).bind_cpu_input(name, value)
    binding.bind_output("z")
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert (outcomes(captured)[1], session.end_profiling(7)) == ((False, "float[5]"), 7)


def test_endless_signatures_are_profiled_within_a_budget_and_in_bounded_memory(
    captured, path, monkeypatch
):
    for module, name, value in [
        (schedule, "_BURST", 20),
        (schedule, "_SECONDS_A_PROFILE", 1000),
        (schedule, "_SIGNATURES_KEPT", 30),
        (nodes, "_JOBS_KEPT", 10),
    ]:
        monkeypatch.setattr(module, name, value)
    made, tap = [], nodes.Nodes.tap
    monkeypatch.setattr(nodes.Nodes, "tap", lambda own, *how: made.append(own) or tap(own, *how))
    session = captured.telemetry.instrument(open_session(path))
    for size in range(1, 101):
        plainly(session, feeds(size))
    assert (
        outcomes(captured) == [(True, f"float[{n}]") for n in range(1, 21)] + [(False, None)] * 80
    )
    assert (len(made[0]._learned) <= 5, len(made[0].schedule._states) <= 30) == (True, True)


def test_a_run_of_very_many_nodes_is_not_profiled(path, monkeypatch):
    monkeypatch.setattr(schedule, "_MOST_NODES", 1)
    with testing.capture(oi.Detail(keep_if_slow=0)) as captured:
        session = captured.telemetry.instrument(open_session(path))
        for _ in range(3):
            plainly(session, feeds())
    assert outcomes(captured) == [(False, None)] * 3


def test_with_several_providers_the_first_run_tells_which_runs_each_node(path):
    providers = ["AzureExecutionProvider", "CPUExecutionProvider"]
    with testing.capture(oi.Detail(keep_if_slow=0)) as captured:
        session = captured.telemetry.instrument(open_session(path, providers=providers))
        for size in (4, 5):
            plainly(session, feeds(size))
    assert outcomes(captured) == [(True, "float[4]"), (False, None)]
    assert {s.attributes["infer.backend"] for s in captured.spans if s.parent} == {providers[1]}


def test_a_session_with_its_own_profiler_has_nodes_and_says_that_it_is_slowed(
    captured, path, caplog
):
    session = open_session(path, enable_profiling=True, profile_file_prefix=str(path))
    plainly(captured.telemetry.instrument(session), feeds())
    session.end_profiling()
    for _ in range(2):
        plainly(session, feeds())
    assert outcomes(captured) == [(True, None), (True, "float[4]"), (False, "float[4]")]
    assert "enable_profiling" in caplog.text


def test_a_child_forked_while_a_profile_waits_learns_for_itself(path):
    code = """
        import os, sys, threading
        import numpy as np, onnxruntime as ort
        from otel_infer import testing

        options, forked = ort.SessionOptions(), threading.Event()
        options.intra_op_num_threads = 1
        feeds = {"x": np.ones(4, "f"), "shape": np.array([4])}
        with testing.capture() as captured:
            session = captured.telemetry.instrument(ort.InferenceSession(sys.argv[1], options))
            captured.telemetry._host.backlog.submit(lambda _: forked.wait())
            session.run(None, feeds)
            if os.fork() == 0:
                for _ in range(2):
                    session.run(None, feeds)
                print(captured.tree("infer.input.shapes").count("ok infer.input"), flush=True)
                os._exit(0)
            forked.set()
            os.wait()
    """
    assert python(code, path).stdout == "2\n"


def test_exec_time_takes_no_node_of_unknown_size_live_or_from_its_trace(configure, path, tmp_path):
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
    assert (sizes, read) == ({"Relu": [32], "Reshape": [40]}, live)
