"""The C code makes a model's usual call just as Python does, and leaves it any other."""

import gc
import sys
import weakref
from collections import OrderedDict, UserDict
from contextlib import nullcontext
from functools import partial

import pytest

import otel_infer as oi
from otel_infer._util import log
from otel_infer._verdict import baseline
from support.native_calls import our_calls_in, warm
from support.spans import unchanging

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("native")


class Anything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dropout = torch.nn.Linear(4, 4), torch.nn.Dropout()

    def forward(self, *args, ids=None, attention_mask=None, error=None, **kwargs):
        output = self.layer(torch.ones(1, 4, device=self.layer.weight.device))
        if error:
            raise error
        return output


class Subclass(torch.Tensor):
    pass


@pytest.fixture
def calls():
    from otel_infer._runtimes.torch import calls

    return calls


@pytest.fixture(params=[False, True], ids=["modules", "operators"])
def model(captured, request):
    made = captured.telemetry.instrument(Anything().eval(), operators=request.param)
    made()  # The first call finds its weights.
    return made


def described(captured, call):
    """Return whether Python prepared a call, and what its spans say."""
    captured.clear()
    is_in_python = "_prepare" in our_calls_in(call)
    return is_in_python, [(span.name, unchanging(span.attributes)) for span in captured.spans]


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("args", "kwargs", "shapes", "is_in_python"),
    [
        ((X, None, 3, "text"), {"ids": X[0]}, "[2,3], ids[3]", False),
        (([X, 1, [X]], (X[0],)), {"secret": X.sum()}, "[2,3], [3], []", False),
        (({"ids": X, "secret": X, 1: X},), {}, "ids[2,3], [2,3], [2,3]", False),
        ((UserDict(ids=X),), {"ids": OrderedDict(secret=X[0])}, "ids[2,3], ids[3]", False),
        (([X[0, 0]] * 300,), {}, ", ".join(["[]"] * 256), False),
        ((), {"attention_mask": torch.ones(2, 64).long()}, "attention_mask[2,64]", False),
        ((X.as_subclass(Subclass),), {}, "[2,3]", True),
        (([torch.nn.Parameter(X), X],), {}, "[2,3]", True),
        ((X.to("meta"),), {}, "[2,3]", True),
    ],
)
def test_the_spans_are_those_that_python_makes(
    captured, model, leave_calls_to_python, monkeypatch, args, kwargs, shapes, is_in_python
):
    monkeypatch.setattr(baseline.DurationWindow, "early_basis", lambda *_: [])
    found = described(captured, lambda: model(*args, **kwargs))
    assert captured.span("infer Anything").attributes["infer.input.shapes"] == shapes
    assert found[0] == is_in_python
    leave_calls_to_python()
    assert described(captured, lambda: model(*args, **kwargs)) == (True, found[1])


@pytest.mark.parametrize("change", ["gradients", "training", "threads", "mode", "weights", "meta"])
def test_python_sees_whatever_has_changed(captured, model, change, request):
    assert not described(captured, model)[0]
    if change == "threads":
        request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(torch.get_num_threads() + 1)
    elif change == "weights":
        model.layer = torch.nn.Linear(4, 4)
    model.to("meta" if change == "meta" else "cpu").train(change == "training")
    mode = torch.device("cpu") if change == "mode" else nullcontext()
    with torch.set_grad_enabled(change == "gradients"), mode:
        assert described(captured, model)[0]


def test_a_model_that_is_to_wait_for_its_devices_is_left_to_python(captured):
    model = captured.telemetry.instrument(Anything().eval(), synchronize=True)
    assert [described(captured, model)[0] for _ in range(3)] == [True] * 3


def test_a_tracing_fault_keeps_no_input_alive(model, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: 1 / 0)
    monkeypatch.setattr(log.logger, "disabled", True)  # A captured record would hold it.
    gc.disable()
    try:
        model(given := torch.ones(1))
        watch, given = weakref.ref(given), None
        assert watch() is None
    finally:
        gc.enable()


def test_a_failure_reaches_the_caller_and_nothing_leaks(captured, model, calls):
    from otel_infer._runtimes.torch import slot

    def counts():
        for error in (None, KeyError) * 20:
            with pytest.raises(KeyError) if error else nullcontext():
                model(X, [X], ids={"ids": X}, error=error)
        assert sum(span.attributes.get("error.type") == "KeyError" for span in captured.spans) == 20
        captured.clear()
        gc.collect()
        held = X, model, traced, traced.traced, traced.input_names, traced.fast_sites, calls.CPU
        return [sys.getrefcount(one) for one in held]

    traced = slot.interceptor_of(model).model
    assert counts() == counts()
    assert calls.outermost.get() is None


def test_an_ordinary_detailed_run_keeps_its_sizes_without_pythons_end(http, configure, monkeypatch):
    def jobs_of(call):
        http.bodies.clear()
        ends = {"Run._keep_jobs", "Run._end"} & set(our_calls_in(call))
        assert telemetry.flush()
        return ends, [unchanging(span.attributes) for span in http.spans if span.name == "layer"]

    monkeypatch.setattr(baseline, "MIN_EXCESS_NS", 10**12)
    telemetry = configure(**http.settings, detail=oi.Detail())
    model = telemetry.instrument(Anything().eval())
    ends, (first,) = jobs_of(model)
    assert (ends, first["infer.input.shapes"]) == ({"Run._end"}, "float32[1,4]")
    warm(telemetry, model)
    assert jobs_of(lambda: [model() for _ in range(3)]) == ({"Run._keep_jobs"}, [first] * 3)


def test_an_observer_that_comes_later_hears_of_each_job(http, configure):
    class Observer(oi.ExecutionObserver):
        def on_job_end(self, run, job, *_):
            heard.append(job.name)

    heard, telemetry = [], configure(**http.settings)
    model = telemetry.instrument(Anything().eval())
    warm(telemetry, model)
    telemetry.add_observer(Observer())
    model()
    assert heard == ["layer"]
