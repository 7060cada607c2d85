"""Belongs in `subclassing`."""

import inspect
from collections.abc import Mapping
from typing import Any

from otel_infer._adapters import Options
from otel_infer._adapters.subclassing import traced_class
from otel_infer._util.log import warn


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
