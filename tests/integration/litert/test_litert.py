"""LiteRT's jobs, against its own account of its nodes and tensors."""

import ctypes
import gc
import json
import pickle
import sys
import threading
import weakref
from collections import Counter

import pytest

import otel_infer as oi
from otel_infer import testing
from support import litert_models as models
from support.litert_models import outputs
from support.needs import need_module

SIZE, UNKNOWN = "infer.operation.size", "infer.operation.size_unknown"
MISSING, NODES = "infer.jobs.missing", "infer.litert.nodes"
LOOKUP = {"x": [[1, 2, 3, 4]], "rows": [0, 0]}
LOOKUP_TREE = "infer m\n  xnnpack to squared\n  picked\n  xnnpack to y"


@pytest.fixture(autouse=True)
def litert():
    return need_module("ai_edge_litert.interpreter", "LiteRT")


@pytest.fixture(autouse=True)
def np(litert):
    return need_module("numpy", "NumPy")


@pytest.fixture
def hook(native):
    return need_module("otel_infer._runtimes.litert._delegate", "Linux and a C++ compiler")


def ours(model, **settings):
    from otel_infer.litert import Interpreter

    return Interpreter(model_content=model, **settings)


@pytest.fixture
def traced(hook, captured):
    return lambda model, **settings: captured.telemetry.instrument(
        ours(model, **settings), name="m"
    )


@pytest.fixture
def builtin(litert):
    """The settings with which XNNPACK is left out."""
    kind = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return {"experimental_op_resolver_type": kind}


def jobs_of(captured):
    return [span for span in captured.spans if NODES in span.attributes]


def operations_of(job):
    """The node's index, type and size of each."""
    said = job.attributes
    types = said.get("infer.operation.types", [said["infer.operation.type"]])
    sizes = said.get("infer.operation.sizes", [said.get(SIZE)])
    return list(zip(said[NODES], types, sizes, strict=True))


def account_of(interpreter):
    """The same from LiteRT, whose shapes are all real where it has no partitions."""
    sizes = {
        one["index"]: int(one["shape"].prod()) * one["dtype"]().itemsize
        for one in interpreter.get_tensor_details()
    }
    return [
        (op["index"], op["op_name"], sum(sizes[i] for i in [*op["inputs"], *op["outputs"]]))
        for op in interpreter._get_ops_details()
    ]


def plan_of(interpreter):
    return [
        (op["op_name"], [*op["inputs"], *op["outputs"]]) for op in interpreter._get_ops_details()
    ]


@pytest.mark.usefixtures("hook")
class TestInterpreter(testing.AdapterConformance):
    threads_share_a_model = False

    def make_model(self):
        return ours(models.lookup())

    def call(self, model):
        return outputs(model, **LOOKUP)

    def call_wrongly(self, model):
        return outputs(model, **LOOKUP | {"rows": [0, 9]})


class TestSignatureRunner(TestInterpreter):
    def make_model(self):
        return ours(models.lookup("first", "second")).get_signature_runner("second")

    def call(self, model, row=1):
        import numpy as np

        return model(x=np.ones((2, 4), np.float32), rows=np.array([0, row], np.int32))

    def call_wrongly(self, model):
        return self.call(model, 9)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("xnnpack", [False, True])
