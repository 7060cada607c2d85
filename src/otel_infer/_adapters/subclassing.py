"""Instruments one object by swapping its class for a subclass that has the traced methods.

Methods set on the instance would hold it in a cycle, and so keep a replaced model in memory.
"""

import copyreg
import inspect
from collections.abc import Mapping
from typing import Any, Final

from otel_infer._adapters.interface import Options
from otel_infer._util.log import warn

_ORIGINAL_CLASS: Final = "_otel_infer_original_class"
_IS_MANUAL: Final = "_otel_infer_is_manual"


def original_class(target: object) -> Any:
    """Return the class that an object had before it was instrumented, if it was."""
    return vars(type(target)).get(_ORIGINAL_CLASS, type(target))


def restore_class(target: object) -> None:
    target.__class__ = original_class(target)


def is_instrumented_manually(target: object, options: Options) -> bool:
    """Say whether zero-code mode asks for an object that the program has instrumented itself."""
    return options.automatic and vars(type(target)).get(_IS_MANUAL, False)


def traced_class(original: Any, members: Mapping[str, Any], options: Options) -> type:
    """Make a subclass to assign to an object's `__class__`. Copies and pickles are not traced."""

    def reduce_as_original(self: Any, protocol: int) -> Any:
        factory, args, *rest = original.__reduce_ex__(self, protocol)
        if args[:1] == (type(self),):
            factory, args = copyreg._reconstructor, (original, object, None)  # type: ignore[attr-defined]
        return factory, args, *rest

    namespace = {_ORIGINAL_CLASS: original, _IS_MANUAL: not options.automatic, "__slots__": ()}
    namespace |= {"__module__": original.__module__, "__reduce_ex__": reduce_as_original}
    subclass: type = type(original)(original.__name__, (original,), {**namespace, **members})
    return subclass


def traced_class_at_base(
    original: Any, base: Any, members: Mapping[str, Any], options: Options
) -> type:
    """Make a `traced_class` whose members come just before `base`, the runtime's class, in the MRO.

    So the methods of a program's subclass keep their arguments, and reach ours through `super()`.
    """
    if original is base:
        return traced_class(base, members, options)
    for cls in original.__mro__[: original.__mro__.index(base)]:
        for name in members.keys() & vars(cls).keys():
            code = getattr(inspect.unwrap(vars(cls)[name]), "__code__", None)
            if code is not None and name in code.co_names and "super" not in code.co_names:
                method = f"{cls.__name__}.{name}"
                warn("%s is not traced, unless it calls super().%s", method, name, topic=method)
    traced_base = type(base)(base.__name__, (base,), {"__slots__": (), **members})
    subclass = traced_class(original, {}, options)
    subclass.__bases__ = (original, traced_base)
    return subclass
