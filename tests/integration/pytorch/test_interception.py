"""Whatever is done to a module, and whenever, it computes what it would have without us."""

import contextlib
import copy
import itertools
import pickle
import random
import sys
from contextlib import ExitStack

import pytest

import otel_infer as oi
from otel_infer import testing
from otel_infer.adapters import open_run
from support.processes import run_program

try:
    import torch
    from torch import nn
    from torch.nn import Module
except ImportError:
    torch, nn, Module = None, None, object

SLOT = "_compiled_call_impl"


class Shift(Module):
    """Its answer depends on its class, on its own attribute and on its child."""

    scale = 2

    def __init__(self, by, child=None):
        super().__init__()
        self.by = by
        self.add_module("child", child)
        self.eval()

    def forward(self, x):
        return self.scale * (x if self.child is None else self.child(x)) + self.by


class Steeper(Shift):
    scale = 3


class KeepsAllState(Shift):
    """As LSTM and GraphModule do."""

    scale = 5

    def __getstate__(self):
        return dict(vars(self))

    def __setstate__(self, state):
        vars(self).update(state)


class DelegatesItsSlot(Shift):
    scale = 7

    def __getattribute__(self, name):
        child = super().__getattribute__("_modules").get("child") if name == SLOT else None
        return super().__getattribute__(name) if child is None else getattr(child, name)


CLASSES = (Shift, Steeper, KeepsAllState, DelegatesItsSlot)


def blank(rng):
    return object.__new__(rng.choice(CLASSES))


def from_its_dict(module, other, rng):
    result = blank(rng)
    vars(result).update(vars(module))
    return result


def sharing_its_dict(module, other, rng):
    result = blank(rng)
    result.__dict__ = vars(module)
    return result


def attribute_by_attribute(module, other, rng):
    result = blank(rng)
    for name in [*vars(module), SLOT]:
        vars(result)[name] = getattr(module, name)
    return result


def reclassed(module, other, rng):
    module.__class__ = rng.choice(CLASSES)


def given_anothers_dict(module, other, rng):
    module.__dict__ = dict(vars(other))


def given_anothers_state(module, other, rng):
    module.__setstate__(other.__getstate__())


def given_anothers_slot(module, other, rng):
    setattr(module, SLOT, getattr(other, SLOT))


def given_another_child(module, other, rng):
    module._modules = {"child": other}


def with_its_slot_wrapped(module, other, rng):
    inner = getattr(module, SLOT) or module._call_impl
    setattr(module, SLOT, lambda x: inner(x) + 1)


def with_its_forward_wrapped(module, other, rng):
    inner = module.forward
    module.forward = lambda x: -inner(x)


def patched_and_restored(module, other, rng):
    before = getattr(module, SLOT)
    setattr(module, SLOT, other._call_impl)
    setattr(module, SLOT, before)


CHANGES = (
    lambda module, *_: copy.copy(module),
    lambda module, *_: copy.deepcopy(module),
    lambda module, *_: pickle.loads(pickle.dumps(module)),
    lambda module, *_: module._replicate_for_data_parallel(),
    lambda module, _, rng: rng.choice(CLASSES)(0, module),
    lambda module, *_: module.compile(disable=True),
    lambda module, *_: delattr(module, SLOT),
    from_its_dict,
    sharing_its_dict,
    attribute_by_attribute,
    reclassed,
    given_anothers_dict,
    given_anothers_state,
    given_anothers_slot,
    given_another_child,
    with_its_slot_wrapped,
    with_its_forward_wrapped,
    patched_and_restored,
)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return type(error)


def random_history(seed, instrument, uninstrument):
    """Make random changes, and return what every module answers and holds after each."""
    rng, history = random.Random(seed), []
    modules = [Shift(1)]
    modules += [KeepsAllState(2, modules[0]), Steeper(3, Shift(4))]
    for step in range(12):
        rng.choice([instrument, instrument, uninstrument])(rng.choice(modules))
        module, other = rng.choice(modules), rng.choice(modules)
        change = rng.choice(CHANGES)
        if rng.random() < 0.5 or change in (given_anothers_dict, given_another_child):
            other = Steeper(step, None)  # so that no module comes to call itself
            instrument(other)
        result = outcome(change, module, other, rng)
        if isinstance(result, Module):
            result.by = 10 + step
            modules.append(result)
        else:
            history.append(result)
        if rng.random() < 0.2 and len(modules) > 2:
            modules.pop(rng.randrange(len(modules)))  # Its id is free for the next copy.
        history += [(outcome(each, 1), sorted(vars(each))) for each in modules]
    return history


@pytest.mark.parametrize("mode", ["detailed", "without detail", "zero-code"])
def test_copied_wrapped_and_restored_modules_answer_as_they_do_without_us(
    instrument_all, mode, monkeypatch
):
    seeds = range(60)
    with monkeypatch.context() as patch:
        patch.setattr(Module, SLOT, None)  # as PyTorch has it, whatever other tests did
        expected = [random_history(seed, id, id) for seed in seeds]
    detail = oi.Detail(ratio=int(mode != "without detail"))
    with testing.capture(detail) as captured:
        telemetry = captured.telemetry
        instrument = telemetry.instrument
        if mode == "zero-code":
            instrument_all(captured)
            instrument = id
        for seed in seeds:
            assert random_history(seed, instrument, telemetry.uninstrument) == expected[seed], seed
    assert len(captured.spans) > len(seeds)


def test_a_copy_of_an_lstm_or_a_graph_module_runs_itself(captured):
    twin = copy.copy(captured.telemetry.instrument(nn.LSTM(4, 4)))
    twin.batch_first = True
    assert twin(torch.ones(2, 1, 4))[1][0].shape == (1, 2, 4)
    graph = captured.telemetry.instrument(torch.fx.symbolic_trace(Shift(1)))
    assert copy.copy(graph)(1) == 3
    assert copy.deepcopy(graph)(1) == 3
    assert captured.spans == []


