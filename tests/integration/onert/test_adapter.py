"""Instrumenting sessions of onert, and their asynchronous runs."""

import gc
import inspect
import time
import weakref
from collections import Counter
from pathlib import Path

import pytest

import otel_infer as oi
from otel_infer import testing
from support.onert_sessions import (
    DENSE,
    EXECUTORS,
    array,
    names,
    reshape_to,
    rows,
)


@pytest.mark.usefixtures("hook")
class TestConformance(testing.AdapterConformance):
    threads_share_a_model = False

    @pytest.fixture(autouse=True)
    def _models(self, make):
        self.make_model = lambda: make("reshaping")

    def call(self, model):
        return model.infer(reshape_to(2, 2))

    def call_wrongly(self, model):
        return model.infer(reshape_to(3, 3))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_asynchronous_runs_keep_to_their_own_traces(hook, make, captured, monkeypatch, executor):
    monkeypatch.setenv("EXECUTOR", executor)
    sessions = [make(layers=layers) for layers in (1, 2, 3)]
    for session in sessions:
        session.infer(rows())
    for session in sessions[:2]:
        captured.telemetry.instrument(session)
    for step in ["run_async", "wait"] * 20 + ["run"]:
        for session in sessions:
            getattr(session, step)()
    sizes = Counter(Counter(span.context.trace_id for span in captured.spans).values())
    assert sizes == {1 + 2: 21, 1 + 4: 21}
    assert captured.spans[0].attributes["infer.input.shapes"] == "[1,16]"


@pytest.mark.parametrize("ratio", [0, 1])
def test_an_asynchronous_run_ends_before_a_late_wait(hook, make, ratio):
    session = make()
    session.infer(rows())
    with testing.capture(oi.Detail(ratio=ratio)) as captured:
        captured.telemetry.instrument(session)
        captured.telemetry._destinations.worker.start()
        before = set(Path("/proc/self/task").iterdir())
        session.run_async()
        while set(Path("/proc/self/task").iterdir()) - before:
            time.sleep(0.001)
        time.sleep(0.01)
        waited_at = time.time_ns()
        session.wait()
    assert len(captured.spans) == 1 + 4 * ratio
    assert captured.spans[0].end_time < waited_at


def test_a_subclass_has_a_run_for_each_inference_with_its_own_shapes(hook, onert, make, captured):
    plain, traced = make("branching"), captured.telemetry.instrument(make("reshaping"))

    class Cascade(onert.infer.session):
        def infer(self, count):
            plain.infer([array([0])])
            traced.infer(reshape_to(2, 2))
            super().infer(rows(count))

        def run(self, *counts):
            for count in counts:
                self.infer(count)

    make()
    captured.telemetry.instrument(Cascade("dense.tflite")).run(1, 3)
    runs = [span for span in captured.spans if not span.parent]
    assert [run.name for run in runs] == ["infer reshaping", "infer dense"] * 2
    assert [run.attributes["infer.input.shapes"] for run in runs[1::2]] == ["[1,16]", "[3,16]"]
    assert captured.tree().count("\n  ".join(["infer dense", *DENSE])) == 2


def test_a_mixins_method_is_not_hidden(onert, make, captured):
    class Serving:
        def run(self):
            return "served"

    make()
    session = type("Service", (onert.infer.session, Serving), {})("dense.tflite")
    assert captured.telemetry.instrument(session).run() == "served"
    assert captured.spans == []


@pytest.mark.parametrize("change", ["instrument", "uninstrument"])
def test_a_run_outlasts_a_change_of_instrumenting(hook, onert, make, captured, change):
    session = make()
    session.infer(rows())
    captured.telemetry.instrument(session).run_async()
    getattr(captured.telemetry, change)(session)
    session.wait()
    assert names(captured) == ["infer dense", *DENSE]
    assert (type(session) is onert.infer.session) == (change == "uninstrument")


def test_a_run_that_is_waited_for_natively_is_sent_at_the_next(hook, make, captured):
    session = make()
    session.infer(rows())
    captured.telemetry.instrument(session).run_async()
    session.session.wait()
    session.run_async()
    session.wait()
    assert names(captured) == ["infer dense", *DENSE] * 2


def started(make, captured):
    """A session whose asynchronous run has yet to be waited for."""
    session = make()
    session.infer(rows())
    captured.telemetry.instrument(session).run_async()
    return session


@pytest.mark.parametrize("method", ["run", "run_async"])
def test_a_refused_call_takes_nothing_from_the_run_under_way(
    hook, make, captured, monkeypatch, method
):
    session = started(make, captured)
    with monkeypatch.context() as under_way:
        under_way.setattr(hook, "ended_ns", lambda graphs: 0)
        with pytest.raises(Exception, match="INVALID_STATE"):
            getattr(session, method)()
    ended = list(captured.spans)
    captured.clear()
    session.wait()  # before any assertion, since onert aborts if nobody waits
    (refused,) = ended
    assert "under way" in refused.attributes["infer.jobs.missing"]
    assert names(captured) == ["infer dense", *DENSE]


@pytest.mark.parametrize("method", ["run", "run_async"])
def test_a_run_whose_end_was_not_seen_is_sent_once_the_next_is_accepted(
    hook, make, captured, monkeypatch, method
):
    session = started(make, captured)
    session.session.wait()
    monkeypatch.setattr(hook, "ended_ns", lambda graphs: 0)
    getattr(session, method)()
    if method == "run_async":
        session.wait()
    session.run()
    assert Counter(names(captured)) == {"infer dense": 3, **dict.fromkeys(DENSE, 2)}


def test_a_circle_file_and_a_package_name_their_runs(hook, onert, models, captured, tmp_path):
    file = models.write(tmp_path / "round.circle", models.dense())
    for path in (file, models.write_package(tmp_path / "packed.v2", models.dense())):
        captured.telemetry.instrument(onert.infer.session(path)).infer(rows())
    assert names(captured) == ["infer round", *DENSE, "infer packed.v2", *DENSE]


def test_a_larger_input_is_the_verdict(make, clock):
    session = make()

    class Timed(list):
        def __len__(self):
            clock.now += self[0].shape[0] * 1_000_000
            return 1

    with testing.capture(oi.Detail(keep_if_slow="auto")) as captured:
        captured.telemetry.instrument(session)
        for count in [1] * 60 + [32]:
            session.infer(Timed(rows(count)))
    runs = [span for span in captured.spans if span.name.startswith("infer ")]
    assert runs[-1].attributes["infer.slow.cause"] == "input_size"


def test_an_instrumented_session_is_freed_at_once(make, captured):
    gc.disable()
    try:
        session = captured.telemetry.instrument(make())
        session.infer(rows())
        alive = weakref.ref(session), weakref.ref(session.session)
        del session
        assert [ref() for ref in alive] == [None, None]
    finally:
        gc.enable()


def test_zero_code_mode_names_a_second_model_by_its_id_on_the_hub(
    hook, onert, models, captured, tmp_path
):
    from otel_infer._runtimes.onert import adapter

    init, signature = onert.infer.session.__init__, inspect.signature(onert.infer.session)
    undo = adapter.instrument_all(captured.telemetry._host)
    try:
        assert inspect.signature(onert.infer.session) == signature
        for folder in (tmp_path, tmp_path / "models--owner--name" / "snapshots" / "0a1b"):
            folder.mkdir(parents=True, exist_ok=True)
            path = models.write(folder / "model.tflite", models.dense())
            onert.infer.session(path=path).infer(rows())
    finally:
        undo()
    assert names(captured)[::5] == ["infer model", "infer owner/name/model"]
    assert onert.infer.session.__init__ is init
