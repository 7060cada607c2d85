"""An instrumented PyTorch module gives a job for each call, and is otherwise as it was."""

import contextvars
import copy
import gc
import io
import pickle
import re
import sys
import threading
import traceback
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import wrapt

import otel_infer as oi
from otel_infer import testing
from support.needs import need_module
from support.pretrained import MINILM, pretrained
from support.processes import ROOT, python

try:
    import torch
    from torch import nn
except ImportError:
    torch = nn = None


@pytest.fixture(autouse=True)
def _torch():
    need_module("torch", "PyTorch")
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def minilm():
    return pretrained("AutoModel", MINILM)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU(), nn.Linear(4, 4))).eval()


@pytest.fixture
def x():
    return torch.randn(2, 4)


@pytest.fixture
def everything(captured):
    from otel_infer._runtimes.torch.adapter import instrument_all

    undo = instrument_all(captured.telemetry._host)
    yield undo
    undo()


TREE = "infer Sequential\n  0\n  1\n    1.0\n    1.1"


def calling(function):
    class Calling(nn.Module):
        def forward(self, x):
            return function(x)

    return Calling().eval()


def frames_of_ours(module, x):
    files = []
    sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
    try:
        module(x)
    finally:
        sys.setprofile(None)
    return [file for file in files if file.startswith(oi.__path__[0])]


def test_minilm_gives_the_calls_that_hooks_see_and_the_same_bits(captured, minilm):
    ids, seen = torch.arange(2000, 2016)[None], []
    paths = {module: path for path, module in minilm.named_modules()}
    with nn.modules.module.register_module_forward_pre_hook(lambda m, _: seen.append(m)):
        expected = minilm(ids).last_hidden_state
    captured.telemetry.instrument(minilm, name="minilm")
    assert torch.equal(minilm(ids).last_hidden_state, expected)
    run, *jobs = captured.spans
    assert (run.name, run.attributes["infer.runtime.name"]) == ("infer minilm", "pytorch")
    assert [(job.name, job.attributes["infer.operation.type"]) for job in jobs] == [
        (paths[module], type(module).__name__) for module in seen[1:]
    ]
    captured.clear()
    captured.telemetry.instrument(minilm, depth=2)(ids)
    assert "\n  encoder\n    encoder.layer.0\n    encoder.layer.1\n" in captured.tree()
    captured.telemetry.uninstrument(minilm)


@pytest.mark.parametrize(("depth", "lines"), [(None, 5), (2, 5), (1, 3), (0, 1)])
def test_instrumenting_again_replaces_the_settings(captured, model, x, depth, lines):
    captured.telemetry.instrument(model, name="first")
    captured.telemetry.instrument(model, depth=depth)(x)
    assert captured.tree().splitlines() == TREE.splitlines()[:lines]


def test_uninstrument_restores(captured, model, x):
    before = [dict(vars(module)) for module in model.modules()]
    captured.telemetry.instrument(captured.telemetry.instrument(model))
    captured.telemetry.uninstrument(captured.telemetry.uninstrument(model))(x)
    assert [vars(module) for module in model.modules()] == before
    assert captured.spans == []


def test_shared_and_nested_modules_are_not_doubled(captured, model, x):
    inner = captured.telemetry.instrument(model[1], name="inner")
    model.append(model[0])
    captured.telemetry.instrument(model)(x)
    assert captured.tree() == TREE + "\n  0"
    captured.clear()
    captured.telemetry.uninstrument(model)(x)
    assert captured.tree() == "infer inner\n  0\n  1"
    captured.clear()
    captured.telemetry.instrument(model)
    captured.telemetry.uninstrument(inner)(x)
    model(x)
    assert captured.tree() == TREE + "\n  0"


def test_a_run_without_detail_has_no_jobs(model, x):
    with testing.capture(oi.Detail(ratio=0)) as captured:
        captured.telemetry.instrument(model[1], name="inner")
        captured.telemetry.instrument(model)(x)
    assert captured.tree() == "infer Sequential"


@pytest.mark.parametrize("automatic", [False, True])
def test_the_fused_path_stays(captured, request, monkeypatch, automatic):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    fused, calls = torch._transformer_encoder_layer_fwd, []
    monkeypatch.setattr(torch, fused.__name__, lambda *a: calls.append(1) or fused(*a))
    request.getfixturevalue("everything") if automatic else captured.telemetry.instrument(layer)
    layer(torch.randn(1, 3, 8))
    assert (calls, captured.tree()) == ([1], "infer TransformerEncoderLayer")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("kind", ["Linear", "LSTM"])
