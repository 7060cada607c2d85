"""The one way to have state renewed in a forked child."""

import os
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, Final

# Each object's method, in the order of registration.
_methods: Final[weakref.WeakKeyDictionary[Any, Callable[[Any], object]]] = (
    weakref.WeakKeyDictionary()
)


def register(**callbacks: Callable[[], object]) -> None:
    """Call `os.register_at_fork` for a module's state, on a system that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**callbacks)


def call_in_child(method: Callable[[], object]) -> None:
    """Call a bound method in each forked child, for as long as its object lives.

    An object has one such method. Those registered first are called first.
    """
    assert isinstance(method, MethodType)
    _methods[method.__self__] = method.__func__


def _call_methods() -> None:
    for owner, function in list(_methods.items()):
        function(owner)


register(after_in_child=_call_methods)
