"""The loader for OpenVINO, which takes its own .xml files and any format that it can read."""

import functools
import importlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import openvino

from otel_infer._model.attributes import MODEL_VERSION
from otel_infer._runtimes.openvino import hook
from otel_infer._runtimes.openvino.inputs import input_name
from otel_infer._runtimes.openvino.requests import precision_of
from otel_infer._tools.profiling.loading import InputSpec, LoadedModel, LoadOptions, version_of
from otel_infer._util.errors import ConfigurationError, ModelError
from otel_infer._util.log import logger
from otel_infer._util.text import one_line

_META_DEVICES: Final = ("AUTO", "BATCH", "HETERO", "MULTI")
_RESHAPED_NOTE: Final = (
    "The model is dynamic, and is compiled for the shapes of these inputs. Left dynamic, it may be"
    " slower."
)


def _dimension_names(path: Path) -> dict[str, list[str]]:
    """Return the names of an ONNX file's dimensions for each input, since OpenVINO drops them."""
    import onnx

    inputs = onnx.load(path, format="protobuf", load_external_data=False).graph.input
    return {arg.name: [dim.dim_param for dim in arg.type.tensor_type.shape.dim] for arg in inputs}


def check(options: LoadOptions) -> dict[str, Any]:
    hook.attach_and_patch(options.native_hooks)
    if options.path.suffix.lower() == ".onnx":
        importlib.import_module("onnx")  # so that its absence is reported as that of an extra
    _check_device(options)
    # The model is compiled from memory, so its adapter knows no file to make a version of.
    return {MODEL_VERSION: version} if (version := version_of(options.path)) else {}


def _check_device(options: LoadOptions) -> None:
    if len(options.providers) > 1:
        raise ConfigurationError("OpenVINO takes one --provider, such as CPU or AUTO:GPU,CPU")
    if (device := _device(options)) == "CPU":
        return
    if not device.startswith(_META_DEVICES):
        available = openvino.Core().available_devices
        if not any(device in (name, name.partition(".")[0]) for name in available):
            raise ConfigurationError(
                f"--provider {options.providers[0]}: this OpenVINO has only {', '.join(available)}"
            )
    if options.threads is not None:
        raise ConfigurationError(f"--threads is for OpenVINO's CPU device, not {device}")


def load(options: LoadOptions) -> LoadedModel:
    hook.attach_and_patch(options.native_hooks)
    core = openvino.Core()
    settings = {} if options.threads is None else {"INFERENCE_NUM_THREADS": options.threads}
    try:
        source: Any = core.read_model(options.path)
        model = core.compile_model(source, _device(options), settings)
    except Exception as error:
        raise ModelError(f"cannot load {options.path}: {_error_message(error)}") from error
    declared = [port.get_partial_shape() for port in model.inputs]
    is_dynamic = any(shape.is_dynamic for shape in declared)
    source = source if is_dynamic else None  # Only a dynamic one is compiled again.

    def compile_for(shapes: Sequence[Any]) -> Any:
        """Compile the model for these shapes, since only a static model's nodes have sizes."""
        if not all(map(openvino.PartialShape.compatible, declared, shapes)):
            return model  # which will refuse them, as a reshaped one would not
        try:
            reshaped = source.clone()
            reshaped.reshape(dict(enumerate(shapes)))
            variant = core.compile_model(reshaped, _device(options), settings)
        except RuntimeError as error:
            logger.warning(
                "the model cannot be compiled for these shapes, so it is measured as a dynamic one,"
                " whose jobs have no sizes: %s",
                _error_message(error),
            )
            return model
        if instrument := hook.model_state_of(model).on_variant:
            instrument(variant)
        return variant

    def bind(feeds: Any) -> Any:
        values = [feeds[input_name(port)] for port in model.inputs]
        shapes = [openvino.PartialShape(list(value.shape)) for value in values]
        compiled = compile_for(shapes) if is_dynamic else model
        return functools.partial(compiled, dict(enumerate(values)))

    def inputs() -> Iterator[InputSpec]:
        is_named = is_dynamic and options.path.suffix.lower() == ".onnx"
        names = _dimension_names(options.path) if is_named else {}
        yield from (_input_spec(port, names, options) for port in model.inputs)

    notes = [_RESHAPED_NOTE] if is_dynamic else []
    if (precision := precision_of(model)) not in (None, "float32"):
        notes.append(f"OpenVINO computes in {precision} on this device, so outputs are less exact.")
    return LoadedModel(model, inputs(), bind, notes, precision=precision)


def describe(model: Any, options: LoadOptions) -> LoadedModel:
    def bind(feeds: Mapping[str, Any]) -> Any:
        values = (feeds[input_name(port)] for port in model.inputs)
        return functools.partial(model, dict(enumerate(values)))

    inputs = [_input_spec(port, {}, options) for port in model.inputs]
    return LoadedModel(model, inputs, bind, precision=precision_of(model))


def _device(options: LoadOptions) -> str:
    return options.providers[0].upper() if options.providers else "CPU"


def _error_message(error: Exception) -> str:
    """Return the message without the lines that only say where in OpenVINO it was passed on."""
    lines = [line for line in str(error).splitlines() if not line.startswith("Exception from ")]
    return one_line(RuntimeError(" ".join(lines).strip() or str(error)))


def _input_spec(port: Any, names: Mapping[str, Sequence[str]], options: LoadOptions) -> InputSpec:
    name, dtype, shape = input_name(port), port.get_element_type(), port.get_partial_shape()
    lengths = None
    if shape.rank.is_static:
        axis_names = next(filter(None, map(names.get, port.get_names())), ())
        named = dict(enumerate(axis_names))
        lengths = [
            length.get_length() if length.is_static else named.get(axis) or None
            for axis, length in enumerate(shape)
        ]
    if dtype == openvino.Type.string:
        return InputSpec(name, "str", lengths)
    # NumPy has no such types, and OpenVINO gives the type that it would pack them into.
    if dtype.is_dynamic() or openvino.Type(dtype.to_dtype()) != dtype:
        raise ModelError(
            f"cannot profile {options.path}: its input {name!r} is of type {dtype.get_type_name()},"
            " which NumPy lacks"
        )
    return InputSpec(name, dtype.to_dtype().name, lengths)
