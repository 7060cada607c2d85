"""An instrumented PyTorch module gives a job for module call, and is otherwise as it was."""

import copy
import gc
import pickle
import sys
import threading
import traceback
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import wrapt

import otel_infer as oi
from otel_infer import testing
from support.torch_modules import TREE, calling

try:
    import torch
    from torch import nn
except ImportError:
    torch = nn = None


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
    assert run.name == "infer minilm"
    assert run.attributes["infer.runtime.name"] == "pytorch"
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
def test_the_fused_path_stays(captured, instrument_all, monkeypatch, automatic):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    fused, calls = torch._transformer_encoder_layer_fwd, []
    monkeypatch.setattr(torch, fused.__name__, lambda *a: calls.append(1) or fused(*a))
    if automatic:
        instrument_all(captured)
    else:
        captured.telemetry.instrument(layer)
    layer(torch.randn(1, 3, 8))
    assert calls == [1]
    assert captured.tree() == "infer TransformerEncoderLayer"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("kind", ["Linear", "LSTM"])
def test_a_copy_is_bare_and_runs_its_own_weights(captured, x, duplicate, kind):
    model = nn.Sequential(getattr(nn, kind)(4, 4))
    keys = list(model.state_dict())
    twin = duplicate(captured.telemetry.instrument(model))
    for weight in twin.parameters():
        weight.zero_()
    assert not twin(x)[0].any()
    assert captured.spans == []
    assert list(model.state_dict()) == keys
    assert b"otel_infer" not in pickle.dumps(model)


def test_a_module_with_its_own_getattribute_is_traced(captured, x):
    class Watched(nn.ReLU):
        def __getattribute__(self, name):
            return super().__getattribute__(name)

    captured.telemetry.instrument(Watched())(x)
    assert captured.tree() == "infer Watched"


def test_a_class_that_hides_the_slot_is_reported(captured, caplog):
    captured.telemetry.instrument(type("Hiding", (nn.ReLU,), {"_compiled_call_impl": None})())
    assert "calls of Hiding are not traced" in caplog.text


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
        list(pool.map(lambda module: module(x), [model, model, model[1], copy.deepcopy(model)]))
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


def test_an_instrumented_outsider_is_a_run_within_one_without_detail(model, x):
    with testing.capture(oi.Detail(ratio=0)) as captured:
        captured.telemetry.instrument(model)
        captured.telemetry.instrument(calling(lambda x: model(x)))(x)
    assert captured.tree() == "infer Calling\n  infer Sequential"


@pytest.mark.parametrize("automatic", [False, True])
def test_submodules_of_a_run_without_detail_never_enter_python(
    native, instrument_all, model, x, automatic
):
    entered = []
    parent = calling(lambda x: entered.extend(frames_of_ours(model, x)))
    parent.child = model
    with testing.capture(oi.Detail(ratio=0)) as captured:
        if automatic:
            instrument_all(captured)
        else:
            captured.telemetry.instrument(parent)
        parent(x)
    assert entered == []
    assert captured.tree() == "infer Calling"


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
    assert len(entered) == 2
    assert not any(file.endswith("calls.py") for files in entered for file in files)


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
        outsider(x)
        with pytest.raises(RuntimeError):
            model.narrow(x)

    if operators:
        request.getfixturevalue("native")
    model, outsider = calling(forward), nn.ReLU()
    model.narrow, model.same = nn.Linear(1, 1), nn.Identity()  # The first weight is on the CPU.
    model.weighted, model.plain = nn.Linear(4, 4, device="meta"), nn.ReLU()
    with recording_all() as captured:
        captured.telemetry.instrument(nn.Sequential(outsider))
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
