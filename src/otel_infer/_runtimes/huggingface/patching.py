"""Patches methods on their classes, and keeps a registry of the objects whose calls are traced.

Nothing is stored in an object, so a copy of one is not traced and runs its own code. A patch is a
plain function and not a `wrapt` proxy, since libraries keep bound methods in a model, and a model
that held a proxy could not be pickled or deep-copied.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, Final

from otel_infer._adapters import Host
from otel_infer._util.interrupts import new_lock
from otel_infer._util.log import warn

Call = Callable[..., Any]
Args = tuple[Any, ...]  # of which the object is the first
Kwargs = dict[str, Any]
Wrapper = Callable[["TracedObject", Call, Args, Kwargs], Any]

# In zero-code mode, this is given each untraced object, and the class of the method being called.
auto_instrument: Callable[[Any, type | None], None] | None = None

_registry: Final[dict[int, "TracedObject"]] = {}  # by the id of the object
_patched: Final[weakref.WeakKeyDictionary[type, set[str]]] = weakref.WeakKeyDictionary()
_entry_methods: Final[set[tuple[type, str]]] = set()  # those that call `auto_instrument`
_lock: Final = new_lock()


class TracedObject:
    """The wrappers of one object's methods. It replaces any earlier ones, and holds no model."""

    def __init__(
        self, target: Any, host: Host, name: str, automatic: bool, version: str | None = None
    ) -> None:
        self.host, self.name, self.automatic, self.version = host, name, automatic, version
        self.wrappers: dict[tuple[type, str], Wrapper] = {}
        self._class = type(target)
        self._finalizer = weakref.ref(target, functools.partial(_registry.pop, id(target)))
        _registry[id(target)] = self

    def wrap(self, method: str, wrapper: Wrapper, owner: type | None = None) -> None:
        """Wrap the method of `owner`, which is by default the first class that a call reaches."""
        owner = owner or next((cls for cls in self._class.__mro__ if method in vars(cls)), None)
        if owner is not None:
            _patch(owner, method)
            self.wrappers[owner, method] = wrapper


def find(target: object) -> TracedObject | None:
    return _registry.get(id(target))


def find_or_instrument(target: object, entry_class: type | None = None) -> TracedObject | None:
    """Return an object's wrappers. In zero-code mode, one that has none is instrumented first."""
    if (instrument := auto_instrument) and id(target) not in _registry:
        try:
            instrument(target, entry_class)
        except Exception:
            warn("a %s could not be instrumented", type(target).__name__, traceback=True)
    return find(target)


def is_traced_manually(target: object) -> bool:
    traced = _registry.get(id(target))
    return traced is not None and not traced.automatic


def unregister(target: object) -> None:
    _registry.pop(id(target), None)


def unregister_automatic() -> None:
    for key, traced in _registry.copy().items():
        if traced.automatic:
            _registry.pop(key, None)


def patch_entry_method(owner: type, name: str) -> None:
    """Have a method pass each untraced object that it is called on to `auto_instrument`."""
    _entry_methods.add((owner, name))
    _patch(owner, name)


def _patch(owner: type, name: str) -> None:
    """Patch a method once and for good, since another library may wrap it after us."""
    with _lock:
        method = vars(owner).get(name)
        if inspect.isfunction(method) and name not in _patched.setdefault(owner, set()):
            _patched[owner].add(name)
            setattr(owner, name, _make_dispatcher(owner, name, method))


def _make_dispatcher(owner: type, name: str, method: Call) -> Call:
    key, torch = (owner, name), sys.modules.get("torch")
    is_compiling = bool if torch is None else torch.compiler.is_dynamo_compiling

    @functools.wraps(method)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not args:
            return method(*args, **kwargs)
        traced = _registry.get(id(args[0]))
        if traced is None and key in _entry_methods:
            traced = find_or_instrument(args[0], owner)
        if traced is None or (wrapper := traced.wrappers.get(key)) is None:
            return method(*args, **kwargs)
        return wrapper(traced, method, args, kwargs)

    return dispatch
