"""The default caps, against a real model."""

import pytest


@pytest.mark.usefixtures("step_hook")
def test_by_default_a_long_trace_of_minilm_stays_under_tempos_limit(
    http, app, configure, minilm_onnx
):
    import numpy as np
    import onnxruntime

    telemetry = configure(tracer_provider=app.provider, **http.settings)
    session = telemetry.instrument(onnxruntime.InferenceSession(minilm_onnx))
    ids = np.ones((1, 4), np.int64)
    with app.tracer.start_as_current_span("generate"):
        for _ in range(90):
            session.run(None, dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], ids))
            assert telemetry.flush()
    assert len(http.spans) == 8000
    assert sum(map(len, http.bodies)) + sum(span.raw.ByteSize() for span in app.spans) < 5e6
