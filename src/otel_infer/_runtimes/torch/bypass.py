"""The part of an intercepted call that must be fast: doing nothing."""

import importlib
import weakref
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from otel_infer._adapters import native


class Bypass:
    """A base for a callable that stands before one method of `target`, which it holds weakly.

    Its namesake in C calls that method without entering the subclass's `__call__`, if
    `bypassable` is set and what `scope` holds is `quiet`. So `__call__` must do no more than that
    in such a case. It stays a Python function, which is all that Dynamo can see through.
    """

    __slots__ = ("bypassable", "target")

    def __init__(self, target: object, method: str, scope: ContextVar[Any], /) -> None:
        self.target: weakref.ref[Any] = weakref.ref(target)
        self.bypassable = True


if not TYPE_CHECKING and native is not None:
    with suppress(ImportError):
        Bypass = importlib.import_module("otel_infer._runtimes.torch._bypass").Bypass
