"""Compares what two variants of a model give for the same inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def arrays_in(value: Any) -> Iterator[NDArray[Any]]:
    """Yield a copy of each tensor and number in a run's result, however they are nested."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for part in value:
            yield from arrays_in(part)
    elif hasattr(value, "is_floating_point"):  # PyTorch's, whose bfloat16 NumPy lacks
        yield np.array((value.float() if value.is_floating_point() else value).numpy(force=True))
    elif isinstance(value, np.ndarray | np.generic | float | int | str):
        yield np.array(value)


def _difference(expected: NDArray[Any], actual: NDArray[Any]) -> float:
    if expected.shape != actual.shape:
        return math.inf
    if not (expected.dtype.kind == actual.dtype.kind == "f"):
        return float(np.mean(expected != actual)) if expected.size else 0.0
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return math.inf
    wanted = expected[finite].astype(np.float64)
    with np.errstate(all="ignore"):
        error = np.linalg.norm(wanted - actual[finite])
        relative = float(error / np.linalg.norm(wanted)) if error else 0.0
    return math.inf if math.isnan(relative) else relative


def difference(expected: Sequence[NDArray[Any]], actual: Sequence[NDArray[Any]]) -> float:
    """Return how far the worst output differs, or infinity if they cannot be compared.

    For floats that is the norm of the error over the norm of the output, and for other types it
    is the share of the elements that differ.
    """
    if len(expected) != len(actual) or not expected:
        return math.inf
    return max(map(_difference, expected, actual))
