"""Loads a .pt2 file that `torch.export.save` wrote, and finds out which inputs it takes."""

import importlib
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from otel_infer._tools.profiling.loading import DimensionRange, InputSpec
from otel_infer._tools.profiling.pytorch.sanitizer import sanitized_copy
from otel_infer._util.errors import ConfigurationError, ModelError


class ExportedModel:
    """A program whose file has been examined. `load` fills in `inputs`."""

    def __init__(self, path: Path, trusted: bool, custom_operators: Collection[str]) -> None:
        for module in ("torch._export.serde.serialize", "torch._inductor.cpp_builder"):
            with suppress(ImportError):  # These take seconds, which are no part of the load.
                importlib.import_module(module)

        self.inputs: list[InputSpec] = []
        self.notes: list[str] = []
        self._file: Any = path
        names = _archive_names(path)
        if any("/data/aotinductor/" in f"/{name}" for name in names):
            raise ConfigurationError(
                f"{path} is an AOTInductor package, whose compiled code has no operators to time "
                "and is not loaded: profile the program that it was compiled from"
            )
        if not any(name.endswith(("models/model.json", "exported_program.json")) for name in names):
            raise ModelError(
                f"cannot load {path}: it is not a file that torch.export.save wrote. "
                "Export the model with that, or name its Hugging Face folder"
            )
        if torch.__version__ < "2.9" and any(n.endswith("_weights_config.json") for n in names):
            raise ModelError(f"cannot load {path}: it needs PyTorch 2.9 or later")
        if not trusted:
            self._file, had_guards = sanitized_copy(path, custom_operators)
            if had_guards:
                self.notes.append(
                    "The program's guards are Python code, so without --trust-model-code "
                    "sizes are checked only against their ranges."
                )

    def load(self, device: Any) -> Any:
        from torch.export.passes import move_to_device_pass

        try:
            program = torch.export.load(self._file)
        finally:
            if not isinstance(self._file, Path):
                self._file.close()
        self._read_inputs(program)
        values = (node.meta.get("val") for node in program.graph.nodes)
        if any(isinstance(value, torch.Tensor) and value.device != device for value in values):
            program = move_to_device_pass(program, device)
        return program.module()

    def arguments(self, tensors: Mapping[str, Any]) -> Any:
        """Return `args` and `kwargs`, with the exported values of those that are no tensors."""
        values = [tensors.get(name, fixed) for name, fixed in self._leaves]
        return pytree.tree_unflatten(values, self._layout)

    def _read_inputs(self, program: Any) -> None:
        self._layout = program.call_spec.in_spec
        self._leaves: list[tuple[str, Any]] = []
        nodes = (node for node in program.graph.nodes if node.op == "placeholder")
        for spec, node in zip(program.graph_signature.input_specs, nodes, strict=True):
            if spec.kind.name != "USER_INPUT":
                continue
            value = node.meta.get("val")
            if isinstance(value, torch.Tensor):
                self.inputs.append(_input_spec(node.name, value, program.range_constraints))
            fixed = value.node.hint if isinstance(value, torch.SymInt) else None
            self._leaves.append((node.name, getattr(spec.arg, "value", fixed)))
        ranges = {name: allowed for arg in self.inputs for name, allowed in arg.ranges.items()}
        if ranges:
            shapes = (f"{arg.name}[{', '.join(map(str, arg.shape or ()))}]" for arg in self.inputs)
            limits = (f"{name} is {allowed.describe()}" for name, allowed in ranges.items())
            self.notes.append(f"The program takes {', '.join(shapes)}, where {', '.join(limits)}.")


def _archive_names(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def _input_spec(name: str, value: Any, constraints: Mapping[Any, Any]) -> InputSpec:
    shape: list[int | str] = []
    ranges = {}
    for size in value.shape:
        if isinstance(size, int) or size.node.expr.is_number:
            shape.append(int(size))
            continue
        shape.append(str(size.node.expr))
        for symbol in size.node.expr.free_symbols:
            ranges[str(symbol)] = _dimension_range(symbol, size.node, constraints)
    return InputSpec(name, str(value.dtype).removeprefix("torch."), shape, ranges=ranges)


def _dimension_range(symbol: Any, size: Any, constraints: Mapping[Any, Any]) -> DimensionRange:
    """Return a symbol's range. Its default is its size in the example that was exported."""
    bounds = constraints.get(symbol) or size.shape_env.var_to_range[symbol]
    minimum = int(bounds.lower) if bounds.lower.is_Integer else 0
    maximum = int(bounds.upper) if bounds.upper.is_Integer else None
    default = max(minimum, 1)
    if size.hint is not None and size.expr.free_symbols == {symbol}:
        # A dimension that is derived from another is a whole multiple of it, plus a constant.
        start = int(size.expr.subs(symbol, 0))
        step = int(size.expr.subs(symbol, 1)) - start
        default = (int(size.hint) - start) // (step or 1)
    # PyTorch writes 2 where there is no lower limit, and then lets smaller sizes pass.
    return DimensionRange(default, minimum if minimum > 2 else min(minimum, 1), maximum)
