"""The shapes of a call's inputs, for each way to run a session. None where one cannot be told."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnxruntime

from otel_infer._model.shapes import Shape

Shapes = dict[str, Shape] | None

_TENSORS = (onnxruntime.OrtValue, onnxruntime.capi.onnxruntime_pybind11_state.OrtValue)


def _shape_of(value: Any) -> Shape | None:
    if isinstance(value, np.ndarray):
        return tuple(value.shape)
    return tuple(value.shape()) if isinstance(value, _TENSORS) and value.is_tensor() else None


def _if_all_known(names: frozenset[str], shapes: Iterable[tuple[str, Any]]) -> Shapes:
    """A name that the model does not declare is the caller's text, and is never exported."""
    found = dict(shapes)
    return found if None not in found.values() and names >= found.keys() else None


def of_feed(names: frozenset[str], feed: Any) -> Shapes:
    return _if_all_known(names, zip(feed, map(_shape_of, feed.values()), strict=True))


def of_vector(names: frozenset[str], feed_names: Any, feeds: Any) -> Shapes:
    return _if_all_known(names, zip(feed_names, map(_shape_of, feeds), strict=True))


def of_binding(names: frozenset[str], binding: Any) -> Shapes:
    is_noted = type(binding) is _NotingBinding
    return _if_all_known(names, binding._otel_infer_shapes.items()) if is_noted else None


class _NotingBinding(onnxruntime.IOBinding):  # type: ignore[misc]
    """ONNX Runtime's own cannot be asked what is bound to it."""

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        super().bind_cpu_input(name, arr_on_cpu)
        self._otel_infer_shapes[name] = _shape_of(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_input(name, ortvalue)
        self._otel_infer_shapes[name] = _shape_of(ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        super().bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)
        self._otel_infer_shapes[name] = tuple(map(int, shape))

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self._otel_infer_shapes.clear()


def noting_shapes(binding: Any) -> Any:
    """Have a new IOBinding note the shapes of its inputs."""
    if type(binding) is onnxruntime.IOBinding:
        binding._otel_infer_shapes = {}  # A copy shares them, as it does the native binding.
        binding.__class__ = _NotingBinding
    return binding
