"""The shapes of a call's inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from otel_infer._model.shapes import NamedShapes, checked_shapes
from otel_infer._util.interrupts import pass_on_interruption


class Inputs:
    """Gives each input one name, whether a call picks it by a name, an index or a port."""

    def __init__(self, model: Any) -> None:
        ports = model.inputs
        self._names = [input_name(port) for port in ports]
        self._name_set = set(self._names)
        self._by_key: dict[object, str] = dict(enumerate(self._names))
        for port, name in zip(ports, self._names, strict=True):
            self._by_key |= dict.fromkeys(port.get_names(), name)
        shapes = [port.get_partial_shape() for port in ports]
        self._static = [shape.to_shape() for shape in shapes if shape.is_static]
        self._declared = tuple(zip(self._names, map(tuple, self._static), strict=False))

    def shapes(self, given: Any, request: Any) -> NamedShapes | None:
        """As they are given, even to a static model. None if they cannot be told."""
        try:  # the usual calls, in few steps
            if type(given) is np.ndarray and len(self._names) == 1:
                return ((self._names[0], given.shape),)
            if type(given) is dict and given.keys() == self._name_set:
                return tuple([(name, tuple(given[name].shape)) for name in self._names])
            if type(given) in (list, tuple) and len(given) == len(self._names):
                return tuple(zip(self._names, [tuple(one.shape) for one in given], strict=True))
            if given is None and [one.shape for one in request.input_tensors] == self._static:
                return self._declared
        except Exception:
            pass_on_interruption()
        try:
            return self._shapes_of_any(given, request)
        except Exception:
            pass_on_interruption()
            return None

    def _shapes_of_any(self, given: Any, request: Any) -> NamedShapes:
        """An input that is not given keeps the tensor that the request has."""
        found: dict[str, Any] = {}
        for key, value in self._pairs(given):
            name = self._by_key[key] if isinstance(key, (str, int)) else input_name(key)
            found[name] = _shape_of(value)
        return checked_shapes(
            {
                name: found[name] if name in found else request.get_input_tensor(index).shape
                for index, name in enumerate(self._names)
            }
        )

    def _pairs(self, given: Any) -> Any:
        if given is None:
            return ()
        if isinstance(given, Mapping):
            return given.items()
        if not isinstance(given, (list, tuple)):
            return ((0, given),)
        # For a model with one input, OpenVINO takes a list of plain values as that input.
        is_one = isinstance(given, list) and len(self._names) == 1
        return ((0, given),) if is_one and not hasattr(given[0], "shape") else enumerate(given)


def _shape_of(value: Any) -> tuple[int, ...]:
    """It converts nothing, since a conversion may be costly or work only once."""
    if not isinstance(value, (list, tuple)):
        return () if isinstance(value, (int, float, str, bytes)) else tuple(value.shape)
    return (len(value), *_shape_of(value[0])) if value else (0,)


def input_name(port: Any) -> str:
    return str(port.get_any_name() if port.get_names() else port.get_node().get_friendly_name())
