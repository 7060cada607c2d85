import copy
import gc
import os
import queue
import tempfile
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from opentelemetry import context, trace

import otel_infer as oi
from otel_infer import testing
from otel_infer._pipeline import backlog
from otel_infer._runtimes.onnxruntime import calls, native_switch, switch
from support.models import need_onnx, reshape_model, save_model
from support.processes import DATA, python

DETAILED = "infer tiny\n  ok\n  boom"


def feeds(n=4, shape=None):
    return {"x": np.arange(n, dtype=np.float32) - 1, "shape": np.array([shape or n])}


def open_session(path, threads=2, **settings):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    for name, value in settings.items():
        setattr(options, name, value)
    return ort.InferenceSession(str(path), options)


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


def with_binding(session, inputs, *options):
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_cpu_input(name, value)
    binding.bind_output("z")
    session.run_with_iobinding(binding, *options)
    return binding.copy_outputs_to_cpu()[0]


def with_values(session, inputs, *options):
    values = {name: ort.OrtValue.ortvalue_from_numpy(value) for name, value in inputs.items()}
    return session.run_with_ort_values(None, values, *options)[0].numpy()


def with_callback(session, inputs, *options):
    answers = queue.Queue()
    session.run_async(None, inputs, lambda *answer: answers.put(answer), "mine", *options)
    outputs, user_data, error = answers.get(timeout=30)
    assert user_data == "mine"
    if error:
        raise RuntimeError(error)
    return outputs[0]


def plainly(session, inputs, *options):
    return session.run(None, inputs, **({"run_options": options[0]} if options else {}))[0]


each_way = pytest.mark.parametrize("call", [plainly, with_binding, with_values, with_callback])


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
    assert captured.span("infer tiny").attributes["infer.time.estimated_start"] is True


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
        patch.setattr(calls.scratch, "release_folder", lambda at, **_: folders.append(Path(at)))
        plainly(session, feeds(), options)
        assert captured.tree() == DETAILED
    (file,) = folders[0].iterdir()
    assert folders[0].stat().st_mode & 0o777 == 0o700
    file.unlink()
    plainly(captured.telemetry.uninstrument(session), feeds(), options)
    folders[0].rmdir()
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
            assert captured.telemetry.flush()
    spans = captured.spans
    requests = {span.context.trace_id: span.name for span in spans if span.parent is None}
    relus = [span for span in spans if span.name == "ok"]
    assert all(s.attributes["infer.input.shapes"] == requests[s.context.trace_id] for s in relus)
    assert len(relus) >= (1 if share_options else 120)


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
    ids = np.arange(100, 116)[None]
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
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
        TypeError, match=r"a dict: .*onnxruntime.InferenceSession and torch.nn.Module"
    ):
        captured.telemetry.instrument({})


def test_suppressed_instrumentation_makes_no_span(captured, session):
    token = context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
    plainly(session, feeds())
    context.detach(token)
    assert captured.spans == []


@pytest.fixture
def _unproven():
    switch.find_switch.cache_clear()
    yield
    switch.find_switch.cache_clear()


@pytest.mark.usefixtures("_unproven")
def test_a_wrong_layout_crashes_only_the_trial_and_is_said_once(
    captured, bare, tmp_path, monkeypatch, caplog
):
    wrong = tmp_path / "wrong_layout.py"
    source = (DATA.parents[1] / native_switch.__file__).read_text()
    wrong.write_text(
        source.replace("object.__basicsize__).value", "object.__basicsize__).value % 64")
    )
    monkeypatch.setattr(native_switch, "__file__", str(wrong))
    for _ in range(2):
        plainly(captured.telemetry.instrument(bare), feeds())
    assert captured.tree("infer.detailed") == "infer tiny\ninfer tiny"
    (message,) = caplog.messages
    assert "no job spans" in message
    assert "crashed a trial process" in message


@pytest.mark.usefixtures("_unproven")
def test_a_python_attribute_is_preferred_if_one_appears(captured, bare, monkeypatch):
    native, state = switch.find_switch(), {"prefix": "theirs", "on": False}
    switch.find_switch.cache_clear()

    def turn(options, on):
        state["on"] = on
        native.enable(options, state["prefix"]) if on else native.disable(options)

    prefix = property(lambda _: state["prefix"], lambda _, value: state.update(prefix=value))
    monkeypatch.setattr(ort.RunOptions, "profile_file_prefix", prefix, raising=False)
    monkeypatch.setattr(
        ort.RunOptions, "enable_profiling", property(lambda _: state["on"], turn), raising=False
    )
    plainly(captured.telemetry.instrument(bare), feeds(), ort.RunOptions())
    assert isinstance(switch.find_switch(), switch.AttributeSwitch)
    assert (captured.tree(), state) == (DETAILED, {"prefix": "theirs", "on": False})


def test_a_session_with_its_own_profiler_keeps_run_spans(captured, tmp_path, caplog):
    profiling = {"enable_profiling": True, "profile_file_prefix": str(tmp_path / "own")}
    session = open_session(reshape_model(tmp_path / "tiny.onnx"), **profiling)
    plainly(captured.telemetry.instrument(session), feeds())
    assert (captured.tree(), "enable_profiling" in caplog.text) == ("infer tiny", True)


