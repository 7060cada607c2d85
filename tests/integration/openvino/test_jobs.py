"""OpenVINO's nodes as jobs, checked against its own profiler."""

import io
import json

import pytest

import otel_infer as oi
from otel_infer import testing
from support import openvino_models as models
from support.needs import need_download
from support.openvino_models import compiled, dense, jobs_of, ones, turns

pytestmark = pytest.mark.usefixtures("ov")


def names(captured):
    return [span.name for span in jobs_of(captured.spans)]


def test_a_node_has_its_name_type_size_and_fused_layers(captured):
    captured.telemetry.instrument(compiled(dense()))(ones())
    assert captured.tree("infer.operation.type", "infer.operation.size").splitlines() == [
        "infer m",
        f"  dense infer.operation.type=FullyConnected infer.operation.size={4 * (16 + 32 + 8)}",
        f"  softmax infer.operation.type=Softmax infer.operation.size={4 * (8 + 8)}",
    ]
    assert captured.span("dense").attributes["infer.openvino.layers"] == "dense,relu"
    assert "f32" in captured.span("dense").attributes["infer.openvino.primitive"]
    assert "infer.operation.quantized" not in captured.span("dense").attributes


def test_weights_of_one_byte_are_quantized(ov, captured):
    op, x = ov.opset13, ov.opset13.parameter([2, 64], ov.Type.f32)
    weights = op.multiply(op.convert(ones(64, 64).astype("uint8"), "f32"), ones(64, 1) / 3)
    model = ov.Model([op.matmul(x, weights, False, True, name="dense")], [x])
    captured.telemetry.instrument(compiled(model))(ones(2, 64))
    (job,) = jobs_of(captured.spans)
    assert job.attributes["infer.operation.quantized"]
    assert 64 * 64 < job.attributes["infer.operation.size"] < 2 * 64 * 64


