"""The shapes of a call's inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np


class Inputs:
    """Gives each input one name, whether a call picks it by a name, an index or a port."""

    def __init__(self, model: Any) -> None:
        ports = model.inputs
        self._names = [input_name(port) for port in ports]
        self._name_set = set(self._names)
        self._by_key: dict[object, str] = dict(enumerate(self._names))
        for port, name in zip(ports, self._names, strict=True):
            self._by_key |= dict.fromkeys(port.get_names(), name)

    def shapes(self, given: Any, request: Any) -> dict[str, Any]:
        """Return them as they are given. An input that is not keeps the request's tensor."""
        if type(given) is np.ndarray and len(self._names) == 1:
            return {self._names[0]: given.shape}
        if type(given) is dict and given.keys() == self._name_set:
            return {name: _shape_of(given[name]) for name in self._names}
        found: dict[str, Any] = {}
        for key, value in self._pairs(given):
            name = self._by_key[key] if isinstance(key, (str, int)) else input_name(key)
            found[name] = _shape_of(value)
        return {
            name: found[name] if name in found else request.get_input_tensor(index).shape
            for index, name in enumerate(self._names)
        }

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
