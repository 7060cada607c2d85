"""ONNX Runtime and PyTorch, through `instrument`, `uninstrument` and `compile_backend`."""

import queue

import pytest

from support.models import reshape_model
from support.needs import need_module


@pytest.fixture
def onnxruntime():
    return need_module("onnxruntime", "ONNX Runtime")


@pytest.fixture
def session(onnxruntime, tmp_path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # `run_async` needs a pool.
    return onnxruntime.InferenceSession(str(reshape_model(tmp_path / "tiny.onnx")), options)


@pytest.fixture
def torch():
    return need_module("torch", "PyTorch")


@pytest.fixture
def module(torch):
    return torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.nn.ReLU()).eval()


def feeds(shape=2):
    numpy = need_module("numpy", "NumPy")
    return {"x": numpy.array([-1, 3], "float32"), "shape": numpy.array([shape])}


@pytest.mark.usefixtures("step_hook")
def test_a_sessions_nodes_become_jobs_beneath_the_request(captured, session):
    assert captured.telemetry.instrument(session) is session
    with captured.tracer.start_as_current_span("request"):
        assert session.run(None, feeds())[0].tolist() == [0, 3]
    assert captured.tree("infer.runtime.name").splitlines() == [
        "request",
        "  infer tiny infer.runtime.name=onnxruntime",
        "    ok",
        "    boom",
    ]
    expected = {
        "infer.backend": "CPUExecutionProvider",
        "infer.operation.type": "Reshape",
        "infer.operation.size": 24,
        "infer.input.shapes": "float[2], int64[1]",
        "infer.output.shapes": "float[2]",
    }
    assert dict(captured.span("boom").attributes).items() >= expected.items()
    captured.clear()
    assert captured.telemetry.uninstrument(session) is session
    session.run(None, feeds())
    assert captured.spans == []


@pytest.mark.parametrize("method", ["run_with_iobinding", "run_with_ort_values", "run_async"])
@pytest.mark.usefixtures("step_hook")
def test_a_sessions_other_methods_are_traced(captured, onnxruntime, session, method):
    captured.telemetry.instrument(session, name="named")
    inputs, binding, done = feeds(), session.io_binding(), queue.Queue()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(a) for name, a in inputs.items()}
    if method == "run_with_iobinding":
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output("z")
        session.run_with_iobinding(binding)
    elif method == "run_with_ort_values":
        session.run_with_ort_values(["z"], values)
    else:
        session.run_async(["z"], inputs, lambda outputs, *_: done.put(outputs), None)
        assert done.get(timeout=60)[0].tolist() == [0, 3]
    assert captured.tree().splitlines() == ["infer named", "  ok", "  boom"]


@pytest.mark.usefixtures("step_hook")
def test_a_failing_node_is_marked(captured, session):
    with pytest.raises(Exception, match="Reshape"):
        captured.telemetry.instrument(session).run(None, feeds(shape=5))
    assert [span.name for span in captured.spans if not span.status.is_ok] == ["infer tiny", "boom"]


def test_submodules_become_jobs(captured, torch, module):
    telemetry, x = captured.telemetry, torch.ones(2)
    expected = module(x)
    assert telemetry.instrument(module) is module
    assert torch.equal(module(x), expected)
    assert captured.tree("infer.operation.type").splitlines() == [
        "infer Sequential",
        "  0 infer.operation.type=Sequential",
        "    0.0 infer.operation.type=Linear",
        "  1 infer.operation.type=ReLU",
    ]
    assert captured.span("1").attributes["infer.backend"] == "cpu"
    captured.clear()
    telemetry.instrument(module, name="named", depth=1, synchronize=True)(x)
    assert telemetry.uninstrument(module) is module
    module(x)
    assert captured.tree().splitlines() == ["infer named", "  0", "  1"]


def test_a_compiled_subgraph_becomes_a_job(captured, torch, module):
    compiled = torch.compile(module, backend=captured.telemetry.compile_backend("eager"))
    captured.telemetry.instrument(compiled, name="compiled")
    assert torch.equal(compiled(torch.ones(2)), module(torch.ones(2)))
    run, subgraph = captured.spans
    assert (run.name, subgraph.parent.span_id) == ("infer compiled", run.context.span_id)
