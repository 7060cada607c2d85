"""Exceptions from real signal handlers, at random moments, lose no span and leave nothing held."""

import pytest

from support.models import reshape_model
from support.processes import run_program


@pytest.mark.parametrize("workload", ["runs", "flushes", "onnxruntime"])
def test_a_storm_of_real_signals(request, native, http, tmp_path, workload):
    model = ""
    if workload == "onnxruntime":
        request.getfixturevalue("step_hook")
        model = reshape_model(tmp_path / "tiny.onnx")
    arguments = workload, http.endpoint, tmp_path / "t.json", model
    exported = int(run_program("runs/signal_storm.py", *arguments).stdout)
    spans = http.spans
    assert len(spans) == exported
    assert len({span.span_id for span in spans}) == exported
    assert all(span.start <= span.end for span in spans)
