"""With `operators=True`, each outermost operator is a job beneath its module."""

import shutil
import sys
import sysconfig
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import otel_infer as oi
from otel_infer import testing
from support.needs import need, need_module
from support.pretrained import MINILM, pretrained
from support.processes import PROGRAMS, cli, run, run_program

try:
    import torch
    from torch import nn
except ImportError:
    torch = nn = None

MLP = "infer Sequential\n  0\n    aten::linear\n  1\n    aten::relu"


@pytest.fixture(autouse=True)
def _hook(native):
    need(sys.platform == "linux", "Linux")
    need_module("otel_infer._runtimes.torch.operators._operator_hook", "a C++ compiler")


@pytest.fixture
def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval()


def convolutional():
    transformers = need_module("transformers", "transformers")
    config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[8, 16], embedding_size=8)
    return transformers.ResNetForImageClassification(config).eval(), torch.rand(1, 3, 32, 32)


def transformer():
    return pretrained("AutoModel", MINILM), torch.arange(2000, 2016)[None]


def operators_of(captured):
    return [span.name for span in captured.spans if "::" in span.name]


def outermost_of(profile):
    def is_outermost(event):
        parent = event.cpu_parent
        return parent is None or ("::" not in parent.name and is_outermost(parent))

    return [event.name for event in profile.events() if "::" in event.name and is_outermost(event)]


def profiler():
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])


@pytest.mark.parametrize("make", [convolutional, transformer])
def test_they_are_the_profilers_even_beside_it_and_the_bits_are_the_same(captured, make):
    model, inputs = make()
    with profiler() as alone:
        output = model(inputs)
    captured.telemetry.instrument(model, operators=True)
    with profiler() as beside:
        traced = model(inputs)
    assert torch.equal(traced[0], output[0])
    assert operators_of(captured) == outermost_of(alone) == outermost_of(beside) != []
    types = {
        span.context.span_id: span.attributes.get("infer.operation.type") for span in captured.spans
    }
    pairs = Counter((types[span.parent.span_id], span.name) for span in captured.spans[1:])
    for cls, operator in ((nn.Conv2d, "aten::conv2d"), (nn.Linear, "aten::linear")):
        count = sum(type(module) is cls for module in model.modules())
        assert pairs[cls.__name__, operator] == count


def test_the_profiler_still_sees_within_operators_in_which_the_hook_is_off(captured, mlp, x):
    with profiler() as alone:
        mlp(x)
    captured.telemetry.instrument(mlp, operators=True)(x)
    with profiler() as beside:
        mlp(x)
    assert [event.name for event in beside.events()] == [event.name for event in alone.events()]
    assert operators_of(captured) == 2 * ["aten::linear", "aten::relu"]


def test_the_hook_comes_back_on_after_an_operator_that_raises(captured, x):
    class Forgiving(nn.Module):
        def forward(self, x):
            for weight in (torch.ones(4, 4), torch.ones(4, 5)):
                with suppress(RuntimeError):
                    nn.functional.linear(x, weight, weight[:, 0])
            return x.relu()

    captured.telemetry.instrument(Forgiving().eval(), operators=True)(x)
    wanted = [span for span in captured.spans if span.name in ("aten::linear", "aten::relu")]
    assert [span.name for span in wanted] == ["aten::linear", "aten::linear", "aten::relu"]


def test_modules_that_are_called_in_another_order_keep_their_names(captured, x):
    class Picky(nn.ModuleDict):
        def forward(self, x, order):
            return [self[name](x) for name in order]

    model = Picky({name: nn.Identity() for name in "abc"}).eval()
    captured.telemetry.instrument(model, operators=True)
    orders = "abc", "cba", "aac", "bcab"
    for order in orders:
        model(x, order)
    assert "".join(span.name for span in captured.spans if len(span.name) == 1) == "".join(orders)


def test_the_default_is_modules_only_and_a_variable_changes_that(
    configure, app, mlp, x, monkeypatch
):
    def names(**arguments):
        app.exporter.clear()
        telemetry = configure(tracer_provider=app.provider)
        telemetry.instrument(mlp, **arguments)(x)
        assert telemetry.flush()
        return {span.name for span in app.spans}

    assert "aten::relu" not in names()
    monkeypatch.setenv("OTEL_INFER_OPERATORS", "true")
    assert "aten::relu" in names()
    assert "aten::relu" not in names(operators=False) | names(synchronize=True)


def test_without_code(http):
    command = "--otlp-endpoint", http.endpoint, sys.executable, PROGRAMS / "pytorch/call_relu.py"
    cli("run", *command, env={"OTEL_INFER_OPERATORS": "true"})
    assert {span.name for span in http.spans} == {"infer ReLU", "aten::relu"}