@pytest.mark.parametrize("batch", [1, -1])
def test_mobilenets_jobs_are_literts_operators(
    litert, np, traced, captured, builtin, quantized, xnnpack, batch
):
    model, settings = models.mobilenet(64, 0.25, quantized, batch), {} if xnnpack else builtin
    timed, plain = traced(model, **settings), litert.Interpreter(model_content=model, **settings)
    reference = litert.Interpreter(model_content=model, **builtin)
    for length in (1, 1) if batch == 1 else (1, 3, 2, 1):
        image = np.random.default_rng(length).uniform(-100, 100, (length, 64, 64, 3))
        captured.clear()
        (scores,) = outputs(timed, image=image)
        assert scores.std() > 0
        assert scores.tobytes() == outputs(plain, image=image)[0].tobytes()
        assert plan_of(timed) == plan_of(plain)

        jobs, account = jobs_of(captured), account_of(models.feed(reference, image=image))
        assert [one for job in jobs for one in operations_of(job)] == account
        assert len(account) == 31
        backends = Counter(job.attributes["infer.backend"] for job in jobs)
        assert backends["xnnpack"] == [name for name, _ in plan_of(plain)].count("DELEGATE")
        assert ("xnnpack" in backends) == xnnpack
        assert {"infer.operation.quantized" in job.attributes for job in jobs} == {quantized}
        shapes = captured.span("infer m").attributes["infer.input.shapes"]
        assert shapes == f"image[{length},64,64,3]"


def test_no_size_is_guessed_within_a_resized_partition(litert, np, traced, captured, builtin):
    builder = models.Builder()
    graph = builder.graph()
    x = graph.input("x", [-1, -1])
    twice = graph.node("ADD", [x, x], graph.tensor("twice", [-1, -1]), "Add")
    graph.returns(graph.node("ADD", [twice, twice], graph.tensor("y", [-1, -1]), "Add"))
    outputs(traced(builder.finish()), x=np.ones((2, 5)))
    (job,) = jobs_of(captured)
    assert job.attributes.get(SIZE, UNKNOWN) in (UNKNOWN, 6 * 40)  # An old XNNPACK tells LiteRT.
    assert (UNKNOWN in job.attributes) != (SIZE in job.attributes)


@pytest.mark.parametrize("case", ["fixed in the file", "joined along the batch"])
def test_a_length_that_is_not_the_batchs_is_not_taken_for_it(np, traced, captured, case):
    builder, length = models.Builder(), 1 if case == "fixed in the file" else -1
    graph = builder.graph()
    x = graph.input("x", [length, 4])
    if length == 1:
        within, real = graph.node("ADD", [x, x], graph.tensor("t", [1, 4]), "Add"), 5 * 48
        graph.returns(graph.node("ABS", [within], graph.tensor("y", [1, 4])))
    else:
        within = graph.node("CONCATENATION", [x, x], graph.tensor("t", [-1, 4]), "Concatenation")
        axis, real = graph.constant("axis", [0], "int32"), 48 * 2 + 96 * 2 + 4 + 16
        mean = graph.tensor("y", [1, 4])
        graph.returns(graph.node("MEAN", [within, axis], mean, "Reducer", keepDims=True))
    outputs(traced(builder.finish()), x=np.ones((3, 4)))
    sizes = [job.attributes.get(SIZE) for job in jobs_of(captured)]
    assert sizes
    assert None in sizes or sum(sizes) == real


def test_sizes_follow_tensors_that_depend_on_the_data(traced, captured, builtin):
    interpreter = traced(models.nonzero(), **builtin)
    for count in (3, 7, 3):
        captured.clear()
        (y,) = outputs(interpreter, x=[1] * count + [0] * (8 - count))
        assert y.ravel().tolist() == list(range(0, 2 * count, 2))
        sizes = [job.attributes[SIZE] for job in jobs_of(captured)]
        assert sizes == [32 + 8 * count, 12 * count, 12 * count]


@pytest.mark.parametrize(("flag", "branch"), [(True, "then/y"), (False, "else/y")])
def test_the_bodies_of_while_and_if_are_nested(traced, captured, builtin, flag, branch):
    (y,) = outputs(traced(models.loop(), **builtin), count=[0], limit=[2], x=[1] * 4, flag=[flag])
    assert y.tolist() == [-4 * flag] * 4
    turn = ["    test/more", "    body/next", "    body/doubled"]
    lines = ["infer m", "  loop/count", *turn, *turn, turn[0], "  y", f"    {branch}"]
    assert captured.tree().splitlines() == lines
    assert captured.span(branch).attributes["infer.litert.subgraph"] == (3 if flag else 4)
    assert {job.attributes[SIZE] for job in jobs_of(captured) if "doubled" in job.name} == {48}


