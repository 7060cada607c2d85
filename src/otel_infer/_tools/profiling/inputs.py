"""Makes a model's inputs: from .npy files where given, otherwise generated."""

import ast
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from otel_infer._tools.profiling.loading import Declared, Extent
from otel_infer._util.errors import ConfigurationError
from otel_infer._util.text import one_line

_OPERATORS: Final[dict[type, Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_PARTS: Final = (ast.BinOp, ast.Name, ast.Load, ast.Constant, *_OPERATORS)
_LONGEST_FORMULA: Final = 200
_INTEGERS: Final = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_DTYPES: Final = {
    **{name: name for name in (*_INTEGERS, "bool", "float16", "float32", "float64", "str")},
    "bfloat16": "float32",  # NumPy lacks it, so the runtime's side narrows these.
}
# These index tables that may have a single row. Other integers are ones: masks, counts, divisors.
_ZEROS: Final = re.compile(r"type|segment|position|index|indices", re.IGNORECASE)
_WHOLE_NUMBERS: Final = re.compile(r"(ids|mask|lengths?|indices|labels)$")


class Dimensions:
    """`sizes` holds those that are known. One that is asked for and is not known is 1."""

    def __init__(self, declared: Iterable[str]) -> None:
        written = dict.fromkeys(declared)
        self._formulas = {text: tree for text in written if (tree := _formula(text, written))}
        parts = (name for tree in self._formulas.values() for name in _names_in(tree))
        self.names = list(dict.fromkeys([*written, *parts]))
        self.sizes: dict[str, int] = {}
        self.defaulted: dict[str, None] = {}

    def set(self, option: str, given: Mapping[str, int]) -> None:
        for name, size in given.items():
            if name not in self.names:
                known = ", ".join(self.names) or "no named one, so use --shape"
                raise ConfigurationError(
                    f"{option} {name}: no such dimension; the model has {known}"
                )
            self.sizes[name] = size

    def size_of(self, name: str) -> int:
        if name in self.sizes:
            return self.sizes[name]
        if name not in self._formulas:
            self.defaulted[name] = None
            return 1
        try:
            size = self._value(self._formulas[name])
        except ZeroDivisionError:
            size = -1
        if size < 0:
            raise ConfigurationError(f"--dim: these sizes give the dimension {name} no valid one")
        return size

    def _value(self, node: Any) -> int:
        if isinstance(node, ast.BinOp):
            return int(_OPERATORS[type(node.op)](self._value(node.left), self._value(node.right)))
        return self.size_of(node.id) if isinstance(node, ast.Name) else int(node.value)


def _names_in(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]


def _formula(text: str, others: Mapping[str, None]) -> ast.AST | None:
    try:
        tree = ast.parse(text.strip()[: _LONGEST_FORMULA + 1], mode="eval").body
    except (SyntaxError, ValueError):
        return None
    nodes = list(ast.walk(tree))
    is_whole = len(text) <= _LONGEST_FORMULA and all(isinstance(node, _PARTS) for node in nodes)
    numbers = [node.value for node in nodes if isinstance(node, ast.Constant)]
    if not (is_whole and isinstance(tree, ast.BinOp) and all(type(n) is int for n in numbers)):
        return None
    # "batch-size" is one name, unless the model also has "batch" and "size".
    is_a_name = text.replace("-", "_").isidentifier() and others.keys() < {
        *others,
        *_names_in(tree),
    }
    return None if is_a_name else tree


@dataclass(frozen=True, slots=True)
class Inputs:
    feeds: dict[str, NDArray[Any]]
    text: str  # each one's type and shape
    assumed: list[str]  # the sizes that nothing fixed, in words


def make_inputs(
    declared: Sequence[Declared],
    dims: Mapping[str, int],
    shapes: Mapping[str, Sequence[int]],
    files: Mapping[str, Path],
) -> Inputs:
    by_name = {one.name: one for one in declared}
    for option, given in (("--input", files), ("--shape", shapes)):
        for name in given.keys() - by_name.keys():
            known = ", ".join(by_name) or "none"
            raise ConfigurationError(f"{option} {name}: no such input; the model has {known}")
    named = Dimensions(dim for one in declared for dim in one.shape or () if isinstance(dim, str))
    named.set("--dim", dims)

    feeds = {name: _load(by_name[name], path) for name, path in files.items()}
    for name, shape in shapes.items():
        _check_fit(by_name[name], shape, dims, f"--shape {name}: it is")
        if name in feeds and list(feeds[name].shape) != list(shape):
            raise ConfigurationError(f"--shape {name}: {files[name]} has another shape")
    for name, array in feeds.items():
        _check_fit(by_name[name], array.shape, dims, f"--input {name}: {files[name]} has shape")
    fixed = {**shapes, **{name: array.shape for name, array in feeds.items()}}
    named.sizes |= _sizes_shown(by_name, fixed)
    extents = {name: extent for one in declared for name, extent in one.extents.items()}
    usual = _usual_sizes(extents, named.sizes)
    named.sizes |= usual

    generator, unsure = np.random.default_rng(0), []
    for one in declared:
        if one.name in feeds or (one.optional and one.name not in fixed):
            continue
        if one.name not in fixed and not one.type:
            raise ConfigurationError(
                f"the model does not say what its input {one.name} is: "
                f"pass --input {one.name}=FILE.npy or --shape {one.name}=N,N"
            )
        if one.name not in fixed and (one.shape is None or None in one.shape):
            unsure.append(one.name)
        shape = fixed[one.name] if one.name in fixed else _shape_of(one, named)
        feeds[one.name] = _generate(one, shape, generator)

    feeds = {one.name: feeds[one.name] for one in declared if one.name in feeds}
    texts = (
        f"{name} {by_name[name].type or array.dtype}{list(array.shape)}"
        for name, array in feeds.items()
    )
    sizes = [f"{name} at {size}" for name, size in usual.items()]
    sizes += [f"{' and '.join(named.defaulted)} at 1"] if named.defaulted else []
    assumed = [f"{', '.join(sizes)} (see --dim)"] if sizes else []
    assumed += [f"a guess at the shape of {' and '.join(unsure)} (see --shape)"] if unsure else []
    return Inputs(feeds, ", ".join(texts) or "none", assumed)


def _usual_sizes(extents: Mapping[str, Extent], given: Mapping[str, int]) -> dict[str, int]:
    """For the dimensions that are not given. Those that are must be within their limits."""
    for name, extent in extents.items():
        size = given.get(name, extent.least)
        if size < extent.least or (extent.most is not None and size > extent.most):
            raise ConfigurationError(f"{name} is {size}; the model takes {extent.limits}")
    usual = {name: extent.usual for name, extent in extents.items() if name not in given}
    if unknown := [name for name, size in usual.items() if size is None]:
        wanted = " ".join(f"--dim {name}=N" for name in unknown)
        raise ConfigurationError(f"the model does not say how large its input is: pass {wanted}")
    return {name: size for name, size in usual.items() if size is not None}


def _check_fit(declared: Declared, shape: Sequence[int], dims: Mapping[str, int], it: str) -> None:
    if declared.shape is None:
        return
    wanted = [dims.get(dim, dim) if isinstance(dim, str) else dim for dim in declared.shape]
    pairs = zip(wanted, shape, strict=False)
    if len(wanted) != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        raise ConfigurationError(f"{it} {list(shape)}; the model takes {wanted}")


def _sizes_shown(
    declared: Mapping[str, Declared], fixed: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """Some exporters give every free dimension the same name, which then tells nothing."""
    seen = defaultdict[str, set[int]](set)
    for name, shape in fixed.items():
        for dim, size in zip(declared[name].shape or (), shape, strict=False):
            if isinstance(dim, str):
                seen[dim].add(size)
    return {dim: sizes.pop() for dim, sizes in seen.items() if len(sizes) == 1}


def _shape_of(declared: Declared, named: Dimensions) -> list[int]:
    dims = declared.shape or ()
    usual = declared.usual or [1] * len(dims)
    return [
        named.size_of(dim) if isinstance(dim, str) else suggested if dim is None else dim
        for dim, suggested in zip(dims, usual, strict=False)
    ]


def _dtype(declared: Declared) -> np.dtype[Any]:
    if not declared.type:
        return np.dtype("int64" if _WHOLE_NUMBERS.search(declared.name) else "float32")
    if declared.type not in _DTYPES:
        raise ConfigurationError(f"input {declared.name} is a {declared.type}, which cannot be fed")
    return np.dtype(_DTYPES[declared.type])


def _generate(
    declared: Declared, shape: Sequence[int], generator: np.random.Generator
) -> NDArray[Any]:
    dtype = _dtype(declared)
    try:
        if declared.make is not None:
            return np.asarray(declared.make(shape, generator), dtype)
        if dtype.kind == "f":
            # Positive, so that square roots and logarithms stay finite.
            return np.asarray(generator.uniform(0.1, 1.0, shape), dtype)
        if dtype.kind == "U":
            return np.full(shape, "text", object)
        return np.full(shape, 0 if _ZEROS.search(declared.name) else 1, dtype)
    except (MemoryError, ValueError, OverflowError):
        raise ConfigurationError(f"input {declared.name} of {list(shape)} is too large") from None


def _load(declared: Declared, path: Path) -> NDArray[Any]:
    place = f"--input {declared.name}"
    try:
        with path.open("rb") as file:
            array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # NumPy's header parser raises several kinds.
        cause = one_line(error)
        if "magic string" in cause:
            cause = "it is not one; write it with numpy.save"
        raise ConfigurationError(f"{place}: cannot read {path} as a .npy file: {cause}") from None

    if not declared.type and array.dtype.kind in "biuf":
        return array.astype(array.dtype.name, copy=False)
    dtype = _dtype(declared)
    if array.dtype.kind == dtype.kind == "U":
        return array.astype(object)
    if np.can_cast(array.dtype, dtype, "equiv"):
        return array.astype(dtype, copy=False)
    raise ConfigurationError(f"{place}: {path} holds {array.dtype}; the model takes {dtype.name}")
