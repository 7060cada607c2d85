"""The shapes of the tensors that a module is called with."""

import inspect
from collections import UserDict
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from itertools import islice, repeat
from typing import Any, Final

import torch

from otel_infer._model.shapes import NamedShapes
from otel_infer._runtimes.torch.compat import plain_tensors
from otel_infer._util.interrupts import pass_on_interruption

_MOST_ITEMS: Final = 256  # of one list or dict
_SEQUENCES: Final = (list, tuple)
_MOST_LEVELS: Final = 4
_PLAIN_LENGTHS: Final = frozenset([int])

Tensors = tuple[tuple[Any, tuple[int, ...]], ...]  # the type and the shape of each


def tensors_in(value: Any) -> Tensors | None:
    """Those in it, and in its lists, tuples and dicts. None if a shape cannot be told."""
    found: list[tuple[Any, tuple[int, ...]]] = []
    try:
        with plain_tensors():
            _collect(value, _MOST_LEVELS, found)
        hash(tensors := tuple(found))  # A symbolic length refuses.
    except Exception:
        pass_on_interruption()
        return None
    return tensors


def _collect(value: Any, levels: int, found: list[tuple[Any, tuple[int, ...]]]) -> None:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        found.append((value.dtype, tuple(value.shape)))
    elif levels and issubclass(kind, _SEQUENCES):
        base: Any = tuple if issubclass(kind, tuple) else list
        for item in islice(base.__iter__(value), _MOST_ITEMS):
            _collect(item, levels - 1, found)
    elif levels:
        for _, item in islice(_items_of(value) or (), _MOST_ITEMS):
            _collect(item, levels - 1, found)


def _items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """By the base class's own method, so that none of the program's code runs."""
    if UserDict in type(value).__mro__:  # as a tokenizer's output is
        value = object.__getattribute__(value, "__dict__").get("data")
    return dict.items(value) if issubclass(type(value), dict) else None


def declared_names(module: Any) -> set[str]:
    """Return the names of the parameters of `forward`, in the module and in those within it."""
    found: set[str] = set()
    for each in {type(one): one for one in reversed(list(module.modules()))}.values():
        with suppress(AttributeError, TypeError, ValueError, RuntimeError):
            if schema := getattr(each.forward, "schema", None):  # TorchScript
                found.update(argument.name for argument in schema.arguments)
            else:
                found.update(inspect.signature(each.forward).parameters)
    return found


def shapes_of(
    args: tuple[Any, ...], kwargs: Mapping[str, Any], declared: Container[str]
) -> NamedShapes | None:
    """Return the shapes of a call's inputs, one level into a list or a dict, or None if unknown.

    A keyword or a key that is not `declared` is the caller's text, and is never exported.
    """
    found: list[tuple[str, Any]] = []
    for name, value in (*zip(repeat(""), args), *kwargs.items()):
        if type(value) is torch.Tensor:
            found.append((name, value))
        elif type(value) in _SEQUENCES:
            found += [(name, item) for item in value[:_MOST_ITEMS]]
        elif (items := _items_of(value)) is not None:
            pairs = islice(items, _MOST_ITEMS)
            found += [(k if type(k) is str and k in declared else name, v) for k, v in pairs]
        else:
            found.append((name, value))
    shapes = []
    try:
        # A subclass or a mode must not see a question that the program never asked.
        with plain_tensors():
            for name, value in found:
                if issubclass(type(value), torch.Tensor) and type(value) is not torch.nn.Parameter:
                    shapes.append((name if name in declared else "", shape := tuple(value.shape)))
                    # Reading a symbolic length would fix it in the graph that is being traced.
                    if not _PLAIN_LENGTHS.issuperset(map(type, shape)):
                        return None
    except Exception:
        pass_on_interruption()
        return None  # as of a nested tensor
    return tuple(shapes)