def test_it_sees_into_a_fused_path(captured):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.rand(1, 3, 8)
    expected = layer(x)
    assert torch.equal(captured.telemetry.instrument(layer, operators=True)(x), expected)
    assert "aten::_transformer_encoder_layer_fwd" in operators_of(captured)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_it_sees_into_torchscript(captured, mlp, x):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    captured.telemetry.instrument(torch.jit.script(mlp), operators=True)(x)
    assert captured.tree() == "infer Sequential\n  aten::linear\n  aten::relu"


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_sees_into_compiled_code(captured, backend):
    torch.compiler.reset()
    # Inductor would turn a smaller product into a kernel of its own, which is no operator.
    mlp, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU()), torch.ones(32, 64)
    compiled = captured.telemetry.instrument(torch.compile(mlp, backend=backend), operators=True)
    compiled(x)
    captured.clear()
    with profiler() as profile:
        output = compiled(x)
    assert torch.allclose(output, mlp(x), atol=1e-5)
    assert operators_of(captured) == outermost_of(profile)
    assert "aten::addmm" in operators_of(captured)


def test_a_failing_operator_is_marked_and_the_next_run_is_whole(captured, mlp, x):
    captured.telemetry.instrument(mlp, operators=True)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        mlp(torch.ones(1, 3))
    mlp(x)
    failed = [f"{line} !RuntimeError" for line in MLP.splitlines()[:3]]
    assert captured.tree() == "\n".join([*failed, MLP])


def test_concurrent_callers_get_their_own_and_bystanders_none(captured, mlp, x):
    captured.telemetry.instrument(mlp, operators=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: mlp(x).sin(), range(60)))
    assert captured.tree() == "\n".join([MLP] * 60)


def test_a_run_within_a_run_takes_its_own(captured, mlp, x):
    class Outer(nn.Module):
        def forward(self, x):
            return mlp(x.sin()).cos()

    captured.telemetry.instrument(mlp, operators=True)
    captured.telemetry.instrument(Outer(), operators=True)(x)
    inner = [f"  {line}" for line in MLP.splitlines()]
    assert captured.tree().splitlines() == ["infer Outer", "  aten::sin", *inner, "  aten::cos"]


@pytest.mark.alone
def test_a_slow_run_keeps_its_operators_and_blames_the_right_one(clock, x):
    class Squaring(nn.Module):
        side = 200

        def forward(self, x):
            square = torch.empty(self.side, self.side).zero_()
            output = square @ square
            clock.now = time.monotonic_ns()
            return output

    def call():
        """The clock keeps real time, but its counters say that the thread always had a core."""
        clock.now = time.monotonic_ns()
        model(x)

    with testing.capture(oi.Detail(keep_if_slow="auto")) as captured:
        model = captured.telemetry.instrument(Squaring(), operators=True)
        for _ in range(40):
            call()
        captured.clear()
        model.side, threads = 2000, torch.get_num_threads()
        torch.set_num_threads(1)
        call()
        torch.set_num_threads(threads)
    assert captured.span("infer Squaring").attributes["infer.slow.job"] == "aten::matmul"
    assert operators_of(captured) == ["aten::empty", "aten::zero_", "aten::matmul"]


def test_times_nest(captured, x):
    class Waiting(nn.Module):
        def forward(self, x):
            time.sleep(0.01)
            return x.sin()

    captured.telemetry.instrument(nn.Sequential(Waiting()), operators=True)(x)
    outer, module, operator = captured.spans
    assert outer.start_time <= module.start_time <= operator.start_time - 10**7
    assert operator.end_time <= module.end_time <= outer.end_time


def test_it_cannot_be_had_with_synchronize(captured, mlp):
    with pytest.raises(TypeError, match="not both"):
        captured.telemetry.instrument(mlp, operators=True, synchronize=True)


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("2at14removeCallbackEm", "2at14deleteCallbackEm", "lacks the RecordFunction callbacks"),
        ("1.0, {true}", "1.0, {false, true}", "do not see the same operators"),
        ("name = name_of(function);", "name = name_of(nullptr);", "crashed a trial process"),
    ],
    ids=["no symbol", "moved scope", "crash"],
)
def test_a_hook_built_for_another_layout(tmp_path, old, new, why):
    package = shutil.copytree(Path(oi.__file__).parent, tmp_path / "otel_infer")
    folder = package / "_runtimes" / "torch" / "operators"
    text = (source := folder / "native" / "hook.cc").read_text()
    assert old in text
    source.write_text(text.replace(old, new))
    built = folder / f"_operator_hook{sysconfig.get_config_var('EXT_SUFFIX')}"
    includes = [f"-I{sysconfig.get_path('include')}", f"-I{oi.get_include()}"]
    run("c++", "-std=c++17", "-shared", "-fPIC", *includes, source, "-o", built)
    result = run_program("pytorch/ask_for_operators.py", env={"PYTHONPATH": str(tmp_path)})
    assert result.stdout == "1.0\n" * 2 + "infer Sequential\n  0\n" * 2
    (warning,) = result.stderr.splitlines()
    assert why in warning
    if "lacks" in why:  # One is enough, since `doctor` takes seconds and only repeats the reason.
        env = {"PYTHONPATH": str(tmp_path), "OTEL_INFER_OPERATORS": "1"}
        assert why in cli("doctor", env=env, check=False).stdout
