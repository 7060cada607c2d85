"""Instruments one object by giving it a subclass of its own class.

Methods set on the instance would hold it in a cycle, and so keep a replaced model in memory.
"""

import copyreg
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Final

from otel_infer._adapters.interface import Options
from otel_infer._util.log import warn

_ORIGINAL_CLASS: Final = "_otel_infer_original_class"
_BY_HAND: Final = "_otel_infer_by_hand"


def original_class(target: object) -> Any:
    return vars(type(target)).get(_ORIGINAL_CLASS, type(target))


def is_instrumented_manually(target: object, options: Options) -> bool:
    """Whether zero-code mode asks for an object that the program has instrumented itself."""
    return options.automatic and vars(type(target)).get(_BY_HAND, False)


def traced_class(original: Any, members: Mapping[str, Any], options: Options) -> type:
    """Assign it to an object's `__class__`. Copies and pickles of the object are not traced."""

    def reduce_as_original(self: Any, protocol: int) -> Any:
        make, arguments, *rest = original.__reduce_ex__(self, protocol)
        if arguments[:1] == (type(self),):
            make, arguments = copyreg._reconstructor, (original, object, None)  # type: ignore[attr-defined]
        return make, arguments, *rest

    common = {_ORIGINAL_CLASS: original, _BY_HAND: not options.automatic, "__slots__": ()}
    common |= {"__module__": original.__module__, "__reduce_ex__": reduce_as_original}
    made: type = type(original)(original.__name__, (original,), {**common, **members})
    return made


def traced_beneath(original: Any, base: Any, members: Mapping[str, Any], options: Options) -> type:
    """As `traced_class`, but the members lie just above the runtime's own class, `base`.

    So a subclass's methods keep their own arguments, and reach ours through `super()`.
    """
    if original is base:
        return traced_class(base, members, options)
    for kind in original.__mro__[: original.__mro__.index(base)]:
        for name in members.keys() & vars(kind).keys():
            code = getattr(inspect.unwrap(vars(kind)[name]), "__code__", None)
            if code is not None and name in code.co_names and "super" not in code.co_names:
                method = f"{kind.__name__}.{name}"
                warn("%s is not traced, unless it calls super().%s", method, name, topic=method)
    made = traced_class(original, {}, options)
    made.__bases__ = (original, type(base)(base.__name__, (base,), {"__slots__": (), **members}))
    return made


def restore_class(target: object) -> None:
    target.__class__ = original_class(target)


def after_each_init(kind: Any, instrument: Callable[[Any], None], what: str) -> Callable[[], None]:
    """Instrument each object of a class as it is made. Returns the function that stops this."""
    make = kind.__init__

    @functools.wraps(make)
    def make_and_instrument(target: Any, *arguments: Any, **keywords: Any) -> None:
        make(target, *arguments, **keywords)
        try:
            instrument(target)
        except Exception:
            warn("%s could not be instrumented", what, topic=what, traceback=True)

    kind.__init__ = make_and_instrument
    return lambda: setattr(kind, "__init__", make)
