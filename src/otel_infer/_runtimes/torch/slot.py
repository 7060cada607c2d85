"""Stands in `Module._compiled_call_impl`, which `Module.__call__` prefers when it is set.

Hooks would switch off fused paths, and whatever is kept in a module goes along with its copies. So
the slot becomes a property of the class. It finds a module's interceptor by identity, and binds it
to the module that is being called. Only `Module.__call__` is handed the result: any other reader
sees what PyTorch stored, and so has nothing of ours to copy.

`Module.__call__` reads the slot twice, and another thread may uninstrument in between. Were the
second answer None, the call would fail. So the property stays for good, an interceptor stays for
its module's life, and `bypassable` never turns true again.
"""

import importlib
import inspect
import sys
import weakref
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any, Final

import torch

from otel_infer._adapters import native
from otel_infer._runtimes.torch.calls import Interceptor, outermost, own_state
from otel_infer._runtimes.torch.compat import MODULE_CALL, SLOT, is_inlining, never_compiled

_STRANGERS: Final = 0  # No object has this id.

interceptors: Final[dict[int, Interceptor]] = {}  # by the id of the module


def interceptor_of(module: Any) -> Interceptor:
    """Made at first use. The caller holds the adapter's lock."""
    _install()
    key = id(module)
    if key not in interceptors:
        # Weak, so that dropping a model frees its weights without waiting for the collector.
        # The callback runs no Python, where a signal's exception would be lost.
        interceptors[key] = Interceptor(weakref.ref(module, partial(interceptors.pop, key)))
    return interceptors[key]


def intercept_strangers() -> None:
    """For zero-code mode: one interceptor for all the modules that have none of their own."""
    interceptors.setdefault(_STRANGERS, Interceptor(lambda: None))
    _install()


def is_hidden_from(module: Any) -> bool:
    """Whether its class defines the slot for itself."""
    return inspect.getattr_static(type(module), SLOT) is not _property


def _install() -> None:
    if vars(torch.nn.Module).get(SLOT) is not _property:
        setattr(torch.nn.Module, SLOT, _property)


# Or TorchScript would compile it, as a property of the module.
@torch.jit.unused  # type: ignore[untyped-decorator]
@never_compiled
def _read(module: Any) -> Any:
    """The specification of native/bypass.c, and all that Dynamo sees of us."""
    if is_inlining():
        return None  # Within a graph, a module that was compiled by itself is inlined too.
    stored = own_state(module).get(SLOT)
    interceptor = interceptors.get(id(module)) or interceptors.get(_STRANGERS)
    if interceptor is None:
        return stored
    outer = outermost.get()
    if outer is not None and outer.quiet and (interceptor.bypassable or outer.too_deep):
        return stored
    reader: Any = sys._getframe().f_back
    if reader is None or reader.f_code is not MODULE_CALL:
        while reader is not None and reader.f_code.co_name == "__getattribute__":
            reader = reader.f_back
        if reader is None or reader.f_code is not MODULE_CALL:
            return stored
        if reader.f_locals["self"] is not module:
            return stored  # A wrapper is being called, and has passed the question on.
    if interceptor.idle:
        return module._call_impl if stored is None else stored
    return MethodType(interceptor, module)


@never_compiled
def _write(module: Any, value: Any) -> None:
    own_state(module)[SLOT] = value


@never_compiled
def _delete(module: Any) -> None:
    if SLOT not in own_state(module):
        raise AttributeError(SLOT)
    del own_state(module)[SLOT]


def _make_property() -> property:
    if native is not None:
        with suppress(ImportError):
            in_c = importlib.import_module("otel_infer._runtimes.torch._bypass").Slot
            made: property = in_c(
                _read, _write, _delete, SLOT, interceptors, outermost, MODULE_CALL
            )
            return made
    return property(_read, _write, _delete)


_property: Final = _make_property()
