"""Measures this machine's peak arithmetic and memory bandwidth, in a few seconds at most.

A peak is the best that a large matrix multiplication reaches, on the model's number of threads.
NumPy's BLAS gives those of float32 and float64, and the bandwidths. It has no narrower types, so
the model's own runtime is timed as well.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from typing import Any, Final

import msgspec

from otel_infer._tools.analysis.efficiency import Peaks
from otel_infer._tools.profiling import peaks_probe
from otel_infer._tools.profiling.contention import usable_cores
from otel_infer._tools.profiling.peaks_probe import WIDTH, product_rate, rows_for
from otel_infer._util.log import logger
from otel_infer._util.text import one_line

_THREAD_VARIABLES: Final = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_TIME_LIMIT_S: Final = 60


def measure_peaks(runtime: str, threads: int | None, precisions: Collection[str]) -> Peaks | None:
    """Measure the peaks of these precisions, leaving out any that nothing here can compute in.

    Each figure is measured once in a process. If NumPy cannot be timed, warn and return None.
    """
    cores = len(usable_cores())
    threads = min(threads or (1 if runtime == "litert" else cores), cores)
    if (blas := _blas_peaks(threads, "float64" in precisions)) is None:
        return None
    arithmetic = {}
    for precision in sorted(precisions):
        own = _runtime_peak(runtime, precision, threads)
        if best := max(own, blas.arithmetic.get(precision, 0)):
            # A processor that lacks a narrow type can still compute in float32.
            arithmetic[precision] = max(best, blas.arithmetic["float32"] * (precision != "float64"))
    return blas._replace(arithmetic=arithmetic)


@cache
def _blas_peaks(threads: int, with_float64: bool) -> Peaks | None:
    command = [sys.executable, "-P", peaks_probe.__file__, str(threads), "float32"]
    try:
        printed = subprocess.run(
            command + ["float64"] * with_float64,
            env=os.environ | dict.fromkeys(_THREAD_VARIABLES, str(threads)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=_TIME_LIMIT_S,
        ).stdout
        figures = msgspec.json.decode(printed, type=tuple[dict[str, float], dict[int, float], bool])
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        logger.warning("this machine's peaks could not be measured: %s", one_line(error))
        return None
    return Peaks(threads, *figures)


@cache
def _runtime_peak(runtime: str, precision: str, threads: int) -> float:
    """Return a runtime's FLOP/s, or 0. LiteRT and onert borrow ONNX Runtime's int8."""
    if runtime not in _PROBES and precision != "int8":
        return 0
    with suppress(Exception):  # It is not installed, or lacks this precision.
        return _PROBES.get(runtime, _onnxruntime_peak)(precision, threads)
    return 0


def _onnxruntime_peak(precision: str, threads: int) -> float:
    import numpy as np
    import onnxruntime
    from onnx import helper, numpy_helper

    op_type, taken = ("MatMulInteger", "uint8") if precision == "int8" else ("MatMul", precision)
    left = np.ones((rows_for(threads), WIDTH), taken)
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", "w"], ["y"])],
        "peak",
        [
            helper.make_tensor_value_info(
                "x", helper.np_dtype_to_tensor_dtype(left.dtype), left.shape
            )
        ],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(np.ones((WIDTH, WIDTH), precision), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 4
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers)
    return product_rate(lambda: session.run(None, {"x": left}), threads)


def _openvino_peak(precision: str, threads: int) -> float:
    import numpy as np
    import openvino
    from openvino import opset13 as ops

    hint = {"bfloat16": "bf16", "float16": "f16"}.get(precision, "f32")
    shape, values = (
        [rows_for(threads), WIDTH],
        np.random.default_rng(0).integers(1, 9, (WIDTH,) * 2),
    )
    if precision == "int8":
        left = ops.parameter(shape, np.uint8)
        # OpenVINO computes in integers where it finds them scaled into floats.
        operands = [
            ops.multiply(ops.convert(integers, np.float32), np.float32(0.5))
            for integers in (ops.relu(left), ops.constant(values.astype(np.int8)))
        ]
        operands[0] = ops.fake_quantize(operands[0], *np.array([0, 127.5] * 2, np.float32), 256)
    else:
        left = ops.parameter(shape, getattr(openvino.Type, hint))
        operands = [left, ops.constant(values.astype(np.float32), left.get_element_type())]
    model = openvino.Model(ops.matmul(*operands, False, True), [left])
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": hint}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    request.get_input_tensor().data.fill(0)
    return product_rate(lambda: request.infer(share_outputs=True), threads)


def _pytorch_peak(precision: str, threads: int) -> float:
    import torch

    dtype, before = getattr(torch, precision), torch.get_num_threads()
    left, right = (torch.ones(rows, WIDTH, dtype=dtype) for rows in (rows_for(threads), WIDTH))
    multiply: Any = getattr(torch, "_int_mm" if precision == "int8" else "mm")
    # Without the instructions, a narrow type can be a hundred times slower, and take seconds.
    if peaks_probe.fastest_seconds(lambda: multiply(left[:32], right), 0.02) > 0.01:
        return 1  # so float32's peak stands for it
    try:
        torch.set_num_threads(threads)
        return product_rate(lambda: multiply(left, right), threads)
    finally:
        torch.set_num_threads(before)


_PROBES: Final[dict[str, Callable[[str, int], float]]] = {
    "onnxruntime": _onnxruntime_peak,
    "openvino": _openvino_peak,
    "pytorch": _pytorch_peak,
}
