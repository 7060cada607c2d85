"""A comparison whose sides differ in their names, types or inputs."""

import json

import pytest

from otel_infer import analysis
from otel_infer._tools.analysis.grouping import kind_of_layer, kind_of_type
from support.devices import host, kernel, run_of, write_device_runs
from support.processes import DATA


def sequential_run(*jobs, **attributes):
    """Each job has a name, a type and microseconds."""
    placed, now = [], 0
    for name, kind, time in jobs:
        placed.append(host(name, now, now := now + time, kind=kind))
    return run_of(now, *placed, **attributes)


def compared(tmp_path, before, after, **options):
    files = (
        write_device_runs(tmp_path / "a.jsonl", before),
        write_device_runs(tmp_path / "b.jsonl", after),
    )
    return analysis.compare(*files, **options)


def effects(changes):
    return {c.name: (c.verdict, c.effect_ns / 1000) for c in changes if c.verdict != "same"}


def test_a_model_with_other_names_is_compared_by_type_which_fails_no_gate(tmp_path):
    before = sequential_run(("a", "MatMul", 400), ("b", "MatMul", 400), ("c", "Relu", 200))
    after = sequential_run(("node_1", "MatMul", 650), ("node_2", "Relu", 350))
    found = compared(tmp_path, [before] * 20, [after] * 20, fail_over=0.1)
    (model,) = found.models
    assert effects(model.operation_types) == {"MatMul": ("faster", -150), "Relu": ("slower", 150)}
    assert not found.regressed
    assert found.warnings == []
    text = analysis.render(found)
    assert "100% of their time is under names that only one side has" in text
    assert text.index("By operator type") < text.index("node_1")


def test_other_types_are_compared_by_kind_of_work(tmp_path):
    before = sequential_run(("a", "MatMul", 500), ("b", "Gemm", 300), ("c", "Conv", 200))
    after = sequential_run(
        ("a", "FullyConnected", 300), ("c", "Convolution", 200), ("d", "Reorder", 50)
    )
    found = compared(tmp_path, [before] * 20, [after] * 20)
    assert effects(found.models[0].kinds_of_work) == {
        "matrix multiplication": ("faster", -500),
        "data movement": ("new", 50),
    }
    assert "| matrix multiplication | faster | 800 µs | 300 µs |" in analysis.render(
        found, "markdown"
    )


def test_device_time_goes_to_its_launchers_type(tmp_path):
    on_cpu = sequential_run(("aten::mm", "aten::mm", 900))
    on_gpu = run_of(150, host("aten::mm", 0, 50, kernel("sgemm", 50, 150)))
    (model,) = compared(tmp_path, [on_cpu] * 20, [on_gpu] * 20).models
    assert effects(model.operation_types)["aten::mm (device)"] == ("new", 100)
    assert effects(model.kinds_of_work) == {
        "matrix multiplication": ("faster", -800),
        "(on the host)": ("new", 50),
    }


@pytest.mark.parametrize(
    ("kind", "types"),
    {
        "matrix multiplication": "MatMulIntegerToFloat DynamicQuantizeMatMul QGemm QLinearMatMul "
        "MatMulNBits FULLY_CONNECTED BATCH_MATMUL aten::addmm Linear quantized::linear_dynamic",
        "convolution": "QLinearConv ConvInteger FusedConv DEPTHWISE_CONV_2D GroupConvolution "
        "aten::mkldnn_convolution Conv2D+ReLU PAD+CONV_2D",
        "quantisation and casts": "QuantizeLinear DynamicQuantizeLinear FakeQuantize Convert Cast",
        "arithmetic": "QLinearAdd Eltwise aten::add_ RESHAPE+MUL",
        "activation": "ReLU BiasGelu LeakyRelu SiLU LogSoftmax LOGISTIC",
        "normalisation": "SkipLayerNormalization MVN aten::native_layer_norm BatchNorm2d",
        "pooling and reduction": "MaxPool QLinearGlobalAveragePool ReduceMean",
        "resizing": "aten::upsample_bilinear2d aten::upsample_linear1d RESIZE_BILINEAR",
        "several kinds in one job": "CONV_2D+ADD+FULLY_CONNECTED",
        "other": "Subgraph Loop 卷积",
    }.items(),
)
def test_kinds_of_work(kind, types):
    assert {name: kind_of_type(name) for name in types.split()} == dict.fromkeys(
        types.split(), kind
    )


def test_the_kinds_of_tensorrts_layers():
    assert kind_of_layer("/attention/conv/Conv + PWN(/a/Sigmoid, /a/Mul)") == "convolution"
    assert kind_of_layer("Reformatting CopyNode for Input Tensor 0 to Conv_0") == "data movement"
    assert kind_of_layer("{ForeignNode[/a/MatMul.../b/Add]}") == "several kinds in one job"


@pytest.mark.parametrize(
    ("before", "after", "warning"),
    [
        (["x[1,16]"], ["x[1,128]"], "x[1,16] before, and x[1,128] after"),
        (["x[1,16], y[2]"], ["input_1[2], [1,16]"], None),
        (["x[1]"] * 3 + ["x[8]"], ["x[1]"] + ["x[8]"] * 3, "x[1] (75%) or x[8] (25%) before"),
        (["x[1]", "x[8]"], ["x[8]", "x[1]"], None),
        (["x[1]"], [""], "unknown after"),
        ([""], [""], None),
    ],
)
def test_other_input_shapes_earn_a_warning(tmp_path, before, after, warning):
    sides = [
        [sequential_run(("a", "Add", 5), input_shapes=shape) for shape in side * 12]
        for side in (before, after)
    ]
    warnings = compared(tmp_path, *sides).warnings
    assert len(warnings) == (1 if warning else 0)
    assert all(warning in text for text in warnings)


def test_a_profile_without_its_runs_shapes_is_judged_by_its_jobs(tmp_path):
    before = DATA / "onnxruntime" / "ort_mlp_run.json"
    events = json.loads(before.read_text())
    for event in events:
        for tensor in event.get("args", {}).get("input_type_shape", [])[:1]:
            next(iter(tensor.values()))[0] = 77
    (tmp_path / "after.json").write_text(json.dumps(events))
    assert "input shapes differ" not in str(analysis.compare(before, before).warnings)
    assert ", and [77," in str(analysis.compare(before, tmp_path / "after.json").warnings)


def test_other_rules_for_runs_earn_a_warning(tmp_path):
    sides = [
        [sequential_run(("a", "Add", 5), run_rule=rule)] * 12 for rule in ("each step", "the file")
    ]
    assert compared(tmp_path, *sides).warnings == [
        "m: a run is each step before, but the file after"
    ]