@pytest.mark.parametrize("xnnpack", [False, True])
def test_a_size_that_changes_within_a_run_is_unknown(litert, traced, captured, builtin, xnnpack):
    model, settings = models.loop(growing=True), {} if xnnpack else builtin
    timed, plain = traced(model, **settings), litert.Interpreter(model_content=model, **settings)
    for limit in (3, 1):
        captured.clear()
        given = {"count": [0], "limit": [limit], "x": [1], "flag": [True]}
        assert pickle.dumps(outputs(timed, **given)) == pickle.dumps(outputs(plain, **given))
        doubled = [job.attributes for job in jobs_of(captured) if "doubled" in job.name]
        assert [said.get(SIZE) for said in doubled] == ([None] * 3 if limit == 3 else [16])


def test_the_node_that_fails_is_marked_with_those_around_it(traced, captured, builtin):
    with pytest.raises(RuntimeError, match="GATHER"):
        outputs(traced(models.trial(), **builtin), x=[[1, 2]], rows=[5])
    failed = ["  picked !RuntimeError", "    inner !RuntimeError"]
    assert captured.tree().splitlines() == ["infer m !RuntimeError", "  twice", "  s", *failed]


def test_partitions_that_come_after_a_first_attempt_are_timed(traced, captured):
    interpreter = traced(models.lookup())
    with pytest.raises(RuntimeError):
        interpreter.invoke()
    captured.clear()
    outputs(interpreter, **LOOKUP)
    assert captured.tree() == LOOKUP_TREE


def test_nodes_with_no_name_or_the_same_one_get_distinct_names(traced, captured, builtin):
    builder = models.Builder()
    graph = builder.graph()
    x = graph.input("x", [2])
    for name in ("", "same", "same", b"\xff"):
        x = graph.node("NEG", [x], graph.tensor(name, [2]))
    graph.returns(x)
    interpreter = traced(builder.finish(), **builtin)
    models.feed(interpreter, x=[1, 2]).invoke()
    assert [job.name for job in jobs_of(captured)] == ["NEG #0.0", "same", "same #0.2", "\ufffd"]


def test_each_signature_is_a_model_and_follows_its_interpreter(np, traced, captured):
    interpreter = traced(models.lookup("first", "second"))
    given = {"x": np.ones((3, 4), np.float32), "rows": np.array([0, 2], np.int32)}
    runners = [interpreter.get_signature_runner(key) for key in ("first", "second")]
    for subgraph, (runner, key) in enumerate(zip(runners, ("first", "second"), strict=True)):
        captured.clear()
        assert runner(**given)["y"].tolist() == [[8] * 4] * 2
        assert captured.tree() == LOOKUP_TREE.replace("infer m", f"infer m/{key}")
        run, first, *_ = captured.spans
        assert run.attributes["infer.input.shapes"] == "rows[2], x[3,4]"
        assert (first.attributes[SIZE], first.attributes["infer.litert.subgraph"]) == (
            288,
            subgraph,
        )

    captured.telemetry.instrument(interpreter, name="again")
    captured.clear()
    runners[0](**given)
    assert captured.spans[0].name == "infer again/first"
    captured.telemetry.uninstrument(interpreter)
    captured.clear()
    assert runners[0](**given)["y"].shape == (2, 4)
    assert not captured.spans


def test_a_runners_call_outlasts_its_instrumenting(np, traced, captured):
    interpreter = traced(models.lookup())
    call = interpreter.get_signature_runner().__call__
    captured.telemetry.uninstrument(interpreter)
    assert call(x=np.ones((1, 4), np.float32), rows=np.zeros(2, np.int32))["y"].shape == (2, 4)


