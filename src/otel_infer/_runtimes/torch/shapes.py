"""The shapes of the tensors that a module is called with."""

from collections.abc import Mapping
from itertools import islice
from typing import Any, Final

import torch

from otel_infer._model.shapes import NamedShapes
from otel_infer._util.interrupts import pass_on_interruption

_MOST_ITEMS: Final = 256  # of one list or dict
_SEQUENCES: Final = (list, tuple)


def shapes_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> NamedShapes | None:
    """It looks one level into a list or a dict. None if a shape cannot be told."""
    found: list[tuple[str, Any]] = []
    for name, value in (*(("", value) for value in args), *kwargs.items()):
        if type(value) in _SEQUENCES:
            found += [(name, item) for item in value[:_MOST_ITEMS]]
        elif type(value) is dict:
            found += [item for item in islice(value.items(), _MOST_ITEMS) if type(item[0]) is str]
        else:
            found.append((name, value))
    try:
        # A subclass or a mode must not see a question that the program never asked.
        with torch._C.DisableTorchFunction():
            shapes = tuple(
                (name, tuple(value.shape))
                for name, value in found
                if issubclass(type(value), torch.Tensor) and type(value) is not torch.nn.Parameter
            )
    except Exception:
        pass_on_interruption()
        return None  # as of a nested tensor
    # Reading a symbolic length would fix it in the graph that is being traced.
    return shapes if all(type(length) is int for _, shape in shapes for length in shape) else None
