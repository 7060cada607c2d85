"""The shapes of a run's inputs: checked as a user gives them, and described for its span."""

import math
import operator
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import starmap
from typing import Any, NamedTuple, cast

from otel_infer._util.text import truncate_attribute

Shape = tuple[int, ...]
NamedShapes = tuple[tuple[str, Shape], ...]  # A positional input's name is empty.
_SEQUENCES = (list, tuple)


class InputShapes(NamedTuple):
    text: str
    size: int  # in elements, and at least 1
    named: NamedShapes

    def largest(self, unlike: "InputShapes | None" = None) -> str:
        """Describe the largest input, preferring those that differ from the inputs of `unlike`."""
        changed = [pair for pair in self.named if unlike is None or pair not in unlike.named]
        largest = max(changed or self.named, key=lambda pair: math.prod(pair[1]))
        return truncate_attribute(_text(*largest))[:100]

    @lru_cache(maxsize=1024)  # noqa: B019
    def lengths(self) -> dict[tuple[int, str, int], int]:
        """Return the length of each dimension, by its input's position and name, and its axis."""
        return {
            (position, name, axis): length
            for position, (name, shape) in enumerate(self.named)
            for axis, length in enumerate(shape)
        }


def _text(name: str, shape: Shape) -> str:
    return f"{name}[{','.join(map(str, shape))}]"


@lru_cache(maxsize=1024)
def input_shapes(named: NamedShapes) -> InputShapes | None:
    """Describe and measure a run's inputs, or return None if it has none."""
    if not named:
        return None
    size = min(max(1, sum(math.prod(shape) for _, shape in named)), 2**63)
    return InputShapes(truncate_attribute(", ".join(starmap(_text, named))), size, named)


def checked_shapes(shapes: Mapping[str, Iterable[int]] | Iterable[Any]) -> NamedShapes:
    """Normalize a mapping of shapes, or a list of shapes and of pairs of a name and a shape."""
    is_named = type(shapes) is dict or (
        type(shapes) not in _SEQUENCES and isinstance(shapes, Mapping)
    )
    named = []
    try:
        for item in cast(Any, shapes).items() if is_named else shapes:
            is_pair = is_named or (type(item) is tuple and len(item) == 2 and type(item[0]) is str)
            name, shape = cast(Any, item if is_pair else ("", item))
            shape = tuple(map(operator.index, shape))
            named.append((str(name), shape))
            if shape and min(shape) < 0:
                raise ValueError("input_shapes must be the run's own, with no negative length")
    except TypeError:
        raise TypeError(
            'input_shapes must be like {"tokens": (1, 16)} or [(1, 16)], with integers'
        ) from None
    return tuple(named)
