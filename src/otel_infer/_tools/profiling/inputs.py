"""Makes a model's inputs: from .npy files where given, otherwise generated."""

import ast
import operator
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from otel_infer._tools.profiling.loading import InputSpec
from otel_infer._util.errors import ConfigurationError
from otel_infer._util.text import one_line

_OPERATORS: Final[dict[type, Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_FORMULA_NODES: Final = (ast.BinOp, ast.Name, ast.Load, ast.Constant, *_OPERATORS)
_MAX_FORMULA_LENGTH: Final = 200
_INTEGERS: Final = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_DTYPES: Final = {
    **{name: name for name in (*_INTEGERS, "bool", "float16", "float32", "float64", "str")},
    "bfloat16": "float32",  # NumPy lacks it, so the runtime's side narrows these.
}
# These index tables that may have a single row. Other integers are ones: masks, counts, divisors.
_ZERO_FILLED: Final = re.compile(r"type|segment|position|index|indices", re.IGNORECASE)
_INTEGER_NAMES: Final = re.compile(r"(ids|mask|lengths?|indices|labels)$")


class _Dimensions:
    """The sizes of a model's named dimensions, some of which are formulas such as `past + 1`."""

    def __init__(self, specs: Iterable[InputSpec], dims: Mapping[str, int]) -> None:
        texts = [dim for spec in specs for dim in spec.shape or () if isinstance(dim, str)]
        self._formulas = {text: tree for text in texts if (tree := _parse_formula(text, texts))}
        parts = (name for tree in self._formulas.values() for name in _names_in(tree))
        names = dict.fromkeys([*texts, *parts])
        for name in dims:
            if name not in names:
                known = ", ".join(names) or "no named one, so use --shape"
                raise ConfigurationError(f"--dim {name}: no such dimension; the model has {known}")
        self.sizes = dict(dims)
        self.defaulted: dict[str, None] = {}

    def size_of(self, name: str) -> int:
        """Return the size. One that is not known is 1, and is noted in `defaulted`."""
        if name in self.sizes:
            return self.sizes[name]
        if name not in self._formulas:
            self.defaulted[name] = None
            return 1
        try:
            size = self._evaluate(self._formulas[name])
        except ZeroDivisionError:
            size = -1
        if size < 0:
            raise ConfigurationError(f"--dim: these sizes give the dimension {name} no valid one")
        return size

    def _evaluate(self, node: Any) -> int:
        if isinstance(node, ast.BinOp):
            left, right = self._evaluate(node.left), self._evaluate(node.right)
            return int(_OPERATORS[type(node.op)](left, right))
        return self.size_of(node.id) if isinstance(node, ast.Name) else int(node.value)


def _names_in(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]


def _parse_formula(text: str, others: Collection[str]) -> ast.AST | None:
    """Parse a dimension as arithmetic on integers and names, or return None if it is a name."""
    if len(text) > _MAX_FORMULA_LENGTH:
        return None
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        if not isinstance(node, _FORMULA_NODES):
            return None
        if isinstance(node, ast.Constant) and type(node.value) is not int:
            return None
    # "batch-size" is one name, unless the model also has "batch" and "size".
    if text.replace("-", "_").isidentifier() and any(n not in others for n in _names_in(tree)):
        return None
    return tree if isinstance(tree, ast.BinOp) else None


@dataclass(frozen=True, slots=True)
class Inputs:
    feeds: dict[str, NDArray[Any]]
    description: str  # each one's type and shape
    assumptions: list[str]  # the sizes that nothing fixed, in words


def make_inputs(
    specs: Sequence[InputSpec],
    dims: Mapping[str, int],
    shapes: Mapping[str, Sequence[int]],
    files: Mapping[str, Path],
) -> Inputs:
    """Make an array for each input, from the options --dim, --shape and --input."""
    by_name = {spec.name: spec for spec in specs}
    for option, values in (("--input", files), ("--shape", shapes)):
        for name in values.keys() - by_name.keys():
            known = ", ".join(by_name) or "none"
            raise ConfigurationError(f"{option} {name}: no such input; the model has {known}")
    dimensions = _Dimensions(specs, dims)

    feeds = {name: _load(by_name[name], path) for name, path in files.items()}
    for name, shape in shapes.items():
        _check_shape(by_name[name], shape, dims, f"--shape {name}: it is")
        if name in feeds and list(feeds[name].shape) != list(shape):
            raise ConfigurationError(f"--shape {name}: {files[name]} has another shape")
    for name, array in feeds.items():
        _check_shape(by_name[name], array.shape, dims, f"--input {name}: {files[name]} has shape")
    fixed = {**shapes, **{name: array.shape for name, array in feeds.items()}}
    dimensions.sizes |= _infer_sizes(specs, fixed)
    defaults = _default_sizes(specs, dimensions.sizes)
    dimensions.sizes |= defaults

    generator, guessed = np.random.default_rng(0), []
    for spec in specs:
        if spec.name in feeds or (spec.optional and spec.name not in fixed):
            continue
        if spec.name not in fixed and not spec.type:
            raise ConfigurationError(
                f"the model does not say what its input {spec.name} is: "
                f"pass --input {spec.name}=FILE.npy or --shape {spec.name}=N,N"
            )
        if spec.name not in fixed and (spec.shape is None or None in spec.shape):
            guessed.append(spec.name)
        shape = fixed[spec.name] if spec.name in fixed else _shape_of(spec, dimensions)
        feeds[spec.name] = _generate(spec, shape, generator)

    feeds = {spec.name: feeds[spec.name] for spec in specs if spec.name in feeds}
    texts = (
        f"{name} {by_name[name].type or array.dtype}{list(array.shape)}"
        for name, array in feeds.items()
    )
    assumptions = _describe_assumptions(defaults, dimensions.defaulted, guessed)
    return Inputs(feeds, ", ".join(texts) or "none", assumptions)


def _describe_assumptions(
    defaults: Mapping[str, int], ones: Collection[str], guessed: Collection[str]
) -> list[str]:
    sizes = [f"{name} at {size}" for name, size in defaults.items()]
    if ones:
        sizes.append(f"{' and '.join(ones)} at 1")
    assumptions = [f"{', '.join(sizes)} (see --dim)"] if sizes else []
    if guessed:
        assumptions.append(f"a guess at the shape of {' and '.join(guessed)} (see --shape)")
    return assumptions


def _default_sizes(specs: Iterable[InputSpec], known: Mapping[str, int]) -> dict[str, int]:
    """Check the known sizes against the model's ranges, and return its defaults for the rest."""
    ranges = {name: allowed for spec in specs for name, allowed in spec.ranges.items()}
    for name, allowed in ranges.items():
        size = known.get(name, allowed.minimum)
        if size < allowed.minimum or (allowed.maximum is not None and size > allowed.maximum):
            raise ConfigurationError(f"{name} is {size}; the model takes {allowed.describe()}")
    defaults = {name: allowed.default for name, allowed in ranges.items() if name not in known}
    if missing := [name for name, size in defaults.items() if size is None]:
        wanted = " ".join(f"--dim {name}=N" for name in missing)
        raise ConfigurationError(f"the model does not say how large its input is: pass {wanted}")
    return {name: size for name, size in defaults.items() if size is not None}


def _check_shape(spec: InputSpec, shape: Sequence[int], dims: Mapping[str, int], what: str) -> None:
    if spec.shape is None:
        return
    wanted = [dims.get(dim, dim) if isinstance(dim, str) else dim for dim in spec.shape]
    pairs = zip(wanted, shape, strict=False)
    if len(wanted) != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        raise ConfigurationError(f"{what} {list(shape)}; the model takes {wanted}")


def _infer_sizes(specs: Iterable[InputSpec], fixed: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Return the sizes that the fixed shapes give to named dimensions, where they agree.

    Some exporters give every free dimension the same name, which then tells nothing.
    """
    seen = defaultdict[str, set[int]](set)
    for spec in specs:
        for dim, size in zip(spec.shape or (), fixed.get(spec.name, ()), strict=False):
            if isinstance(dim, str):
                seen[dim].add(size)
    return {dim: sizes.pop() for dim, sizes in seen.items() if len(sizes) == 1}


def _shape_of(spec: InputSpec, dimensions: _Dimensions) -> list[int]:
    dims = spec.shape or ()
    default = spec.default_shape or [1] * len(dims)
    return [
        dimensions.size_of(dim) if isinstance(dim, str) else suggested if dim is None else dim
        for dim, suggested in zip(dims, default, strict=False)
    ]


def _dtype(spec: InputSpec) -> np.dtype[Any]:
    if not spec.type:
        return np.dtype("int64" if _INTEGER_NAMES.search(spec.name) else "float32")
    if spec.type not in _DTYPES:
        raise ConfigurationError(f"input {spec.name} is a {spec.type}, which cannot be fed")
    return np.dtype(_DTYPES[spec.type])


def _generate(
    spec: InputSpec, shape: Sequence[int], generator: np.random.Generator
) -> NDArray[Any]:
    dtype = _dtype(spec)
    try:
        if spec.generate is not None:
            return np.asarray(spec.generate(shape, generator), dtype)
        if dtype.kind == "f":
            # Positive, so that square roots and logarithms stay finite.
            return np.asarray(generator.uniform(0.1, 1.0, shape), dtype)
        if dtype.kind == "U":
            return np.full(shape, "text", object)
        return np.full(shape, 0 if _ZERO_FILLED.search(spec.name) else 1, dtype)
    except (MemoryError, ValueError, OverflowError):
        raise ConfigurationError(f"input {spec.name} of {list(shape)} is too large") from None


def _load(spec: InputSpec, path: Path) -> NDArray[Any]:
    prefix = f"--input {spec.name}"
    try:
        with path.open("rb") as file:
            array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # NumPy's header parser raises several kinds.
        cause = one_line(error)
        if "magic string" in cause:
            cause = "it is not one; write it with numpy.save"
        raise ConfigurationError(f"{prefix}: cannot read {path} as a .npy file: {cause}") from None

    if not spec.type and array.dtype.kind in "biuf":
        return array.astype(array.dtype.name, copy=False)
    dtype = _dtype(spec)
    if array.dtype.kind == dtype.kind == "U":
        return array.astype(object)
    if np.can_cast(array.dtype, dtype, "equiv"):
        return array.astype(dtype, copy=False)
    raise ConfigurationError(f"{prefix}: {path} holds {array.dtype}; the model takes {dtype.name}")
