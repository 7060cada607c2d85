"""Measuring the machine's peaks. The figures depend on it, so only their presence is checked."""

import sys

import pytest

from otel_infer._tools.profiling import peaks
from support.models import need_onnx
from support.needs import need_module
from support.openvino_models import need_openvino

pytestmark = pytest.mark.once


NEEDS = {
    "onnxruntime": need_onnx,
    "litert": need_onnx,
    "openvino": need_openvino,
    "pytorch": lambda: need_module("torch", "PyTorch"),
}


@pytest.mark.parametrize("runtime", NEEDS)
def test_each_runtime_gives_a_peak_for_int8(runtime):
    NEEDS[runtime]()
    found = peaks.measure_peaks(runtime, 1, {"float32", "int8"})
    assert found.threads == 1
    assert found.arithmetic["int8"] > 0 < found.arithmetic["float32"]
    assert found.bandwidth(0) >= found.bandwidth(2**40) > 0


def test_a_precision_that_cannot_be_measured_is_left_out():
    need_module("numpy", "NumPy")
    assert peaks.measure_peaks("onert", 1, {"bfloat16"}).arithmetic == {}


def test_a_probe_that_cannot_start_gives_a_warning_and_no_peaks(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    monkeypatch.setattr(peaks, "_blas_peaks", peaks._blas_peaks.__wrapped__)
    assert peaks.measure_peaks("onert", 1, {"float32"}) is None
    assert "peaks could not be measured" in caplog.text
