"""What only the step hook gives: every node of any run, at its true time."""

import importlib.util
import json
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import otel_infer as oi
from otel_infer import testing
from support.models import reshape_model, save_model
from support.needs import need
from support.processes import DATA, run_program
from support.providers import stock_provider
from support.sessions import each_way, feeds, open_session, plainly, tokens, with_vectors
from support.spans import from_sdk, tree

pytestmark = pytest.mark.usefixtures("step_hook")

DETAILED = ["infer tiny", "  ok", "  boom"]
each_mode = pytest.mark.parametrize("mode", ort.ExecutionMode.__members__.values(), ids=str)


@pytest.fixture
def looping(tmp_path):
    """Negates `x` `n` times, and then takes one branch or the other."""
    value = helper.make_tensor_value_info

    def branch(kind):
        nodes = [helper.make_node(kind, ["y"], [kind], kind.lower())]
        return helper.make_graph(nodes, kind, [], [value(kind, TensorProto.FLOAT, [2])])

    carried = [value("go", TensorProto.BOOL, []), value("a", TensorProto.FLOAT, [2])]
    body = helper.make_graph(
        [helper.make_node("Neg", ["a"], ["b"], "step")],
        "body",
        [value("i", TensorProto.INT64, []), *carried],
        [carried[0], value("b", TensorProto.FLOAT, [2])],
    )
    nodes = [
        helper.make_node("Loop", ["n", "", "x"], ["y"], "loop", body=body),
        helper.make_node(
            "If", ["c"], ["z"], "if", then_branch=branch("Sin"), else_branch=branch("Cos")
        ),
    ]
    inputs = {"x": ("FLOAT", [2]), "n": ("INT64", []), "c": ("BOOL", [])}
    return save_model(tmp_path / "looping.onnx", nodes, inputs, {"z": ("FLOAT", [2])})


def loop_feeds(turns, branch=True):
    return {"x": np.ones(2, np.float32), "n": np.array(turns), "c": np.array(branch)}


def test_the_slow_request_itself_has_all_its_nodes(configure, app, minilm_onnx):
    telemetry = configure(tracer_provider=app.provider, detail=oi.Detail(keep_if_slow="p99"))
    session = telemetry.instrument(open_session(minilm_onnx, threads=1))
    for count in [16] * 200 + [300]:
        with app.tracer.start_as_current_span(f"{count} tokens") as request:
            session.run(None, tokens(count))
    assert telemetry.flush()
    spans = [s for s in app.spans if s.trace_id == f"{request.context.trace_id:032x}"]
    lines = tree(spans)
    assert lines[:2] == ["300 tokens", "  infer model"]
    assert len(lines) == 2 + len(profile_of(minilm_onnx, tokens(16)))
    doubts = {f"infer.time.{word}" for word in ("estimated_start", "clipped", "profiled")}
    assert not any(doubts & span.attributes.keys() for span in spans)
    shapes = [span.attributes.get("infer.output.shapes", "") for span in spans]
    assert "float[1,300,384]" in shapes
    assert not any("[1,16," in text for text in shapes)


