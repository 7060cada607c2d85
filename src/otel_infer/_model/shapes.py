"""The shapes of a run's inputs."""

import math
import operator
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from otel_infer._util.text import within_attribute_limit

Shape = tuple[int, ...]
NamedShapes = tuple[tuple[str, Shape], ...]  # A positional input's name is empty.


class InputShapes(NamedTuple):
    text: str
    size: int  # in elements, and at least 1
    largest: str  # the text of the largest input alone


@lru_cache(maxsize=1024)
def input_shapes(named: NamedShapes) -> InputShapes | None:
    if not named:
        return None
    texts = [f"{name}[{','.join(map(str, shape))}]" for name, shape in named]
    sizes = [math.prod(shape) for _, shape in named]
    largest = texts[sizes.index(max(sizes))]
    size = min(max(1, sum(sizes)), 2**63)
    return InputShapes(
        within_attribute_limit(", ".join(texts)), size, within_attribute_limit(largest)[:100]
    )


def checked_shapes(given: Mapping[str, Iterable[int]] | Iterable[Iterable[int]]) -> NamedShapes:
    try:
        pairs: Any = given.items() if isinstance(given, Mapping) else (("", one) for one in given)
        named = tuple((str(name), tuple(map(operator.index, shape))) for name, shape in pairs)
    except TypeError:
        raise TypeError(
            'input_shapes must be like {"tokens": (1, 16)} or [(1, 16)], with integers'
        ) from None
    if any(length < 0 for _, shape in named for length in shape):
        raise ValueError("input_shapes must be the run's own, with no negative length")
    return named
