"""A program that `torch.export.save` wrote, as a model to profile."""

import importlib
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from otel_infer._tools.profiling.loading import Declared, Extent
from otel_infer._tools.profiling.pytorch.inert import inert_copy
from otel_infer._util.errors import ConfigurationError, ModelError


class Exported:
    def __init__(self, path: Path, trusted: bool, custom_operators: Collection[str]) -> None:
        for module in ("torch._export.serde.serialize", "torch._inductor.cpp_builder"):
            with suppress(ImportError):  # These take seconds, which are no part of the load.
                importlib.import_module(module)

        self.inputs: list[Declared] = []
        self.notes: list[str] = []
        self._file: Any = path
        names = _names_in(path)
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
            self._file, had_guards = inert_copy(path, custom_operators)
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
                self.inputs.append(_declared(node.name, value, program.range_constraints))
            fixed = value.node.hint if isinstance(value, torch.SymInt) else None
            self._leaves.append((node.name, getattr(spec.arg, "value", fixed)))
        extents = {name: extent for one in self.inputs for name, extent in one.extents.items()}
        if extents:
            shapes = (f"{one.name}[{', '.join(map(str, one.shape or ()))}]" for one in self.inputs)
            limits = (f"{name} is {extent.limits}" for name, extent in extents.items())
            self.notes.append(f"The program takes {', '.join(shapes)}, where {', '.join(limits)}.")


def _names_in(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def _declared(name: str, value: Any, ranges: Mapping[Any, Any]) -> Declared:
    shape: list[int | str] = []
    extents = {}
    for size in value.shape:
        if isinstance(size, int) or size.node.expr.is_number:
            shape.append(int(size))
            continue
        shape.append(str(size.node.expr))
        for symbol in size.node.expr.free_symbols:
            extents[str(symbol)] = _extent(symbol, size.node, ranges)
    return Declared(name, str(value.dtype).removeprefix("torch."), shape, extents=extents)


def _extent(symbol: Any, size: Any, ranges: Mapping[Any, Any]) -> Extent:
    """Its usual size is that of the example that the program was exported with."""
    bounds = ranges.get(symbol) or size.shape_env.var_to_range[symbol]
    least = int(bounds.lower) if bounds.lower.is_Integer else 0
    most = int(bounds.upper) if bounds.upper.is_Integer else None
    usual = max(least, 1)
    if size.hint is not None and size.expr.free_symbols == {symbol}:
        # A dimension that is derived from another is a whole multiple of it, plus a constant.
        start = int(size.expr.subs(symbol, 0))
        usual = (int(size.hint) - start) // (int(size.expr.subs(symbol, 1)) - start or 1)
    # PyTorch writes 2 where there is no lower limit, and then lets smaller sizes pass.
    return Extent(usual, least if least > 2 else min(least, 1), most)