def profile_of(path, inputs, **settings):
    """ONNX Runtime's own account, from a session that we never touch, in order of ending."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.chdir(folder)
        session = open_session(path, enable_profiling=True, **settings)
        session.run(None, inputs)
        events = json.loads(Path(session.end_profiling()).read_text())
    return [
        (
            event["name"].removesuffix("_kernel_time"),
            event["args"]["op_name"],
            event["args"]["provider"],
        )
        for event in events
        if event["name"].endswith("_kernel_time")
    ]


@each_mode
@pytest.mark.parametrize("model", ["minilm", "loop_if"])
def test_it_sees_the_nodes_of_the_runtimes_own_profile_in_its_order(request, model, mode):
    path, inputs = DATA / "onnxruntime" / "loop_if.onnx", None
    if model == "minilm":
        path, inputs = request.getfixturevalue("minilm_onnx"), tokens(16)
    session = open_session(path, execution_mode=mode)
    dtypes = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": bool}
    inputs = inputs or {i.name: np.full(i.shape, 2, dtypes[i.type]) for i in session.get_inputs()}
    expected = plainly(session, inputs).tobytes()
    with testing.capture(oi.Detail(keep_if_slow=0)) as captured:
        assert plainly(captured.telemetry.instrument(session), inputs).tobytes() == expected
    run, *jobs = captured.spans
    assert "infer.time.profiled" not in run.attributes
    assert [
        (job.name, job.attributes["infer.operation.type"], job.attributes["infer.backend"])
        for job in sorted(jobs, key=lambda job: job.end_time)
    ] == profile_of(path, inputs, execution_mode=mode)


@each_way
@each_mode
def test_the_failed_run_itself_has_its_nodes(path, call, mode):
    with testing.capture(oi.Detail(keep_if_failed=True)) as captured:
        session = captured.telemetry.instrument(open_session(path, execution_mode=mode))
        for _ in range(3):
            call(session, feeds())
        captured.clear()
        with pytest.raises(Exception, match="'boom'"):
            call(session, feeds(4, shape=3))
        call(session, feeds())
    assert [(s.name, s.status.is_ok) for s in captured.spans] == [
        ("infer tiny", False),
        ("ok", True),
        ("boom", False),
        ("infer tiny", True),
    ]


def test_nodes_lie_at_their_true_places(captured, path):
    class Waiting(ort.InferenceSession):
        def run(self, output_names, input_feed, run_options=None):
            time.sleep(0.01)
            marks.append(time.time_ns())
            outputs = super().run(output_names, input_feed, run_options)
            marks.append(time.time_ns())
            time.sleep(0.01)
            return outputs

    marks = []
    plainly(captured.telemetry.instrument(Waiting(str(path))), feeds())
    run, *jobs = captured.spans
    slack = 10**6  # for the tie between the two clocks
    assert run.start_time + 5 * slack < marks[0] - slack < jobs[0].start_time
    assert jobs[0].end_time <= jobs[1].start_time < jobs[1].end_time < marks[1] + slack


def test_a_branch_that_is_taken_late_has_its_names(looping):
    with testing.capture(oi.Detail(keep_if_slow=0)) as captured:
        session = captured.telemetry.instrument(open_session(looping))
        for _ in range(3):
            plainly(session, loop_feeds(1))
        captured.clear()
        plainly(session, loop_feeds(2, branch=False))
    assert captured.tree("infer.operation.type", "infer.time.profiled").splitlines() == [
        "infer looping",
        "  loop infer.operation.type=Loop",
        *["    step infer.operation.type=Neg"] * 2,
        "  if infer.operation.type=If",
        "    cos infer.operation.type=Cos",
    ]


def test_by_default_a_long_loops_unsent_nodes_are_counted_and_fail_no_flush(
    configure, http, looping
):
    with stock_provider(http) as provider:
        telemetry = configure(tracer_provider=provider)
        plainly(telemetry.instrument(open_session(looping)), loop_feeds(300_000))
        assert telemetry.flush(100)
    (run,) = [span for span in http.spans if not span.parent_id]
    assert [span.name for span in http.spans if span.parent_id == run.span_id] == ["loop", "if"]
    assert len(http.spans) - 1 + run.attributes["infer.jobs.dropped"] == 300_003


def test_an_observer_hears_of_every_node_of_a_long_loop(configure, http, looping):
    class Counter(oi.ExecutionObserver):
        ended = 0

        def on_job_end(self, run, job, outcome):
            self.ended += 1

    with stock_provider(http) as provider:
        telemetry = configure(tracer_provider=provider)
        telemetry.add_observer(counter := Counter())
        plainly(telemetry.instrument(open_session(looping)), loop_feeds(20_000))
    assert counter.ended == 20_003


def test_the_metrics_count_every_node_of_a_long_loop(configure, http, looping):
    meters = MeterProvider([reader := InMemoryMetricReader()])
    with stock_provider(http) as provider:
        telemetry = configure(tracer_provider=provider, meter_provider=meters)
        plainly(telemetry.instrument(open_session(looping)), loop_feeds(20_000))
        telemetry.flush(100)
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    (counts,) = [one.data for one in scope.metrics if one.name == "infer.operation.count"]
    assert sum(point.value for point in counts.data_points) == 20_003


def test_a_long_loop_leaves_the_main_graph_whole(configure, http, looping):
    telemetry = configure(
        **http.settings,
        detail=oi.Detail(keep_if_slow=0),
        max_spans_per_run=10**6,
        max_spans_per_trace=10**6,
    )
    session = telemetry.instrument(open_session(looping))
    plainly(session, loop_feeds(300_000))
    telemetry.flush(100)
    spans = http.spans
    (run,) = [span for span in spans if not span.parent_id]
    assert [span.name for span in spans if span.parent_id == run.span_id] == ["loop", "if"]
    assert len(spans) - 1 + run.attributes["infer.jobs.dropped"] == 300_003


@each_mode
@pytest.mark.parametrize("share_options", [0, 1])
def test_concurrent_callers_each_get_their_own_nodes(captured, looping, mode, share_options):
    session = captured.telemetry.instrument(open_session(looping, execution_mode=mode))
    untraced = open_session(looping, execution_mode=mode)
    options = [ort.RunOptions()] * share_options

    def serve(turns):
        with captured.tracer.start_as_current_span(str(turns)):
            plainly(session, loop_feeds(turns), *options)
            plainly(untraced, loop_feeds(50, branch=False), *options)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(1, 101)))
    expected = [
        [str(n), "  infer looping", "    loop", *["      step"] * n, "    if", "      sin"]
        for n in range(1, 101)
    ]
    traces = {}
    for span in from_sdk(captured.spans):
        traces.setdefault(span.trace_id, []).append(span)
    assert sorted(map(tree, traces.values())) == sorted(expected)


def run_all_at_once(session, inputs, options):
    """The first callback holds the pool's one worker, so that the others overlap."""
    answers, queued = SimpleQueue(), threading.Event()
    for feed in inputs:
        session.run_async(None, feed, lambda *_: answers.put(queued.wait(30)), None, *options)
    queued.set()
    assert all(answers.get(timeout=30) for _ in inputs)


