"""Loads a model file for `otel-infer profile`."""

import functools
from typing import Any, Final

import openvino

from otel_infer._runtimes.model_files import Declared, Loaded, Wishes
from otel_infer._runtimes.openvino import origins
from otel_infer._runtimes.openvino.inputs import input_name
from otel_infer._util.errors import ConfigurationError, ModelError
from otel_infer._util.text import one_line

_META_DEVICES: Final = ("AUTO", "BATCH", "HETERO", "MULTI")


def check(wishes: Wishes) -> None:
    origins.begin_noting(wishes.native_hooks)
    if len(wishes.providers) > 1:
        raise ConfigurationError("OpenVINO takes one --provider, such as CPU or AUTO:GPU,CPU")
    if (device := _device(wishes)) == "CPU":
        return
    if not device.startswith(_META_DEVICES):
        available = openvino.Core().available_devices
        if not any(device in (one, one.partition(".")[0]) for one in available):
            raise ConfigurationError(
                f"--provider {wishes.providers[0]}: this OpenVINO has only {', '.join(available)}"
            )
    if wishes.threads is not None:
        raise ConfigurationError(f"--threads is for OpenVINO's CPU device, not {device}")


def load(wishes: Wishes) -> Loaded:
    origins.begin_noting(wishes.native_hooks)
    core = openvino.Core()
    settings = {} if wishes.threads is None else {"INFERENCE_NUM_THREADS": wishes.threads}
    try:
        model = core.compile_model(core.read_model(wishes.path), _device(wishes), settings)
    except Exception as error:
        raise ModelError(f"cannot load {wishes.path}: {_cause(error)}") from error
    inputs = [_declared(port, wishes) for port in model.inputs]

    def bind(feeds: Any) -> Any:
        return functools.partial(model, {at: feeds[one.name] for at, one in enumerate(inputs)})

    return Loaded(model, inputs, bind)


def _device(wishes: Wishes) -> str:
    return wishes.providers[0].upper() if wishes.providers else "CPU"


def _cause(error: Exception) -> str:
    """Without the lines that only say where in OpenVINO's source it was passed on."""
    lines = [line for line in str(error).splitlines() if not line.startswith("Exception from ")]
    return one_line(RuntimeError(" ".join(lines).strip() or str(error)))


def _declared(port: Any, wishes: Wishes) -> Declared:
    name, kind, shape = input_name(port), port.get_element_type(), port.get_partial_shape()
    lengths = None
    if shape.rank.is_static:
        lengths = [length.get_length() if length.is_static else None for length in shape]
    if kind == openvino.Type.string:
        return Declared(name, "str", lengths)
    # NumPy has no such types, and OpenVINO gives the type that it would pack them into.
    if kind.is_dynamic() or openvino.Type(kind.to_dtype()) != kind:
        raise ModelError(
            f"cannot profile {wishes.path}: its input {name!r} is of type {kind.get_type_name()},"
            " which NumPy lacks"
        )
    return Declared(name, kind.to_dtype().name, lengths)
