"""Instrumenting interpreters and signature runners."""

import gc
import inspect
import sys
import threading
import weakref

import pytest

import otel_infer as oi
from otel_infer import testing
from support import litert_models as models
from support.litert_interpreters import LOOKUP, LOOKUP_TREE, MISSING, SIZE, interpreter_of
from support.litert_models import outputs


@pytest.mark.usefixtures("hook")
class TestInterpreter(testing.AdapterConformance):
    threads_share_a_model = False

    def make_model(self):
        return interpreter_of(models.lookup())

    def call(self, model):
        return outputs(model, **LOOKUP)

    def call_wrongly(self, model):
        return outputs(model, **LOOKUP | {"rows": [0, 9]})


class TestSignatureRunner(TestInterpreter):
    def make_model(self):
        return interpreter_of(models.lookup("first", "second")).get_signature_runner("second")

    def call(self, model, row=1):
        import numpy as np

        return model(x=np.ones((2, 4), np.float32), rows=np.array([0, row], np.int32))

    def call_wrongly(self, model):
        return self.call(model, 9)


def test_each_signature_is_a_model_and_follows_its_interpreter(np, traced, captured):
    interpreter = traced(models.lookup("first", "second"))
    inputs = {"x": np.ones((3, 4), np.float32), "rows": np.array([0, 2], np.int32)}
    runners = [interpreter.get_signature_runner(key) for key in ("first", "second")]
    for subgraph, (runner, key) in enumerate(zip(runners, ("first", "second"), strict=True)):
        captured.clear()
        assert runner(**inputs)["y"].tolist() == [[8] * 4] * 2
        assert captured.tree() == LOOKUP_TREE.replace("infer m", f"infer m/{key}")
        run, first, *_ = captured.spans
        assert run.attributes["infer.input.shapes"] == "rows[2], x[3,4]"
        assert first.attributes[SIZE] == 288
        assert first.attributes["infer.litert.subgraph"] == subgraph

    captured.telemetry.instrument(interpreter, name="again")
    captured.clear()
    runners[0](**inputs)
    assert captured.spans[0].name == "infer again/first"
    captured.telemetry.uninstrument(interpreter)
    captured.clear()
    assert runners[0](**inputs)["y"].shape == (2, 4)
    assert not captured.spans


def test_a_runners_call_outlasts_its_instrumenting(np, traced, captured):
    interpreter = traced(models.lookup())
    call = interpreter.get_signature_runner().__call__
    captured.telemetry.uninstrument(interpreter)
    assert call(x=np.ones((1, 4), np.float32), rows=np.zeros(2, np.int32))["y"].shape == (2, 4)


def test_threads_that_share_a_runner_each_get_their_own_nodes(np, traced, captured):
    runner = traced(models.lookup()).get_signature_runner()
    inputs = {"x": np.ones((1, 4), np.float32), "rows": np.zeros(2, np.int32)}
    other = threading.Thread(target=runner, kwargs=inputs)

    class Overtaken(dict):
        """LiteRT's runner counts its inputs as its call begins."""

        def __len__(self):
            if other.ident is None:
                other.start()
                other.join()
            return super().__len__()

    runner._inputs = Overtaken(runner._inputs)
    runner(**inputs)
    assert captured.tree() == "\n".join([LOOKUP_TREE] * 2)


def test_a_subclass_that_feeds_itself_has_each_calls_nodes_and_shapes(litert, hook, captured, np):
    from otel_infer.litert import Interpreter

    class Feeding(Interpreter):
        def invoke(self, length):
            models.feed(self, x=np.ones((length, 4)), rows=[0, 1])
            super().invoke()

    class Runner(litert.SignatureRunner):
        def __call__(self, length):
            super().__call__(rows=np.zeros(2, np.int32), x=np.ones((length, 4), np.float32))

    interpreter = captured.telemetry.instrument(Feeding(model_content=models.lookup()), name="m")
    runner = captured.telemetry.instrument(
        Runner(interpreter_of(models.lookup()), "lookup"), name="m"
    )
    for call in (interpreter.invoke, runner):
        for length in (3, 5):
            captured.clear()
            call(length)
            assert captured.tree(MISSING) == LOOKUP_TREE
            assert f"x[{length},4]" in captured.span("infer m").attributes["infer.input.shapes"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_default_names_come_from_the_file(litert, captured, tmp_path):
    from otel_infer.litert import Interpreter

    for name in ("a b.tflite", "other.tflite"):
        (tmp_path / name).write_bytes(models.trial())
    interpreters = [
        litert.Interpreter(str(tmp_path / name)) for name in ("a b.tflite", "other.tflite")
    ]
    interpreters += [Interpreter(str(tmp_path / "other.tflite")), interpreter_of(models.trial())]
    for interpreter in interpreters:
        outputs(captured.telemetry.instrument(interpreter), x=[[1, 2]], rows=[0])
    outputs(captured.telemetry.instrument(interpreter_of(models.lookup())), **LOOKUP)
    names = [span.name.removeprefix("infer ") for span in captured.spans if not span.parent]
    assert names == ["a b", "other", "other", "tflite", "tflite #2"]


def test_a_larger_input_is_named_as_the_cause(hook, clock, np):
    from otel_infer.litert import Interpreter

    class Slowed(Interpreter):
        def _ensure_safe(self):  # LiteRT's `invoke` begins with it.
            clock.advance(0.005 * self.get_input_details()[0]["shape"][0])

    with testing.capture(oi.Detail(keep_if_slow="auto")) as captured:
        interpreter = captured.telemetry.instrument(Slowed(model_content=models.lookup()), name="m")
        for length in [1] * 100 + [16]:
            captured.clear()
            outputs(interpreter, x=np.ones((length, 4)), rows=[0, 0])
    assert captured.span("infer m").attributes["infer.slow.cause"] == "input_size"
    assert captured.tree() == LOOKUP_TREE


def test_an_interpreter_is_freed_without_the_collector(traced, np):
    gc.disable()
    try:
        interpreter = traced(models.lookup())
        outputs(interpreter, **LOOKUP)
        runner = interpreter.get_signature_runner()
        runner(x=np.ones((1, 4), np.float32), rows=np.zeros(2, np.int32))
        del runner
        outputs(interpreter, **LOOKUP)  # LiteRT refuses this while anything else holds its graphs.
        graphs = weakref.ref(interpreter._interpreter)
        del interpreter
        assert graphs() is None
    finally:
        gc.enable()


def test_instrumenting_all_can_be_undone(litert, hook, model_file, captured):
    from otel_infer._runtimes.litert import adapter

    init, signature = litert.Interpreter.__init__, inspect.signature(litert.Interpreter)
    undo = adapter.instrument_all(captured.telemetry._host)
    try:
        assert inspect.signature(litert.Interpreter) == signature
        with pytest.raises(ValueError, match="must be specified"):
            litert.Interpreter()
        assert litert.Interpreter("model.tflite")._delegates
    finally:
        undo()
    plain = litert.Interpreter("model.tflite")
    assert litert.Interpreter.__init__ is init
    assert type(plain) is litert.Interpreter
    assert plain._delegates == []