def test_threads_that_share_a_runner_each_get_their_own_nodes(np, traced, captured):
    runner = traced(models.lookup()).get_signature_runner()
    given = {"x": np.ones((1, 4), np.float32), "rows": np.zeros(2, np.int32)}
    other = threading.Thread(target=runner, kwargs=given)

    class Overtaken(dict):
        """LiteRT's runner counts its inputs as its call begins."""

        def __len__(self):
            if other.ident is None:
                other.start()
                other.join()
            return super().__len__()

    runner._inputs = Overtaken(runner._inputs)
    runner(**given)
    assert captured.tree() == "\n".join([LOOKUP_TREE] * 2)


def test_another_interpreter_within_a_run_keeps_its_nodes_to_itself(hook, captured, builtin):
    from otel_infer.litert import Interpreter

    inner = captured.telemetry.instrument(ours(models.nonzero(), **builtin), name="inner")

    class Outer(Interpreter):
        def _ensure_safe(self):  # LiteRT's `invoke` begins with it.
            if vars(self).pop("calls_inner", False):
                outputs(inner, x=[1] * 8)

        def invoke(self):
            self.calls_inner = True
            super().invoke()

    outer = captured.telemetry.instrument(Outer(None, models.lookup(), []), name="m")
    outputs(outer, **LOOKUP)
    nested = "m\n  infer inner\n    places\n    floats\n    y\n"
    assert captured.tree() == LOOKUP_TREE.replace("m\n", nested, 1)
    captured.telemetry.uninstrument(inner)  # Its kernels are still wrapped.
    captured.clear()
    outputs(outer, **LOOKUP)
    assert captured.tree() == LOOKUP_TREE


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
    runner = captured.telemetry.instrument(Runner(ours(models.lookup()), "lookup"), name="m")
    for call in (interpreter.invoke, runner):
        for length in (3, 5):
            captured.clear()
            call(length)
            assert captured.tree(MISSING) == LOOKUP_TREE
            assert f"x[{length},4]" in captured.span("infer m").attributes["infer.input.shapes"]


class FixesShapes:
    """Another delegate. LiteRT takes all delegates out and applies them again at each resize."""

    def __init__(self):
        self._prepare = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
        self._fields = (ctypes.c_void_p * 16)(None, ctypes.cast(self._prepare, ctypes.c_void_p))

    def _get_native_delegate_pointer(self):
        return ctypes.addressof(self._fields)


def test_it_works_beside_a_delegate_that_fixes_shapes(litert, np, traced, captured):
    timed = traced(models.lookup(), experimental_delegates=[FixesShapes()])
    plain = litert.Interpreter(None, models.lookup(), [FixesShapes()])
    for length in (1, 4, 2):
        captured.clear()
        given = {"x": np.arange(4 * length).reshape(-1, 4), "rows": [0, length - 1]}
        assert (outputs(timed, **given)[0] == outputs(plain, **given)[0]).all()
        assert plan_of(timed) == plan_of(plain)
        assert captured.tree() == LOOKUP_TREE
        assert captured.span("picked").attributes[SIZE] == 16 * length + 40
        assert captured.span("xnnpack to squared").attributes.get(SIZE) in (96 * length, None)


def test_delegates_that_were_copied_to_another_interpreter_are_not_trusted(traced, captured):
    first = traced(models.lookup())
    traced(models.nonzero(), experimental_delegates=first._delegates)
    gc.collect()
    assert outputs(first, **LOOKUP)[0][0].tolist() == [8, 32, 72, 128]
    assert captured.tree() == "infer m"
    assert "cannot be timed" in captured.span("infer m").attributes[MISSING]


