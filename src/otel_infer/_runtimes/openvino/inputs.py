"""Reads the shapes of a call's inputs, in each form that OpenVINO takes them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from otel_infer._model.symptoms import Symptoms


class InputShapeReader:
    """Reads a call's input shapes. A call may pick an input by a name, an index or a port."""

    def __init__(self, model: Any, symptoms: Symptoms) -> None:
        ports, self._note = model.inputs, symptoms.note_inputs
        self.names = [input_name(port) for port in ports]
        self._name_set = set(self.names)
        self._by_key: dict[object, str] = dict(enumerate(self.names))
        for port, name in zip(ports, self.names, strict=True):
            self._by_key |= dict.fromkeys(port.get_names(), name)

    def shapes(self, inputs: Any, request: Any) -> dict[str, Any]:
        """Return each input's shape. One that the call leaves out keeps the request's tensor."""
        if type(inputs) is np.ndarray and len(self.names) == 1:
            passed = {self.names[0]: inputs}
        elif type(inputs) is dict and inputs.keys() == self._name_set:
            passed = {name: inputs[name] for name in self.names}
        else:
            passed = {
                self._by_key[key] if isinstance(key, (str, int)) else input_name(key): value
                for key, value in self._pairs(inputs)
            }
        self._note(passed)
        return {
            name: _shape_of(passed[name])
            if name in passed
            else request.get_input_tensor(index).shape
            for index, name in enumerate(self.names)
        }

    def _pairs(self, inputs: Any) -> Any:
        """Return the key and the value of each input, in whatever form they were passed."""
        if inputs is None:
            return ()
        if isinstance(inputs, Mapping):
            return inputs.items()
        if not isinstance(inputs, (list, tuple)):
            return ((0, inputs),)
        # For a model with one input, OpenVINO takes a list of plain values as that input.
        if isinstance(inputs, list) and len(self.names) == 1 and not hasattr(inputs[0], "shape"):
            return ((0, inputs),)
        return enumerate(inputs)


def _shape_of(value: Any) -> tuple[int, ...]:
    """Return a value's shape without converting it, which may be costly or work only once."""
    if not isinstance(value, (list, tuple)):
        return () if isinstance(value, (int, float, str, bytes)) else tuple(value.shape)
    return (len(value), *_shape_of(value[0])) if value else (0,)


def input_name(port: Any) -> str:
    """Return the name of a port's tensor, or else that of its node."""
    return str(port.get_any_name() if port.get_names() else port.get_node().get_friendly_name())
