"""With no code, each outermost module that does inference becomes a model."""

import contextvars

import otel_infer as oi
from otel_infer import testing
from support.torch_modules import TREE, calling

try:
    import torch
    from torch import nn
except ImportError:
    torch = nn = None


def test_it_traces_outermost_modules_in_eval_mode(captured, instrument_all, model, x):
    undo = instrument_all(captured)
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
    undo()
    model.eval()(x)
    assert captured.spans == []
    assert [module._compiled_call_impl for module in model.modules()] == [None] * 5


def test_it_traces_a_model_within_a_wrapper_that_has_no_weights(captured, instrument_all, x):
    instrument_all(captured)
    inner = nn.Linear(4, 4).eval()
    calling(inner).train()(x)
    assert captured.tree() == "infer Linear"


def test_it_does_not_trace_data_parallel_replicas(captured, instrument_all, model, x):
    instrument_all(captured)
    model._replicate_for_data_parallel()(x)
    assert captured.spans == []


def test_it_traces_a_module_that_was_compiled_before_it_began(captured, instrument_all, model, x):
    model.compile(backend="eager")
    instrument_all(captured)
    model(x)
    assert captured.tree() == "infer Sequential"


def test_a_task_that_outlives_a_call_traces_what_it_calls(instrument_all, model, x):
    contexts = []
    parent = calling(lambda x: contexts.append(contextvars.copy_context()))
    parent.child = model
    with testing.capture(oi.Detail(ratio=0)) as captured:
        instrument_all(captured)
        parent(x)
        contexts[0].run(model, x)
    assert [span.name for span in captured.spans] == ["infer Calling", "infer Sequential"]
