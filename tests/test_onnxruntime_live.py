"""What holds both through the step hook and, without it, through the profiler."""

import copy
import ctypes
import gc
import os
import tempfile
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from opentelemetry import context, trace
from opentelemetry.sdk.trace import SpanProcessor

import otel_infer as oi
from otel_infer import testing
from otel_infer._runtimes.onnxruntime import access, private_api, run_profiles
from support.models import need_onnx, reshape_model, save_model
from support.processes import DATA, python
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

DETAILED = "infer tiny\n  ok\n  boom"


@pytest.fixture(autouse=True, params=[True, False], ids=["hook", "profiler"])
def hooked(request, monkeypatch):
    if request.param:
        request.getfixturevalue("step_hook")
    monkeypatch.setenv("OTEL_INFER_NATIVE_HOOKS", str(request.param))
    assert (access.find_access(request.param).hook is not None) == request.param
    return request.param


without_the_hook = pytest.mark.parametrize("hooked", [False], indirect=True)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Every test must leave it empty."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert list(folder.iterdir()) == []


@pytest.fixture
def bare(tmp_path):
    return open_session(reshape_model(tmp_path / "tiny.onnx"))


@pytest.fixture
def session(captured, bare):
    return captured.telemetry.instrument(bare)


@each_way
@pytest.mark.parametrize("own_options", [0, 1])
def test_each_way_to_run_gives_jobs_under_the_callers_span(
    captured, session, call, own_options, hooked
):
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
    assert (run["infer.time.profiled"], "infer.time.estimated_start" in run) == (True, not hooked)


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


def test_the_callers_options_are_respected_and_left_unchanged(captured, session, scratch):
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

    # Were profiling still on, a bare run would write where the last traced one did.
    folders = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_profiles.scratch, "remove_folder", folders.append)
        plainly(session, feeds(5), options)
        assert captured.tree() == DETAILED
    (file,) = folders[0].iterdir()
    assert folders[0].stat().st_mode & 0o777 == 0o700
    file.unlink()
    plainly(captured.telemetry.uninstrument(session), feeds(), options)
    folders[0].rmdir()
    assert options.logid == "mine"


def test_an_interrupt_as_profiling_is_switched_on_gives_the_options_back(session, monkeypatch):
    options, enable = ort.RunOptions(), private_api.CApi.enable
    flag = private_api.address_of(options) + private_api.CApi(ort)._profiling_offset

    def interrupted(*given):
        enable(*given)
        raise KeyboardInterrupt

    monkeypatch.setattr(private_api.CApi, "enable", interrupted)
    with pytest.raises(KeyboardInterrupt):
        plainly(session, feeds(), options)
    assert not ctypes.c_bool.from_address(flag).value
    assert not run_profiles.is_profiling(options)


def test_a_run_that_read_shared_options_just_too_early_leaves_no_file(
    captured, session, tmp_path, monkeypatch
):
    (folder := tmp_path / "program").mkdir()
    monkeypatch.chdir(folder)
    plainly(session, feeds(), options := ort.RunOptions())
    assert captured.tree() == DETAILED
    flag = private_api.address_of(options) + private_api.CApi(ort)._profiling_offset
    ctypes.c_bool.from_address(flag).value = True
    plainly(captured.telemetry.uninstrument(session), feeds(), options)
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("share_options", [0, 1])
def test_concurrent_callers_get_only_their_own_jobs(captured, session, share_options, hooked):
    options = [ort.RunOptions()] * share_options

    def serve(n):
        with captured.tracer.start_as_current_span(f"float[{n}]"):
            return len(plainly(session, feeds(n), *options))

    with ThreadPoolExecutor(4) as pool:
        for first in range(1, 121, 24):
            sizes = list(range(first, first + 24))
            assert list(pool.map(serve, sizes)) == sizes
            # Without the hook, a call that shares the options may write over a run's profile.
            assert captured.telemetry.flush() or (share_options and not hooked)
    spans = captured.spans
    requests = {span.context.trace_id: span.name for span in spans if span.parent is None}
    relus = [span for span in spans if span.name == "ok"]
    shaped = [span for span in relus if "infer.input.shapes" in span.attributes]
    assert all(s.attributes["infer.input.shapes"] == requests[s.context.trace_id] for s in shaped)
    assert len(shaped) >= (1 if share_options else 120)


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


@without_the_hook
def test_a_session_with_its_own_profiler_keeps_run_spans(captured, tmp_path, caplog):
    profiling = {"enable_profiling": True, "profile_file_prefix": str(tmp_path / "own")}
    session = open_session(reshape_model(tmp_path / "tiny.onnx"), **profiling)
    plainly(captured.telemetry.instrument(session), feeds())
    assert (captured.tree(), "enable_profiling" in caplog.text) == ("infer tiny", True)


