"""Wraps methods on their classes, and knows the objects that are traced by their identity.

Nothing is stored in an object, so a copy of one is not traced and runs its own code.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final

from otel_infer._adapters import Host
from otel_infer._util.interrupts import new_lock
from otel_infer._util.log import warn

Call = Callable[..., Any]
# From what is traced, the method, and the call's arguments, of which the object is the first.
Around = Callable[["Traced", Call, tuple[Any, ...], dict[str, Any]], Any]


@dataclass(slots=True)
class Traced:
    """It keeps no model alive."""

    host: Host
    name: str
    automatic: bool
    watch: object = None  # kept alive, so that it removes this when the object dies
    arounds: dict[tuple[type, str], Around] = field(default_factory=dict)


class Automatic:
    """In zero-code mode, `adopt` is given each object that is not yet traced, as it is used."""

    adopt: Callable[[Any, type], None] | None = None


_traced: Final[dict[int, Traced]] = {}
_wrapped: Final[weakref.WeakKeyDictionary[type, set[str]]] = weakref.WeakKeyDictionary()
_lock: Final = new_lock()


def trace(target: Any, host: Host, name: str, automatic: bool) -> Traced:
    watch = weakref.ref(target, functools.partial(_traced.pop, id(target)))
    traced = _traced[id(target)] = Traced(host, name, automatic, watch)
    return traced


def is_traced_by_hand(target: object) -> bool:
    return (traced := _traced.get(id(target))) is not None and not traced.automatic


def forget(target: object) -> None:
    _traced.pop(id(target), None)


def forget_automatic() -> None:
    for key, traced in _traced.copy().items():
        if traced.automatic:
            _traced.pop(key, None)


def owner_of(target: object, name: str) -> type | None:
    """The class whose method a call reaches first."""
    return next((kind for kind in type(target).__mro__ if name in vars(kind)), None)


def put_around(traced: Traced, owner: type | None, name: str, around: Around) -> None:
    if owner is not None:
        wrap(owner, name)
        traced.arounds[owner, name] = around


def wrap(owner: type, name: str, adopts: bool = False) -> None:
    """It lasts for good, since another library may wrap the method after us."""
    with _lock:
        method = vars(owner).get(name)
        if inspect.isfunction(method) and name not in _wrapped.setdefault(owner, set()):
            _wrapped[owner].add(name)
            setattr(owner, name, _wrapper(owner, name, method, adopts))


def _wrapper(owner: type, name: str, method: Call, adopts: bool) -> Call:
    key, torch = (owner, name), sys.modules.get("torch")
    is_compiling = bool if torch is None else torch.compiler.is_dynamo_compiling

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not args:
            return method(*args, **kwargs)
        if adopts and (adopt := Automatic.adopt) and id(args[0]) not in _traced:
            try:
                adopt(args[0], owner)
            except Exception:
                warn("a %s could not be instrumented", type(args[0]).__name__, traceback=True)
        traced = _traced.get(id(args[0]))
        if traced is None or (around := traced.arounds.get(key)) is None:
            return method(*args, **kwargs)
        return around(traced, method, args, kwargs)

    return wrapper
