"""Works out the sizes of a model's named dimensions, such as `past_length + new_length`."""

import ast
import operator
from collections.abc import Iterable, Mapping
from typing import Any, Final

from otel_infer._util.errors import ConfigurationError

_OPERATORS: Final[dict[type, Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_PARTS: Final = (ast.BinOp, ast.Name, ast.Load, ast.Constant, *_OPERATORS)
_LONGEST_FORMULA: Final = 200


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
