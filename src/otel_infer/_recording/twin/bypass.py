"""The part of an intercepted call that must be fast: doing nothing."""

import weakref
from contextvars import ContextVar
from typing import Any


class Bypass:
    """A base for a callable that stands before one method of `target`, which it holds weakly.

    The C core calls that method without entering the subclass's `__call__`, if `bypassable` is
    set and what `scope` holds is `quiet`. So `__call__` must do no more than that in such a case.
    It stays a Python function, which is all that a compiler of bytecode can see through.
    """

    __slots__ = ("bypassable", "target")

    def __init__(self, target: object, method: str, scope: ContextVar[Any], /) -> None:
        self.target: weakref.ref[Any] = weakref.ref(target)
        self.bypassable = True