def test_many_asynchronous_runs_each_get_their_own_nodes(captured, looping):
    session = captured.telemetry.instrument(open_session(looping))
    run_all_at_once(session, [loop_feeds(n) for n in range(200)], [])
    runs = captured.tree().split("infer looping")[1:]
    assert [run.count("step") for run in runs] == list(range(200))


def test_asynchronous_runs_that_share_options_get_no_nodes_rather_than_anothers(
    captured, looping, caplog
):
    session, options = captured.telemetry.instrument(open_session(looping)), [ort.RunOptions()]
    run_all_at_once(session, [loop_feeds(n) for n in range(1, 6)], options)
    first, *others = captured.tree().split("infer looping")[1:]
    assert first.count("step") in (0, 1)
    assert "".join(others).strip() == ""
    assert "cannot be told from another" in caplog.text
    assert "shares its RunOptions" in captured.spans[-1].attributes["infer.jobs.missing"]


def test_an_untraced_session_that_shares_an_asynchronous_runs_options_is_not_recorded(
    captured, path
):
    session, options = captured.telemetry.instrument(open_session(path)), ort.RunOptions()
    go_on, done = threading.Event(), SimpleQueue()
    ort.InferenceSession.run_async(session, None, feeds(), lambda *_: go_on.wait(30), None)
    session.run_async(None, feeds(), lambda *_: done.put(None), None, options)
    plainly(open_session(reshape_model(path.with_name("other.onnx"), "untraced")), feeds(), options)
    go_on.set()
    done.get(timeout=30)
    assert captured.tree().splitlines() == DETAILED


def test_a_session_run_within_a_run_is_not_recorded(captured, path):
    untraced = open_session(reshape_model(path.with_name("other.onnx"), "untraced"))

    class Chained(ort.InferenceSession):
        def run(self, output_names, input_feed, run_options=None):
            plainly(untraced, input_feed)
            return super().run(output_names, input_feed, run_options)

    plainly(captured.telemetry.instrument(Chained(str(path))), feeds())
    assert captured.tree().splitlines() == DETAILED


def test_a_session_that_is_given_the_outer_runs_options_is_not_recorded(captured, path):
    untraced = open_session(reshape_model(path.with_name("other.onnx"), "untraced"))

    class Chained(ort.InferenceSession):
        def run(self, output_names, input_feed, run_options=None):
            plainly(untraced, input_feed, run_options)
            return super().run(output_names, input_feed, run_options)

    plainly(captured.telemetry.instrument(Chained(str(path))), feeds())
    assert captured.tree().splitlines() == DETAILED