def test_a_new_module_at_a_dropped_ones_address_is_not_instrumented(captured):
    dropped = {id(each) for each in [captured.telemetry.instrument(Shift(1)) for _ in range(50)]}
    successors = [each for each in [Shift(1) for _ in range(500)] if id(each) in dropped]
    assert {each(1) for each in successors} == {3}
    assert captured.spans == []


def test_compiling_a_wrapper_that_shows_anothers_dict_leaves_that_one_alone(captured):
    inner = captured.telemetry.instrument(Shift(1))
    wrapper = object.__new__(type("Wrapper", (Steeper,), {"__dict__": vars(inner)}))
    object.__setattr__(wrapper, SLOT, lambda x: "the wrapper's")
    assert inner(1) == 3
    assert wrapper(1) == "the wrapper's"


def interrupt_at(number, action, hook, events, files, function):
    """Call `function`, with `action` at that one of its events. Return False if it had fewer."""
    count = itertools.count()

    def watch(frame, event, _):
        if event in events and frame.f_code.co_filename.endswith(files) and next(count) == number:
            action()
        return watch

    hook(watch)
    try:
        function()
    finally:
        hook(None)
    return next(count) > number


@pytest.mark.parametrize("automatic", [False, True])
def test_uninstrumenting_at_any_point_of_a_call_does_not_fail_it(
    captured, instrument_all, automatic
):
    """As another thread can, even between the two times that `Module.__call__` reads the slot."""
    telemetry, answers = captured.telemetry, []
    for number in itertools.count():
        model = Shift(1, Shift(1))
        with ExitStack() as undo:
            if automatic:
                undo.callback(instrument_all(captured))
            else:
                undo.callback(telemetry.uninstrument, telemetry.instrument(model))
            call = lambda model=model: answers.append(model(1))  # noqa: E731
            if not interrupt_at(number, undo.close, sys.settrace, ["line"], "module.py", call):
                break
    assert len(answers) > 4
    assert set(answers) == {7}


class Timeout(BaseException):
    pass


@pytest.mark.parametrize("under_dynamo", [False, True])
def test_an_exception_wherever_a_signal_can_land_leaves_nothing_set(captured, under_dynamo):
    """A handler runs as a Python function starts, and after a C function has returned."""
    from otel_infer._runtimes.torch import calls, compat

    def time_out():
        raise Timeout

    model = captured.telemetry.instrument(Shift(1, Shift(1)))
    files = tuple(f"torch/{name}.py" for name in ("calls", "slot", "compat", "devices"))
    callback = False if under_dynamo else None  # False runs only what is already compiled.
    for number in itertools.count():
        before = compat.swap_callback(callback)
        try:
            landed = interrupt_at(
                number, time_out, sys.setprofile, ["call", "c_return"], files, lambda: model(1)
            )
        except Timeout:
            landed = None
        finally:
            left = compat.swap_callback(before)
        assert left == callback, number
        assert calls.outermost.get() is None, number
        assert open_run() is None, number
        assert not landed
        if landed is False:
            break
    assert number > 10


def test_a_model_that_calls_itself_has_a_job_for_each_call(captured, native):
    class Tree(nn.Module):
        def forward(self, x, depth):
            return self(x, depth - 1) + 1 if depth else x

    captured.telemetry.instrument(Tree())(torch.ones(1), 40)
    assert len(captured.spans) == 41


def test_a_deep_recursion_keeps_the_programs_recursion_limit(captured):
    class Tree(nn.Module):
        def forward(self, x, depth):
            return self(x, depth - 1) + 1 if depth else x

    def deepest(model):
        with contextlib.suppress(RecursionError):
            for depth in itertools.count(100, 10):
                model(torch.ones(1), depth)
        return depth

    bare = deepest(Tree())
    model = captured.telemetry.instrument(Tree())
    with torch.device("cpu"):  # Under a mode, Python intercepts each call.
        assert deepest(model) >= bare - 40
    assert deepest(model) >= bare - 40


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_is_no_failure_and_no_second_run(captured, reentrant):
    from torch.utils.checkpoint import checkpoint

    net = captured.telemetry.instrument(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
    with torch.enable_grad():
        x = torch.ones(1, 8, requires_grad=True)
        checkpoint(net, x, use_reentrant=reentrant).sum().backward()
    assert captured.tree().splitlines() == ["infer Sequential", "  0", "  1"]


def test_checkpointing_is_no_failure_where_a_model_differentiates_itself(captured):
    from torch.utils.checkpoint import checkpoint

    class Forces(nn.Sequential):
        @torch.enable_grad()
        def forward(self, x):
            return torch.autograd.grad(checkpoint(self[0], x, use_reentrant=False).sum(), x)

    captured.telemetry.instrument(Forces(nn.Tanh()))(torch.ones(2, requires_grad=True))
    assert captured.tree().splitlines() == ["infer Forces", "  0", "  0"]


def test_tracing_with_fx_makes_no_run(captured):
    class Inner(nn.Module):
        def forward(self, x):
            return x + 1

    graph = torch.fx.symbolic_trace(nn.Sequential(captured.telemetry.instrument(Inner())))
    assert graph(torch.zeros(1)).item() == 1
    assert captured.spans == []


@pytest.mark.once
def test_modules_are_traced_without_pytorchs_private_functions():
    output = run_program("pytorch/without_private_names.py").stdout
    assert output == "infer Sequential\n  0 infer.output.shapes=float32[2]\n"
