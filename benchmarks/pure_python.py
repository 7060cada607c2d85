"""Rounds on the pure-Python core, which is chosen at import and so needs a process of its own."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from benchmarks.measuring import Round
from otel_infer._core import native

_rounds: list[Round] = []


def _prepare(make: Callable[..., Round], *arguments: Any) -> None:
    if native is not None:
        raise SystemExit("the C core is in use: the measurement is void")
    _rounds.append(make(*arguments))


def _measure() -> float:
    return _rounds[0]()


def in_python(stack: ExitStack, make: Callable[..., Round], *arguments: Any) -> Round:
    """The round that `make` returns in the other process, which waits between its turns."""
    pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    with patch.dict(os.environ, OTEL_INFER_CORE="python"):
        pool.submit(_prepare, make, *arguments).result()
    return lambda: pool.submit(_measure).result()