def test_an_interpreter_made_without_the_delegate_says_so(litert, hook, captured, caplog):
    plain = captured.telemetry.instrument(litert.Interpreter(model_content=models.lookup()))
    outputs(plain, **LOOKUP)
    (run,) = captured.spans
    assert "otel_infer.litert.Interpreter" in run.attributes[MISSING]
    assert run.attributes["infer.input.shapes"] == "x[1,4], rows[2]"
    assert caplog.text.count("will have no job spans") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_default_names_come_from_the_file(litert, captured, tmp_path):
    from otel_infer.litert import Interpreter

    for name in ("a b.tflite", "other.tflite"):
        (tmp_path / name).write_bytes(models.trial())
    made = [litert.Interpreter(str(tmp_path / name)) for name in ("a b.tflite", "other.tflite")]
    made += [Interpreter(str(tmp_path / "other.tflite")), ours(models.trial())]
    for interpreter in made:
        outputs(captured.telemetry.instrument(interpreter), x=[[1, 2]], rows=[0])
    outputs(captured.telemetry.instrument(ours(models.lookup())), **LOOKUP)
    names = [span.name.removeprefix("infer ") for span in captured.spans if not span.parent]
    assert names == ["a b", "other", "other", "tflite", "tflite #2"]


def test_with_hooks_off_it_is_a_plain_interpreter(monkeypatch, np):
    monkeypatch.setenv("OTEL_INFER_NATIVE_HOOKS", "false")
    with testing.capture() as captured:
        interpreter = captured.telemetry.instrument(ours(models.lookup()), name="m")
        outputs(interpreter, **LOOKUP)
        runner = interpreter.get_signature_runner()
        runner(x=np.ones((1, 4), np.float32), rows=np.zeros(2, np.int32))
    assert not interpreter._delegates
    reasons = [span.attributes[MISSING] for span in captured.spans]
    assert (
        reasons == ["LiteRT has no delegate that times nodes: OTEL_INFER_NATIVE_HOOKS is false"] * 2
    )


def test_exec_time_has_each_job_by_its_real_size(hook, configure, tmp_path, np):
    telemetry = configure(exec_time=tmp_path / "times.json")
    interpreter = telemetry.instrument(ours(models.lookup()))
    for length in (1, 5):
        outputs(interpreter, x=np.ones((length, 4)), rows=[0, 0])
    assert telemetry.flush()
    table = json.loads((tmp_path / "times.json").read_text())
    assert [size for size, _ in table["xnnpack"]["ADD+MUL"]["0"]] == [96, 480]
    assert [size for size, _ in table["cpu"]["GATHER"]["0"]] == [56, 120]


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


def test_jobs_are_made_once_for_each_shape_up_to_a_limit(traced, monkeypatch, np):
    interpreter = traced(models.lookup())

    def made_for(*lengths):
        before = oi.Job._made
        for length in lengths:
            outputs(interpreter, x=np.ones((length, 4)), rows=[0, 0])
        return oi.Job._made - before

    assert (made_for(1), made_for(2), made_for(1, 2, 1)) == (3, 2, 0)
    monkeypatch.setattr("otel_infer._util.caches._MOST_ENTRIES", 0)
    made_for(3)
    assert made_for(1) == 3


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


def test_models_can_be_loaded_and_freed_for_ever(hook, traced, captured):
    model = models.lookup()
    gc.collect()
    probes = sys.getrefcount(hook.Probe)
    for _ in range(600):  # more than there are wrappers for kernels
        captured.clear()
        outputs(traced(model), **LOOKUP)
    assert captured.tree() == LOOKUP_TREE
    gc.collect()
    gc.collect()
    assert sys.getrefcount(hook.Probe) <= probes + 2


def test_freed_graphs_are_never_read(traced, captured):
    interpreter = traced(models.lookup())
    outputs(interpreter, **LOOKUP)
    (probe,) = interpreter._delegates
    interpreter.__del__()
    with pytest.raises((AttributeError, RuntimeError)):
        interpreter.invoke()
    with pytest.raises(LookupError):
        probe.describe(1)


def test_the_trials_model_is_the_one_that_it_names(litert):
    from otel_infer._runtimes.litert import trial

    kept, built = (litert.Interpreter(model_content=one) for one in (trial.MODEL, models.trial()))
    assert account_of(kept) == account_of(built)