def test_a_copy_is_bare_and_runs_its_own_weights(captured, x, duplicate, kind):
    model = nn.Sequential(getattr(nn, kind)(4, 4))
    keys = list(model.state_dict())
    twin = duplicate(captured.telemetry.instrument(model))
    for weight in twin.parameters():
        weight.zero_()
    assert not twin(x)[0].any()
    assert (captured.spans, list(model.state_dict())) == ([], keys)
    assert b"otel_infer" not in pickle.dumps(model)


def test_zero_code_does_not_adopt_data_parallel_replicas(captured, everything, model, x):
    model._replicate_for_data_parallel()(x)
    assert captured.spans == []


def test_zero_code_traces_a_module_that_was_compiled_before_it_began(captured, request, model, x):
    model.compile(backend="eager")
    request.getfixturevalue("everything")
    model(x)
    assert captured.tree() == "infer Sequential"


def test_a_module_with_its_own_getattribute_is_traced(captured, x):
    class Watched(nn.ReLU):
        def __getattribute__(self, name):
            return super().__getattribute__(name)

    captured.telemetry.instrument(Watched())(x)
    assert captured.tree() == "infer Watched"


def test_a_class_that_hides_the_slot_is_reported(captured, caplog):
    captured.telemetry.instrument(type("Hiding", (nn.ReLU,), {"_compiled_call_impl": None})())
    assert "calls of Hiding are not traced" in caplog.text


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_graph_capture_works_and_makes_no_runs(captured, model, x):
    expected = model(x)
    captured.telemetry.instrument(model)
    made = [torch.export.export(model, (x,)).module()]
    if hasattr(torch.jit, "script"):  # TorchScript is gone from the newest releases.
        made += [torch.jit.script(model), torch.jit.trace(model, x, check_trace=False)]
        torch.jit.save(made[1], io.BytesIO())
    assert all(torch.equal(one(x), expected) for one in made)
    assert captured.spans == []


def test_a_model_is_freed_without_the_collector(captured, x):
    model = captured.telemetry.instrument(nn.Sequential(nn.Linear(4, 4)))
    model(x)
    weight = weakref.ref(model[0].weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_concurrent_callers_get_their_own_jobs_and_bystanders_none(captured, model, x):
    barrier = threading.Barrier(4, timeout=10)
    model[1].append(calling(lambda x: (barrier.wait(), x)[1]))
    captured.telemetry.instrument(model)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda each: each(x), [model, model, model[1], copy.deepcopy(model)]))
    assert captured.tree() == "\n".join([TREE + "\n    1.2"] * 2)
    assert set(Counter(span.context.trace_id for span in captured.spans).values()) == {6}


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_a_failure_marks_and_closes_what_was_open(captured, model, x, kind):
    def fail(x):
        raise kind

    failing = captured.telemetry.instrument(
        nn.Sequential(nn.Sequential(calling(fail))), name="Sequential"
    )
    with pytest.raises(kind):
        failing(x)
    captured.telemetry.instrument(model)(x)
    mark = f" !{kind.__name__}\n"
    assert captured.tree() == f"infer Sequential{mark}  0{mark}    0.0{mark}{TREE}"


def test_a_tracing_fault_does_not_reach_the_caller(captured, model, x, monkeypatch, caplog):
    expected = model(x)
    monkeypatch.setattr(oi.Run, "__init__", lambda *_: 1 / 0)
    assert torch.equal(captured.telemetry.instrument(model)(x), expected)
    assert "could not be traced" in caplog.text


@pytest.mark.parametrize(
    ("synchronize", "ratio", "broken", "kind", "waits"),
    [
        (False, 1, False, "launch", 0),
        (True, 1, False, "synchronized", 3),
        (True, 0, False, "launch", 0),
        (True, 1, True, "launch", 2),
    ],
)
def test_an_asynchronous_device(monkeypatch, x, synchronize, ratio, broken, kind, waits):
    class OnDevice(torch.Tensor):
        is_cpu, device = False, torch.device("xpu", 1)

    waited = []
    monkeypatch.setattr(torch.xpu, "synchronize", lambda d: (waited.append(d), 1 / (not broken)))
    with testing.capture(oi.Detail(ratio=ratio)) as captured:
        model = captured.telemetry.instrument(nn.Sequential(nn.ReLU()), synchronize=synchronize)
        model(x.as_subclass(OnDevice))
    job = f"\n  0 infer.backend=xpu infer.time.kind={kind}" * ratio
    expected = f"infer Sequential infer.time.kind={kind}{job}"
    assert captured.tree("infer.backend", "infer.time.kind") == expected
    assert waited == [OnDevice.device] * waits


