"""The type that OpenVINO computes in, which its runs carry."""

import pytest

from support.openvino_models import compiled, dense, ones


@pytest.mark.parametrize("hint", ["f32", "bf16"])
def test_a_run_says_the_precision_that_the_processor_granted(ov, captured, hint):
    model = compiled(dense(), "CPU", {"INFERENCE_PRECISION_HINT": hint})
    captured.telemetry.instrument(model)(ones())
    is_granted = model.get_property("INFERENCE_PRECISION_HINT") == ov.Type.bf16
    precision = captured.span("infer m").attributes["infer.runtime.precision"]
    assert precision == ("bfloat16" if is_granted else "float32")