def test_a_backend_of_another_runtime_does_not_stop_the_recording(path):
    with testing.capture(oi.Detail(keep_if_slow=0)) as captured:
        captured.telemetry.add_backend(oi.Backend("npu"))
        plainly(captured.telemetry.instrument(open_session(path)), feeds())
    assert captured.tree().splitlines() == DETAILED


def test_a_session_run_within_a_run_whose_options_are_copied_is_not_recorded(captured, path):
    untraced = open_session(reshape_model(path.with_name("other.onnx"), "untraced"))

    class Chained(ort.InferenceSession):
        def run_with_ortvaluevector(self, run_options, *others):
            plainly(untraced, feeds())
            super().run_with_ortvaluevector(run_options, *others)

    with_vectors(captured.telemetry.instrument(Chained(str(path))), feeds())
    assert captured.tree().splitlines() == DETAILED


def test_set_providers_makes_other_nodes(captured, path):
    session = captured.telemetry.instrument(open_session(path))
    for name in ["first", "second", "third"] * 3:
        reshape_model(path, name)  # The session is made again from its file.
        session.set_providers(["CPUExecutionProvider"])
        plainly(session, feeds())
        assert captured.tree().splitlines() == ["infer tiny", f"  {name}", "  boom"]
        captured.clear()


def test_a_session_made_again_in_mid_run_gets_no_nodes_that_may_be_misnamed(captured, path):
    class FallingBack(ort.InferenceSession):
        def run(self, output_names, input_feed, run_options=None):
            super().run(output_names, input_feed, run_options)
            self.set_providers(["CPUExecutionProvider"])
            return super().run(output_names, input_feed, run_options)

    assert len(plainly(captured.telemetry.instrument(FallingBack(str(path))), feeds())) == 4
    assert captured.tree() == "infer tiny"


def test_observers_hear_every_node_of_every_run(path):
    class Hearing(oi.ExecutionObserver):
        def on_job_end(self, run, job, outcome):
            heard.append(
                (job.name, run.start_ns <= outcome.start_ns <= outcome.end_ns <= run.end_ns)
            )

    heard = []
    with testing.capture(oi.Detail(ratio=0)) as captured:
        captured.telemetry.add_observer(Hearing())
        session = captured.telemetry.instrument(open_session(path))
        for _ in range(3):
            plainly(session, feeds())
            assert captured.telemetry.flush()
    assert heard == [("ok", True), ("boom", True)] * 3
    assert captured.tree("infer.time.profiled").splitlines() == ["infer tiny"] * 3


def test_a_child_forked_among_runs_records_its_own(path, http):
    printed = run_program("onnxruntime/fork_among_runs.py", path, http.endpoint).stdout
    ended = [line.split() for line in printed.splitlines()]
    failed = [span for span in http.spans if span.name == "boom"]
    assert [[str(span.attributes["thread.id"]), "0"] for span in failed] == ended
    assert len(failed) == 5
    assert all(span.failed for span in failed)


def test_the_trial_leaves_no_python_on_a_thread_of_the_runtime_as_it_exits():
    assert (
        run_program("onnxruntime/watch_the_trial.py").stdout == "builtin_function_or_method\n" * 2
    )


@each_mode
def test_a_session_that_a_node_calls_keeps_its_nodes_to_itself(tmp_path, path, mode):
    need(importlib.util.find_spec("onnxruntime_extensions"), "onnxruntime-extensions")
    nodes = [helper.make_node("Calling", ["x"], ["y"], "calling", domain="ai.onnx.contrib")]
    value = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [4])] for name in "xy"]
    opsets = [helper.make_opsetid("ai.onnx.contrib", 1), helper.make_opsetid("", 17)]
    model = helper.make_model(
        helper.make_graph(nodes, "g", *value), opset_imports=opsets, ir_version=8
    )
    (outer := tmp_path / "outer.onnx").write_bytes(model.SerializeToString())
    lines = run_program(
        "onnxruntime/call_from_a_node.py", outer, path, mode.name
    ).stdout.splitlines()
    # Under ORT_PARALLEL the node may run on a worker, where the inner run starts a trace.
    assert lines[:2] == ["infer outer", "  calling"]
    assert lines[2:] in (DETAILED, [f"  {line}" for line in DETAILED])
