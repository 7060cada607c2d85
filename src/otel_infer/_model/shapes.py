"""The shapes of a run's inputs."""

import math
import operator
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import starmap
from typing import Any, NamedTuple, cast

from otel_infer._util.text import within_attribute_limit

Shape = tuple[int, ...]
NamedShapes = tuple[tuple[str, Shape], ...]  # A positional input's name is empty.
_SEQUENCES = (list, tuple)


class InputShapes(NamedTuple):
    text: str
    size: int  # in elements, and at least 1
    named: NamedShapes

    def largest(self, unlike: "InputShapes | None" = None) -> str:
        """The text of its largest input, among any that differ from those of the other."""
        changed = [one for one in self.named if unlike is None or one not in unlike.named]
        largest = max(changed or self.named, key=lambda one: math.prod(one[1]))
        return within_attribute_limit(_text(*largest))[:100]

    @lru_cache(maxsize=1024)  # noqa: B019
    def lengths(self) -> dict[tuple[int, str, int], int]:
        """Of each dimension of each input."""
        return {
            (place, name, axis): length
            for place, (name, shape) in enumerate(self.named)
            for axis, length in enumerate(shape)
        }


def _text(name: str, shape: Shape) -> str:
    return f"{name}[{','.join(map(str, shape))}]"


@lru_cache(maxsize=1024)
def input_shapes(named: NamedShapes) -> InputShapes | None:
    if not named:
        return None
    size = min(max(1, sum(math.prod(shape) for _, shape in named)), 2**63)
    return InputShapes(within_attribute_limit(", ".join(starmap(_text, named))), size, named)


def checked_shapes(given: Mapping[str, Iterable[int]] | Iterable[Any]) -> NamedShapes:
    """Take a mapping, or a list of shapes, of which any may be a pair of a name and a shape."""
    is_named = type(given) is dict or (type(given) not in _SEQUENCES and isinstance(given, Mapping))
    found = []
    try:
        for one in cast(Any, given).items() if is_named else given:
            is_pair = is_named or (type(one) is tuple and len(one) == 2 and type(one[0]) is str)
            name, shape = cast(Any, one if is_pair else ("", one))
            found.append((str(name), shape := tuple(map(operator.index, shape))))
            if shape and min(shape) < 0:
                raise ValueError("input_shapes must be the run's own, with no negative length")
    except TypeError:
        raise TypeError(
            'input_shapes must be like {"tokens": (1, 16)} or [(1, 16)], with integers'
        ) from None
    return tuple(found)
