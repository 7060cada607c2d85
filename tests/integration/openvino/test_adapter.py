"""Instrumenting compiled models: their names, their inputs' shapes, and their lifetimes."""

import gc
import inspect
import weakref

import pytest

from otel_infer import testing
from support import openvino_models as models
from support.openvino_models import compiled, dense, jobs_of, ones, runs_of

pytestmark = pytest.mark.usefixtures("ov")


def names(captured):
    return [span.name for span in jobs_of(captured.spans)]


class TestCalls(testing.AdapterConformance):
    threads_share_a_model = False

    def make_model(self):
        return compiled(dense())

    def call(self, model):
        return model(ones())[0]

    def call_wrongly(self, model):
        return model(ones(3, 3))


class TestNewRequestsOnWorkers(TestCalls):
    threads_share_a_model = True

    def make_model(self):
        return compiled(dense(), "CPU", models.STREAMS)

    def call(self, model):
        return model.infer_new_request(ones())[0]


class TestAnAsynchronousRequest(TestCalls):
    def make_model(self):
        return compiled(dense(), "AUTO", {}).create_infer_request()

    def call(self, model):
        model.start_async(ones())
        model.wait()
        return model.results[0]

    def call_wrongly(self, model):
        model.start_async(ones(3, 3))


def test_inputs_have_one_name_however_they_are_given(ov, captured):
    model = captured.telemetry.instrument(compiled(dense((-1, 8))))
    request, x = model.create_infer_request(), ones(3, 8)
    for inputs in (x, [x], (x,), {0: x}, {"x": x}, {model.input(): x}, ov.Tensor(x), None):
        request.infer(inputs=inputs)
    assert [run.attributes["infer.input.shapes"] for run in runs_of(captured.spans)] == [
        "x[3,8]"
    ] * 8
    assert all(job.attributes["infer.operation.size_unknown"] for job in jobs_of(captured.spans))


def test_wrong_inputs_of_a_dynamic_model_raise_from_openvino(captured):
    model = captured.telemetry.instrument(compiled(dense((-1, 8))))
    with pytest.raises(RuntimeError, match="no such input"):
        model({"no such input": ones()})
    assert "infer.input.shapes" not in captured.span("infer m").attributes


def test_a_static_model_that_refuses_an_input_has_that_inputs_shape(ov, captured):
    request = captured.telemetry.instrument(compiled(dense())).create_infer_request()
    request.infer()
    for wrong in (ones(5, 3), {"x": ones(5, 3)}, [ones(5, 3)], ov.Tensor(ones(5, 3))):
        with pytest.raises(RuntimeError):
            request.infer(wrong, share_inputs=True)
    shapes = [run.attributes["infer.input.shapes"] for run in runs_of(captured.spans)]
    assert shapes == ["x[2,8]"] + ["x[5,3]"] * 4


def test_plain_values_have_their_shapes(ov, captured):
    x = ov.opset13.parameter([-1, -1], ov.Type.f64, name="x")
    model = captured.telemetry.instrument(compiled(ov.Model([ov.opset13.relu(x)], [x], "m")))
    assert model([[1.0, 2.0]] * 3)[0].shape == (3, 2)
    assert captured.span("infer m").attributes["infer.input.shapes"] == "x[3,2]"


def test_requests_that_were_made_earlier_are_traced_and_let_go_with_their_model(ov, captured):
    model = compiled(dense())
    request = model.create_infer_request()
    model(ones())
    captured.telemetry.instrument(model)
    request.infer(ones())
    model(ones())
    assert names(captured) == ["dense", "softmax"] * 2
    captured.clear()
    captured.telemetry.uninstrument(model)
    request.infer(ones())
    model.infer_new_request(ones())
    assert captured.spans == []
    assert type(request) is ov.InferRequest


def test_a_model_is_named_after_its_file(ov, captured, tmp_path):
    core, path = ov.Core(), tmp_path / "ranker.xml"
    ov.save_model(dense(), path, compress_to_fp16=False)
    for source in (path, str(path), core.read_model(path)):
        captured.telemetry.instrument(core.compile_model(source, "CPU", models.F32))(ones())
    assert [run.name for run in runs_of(captured.spans)] == ["infer ranker"] * 3


def test_models_and_requests_are_freed_without_the_garbage_collector(ov, captured):
    gc.disable()
    try:
        for number in range(10):
            model = captured.telemetry.instrument(compiled(dense(prefix=f"{number} ")))
            request, queue = model.create_infer_request(), ov.AsyncInferQueue(model, 1)
            request.set_callback(lambda userdata: None, None)
            queue.set_callback(lambda request, userdata: None)
            model(ones())
            request.start_async(ones())
            request.wait()
            queue.start_async(ones())
            queue.wait_all()
            refs = [weakref.ref(target) for target in (model, request, queue)]
            del model, request, queue
            assert [ref() for ref in refs] == [None] * 3
            assert names(captured) == [f"{number} dense", f"{number} softmax"] * 3
            captured.clear()
    finally:
        gc.enable()


def test_patched_methods_keep_their_signatures_and_take_keywords(ov, captured):
    model = ov.Core().compile_model(model=dense(), device_name="CPU", config=models.F32)
    assert "device_name" in inspect.signature(ov.Core().compile_model).parameters
    assert "other" in inspect.signature(ov.CompiledModel).parameters
    copy = ov.CompiledModel(other=captured.telemetry.instrument(model))
    queue = ov.AsyncInferQueue(model=copy, jobs=1)
    queue.start_async(ones())
    queue.wait_all()
    assert names(captured) == ["dense", "softmax"]