def test_zero_code_traces_outermost_modules_in_eval_mode(captured, everything, model, x):
    model[1](x)
    captured.clear()
    with torch.enable_grad():
        model.train()[1].eval()
        model(x)
    assert captured.spans == []
    model.eval()(x)
    model[0](x)
    assert captured.tree() == TREE.replace("Sequential", "Sequential #2") + "\ninfer Linear"
    captured.clear()
    with torch.enable_grad():
        model.train()(x)
    everything()
    model.eval()(x)
    assert captured.spans == []
    assert [module._compiled_call_impl for module in model.modules()] == [None] * 5


class TestTorchScript:
    @pytest.fixture(params=["script", "trace"])
    def convert(self, request, x):
        if not hasattr(torch.jit, "script"):
            pytest.skip("this PyTorch has no TorchScript")
        return torch.jit.script if request.param == "script" else lambda m: torch.jit.trace(m, x)

    @pytest.mark.parametrize("automatic", [False, True])
    def test_a_scripted_module_is_a_run(self, captured, request, convert, model, x, automatic):
        expected, scripted = model(x), convert(model)
        if automatic:
            request.getfixturevalue("everything")
        else:
            captured.telemetry.instrument(scripted)
        assert torch.equal(scripted(x), expected)
        assert captured.tree() == "infer Sequential"

    def test_a_scripted_submodule_is_one_job(self, captured, convert, model, x):
        captured.telemetry.instrument(nn.Sequential(convert(model[0]), convert(model)))(x)
        assert captured.tree("infer.operation.type").splitlines()[1:] == [
            "  0 infer.operation.type=Linear",
            "  1 infer.operation.type=Sequential",
        ]

    def test_converting_saving_copying_and_freezing_work(self, captured, convert, model, x):
        expected, file = model(x), io.BytesIO()
        scripted = captured.telemetry.instrument(convert(captured.telemetry.instrument(model)))
        torch.jit.save(scripted, file)
        file.seek(0)
        captured.clear()
        for made in (torch.jit.load(file), copy.deepcopy(scripted), torch.jit.freeze(scripted)):
            assert torch.allclose(made(x), expected)
        captured.telemetry.uninstrument(scripted)(x)
        assert captured.spans == []