def test_an_unusable_temporary_folder_costs_only_the_jobs(captured, session, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    options = ort.RunOptions()
    assert len(plainly(session, feeds(), options)) == 4
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    plainly(session, feeds(), options)
    assert captured.tree() == f"infer tiny\n{DETAILED}"


def test_a_model_whose_profiles_are_huge_is_backed_off(captured, session, monkeypatch, caplog):
    monkeypatch.setattr(calls, "_HUGE_BYTES", 100)
    for _ in range(2):
        plainly(session, feeds())
        assert captured.telemetry.flush()
    assert captured.tree() == f"{DETAILED}\ninfer tiny"
    assert "none is profiled for" in caplog.text


def test_unread_profiles_are_bounded_and_removed_at_shutdown(configure, http, bare, scratch):
    stuck = threading.Event()

    class Stuck(oi.ExecutionObserver):
        def on_job_end(self, run, job, outcome):
            stuck.wait(30)

    telemetry = configure(**http.settings)
    telemetry.add_observer(Stuck())
    telemetry.instrument(bare)
    for _ in range(100):
        plainly(bare, feeds())
    assert 30 <= len(list(scratch.iterdir())) <= 33
    assert not telemetry.shutdown(0.2)
    stuck.set()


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


@pytest.mark.parametrize("borrowed", [False, True])
def test_a_folder_serves_again_unless_another_run_could_write_there(
    captured, session, scratch, monkeypatch, borrowed
):
    monkeypatch.setattr(backlog, "_IDLE_SECONDS", 60)
    folders, take = [], calls.scratch.take_folder
    monkeypatch.setattr(calls.scratch, "take_folder", lambda: folders.append(take()) or folders[-1])
    options = [ort.RunOptions()] * borrowed
    plainly(session, feeds(), *options)
    wait_until(captured._exporter.get_finished_spans)
    plainly(session, feeds(5), *options)
    assert (folders[0] == folders[1]) == (not borrowed)
    shapes = [span.attributes["infer.input.shapes"] for span in captured.spans if span.name == "ok"]
    assert (shapes, list(scratch.iterdir())) == (["float[4]", "float[5]"], [])


def test_a_folder_whose_profile_never_came_does_not_serve_again(
    captured, session, scratch, monkeypatch
):
    monkeypatch.setattr(backlog, "_IDLE_SECONDS", 60)
    with pytest.raises(Exception, match="missing"):
        plainly(session, {})
    wait_until(captured._exporter.get_finished_spans)
    assert list(scratch.iterdir()) == []
    captured.telemetry.shutdown()


def test_a_pools_worker_keeps_no_spare_folder():
    code = """
        import multiprocessing, os
        from otel_infer._runtimes.onnxruntime import scratch

        def work():
            scratch.release_folder(folder := scratch.take_folder(), reusable=True)
            return os.path.exists(folder)

        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(work))
    """
    assert python(code).stdout == "False\n"


def test_spans_end_and_folders_go_without_a_flush(captured, session, scratch):
    for _ in range(11):
        plainly(session, feeds())
    wait_until(lambda: not any(scratch.iterdir()))
    assert [span.name for span in captured._exporter.get_finished_spans()].count("infer tiny") == 11


def test_a_forked_child_shares_no_folder_and_no_id():
    code = """
        import os
        import otel_infer as oi
        from otel_infer._runtimes.onnxruntime import scratch

        def show():
            with telemetry.run("m") as run:
                folder = scratch.take_folder()
                print(folder, run.span.get_span_context().trace_id, flush=True)
                return folder

        telemetry = oi.configure()
        scratch.release_folder(show(), reusable=True)
        if os.fork():
            os.wait()
        os.rmdir(show())
    """
    first, child, parent = (line.split() for line in python(code).stdout.splitlines())
    assert first[0] == parent[0] != child[0]
    assert len({first[1], child[1], parent[1]}) == 3


def test_what_one_run_says_stays_out_of_the_next(configure, http, bare):
    telemetry = configure(**http.settings, detail=oi.Detail(ratio=0))
    telemetry.instrument(bare)
    plainly(bare, feeds())
    with pytest.raises(Exception, match="reshape"):
        plainly(bare, feeds(4, 5))
    plainly(bare, feeds())
    assert telemetry.flush()
    usual = {"infer.model.name": "tiny", "infer.runtime.name": "onnxruntime"}
    assert [(span.attributes == usual, span.failed) for span in http.spans] == [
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


def test_a_slow_run_arms_the_next_three_which_arm_no_others(bare):
    with testing.capture(oi.Detail(keep_if_slow=0)) as captured:
        captured.telemetry.instrument(bare)
        for _ in range(9):
            plainly(bare, feeds())
    runs = [span for span in captured.spans if span.parent is None]
    assert ["infer.detailed" in run.attributes for run in runs] == ([False] + [True] * 3) * 2 + [
        False
    ]
