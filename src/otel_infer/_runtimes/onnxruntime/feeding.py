"""A session's inputs in the terms of `otel-infer profile`, and its arrays in the session's."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final

import numpy as np
import onnxruntime

from otel_infer._runtimes.model_files import Declared
from otel_infer._util.errors import ConfigurationError

_NAMES: Final = {"float": "float32", "double": "float64", "string": "str"}
_TENSORS: Final = re.compile(r"(?:optional\()?(seq\()?tensor\((\w+)\)+")
_BFLOAT16: Final = 16  # in ONNX's TensorProto


def declared_inputs(session: Any, path: Path) -> list[Declared]:
    """A sequence is taken as one array, whose first dimension is the sequence's length."""
    declared = []
    unclear = [one.name for one in session.get_inputs() if not one.shape]
    in_file = _shapes_in_file(path, unclear) if unclear else {}
    for one in session.get_inputs():
        found = _TENSORS.fullmatch(one.type)
        kind = _NAMES.get(found[2], found[2]) if found else one.type
        shape = one.shape or in_file.get(one.name)
        if found and found[1]:
            shape = None if shape is None else [None, *shape]
        declared.append(Declared(one.name, kind, shape, optional=one.type.startswith("optional")))
    return declared


def _shapes_in_file(path: Path, inputs: list[str]) -> dict[str, list[int | str | None]]:
    """A session gives an empty shape for a scalar, for any rank, and for a sequence."""
    try:
        import onnx

        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except Exception:  # It is in ONNX Runtime's own format, or the package is missing.
        return {}
    shapes = {}
    for one in (one for one in graph.input if one.name in inputs):
        kind = one.type
        while (inner := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
            kind = getattr(kind, inner).elem_type
        if kind.tensor_type.HasField("shape"):
            dims = kind.tensor_type.shape.dim
            shapes[one.name] = [d.dim_value or d.dim_param or None for d in dims]
    return shapes


def runner(session: Any, arrays: Mapping[str, Any]) -> Callable[[], object]:
    """What runs the session once on these."""
    types = {one.name: one.type for one in session.get_inputs()}
    feeds = {name: _as_fed(array, types[name]) for name, array in arrays.items()}
    if not any("bfloat16" in one.type for one in session.get_outputs()):
        return lambda: session.run(None, feeds)
    # `run` cannot turn such an output into an array.
    if any("seq(" in types[name] or "string" in types[name] for name in feeds):
        raise ConfigurationError("ONNX Runtime cannot give bfloat16 for sequences or strings")
    values = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(fed) if isinstance(fed, np.ndarray) else fed
        for name, fed in feeds.items()
    }
    return lambda: session.run_with_ort_values(None, values)


def _as_fed(array: Any, kind: str) -> Any:
    if "seq(" in kind:
        return [np.asarray(part) for part in np.atleast_1d(array)]
    if "bfloat16" in kind:
        halves = np.asarray(array.view(np.uint32) >> 16, np.uint16, order="C")
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(halves, _BFLOAT16)
    return array