class TestCompile:
    @pytest.fixture(autouse=True)
    def _reset(self, _torch):
        torch.compiler.reset()

    @pytest.fixture
    def net(self, model):
        class Layer(nn.Linear):
            # As in transformers. It makes Dynamo trace through the interceptor.
            def __call__(self, x):
                return super().__call__(x)

        class Net(nn.Module):
            def __init__(self, split=False):
                super().__init__()
                self.first, self.rest, self.split = Layer(4, 4), model, split

            def forward(self, x):
                x = self.first(x)
                if self.split:
                    torch._dynamo.graph_break()
                return self.rest(x)

        return Net().eval()

    @pytest.mark.parametrize("in_place", [False, True])
    @pytest.mark.parametrize("when", ["before", "after", "zero-code"])
    def test_one_graph_compiled_once(self, captured, request, net, x, when, in_place):
        expected, graphs = net(x), []
        settings = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
        if when == "before":
            captured.telemetry.instrument(net)
        elif when == "zero-code":
            request.getfixturevalue("everything")
        compiled = (net.compile(**settings) or net) if in_place else torch.compile(net, **settings)
        if when == "after":
            captured.telemetry.instrument(compiled)
        assert all(torch.equal(compiled(x), expected) for _ in range(2))
        assert (len(graphs), captured.tree()) == (1, "infer Net\ninfer Net")

    def test_detail_coming_and_going_compiles_nothing_again(self, net, x, monkeypatch):
        graphs, inner = [], net.rest
        net.rest = calling(lambda x: inner(x))
        net.rest.inner = inner
        net.rest.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        inner[0].register_forward_hook(lambda *_: None)  # so that Dynamo meets its interceptor
        with testing.capture() as captured:
            captured.telemetry.instrument(net)
            for picked in (False, True, False):
                policy = captured.telemetry._route.policy
                monkeypatch.setattr(policy, "picks", lambda *_, picked=picked: picked)
                net(x)
                assert len(graphs) == 1
        assert captured.tree() == "infer Net\ninfer Net\n  first\n  rest\ninfer Net"

    def test_a_bystander_with_hooks_is_compiled_once_as_others_come_and_go(self, captured, net, x):
        graphs, other = [], captured.telemetry.instrument(nn.ReLU())
        net.rest.register_forward_hook(lambda *_: None)
        net.first.compile(backend="eager")
        net.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        for change in (captured.telemetry.uninstrument, captured.telemetry.instrument) * 2:
            net(x)
            change(other)
        assert (len(graphs), captured.spans) == (1, [])

    def test_many_models_do_not_share_a_recompile_limit(self, captured, x):
        for number in range(12):
            scope = {}
            exec(f"def forward(self, x): return x + {number}", scope)
            net = type("Net", (nn.Module,), {"forward": scope["forward"]})()
            torch.compile(captured.telemetry.instrument(net), backend="eager", fullgraph=True)(x)
        assert len(captured.spans) == 12

    def test_minilm_gains_no_graph_break(self, captured, minilm):
        ids, backend = torch.arange(2000, 2016)[None], captured.telemetry.compile_backend("eager")
        captured.telemetry.instrument(minilm)
        torch.compile(minilm, backend=backend, fullgraph=True)(ids)
        captured.telemetry.uninstrument(minilm)
        assert captured.tree() == "infer BertModel\n  subgraph 0"

    def test_each_subgraph_is_a_job(self, captured, net, x):
        net.split = True
        net.compile(backend=captured.telemetry.compile_backend("aot_eager"))
        captured.telemetry.instrument(net)(x)
        with captured.telemetry.run("mine"):
            captured.telemetry.uninstrument(net)(x)
        first, second = captured.tree().split("\ninfer mine")
        assert first == "infer Net\n  subgraph 0\n  subgraph 1"
        assert re.fullmatch(r"(\n  subgraph \d){2}", second)

    def test_subgraphs_of_a_run_without_detail_make_no_spans(self, configure, http, net, x, caplog):
        telemetry, expected = configure(**http.settings, detail=oi.Detail(ratio=0)), net(x)
        net.compile(backend=telemetry.compile_backend("eager"))
        assert torch.equal(telemetry.instrument(net)(x), expected)
        assert telemetry.flush()
        assert [span.name for span in http.spans] == ["infer Net"]
        assert not [record for record in caplog.records if record.name == "otel_infer"]

    def test_inductor_with_options_and_no_run(self, captured, x):
        def double(x):
            return x * 2

        backend, options = captured.telemetry.compile_backend(), {"epilogue_fusion": False}
        assert torch.equal(torch.compile(double, backend=backend, options=options)(x), x * 2)
        assert captured.tree() == "infer double\n  subgraph 0"


def test_an_instrumented_stranger_is_a_run_within_one_without_detail(model, x):
    with testing.capture(oi.Detail(ratio=0)) as captured:
        captured.telemetry.instrument(model)
        captured.telemetry.instrument(calling(lambda x: model(x)))(x)
    assert captured.tree() == "infer Calling\n  infer Sequential"


@pytest.mark.parametrize("automatic", [False, True])
def test_submodules_of_a_run_without_detail_never_enter_python(native, model, x, automatic):
    from otel_infer._runtimes.torch.adapter import instrument_all

    entered = []
    parent = calling(lambda x: entered.extend(frames_of_ours(model, x)))
    parent.child = model
    with testing.capture(oi.Detail(ratio=0)) as captured, ExitStack() as stack:
        if automatic:
            stack.callback(instrument_all(captured.telemetry._host))
        else:
            captured.telemetry.instrument(parent)
        parent(x)
    assert (entered, captured.tree()) == ([], "infer Calling")


def recording_all():
    """Its runs record their jobs, but are not picked as they begin."""
    return testing.capture(oi.Detail(keep_if_slow=0))


def test_submodules_on_the_cpu_are_timed_without_entering_python(native, model, x):
    entered = []
    parent = calling(lambda x: entered.append(frames_of_ours(model, x)))
    parent.child = model
    with recording_all() as captured:
        captured.telemetry.instrument(parent)
        parent(x), parent(x)
    first, second = captured.tree().split("\ninfer")
    assert first == "infer" + second
    assert first.count("\n") == 5
    assert [any(file.endswith("calls.py") for file in files) for files in entered] == [False, False]