def test_an_unusable_temporary_folder_costs_only_what_the_profile_tells(
    captured, session, monkeypatch, tmp_path, hooked
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    options = ort.RunOptions()
    assert len(plainly(session, feeds(), options)) == 4
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    plainly(session, feeds(), options)
    assert captured.tree() == f"{DETAILED if hooked else 'infer tiny'}\n{DETAILED}"
    nodes = [span for span in captured.spans if span.name != "infer tiny"]
    assert [node.name for node in nodes if "infer.input.shapes" in node.attributes] == [
        "ok",
        "boom",
    ]


def test_a_model_whose_profiles_are_huge_is_backed_off(captured, session, monkeypatch, caplog):
    monkeypatch.setattr(run_profiles, "_HUGE_BYTES", 100)
    for size in (4, 5):
        plainly(session, feeds(size))
        assert captured.telemetry.flush()
    runs = [span for span in captured.spans if span.parent is None]
    assert ["infer.time.profiled" in run.attributes for run in runs] == [True, False]
    assert "none is profiled for" in caplog.text


def test_unread_profiles_are_bounded_and_removed_at_shutdown(configure, http, bare, scratch):
    stuck = threading.Event()

    class Stuck(oi.ExecutionObserver):
        def on_job_end(self, run, job, outcome):
            if threading.current_thread() is not threading.main_thread():
                stuck.wait(30)

    telemetry = configure(**http.settings)
    telemetry.add_observer(Stuck())
    telemetry.instrument(bare)
    for size in range(1, 101):
        plainly(bare, feeds(size))
    assert 30 <= len(list(scratch.iterdir())) <= 33
    assert not telemetry.shutdown(0.2)
    stuck.set()
    wait_until(lambda: not any(scratch.iterdir()))


def test_shutdown_does_not_wait_for_a_slow_processor_to_end_the_waiting_runs(configure, app, bare):
    class Stuck(SpanProcessor):
        def on_end(self, span):
            ended.append(stuck.wait(30))

    stuck, ended = threading.Event(), []
    app.provider.add_span_processor(Stuck())
    telemetry = configure(tracer_provider=app.provider)
    telemetry.instrument(bare)
    for size in range(1, 6):
        plainly(bare, feeds(size))
    assert (telemetry.shutdown(0.01), ended) == (False, [])
    stuck.set()
    wait_until(lambda: len(ended) == 5)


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


def test_spans_end_and_folders_go_without_a_flush(captured, session, scratch):
    for _ in range(11):
        plainly(session, feeds())
    wait_until(lambda: not any(scratch.iterdir()))
    wait_until(lambda: len(captured._exporter.get_finished_spans()) == 33)


def test_options_that_were_borrowed_at_a_fork_are_given_back_in_the_child(tmp_path):
    code = """
        import os, sys, tempfile, threading
        import numpy as np, onnxruntime as ort
        from otel_infer import testing

        class Stalled(ort.InferenceSession):
            def run(self, output_names, input_feed, run_options=None):
                inside.set()
                forked.wait()

        inside, forked, options = threading.Event(), threading.Event(), ort.RunOptions()
        tempfile.tempdir, bare = sys.argv[2], ort.InferenceSession(sys.argv[1])
        with testing.capture() as captured:
            session = captured.telemetry.instrument(Stalled(sys.argv[1]))
            (thread := threading.Thread(target=session.run, args=(None, {}, options))).start()
            inside.wait()
            if os.fork() == 0:
                bare.run(None, {"x": np.ones(1, "f"), "shape": np.array([1])}, options)
                print([files for _, _, files in os.walk(sys.argv[2])], flush=True)
                os._exit(0)
            os.wait()
            forked.set()
            thread.join()
    """
    model = reshape_model(tmp_path / "tiny.onnx")
    assert python(code, model, tmp_path / "scratch").stdout == "[[], []]\n"


def test_what_one_run_says_stays_out_of_the_next(configure, http, bare):
    telemetry = configure(**http.settings, detail=oi.Detail(ratio=0))
    telemetry.instrument(bare)
    plainly(bare, feeds())
    with pytest.raises(Exception, match="reshape"):
        plainly(bare, feeds(4, 5))
    plainly(bare, feeds())
    assert telemetry.flush()
    usual = {"infer.model.name": "tiny", "infer.runtime.name": "onnxruntime"}
    usual["infer.input.shapes"] = http.spans[0].attributes["infer.input.shapes"]
    assert [(unchanging(span.attributes) == usual, span.failed) for span in http.spans] == [
        (True, False),
        (False, True),
        (True, False),
    ]


def test_folders_that_a_killed_process_left_are_removed(captured, bare, scratch):
    stale = scratch / "otel-infer-run-killed"
    stale.mkdir()
    os.utime(stale, (time.time() - 7200,) * 2)
    captured.telemetry.instrument(bare)
    assert not stale.exists()


@without_the_hook
def test_a_slow_run_arms_the_next_three_which_arm_no_others(bare):
    with testing.capture(oi.Detail(keep_if_slow=0)) as captured:
        captured.telemetry.instrument(bare)
        for _ in range(9):
            plainly(bare, feeds())
    runs = [span for span in captured.spans if span.parent is None]
    assert ["infer.detailed" in run.attributes for run in runs] == ([False] + [True] * 3) * 2 + [
        False
    ]
