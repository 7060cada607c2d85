"""Runs the step hook's trial, and prints the type of each callback that it gives ONNX Runtime."""

import onnxruntime
import wrapt

from otel_infer._core import native
from otel_infer._runtimes.onnxruntime import _step_hook, layout, trial


@wrapt.patch_function_wrapper(onnxruntime.InferenceSession, "run_async")
def watch(run_async, session, args, kwargs):
    print(type(args[2]).__name__)
    return run_async(*args, **kwargs)


trial.main(onnxruntime, layout, native, _step_hook)
