"""Instrumented modules under `torch.compile`, TorchScript and export, and our compile backend."""

import copy
import io
import pickle
import re
from types import FunctionType

import pytest

import otel_infer as oi
from otel_infer import testing
from support.torch_modules import calling

try:
    import torch
    from torch import nn
except ImportError:
    torch = nn = None


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_graph_capture_works_and_makes_no_runs(captured, model, x):
    expected = model(x)
    captured.telemetry.instrument(model)
    converted = [torch.export.export(model, (x,)).module()]
    if hasattr(torch.jit, "script"):  # TorchScript is gone from the newest releases.
        converted += [torch.jit.script(model), torch.jit.trace(model, x, check_trace=False)]
        torch.jit.save(converted[1], io.BytesIO())
    assert all(torch.equal(module(x), expected) for module in converted)
    assert captured.spans == []


class TestTorchScript:
    @pytest.fixture(params=["script", "trace"])
    def convert(self, request, x):
        if not hasattr(torch.jit, "script"):
            pytest.skip("this PyTorch has no TorchScript")
        return torch.jit.script if request.param == "script" else lambda m: torch.jit.trace(m, x)

    @pytest.mark.parametrize("automatic", [False, True])
    def test_a_scripted_module_is_a_run(
        self, captured, instrument_all, convert, model, x, automatic
    ):
        expected, scripted = model(x), convert(model)
        if automatic:
            instrument_all(captured)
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
        for converted in (
            torch.jit.load(file),
            copy.deepcopy(scripted),
            torch.jit.freeze(scripted),
        ):
            assert torch.allclose(converted(x), expected)
        captured.telemetry.uninstrument(scripted)(x)
        assert captured.spans == []


@pytest.mark.filterwarnings("ignore")
def test_frozen_torchscript_is_traced_with_no_code(captured, instrument_all):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    frozen = torch.jit.freeze(torch.jit.script(nn.Linear(4, 4).eval()))
    instrument_all(captured)
    frozen(input=torch.ones(4))
    assert captured.tree("infer.input.shapes") == "infer Linear infer.input.shapes=input[4]"


class TestCompile:
    @pytest.fixture(autouse=True)
    def _reset(self):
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
    def test_one_graph_compiled_once(self, captured, instrument_all, net, x, when, in_place):
        expected, graphs = net(x), []
        settings = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
        if when == "before":
            captured.telemetry.instrument(net)
        elif when == "zero-code":
            instrument_all(captured)
        compiled = (net.compile(**settings) or net) if in_place else torch.compile(net, **settings)
        if when == "after":
            captured.telemetry.instrument(compiled)
        assert all(torch.equal(compiled(x), expected) for _ in range(2))
        assert len(graphs) == 1
        assert captured.tree() == "infer Net\ninfer Net"

    def test_detail_coming_and_going_compiles_nothing_again(self, net, x):
        graphs, inner = [], net.rest
        net.rest = calling(lambda x: inner(x))
        net.rest.inner = inner
        net.rest.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        inner[0].register_forward_hook(lambda *_: None)  # so that Dynamo meets its interceptor
        for ratio, jobs in ((0, ""), (1, "\n  first\n  rest"), (0, "")):
            with testing.capture(oi.Detail(ratio=ratio)) as captured:
                captured.telemetry.instrument(net)(x)
            assert captured.tree() == "infer Net" + jobs
            assert len(graphs) == 1

    def test_a_bystander_with_hooks_is_compiled_once_as_others_come_and_go(self, captured, net, x):
        graphs, other = [], captured.telemetry.instrument(nn.ReLU())
        net.rest.register_forward_hook(lambda *_: None)
        net.first.compile(backend="eager")
        net.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        for change in (captured.telemetry.uninstrument, captured.telemetry.instrument) * 2:
            net(x)
            change(other)
        assert len(graphs) == 1
        assert captured.spans == []

    def test_many_models_do_not_share_a_recompile_limit(self, captured, x):
        def forward(self, x):
            return x + 1

        for number in range(12):
            own_code = forward.__code__.replace(co_name=f"forward{number}")
            net = type("Net", (nn.Module,), {"forward": FunctionType(own_code, globals())})()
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


def test_a_module_compiled_with_our_backend_can_be_copied(captured, x):
    compiled = torch.compile(nn.Linear(4, 4), backend=captured.telemetry.compile_backend("eager"))
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert torch.equal(twin(x), compiled(x))
