"""Inputs for the models of `onert_models`, and the jobs that they give."""

from support.needs import need_module

EXECUTORS = ["Linear", "Dataflow", "Parallel"]
DENSE = ["@0 FullyConnected", "@1 Tanh", "@2 FullyConnected", "@3 Tanh"]
SIZE, SIZE_UNKNOWN = "infer.operation.size", "infer.operation.size_unknown"


def array(values, type="float32"):
    return need_module("numpy", "NumPy").array(values, type)


def rows(count=1, width=16):
    """Return inputs for `dense`."""
    return [array([[0.5] * width] * count)]


def reshape_to(*shape):
    """Return inputs for `reshaping`."""
    return [array([1, 2, 3, 4]), array(shape, "int32")]


def names(captured):
    return [span.name for span in captured.spans]