@pytest.mark.parametrize("operators", [False, True])
def test_each_call_of_a_mixed_model_has_its_own_device(request, monkeypatch, x, operators):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)  # Meta stands in for it.

    class Subclass(torch.Tensor):
        is_cpu, device = False, torch.device("xpu", 1)

    def forward(x):
        model.weighted(x.to("meta")), model.weighted(input=x.to("meta"))
        model.plain(x), model.plain(x.to("meta")), model.plain(x.as_subclass(Subclass))
        model.same(wrapt.ObjectProxy(x.to("meta")))
        with torch.device("cpu"):
            model.plain(x.to("meta"))
        stranger(x)
        with pytest.raises(RuntimeError):
            model.narrow(x)

    if operators:
        request.getfixturevalue("native")
    model, stranger = calling(forward), nn.ReLU()
    model.narrow, model.same = nn.Linear(1, 1), nn.Identity()  # The first weight is on the CPU.
    model.weighted, model.plain = nn.Linear(4, 4, device="meta"), nn.ReLU()
    with recording_all() as captured:
        captured.telemetry.instrument(nn.Sequential(stranger))
        captured.telemetry.instrument(model, operators=operators)
        model(x)
        captured.clear()
        model(x)
    lines = [line.split() for line in captured.tree("infer.backend").splitlines()[1:]]
    assert [
        " ".join(line).replace("infer.backend=", "") for line in lines if "::" not in line[0]
    ] == [
        *("weighted meta", "weighted meta", "plain cpu", "plain meta", "plain xpu", "same meta"),
        *("plain meta", "narrow cpu !RuntimeError"),
    ]


def test_a_submodules_error_keeps_its_traceback_and_outlives_an_interruption(x):
    stacks = []

    class Interrupted(oi.ExecutionObserver):
        def on_job_end(self, run, job, outcome):
            if outcome.error:
                stacks.append(traceback.extract_tb(outcome.error.__traceback__))
                raise KeyboardInterrupt

    def check(x):
        if x is None:
            raise LookupError

    model = nn.Sequential(calling(check))
    with recording_all() as captured:
        captured.telemetry.add_observer(Interrupted())
        captured.telemetry.instrument(model)
        model(x)
        with pytest.raises(KeyboardInterrupt) as raised:
            model(None)
    assert isinstance(raised.value.__context__, LookupError)
    assert [stack[-1].name for stack in stacks] == ["check"]


def test_modules_that_are_not_instrumented_never_enter_python(native, captured, model, x):
    captured.telemetry.instrument(model)
    assert frames_of_ours(model, x)
    assert not frames_of_ours(copy.deepcopy(model), x)
    assert not frames_of_ours(captured.telemetry.uninstrument(model), x)


def test_a_task_that_outlives_a_call_traces_what_it_calls(model, x):
    from otel_infer._runtimes.torch.adapter import instrument_all

    contexts = []
    parent = calling(lambda x: contexts.append(contextvars.copy_context()))
    parent.child = model
    with testing.capture(oi.Detail(ratio=0)) as captured:
        undo = instrument_all(captured.telemetry._host)
        parent(x)
        contexts[0].run(model, x)
        undo()
    assert [span.name for span in captured.spans] == ["infer Calling", "infer Sequential"]


def test_the_manuals_examples_run(tmp_path):
    page = (ROOT / "docs" / "pytorch.md").read_text()
    examples = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    python("\n".join(examples), cwd=tmp_path)
    trace = (tmp_path / "trace.json").read_text()
    assert all(name in trace for name in ("infer mlp", "ReLU", "subgraph 0"))


def test_a_module_compiled_with_our_backend_can_be_copied(captured, x):
    compiled = torch.compile(nn.Linear(4, 4), backend=captured.telemetry.compile_backend("eager"))
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert torch.equal(twin(x), compiled(x))


@pytest.mark.filterwarnings("ignore")
def test_frozen_torchscript_is_traced_with_no_code(captured):
    from otel_infer._runtimes.torch import adapter

    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    frozen = torch.jit.freeze(torch.jit.script(nn.Linear(4, 4).eval()))
    undo = adapter.instrument_all(captured.telemetry._host)
    try:
        frozen(input=torch.ones(4))
    finally:
        undo()
    assert captured.tree("infer.input.shapes") == "infer Linear infer.input.shapes=input[4]"


def test_zero_code_traces_a_model_within_a_wrapper_that_has_no_weights(captured, everything, x):
    inner = nn.Linear(4, 4).eval()
    calling(inner).train()(x)
    assert captured.tree() == "infer Linear"