@pytest.mark.once
@pytest.mark.parametrize("is_static", [True, False])
def test_the_jobs_of_minilm_are_the_nodes_that_openvino_executed(ov, captured, is_static):
    core, ids = ov.Core(), ones(1, 16).astype("int64")
    feeds = {"input_ids": 1000 * ids, "attention_mask": ids, "token_type_ids": 0 * ids}
    model = core.read_model(need_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    if is_static:
        model.reshape({name: [1, 16] for name in feeds})
    model = core.compile_model(model, "CPU", {**models.ONE_THREAD, "PERF_COUNT": True})
    request = captured.telemetry.instrument(model).create_infer_request()
    request.infer(feeds)
    run, jobs = captured.span("infer model"), jobs_of(captured.spans)
    profile = {node.node_name: node for node in request.profiling_info}
    executed = {name for name, node in profile.items() if node.status == node.Status.EXECUTED}
    assert len(executed) > 80
    assert executed <= set(names(captured))
    assert len(set(names(captured))) == len(jobs)
    graph = {node.friendly_name: node.rt_info for node in model.get_runtime_model().get_ops()}
    order = [int(graph[job.name]["execOrder"].astype(str)) for job in jobs]
    assert order == sorted(order)
    for job in jobs:
        node, took_us = profile[job.name], (job.end_time - job.start_time) / 1000
        assert job.attributes["infer.operation.type"] == graph[job.name]["layerType"].astype(str)
        # The profiler times a little more than we do, and calls what took under 1 us "not run".
        assert took_us <= node.real_time.total_seconds() * 1e6 + 2
    assert run.attributes["infer.input.shapes"].startswith("input_ids[1,16], ")
    query = next(job for job in jobs if "layer.0/attention/self/query" in job.name).attributes
    if is_static:
        assert query["infer.operation.size"] == 4 * (16 * 384 + 384 * 384 + 384 + 16 * 384)
        assert all("infer.operation.size" in job.attributes for job in jobs)
    else:
        assert query["infer.operation.size_unknown"]


def test_the_nodes_of_a_body_lie_within_their_loop(captured):
    captured.telemetry.instrument(compiled(models.looping()))(turns(2))
    assert captured.tree().split("\n") == ["infer m", "  loop", "    turn", "    turn", "  sum"]
    turn = jobs_of(captured.spans)[1].attributes
    assert turn["infer.operation.type"] == "Softmax"
    assert turn["infer.operation.size_unknown"]


def test_the_node_that_fails_is_marked(captured):
    model = captured.telemetry.instrument(compiled(models.scattering(), "CPU", models.STREAMS))
    with pytest.raises(RuntimeError, match="scatter"):
        model(turns(5))
    assert captured.tree() == "infer m !RuntimeError\n  softmax\n  scatter !RuntimeError"


def test_nodes_that_share_a_name_keep_their_own_types_and_sizes(ov, captured):
    op, name = ov.opset13, "é/same"
    small, large = (op.parameter([2, width], ov.Type.f32) for width in (8, 16))
    ends = [op.softmax(x, 1, name=name) for x in (small, large)] + [op.cum_sum(small, 1, name=name)]
    ends = [op.cum_sum(end, 0, name=f"end {at}") for at, end in enumerate(ends)]
    captured.telemetry.instrument(compiled(ov.Model(ends, [small, large])))([ones(), ones(2, 16)])
    found = [
        (job.attributes["infer.operation.type"], job.attributes.get("infer.operation.size"))
        for job in jobs_of(captured.spans)
        if job.name.startswith(name)
    ]
    assert sorted(found, key=str) == [("CumSum", 132), ("Softmax", 128), ("Softmax", 256)]


def test_a_model_that_runs_within_a_node_is_not_taken_for_its_own(ov, captured):
    inner = compiled(dense(prefix="inner "))

    class Calling(ov.Op):
        def __init__(self, inputs=None):
            super().__init__(self, inputs)

        def validate_and_infer_types(self):
            self.set_output_type(0, ov.Type.f32, ov.PartialShape([2, 4]))

        def evaluate(self, outputs, inputs):
            outputs[0].data[:] = inner(inputs[0].data)[0]
            return True

        def has_evaluate(self):
            return True

    x = ov.opset13.parameter([2, 8], ov.Type.f32)
    calling = Calling([x])
    calling.set_friendly_name("calling")
    outer = compiled(ov.Model([ov.opset13.cum_sum(calling, 1, name="sum")], [x], "m"))
    captured.telemetry.instrument(outer)(ones())
    assert captured.tree() == "infer m\n  calling\n  sum"


def test_an_imported_model_has_its_nodes(ov, captured):
    exported = io.BytesIO()
    compiled(models.looping()).export_model(exported)
    captured.telemetry.instrument(ov.Core().import_model(exported, "CPU", models.F32))(turns(1))
    assert names(captured) == ["loop", "turn", "sum"]


def test_exec_time_has_each_node_whose_size_is_known(configure, tmp_path):
    telemetry = configure(exec_time=tmp_path / "exec_time.json")
    telemetry.instrument(compiled(dense()))(ones())
    telemetry.instrument(compiled(models.looping()))(turns(1))
    assert telemetry.flush()
    table = json.loads((tmp_path / "exec_time.json").read_text())["cpu"]
    assert [size for size, _ in table["FullyConnected"]["0"]] == [224]
    assert [size for size, _ in table["Softmax"]["0"]] == [64]  # and not that in the loop's body


def test_a_slow_run_is_kept_with_its_nodes_and_its_cause(clock):
    class TimedInput:
        """Converting it takes a millisecond for each row."""

        def __init__(self, rows):
            self.shape = rows, 8

        def __array__(self, *args, **kwargs):
            clock.advance(0.001 * self.shape[0])
            return ones(*self.shape)

    with testing.capture(oi.Detail(keep_if_slow="auto")) as captured:
        model = captured.telemetry.instrument(compiled(dense((-1, 8))))
        for rows in [2] * 100 + [64]:
            captured.clear()
            model({"x": TimedInput(rows)})
    assert captured.span("infer m").attributes["infer.slow.cause"] == "input_size"
    assert names(captured) == ["dense", "softmax"]
