"""The shapes of a call's inputs. Runs with the same signature can share what a profile told."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnxruntime

from otel_infer._model.shapes import NamedShapes, Shape

# None where a shape cannot be told, as of a list or a sparse tensor.
Signature = NamedShapes | None

_TENSORS = (onnxruntime.OrtValue, onnxruntime.capi.onnxruntime_pybind11_state.OrtValue)


def _shape_of(value: Any) -> Shape | None:
    if isinstance(value, np.ndarray):
        return tuple(value.shape)
    return tuple(value.shape()) if isinstance(value, _TENSORS) and value.is_tensor() else None


def _signature(shapes: Iterable[tuple[str, Any]]) -> Signature:
    found = tuple(shapes)
    return None if any(shape is None for _, shape in found) else found


def of_feed(feed: Any) -> Signature:
    found = []
    for name, value in feed.items():
        if (shape := value.shape if type(value) is np.ndarray else _shape_of(value)) is None:
            return None
        found.append((name, shape))
    return tuple(found)


def of_vector(feed_names: Any, feeds: Any) -> Signature:
    return _signature(zip(feed_names, map(_shape_of, feeds), strict=True))


def of_binding(binding: Any) -> Signature:
    return (
        _signature(binding._otel_infer_shapes.items()) if type(binding) is _NotingBinding else None
    )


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
