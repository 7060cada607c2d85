"""An operation's flops, and the formulas that no small model reaches."""

import pickle

import pytest

import otel_infer as oi
from otel_infer._model.flops import count, lite_formula
from otel_infer._runtimes.onnxruntime.flops import count_node
from support.flops import converted, flops_by_name, flops_in_file

FUSED = oi.Job("fused", operations=[oi.Operation("Conv", flops=2**60), oi.Operation("Relu")])


def test_a_job_has_the_flops_that_are_known(captured):
    with captured.telemetry.run("m") as run:
        for job in (pickle.loads(pickle.dumps(FUSED)), oi.Job("plain")):
            with run.job(job):
                pass
    assert flops_by_name(captured.spans) == [("fused", 2**60)]


@pytest.mark.parametrize(
    ("flops", "error"), [(-1, ValueError), (2**63, ValueError), (1.5, TypeError)]
)
def test_flops_must_be_a_count(flops, error):
    with pytest.raises(error, match="an operation's flops"):
        oi.Operation("Conv", flops=flops)


def test_flops_survive_our_files(configure, tmp_path):
    telemetry = configure(chrome_trace=tmp_path / "t.json", detail=oi.Detail(ratio=1))
    with telemetry.run("m") as run, run.job(FUSED):
        pass
    telemetry.shutdown()
    assert flops_in_file(converted(tmp_path / "t.json", "otlp-json")) == [("fused", 2**60)]


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "expected"),
    [
        ("MatMul", "float[4,8]", "", None),  # It failed.
        ("MatMul", "float[]", "float[]", None),
        ("MatMul", "float[4,-1]", "float[4,2]", None),
        ("MatMul", f"float[{2**40},{2**40}]", f"float[{2**40},2]", None),
        ("Gemm", "float[0,8]", "float[0,2]", None),
        ("FusedConv", "float[1,1,4,4], float[1,1,4,4]", "float[1,1,4,4]", None),
        ("Attention", "float[1,5,8], int32[1,5]", "float[1,5,8]", None),
        ("Attention", "float[1,2,5,4], float[1,2,7,4], float[1,2,7,6]", "float[1,2,5,6]", 1400),
        (
            "GroupQueryAttention",
            "float[1,1,8], float[1,2,6,4]",
            "float[1,1,8], float[1,2,7,4]",
            224,
        ),
        (
            "GroupQueryAttention",
            "float[1,1,8], float[1,2,9,4]",
            "float[1,1,8], float[1,2,9,4]",
            None,
        ),
    ],
)
def test_a_node_whose_shapes_leave_doubt_has_no_flops(op_type, inputs, outputs, expected):
    assert count_node(op_type, inputs, outputs, "") == (expected, "")


@pytest.mark.parametrize(
    ("op_type", "inputs", "output", "expected"),
    [
        ("FULLY_CONNECTED", [(2, 3, 4), (5, 12)], (2, 5), 240),
        ("BatchMatMul", [(2, 8, 5), (2, 8, 3)], (2, 5, 3), 480),
        ("TRANSPOSE_CONV", [(4,), (6, 2, 2, 4), (1, 5, 5, 4)], (1, 10, 10, 6), 4800),
    ],
)
def test_the_operators_of_litert_and_onert(op_type, inputs, output, expected):
    assert count(lite_formula(op_type), inputs, [output]) == expected
