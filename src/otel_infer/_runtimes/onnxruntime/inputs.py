"""Makes a model's inputs: from .npy files where given, otherwise generated."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from otel_infer._util.errors import ConfigurationError
from otel_infer._util.text import one_line

_INTEGERS: Final = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_DTYPES: Final = {
    **{f"tensor({name})": name for name in (*_INTEGERS, "bool", "float16")},
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(string)": "str",
}
# These index tables that may have a single row. Other integers are ones: masks, counts, divisors.
_ZEROS: Final = re.compile(r"type|segment|position|index|indices", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Inputs:
    feeds: dict[str, NDArray[Any]]
    defaulted_dims: list[str]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) or "none"


def make_inputs(
    declared: Sequence[Any], dims: Mapping[str, int], files: Mapping[str, Path]
) -> Inputs:
    """`declared` is a session's `get_inputs()`. A dimension that nothing fixes is 1."""
    symbols = list(dict.fromkeys(d for one in declared for d in one.shape if isinstance(d, str)))
    for name in dims:
        if name not in symbols:
            known = _listed(symbols)
            raise ConfigurationError(f"--dim {name}: no such dimension; the model has {known}")
    by_name = {one.name: one for one in declared}
    for name in files:
        if name not in by_name:
            known = _listed(list(by_name))
            raise ConfigurationError(f"--input {name}: no such input; the model has {known}")

    sizes = dict(dims)
    feeds = {name: _load(by_name[name], path, sizes) for name, path in files.items()}
    generator = np.random.default_rng(0)
    for one in declared:
        if one.name not in feeds and not one.type.startswith("optional"):
            shape = [d if isinstance(d, int) else sizes.get(d, 1) for d in one.shape]
            feeds[one.name] = _generate(one, shape, generator)
    return Inputs(feeds, [symbol for symbol in symbols if symbol not in sizes])


def _dtype(declared: Any) -> np.dtype[Any]:
    kind = re.sub(r"^optional\((.*)\)$", r"\1", declared.type)
    if kind not in _DTYPES:
        raise ConfigurationError(f"input {declared.name} is a {kind}, which NumPy cannot supply")
    return np.dtype(_DTYPES[kind])


def _generate(declared: Any, shape: list[int], generator: np.random.Generator) -> NDArray[Any]:
    dtype = _dtype(declared)
    try:
        if dtype.kind == "f":
            # Positive, so that square roots and logarithms stay finite.
            return np.asarray(generator.uniform(0.1, 1.0, shape), dtype)
        if dtype.kind == "U":
            return np.full(shape, "text", object)
        return np.full(shape, 0 if _ZEROS.search(declared.name) else 1, dtype)
    except (MemoryError, ValueError, OverflowError):
        raise ConfigurationError(f"--dim: input {declared.name} of {shape} is too large") from None


def _load(declared: Any, path: Path, sizes: dict[str, int]) -> NDArray[Any]:
    """Also learns the sizes of the input's named dimensions."""
    place = f"--input {declared.name}"
    try:
        with path.open("rb") as file:
            array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # NumPy's header parser raises several kinds.
        cause = one_line(error)
        if "magic string" in cause:
            cause = "it is not one; write it with numpy.save"
        raise ConfigurationError(f"{place}: cannot read {path} as a .npy file: {cause}") from None

    dtype = _dtype(declared)
    if array.dtype.kind == dtype.kind == "U":
        array = array.astype(object)
    elif np.can_cast(array.dtype, dtype, "equiv"):
        array = array.astype(dtype, copy=False)
    else:
        raise ConfigurationError(
            f"{place}: {path} holds {array.dtype}; the model takes {dtype.name}"
        )

    # An empty declared shape may mean any rank.
    fits = not declared.shape or len(declared.shape) == array.ndim
    for dim, size in zip(declared.shape if fits else (), array.shape, strict=False):
        fits &= size == (sizes.setdefault(dim, size) if isinstance(dim, str) else dim or size)
    if not fits:
        wanted = [sizes.get(dim, dim) for dim in declared.shape]
        found = list(array.shape)
        raise ConfigurationError(f"{place}: {path} has shape {found}; the model takes {wanted}")
    return array
