"""Intercepts calls through `_compiled_call_impl`, the slot that `Module.__call__` prefers.

Hooks would switch off fused paths, and whatever is kept in a module goes along with its copies. So
the slot becomes a property of the class. It finds a module's interceptor by identity, and binds it
to the module that is being called. Only `Module.__call__` is handed the result: any other reader
sees what PyTorch stored, and so has nothing of ours to copy.

`Module.__call__` reads the slot twice, and another thread may uninstrument in between. Were the
second answer None, the call would fail. So the property stays for good, an interceptor stays for
its module's life, and `bypassable` never turns true again.
"""

import inspect
import sys
import weakref
from functools import partial
from types import MethodType
from typing import Any, Final

import torch

from otel_infer._runtimes.torch import compat
from otel_infer._runtimes.torch.calls import Interceptor, bypass, intercept_outermost, outermost
from otel_infer._runtimes.torch.compat import MODULE_CALL, SLOT, instance_dict, is_inlining

_DEFAULT_KEY: Final = 0  # of the interceptor for modules that have none. No object has this id.

interceptors: Final[dict[int, Interceptor]] = {}  # by the id of the module


def interceptor_of(module: Any) -> Interceptor:
    """Return a module's interceptor, making it if need be. The caller holds the adapter's lock."""
    _install()
    key = id(module)
    if key not in interceptors:
        # Weak, so that dropping a model frees its weights without waiting for the collector.
        # The callback runs no Python, where a signal's exception would be lost.
        interceptors[key] = Interceptor(weakref.ref(module, partial(interceptors.pop, key)))
    return interceptors[key]


def intercept_all() -> None:
    """Add one interceptor for all the modules that have none of their own, for zero-code mode."""
    interceptors.setdefault(_DEFAULT_KEY, Interceptor(lambda: None))
    _install()


def is_overridden_by(module: Any) -> bool:
    """Say whether a module's class defines the slot itself, which hides our property."""
    return inspect.getattr_static(type(module), SLOT) is not _property


def _install() -> None:
    if vars(torch.nn.Module).get(SLOT) is not _property:
        setattr(torch.nn.Module, SLOT, _property)


# Or TorchScript would compile it, as a property of the module.
@torch.jit.unused  # type: ignore[untyped-decorator]
@compat.never_compiled
def _read(module: Any) -> Any:
    """Return what is in a module's slot: for `Module.__call__`, perhaps its bound interceptor.

    native/bypass.c answers the common cases in the same way. This is all that Dynamo sees of us.
    """
    if is_inlining():
        return None  # Within a graph, a module that was compiled by itself is inlined too.
    stored = instance_dict(module).get(SLOT)
    interceptor = interceptors.get(id(module)) or interceptors.get(_DEFAULT_KEY)
    if interceptor is None:
        return stored
    outer = outermost.get()
    if outer is not None and outer.skips_jobs and (interceptor.bypassable or outer.too_deep):
        return stored
    caller: Any = sys._getframe().f_back
    if caller is None or caller.f_code is not MODULE_CALL:
        while caller is not None and caller.f_code.co_name == "__getattribute__":
            caller = caller.f_back
        if caller is None or caller.f_code is not MODULE_CALL:
            return stored
        if caller.f_locals["self"] is not module:
            return stored  # A wrapper is being called, and has delegated the lookup.
    if interceptor.idle:
        return module._call_impl if stored is None else stored
    return MethodType(interceptor, module)


@compat.never_compiled
def _write(module: Any, value: Any) -> None:
    instance_dict(module)[SLOT] = value


@compat.never_compiled
def _delete(module: Any) -> None:
    if SLOT not in instance_dict(module):
        raise AttributeError(SLOT)
    del instance_dict(module)[SLOT]


_property = property(_read, _write, _delete)
if bypass is not None:
    _property = bypass.Slot(
        _read, _write, _delete, SLOT, interceptors, outermost, MODULE_CALL, intercept_outermost
    )
