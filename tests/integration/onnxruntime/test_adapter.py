"""Each way to run an instrumented session."""

import copy
import gc
import inspect
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from opentelemetry import context, trace

import otel_infer as oi
from support.models import need_onnx, reshape_model, save_model
from support.processes import DATA
from support.sessions import (
    each_way,
    feeds,
    open_session,
    plainly,
    tokens,
    with_binding,
    with_callback,
)
from support.spans import unchanging

pytestmark = pytest.mark.usefixtures("step_hook")

DETAILED = "infer tiny\n  ok\n  boom"


@pytest.fixture
def bare(path):
    return open_session(path)


@pytest.fixture
def session(captured, bare):
    return captured.telemetry.instrument(bare)


@each_way
@pytest.mark.parametrize("own_options", [0, 1])
def test_each_way_to_run_gives_jobs_under_the_callers_span(captured, session, call, own_options):
    with captured.tracer.start_as_current_span("request") as request:
        assert call(session, feeds(), *[ort.RunOptions()] * own_options).tolist() == [0, 0, 1, 2]
        assert trace.get_current_span() is request
    assert captured.tree() == "request\n  infer tiny\n    ok\n    boom"
    assert {k: v for k, v in captured.span("ok").attributes.items() if k != "thread.id"} == {
        "infer.model.name": "tiny",
        "infer.backend": "CPUExecutionProvider",
        "infer.operation.type": "Relu",
        "infer.operation.size": 32,
        "infer.input.shapes": "float[4]",
        "infer.output.shapes": "float[4]",
        "infer.time.kind": "host",
    }
    run = captured.span("infer tiny").attributes
    assert run["infer.input.shapes"] == "x[4], shape[1]"
    assert "infer.time.profiled" not in run


@each_way
def test_a_failing_node_is_marked(captured, session, call):
    with pytest.raises(Exception, match="'boom'"):
        call(session, feeds(4, shape=3))
    assert [(s.name, s.status.is_ok) for s in captured.spans] == [
        ("infer tiny", False),
        ("ok", True),
        ("boom", False),
    ]


@pytest.mark.parametrize("name", ["", "pick"])
def test_a_node_that_fails_after_making_its_output_is_marked(captured, tmp_path, name):
    make = need_onnx().helper.make_node
    nodes = [make("Relu", ["x"], ["y"]), make("Gather", ["y", "shape"], ["z"], name)]
    inputs = {"x": ("FLOAT", ["n"]), "shape": ("INT64", [1])}
    path = save_model(tmp_path / "m.onnx", nodes, inputs, {"z": ("FLOAT", [1])})
    with pytest.raises(Exception, match="out of data bounds"):
        plainly(captured.telemetry.instrument(open_session(path)), feeds())
    assert [span.status.is_ok for span in captured.spans] == [False, True, False]


@pytest.mark.parametrize("call", [plainly, with_callback])
@pytest.mark.parametrize("inputs", [{}, {**feeds(), "x": np.zeros(4)}])
def test_a_run_that_fails_before_any_node_has_only_its_span(captured, session, inputs, call):
    with pytest.raises(Exception, match=r"missing|data type"):
        call(session, inputs)
    assert [(span.name, span.status.is_ok) for span in captured.spans] == [("infer tiny", False)]


def test_the_callers_options_are_respected_and_left_unchanged(captured, session):
    options = ort.RunOptions()
    options.logid = "mine"
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "nonsense")
    with pytest.raises(Exception, match="nonsense"):
        plainly(session, feeds(), options)
    options = ort.RunOptions()
    options.logid, options.terminate = "mine", True
    with pytest.raises(Exception, match="terminate"):
        plainly(session, feeds(), options)
    options.terminate = False
    captured.clear()
    plainly(session, feeds(5), options)
    assert captured.tree() == DETAILED
    assert options.logid == "mine"


@pytest.mark.parametrize("share_options", [0, 1])
def test_concurrent_callers_get_only_their_own_jobs(captured, session, share_options):
    options = [ort.RunOptions()] * share_options

    def serve(n):
        with captured.tracer.start_as_current_span(f"float[{n}]"):
            return len(plainly(session, feeds(n), *options))

    with ThreadPoolExecutor(4) as pool:
        for first in range(1, 121, 24):
            sizes = list(range(first, first + 24))
            assert list(pool.map(serve, sizes)) == sizes
    spans = captured.spans
    requests = {span.context.trace_id: span.name for span in spans if span.parent is None}
    relus = [span for span in spans if span.name == "ok"]
    shaped = [span for span in relus if "infer.input.shapes" in span.attributes]
    assert all(s.attributes["infer.input.shapes"] == requests[s.context.trace_id] for s in shaped)
    assert len(shaped) == 120


def test_loop_and_if_bodies_nest(captured):
    session = captured.telemetry.instrument(open_session(DATA / "onnxruntime" / "loop_if.onnx"))
    kinds = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": bool}
    session.run(None, {i.name: np.full(i.shape, 2, kinds[i.type]) for i in session.get_inputs()})
    lines = captured.tree().splitlines()
    assert lines[:3] == ["infer loop_if", "  loop", "    body_mm"]
    assert Counter(lines)["    body_tanh"] == 2
    assert lines[-2] == "  branch"
    assert lines[-1].startswith("    ")


def test_minilms_outputs_are_bit_identical_even_in_parallel_mode(captured, minilm_onnx):
    session = open_session(minilm_onnx, execution_mode=ort.ExecutionMode.ORT_PARALLEL)
    inputs = tokens(16)
    expected = session.run(None, inputs)[0].tobytes()
    assert captured.telemetry.instrument(session).run(None, inputs)[0].tobytes() == expected
    assert len(captured.spans) > 100
    assert "clipped" not in captured.tree("infer.time.clipped")


def test_instrumenting_twice_doubles_nothing_and_uninstrument_restores(captured, session):
    plainly(captured.telemetry.instrument(session), feeds())
    assert isinstance(session, ort.InferenceSession)
    assert type(copy.copy(session)) is ort.InferenceSession
    assert type(captured.telemetry.uninstrument(session)) is ort.InferenceSession
    plainly(captured.telemetry.uninstrument(session), feeds())
    assert captured.tree() == DETAILED


def test_a_replaced_session_is_freed_at_once(captured, tmp_path):
    session = captured.telemetry.instrument(open_session(reshape_model(tmp_path / "tiny.onnx")))
    plainly(session, feeds())
    alive = weakref.ref(session)
    gc.disable()
    try:
        del session
        assert alive() is None
    finally:
        gc.enable()


def test_an_unsupported_object_is_told_what_is_supported(captured):
    with pytest.raises(
        TypeError, match=r"a dict: .*onnxruntime.InferenceSession, .* and torch.nn.Module"
    ):
        captured.telemetry.instrument({})


def test_suppressed_instrumentation_makes_no_span(captured, session):
    token = context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
    plainly(session, feeds())
    context.detach(token)
    assert captured.spans == []


def test_a_session_with_its_own_profiler_says_that_it_is_slowed_until_that_ends(captured, tmp_path):
    profiling = {"enable_profiling": True, "profile_file_prefix": str(tmp_path / "own")}
    session = open_session(reshape_model(tmp_path / "tiny.onnx"), **profiling)
    plainly(captured.telemetry.instrument(session), feeds())
    session.end_profiling()
    plainly(session, feeds())
    profiled = DETAILED.replace("tiny", "tiny infer.time.profiled=True")
    assert captured.tree("infer.time.profiled") == f"{profiled}\n{DETAILED}"


def test_a_native_session_of_another_kind_gives_no_jobs_and_says_why(captured, session):
    class Proxy:
        def __getattr__(self, name, native=session._sess):
            return getattr(native, name)

    session._sess = Proxy()
    for call in (plainly, with_callback):
        assert len(call(session, feeds())) == 4
    reasons = [span.attributes["infer.jobs.missing"] for span in captured.spans]
    assert reasons == ["its native session has been replaced by another kind of object"] * 2


def test_a_subclass_that_runs_through_another_method_gives_one_run(captured, tmp_path):
    class Bound(ort.InferenceSession):
        def run(self, output_names, input_feed, run_options=None):
            return with_binding(self, input_feed, run_options)

    session = Bound(str(reshape_model(tmp_path / "tiny.onnx")))
    captured.telemetry.instrument(session).run(None, feeds())
    assert captured.tree() == DETAILED


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_jobs_arrive_without_a_flush(captured, session):
    for _ in range(11):
        plainly(session, feeds())
    wait_until(lambda: len(captured._exporter.get_finished_spans()) == 33)


def test_what_one_run_says_stays_out_of_the_next(configure, http, bare):
    telemetry = configure(**http.settings, detail=oi.Detail(ratio=0))
    telemetry.instrument(bare)
    plainly(bare, feeds())
    with pytest.raises(Exception, match="reshape"):
        plainly(bare, feeds(4, 5))
    plainly(bare, feeds())
    assert telemetry.flush()
    usual = {"infer.model.name": "tiny", "infer.runtime.name": "onnxruntime"}
    for key in ("input.shapes", "model.version", "runtime.version", "runtime.threads"):
        usual[f"infer.{key}"] = http.spans[0].attributes[f"infer.{key}"]
    assert [(unchanging(span.attributes) == usual, span.failed) for span in http.spans] == [
        (True, False),
        (False, True),
        (True, False),
    ]


def test_instrumenting_all_keeps_the_signature_and_copies_and_can_be_undone(captured, path):
    from otel_infer._runtimes.onnxruntime import adapter

    init, signature = ort.InferenceSession.__init__, inspect.signature(ort.InferenceSession)
    undo = adapter.instrument_all(captured.telemetry._host)
    try:
        assert inspect.signature(ort.InferenceSession) == signature
        session = open_session(path)
        assert type(copy.copy(session)) is ort.InferenceSession
    finally:
        undo()
    assert ort.InferenceSession.__init__ is init
    plainly(session, feeds())
    plainly(open_session(path), feeds())
    assert captured.tree() == DETAILED
