"""Puts interceptors into a module and its submodules, and takes them out again."""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Final

import torch

from otel_infer._adapters import Host, Options
from otel_infer._runtimes.torch.calls import Automatic, Interceptor, Model, Site, call_unknown

_SLOT: Final = "_compiled_call_impl"

_lock: Final = threading.RLock()
_models: Final[weakref.WeakSet[Model]] = weakref.WeakSet()
_replaced_methods: Final[dict[str, tuple[Any, Any]]] = {}  # by name: PyTorch's, and ours

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire,
        after_in_parent=_lock.release,
        after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


def accepts(target: object) -> bool:
    return isinstance(target, torch.nn.Module)


def instrument(host: Host, module: Any, options: Options) -> None:
    """Make each call of a module a run, and each call of a submodule within it a job."""
    model = Model(host, options.name or _type_of(module), options.synchronize, automatic=False)
    _attach(module, model, options.depth)


def uninstrument(module: Any) -> None:
    """A submodule that another instrumented module holds stays a job of that one."""
    with _lock:
        interceptor = vars(module).get(_SLOT)
        if isinstance(interceptor, Interceptor) and interceptor.model is not None:
            _detach(interceptor.model)
        _restore_methods_if_unused()


def instrument_all(host: Host) -> Callable[[], None]:
    """Instrument each outermost module when it is first called in eval mode. Returns the undo."""

    def adopt(module: Any) -> Model:
        with _lock:
            # Another thread's first call may have come just before.
            if (model := _interceptor_of(module).model) is None:
                model = Model(host, _type_of(module), synchronize=False, automatic=True)
                _attach(module, model, None)
            return model

    def undo() -> None:
        with _lock:
            if Automatic.adopt is adopt:
                Automatic.adopt = None
                setattr(torch.nn.Module, _SLOT, None)
            for model in list(_models):
                if model.automatic and model.host is host:
                    _detach(model)
            _restore_methods_if_unused()

    with _lock:
        Automatic.adopt = adopt
        # A global hook would make `torch.compile` warn, and replacing `__call__` would change
        # how it traces. An interceptor, being in the instance, hides this default.
        setattr(torch.nn.Module, _SLOT, call_unknown)
        _replace_methods()
    return undo


def _attach(module: Any, model: Model, depth: int | None) -> None:
    places = [
        (each, Site(path or model.name, _type_of(each))) for path, each in _walk(module, depth)
    ]
    with _lock:
        _replace_methods()
        for each, site in places:
            interceptor = _interceptor_of(each)
            interceptor.users.add(model)
            model.sites[interceptor] = site
        root = _interceptor_of(module)
        previous = root.model
        root.direct(root.compiled, model)
        _models.add(model)
        if previous is not None:
            _detach(previous)


def _detach(model: Model) -> None:
    _models.discard(model)
    for interceptor in model.sites:
        interceptor.users.discard(model)
        if interceptor.model is model:
            interceptor.direct(interceptor.compiled, None)
        module = interceptor.target()
        if module is None or interceptor.users or vars(module).get(_SLOT) is not interceptor:
            continue
        if interceptor.compiled is None:
            del vars(module)[_SLOT]
        else:
            vars(module)[_SLOT] = interceptor.compiled


def _interceptor_of(module: Any) -> Interceptor:
    # Through `vars`, since compiled and scripted modules pass attributes on to what they wrap.
    found = vars(module).get(_SLOT)
    if isinstance(found, Interceptor):
        if found.target() is module:
            return found
        found = None  # It came with a copy of another module's `__dict__`.
    interceptor = vars(module)[_SLOT] = Interceptor(module, found)
    return interceptor


def _walk(root: Any, depth: int | None) -> Iterator[tuple[str, Any]]:
    """Each module once, by its shortest path. A container that is never called is no level."""
    seen = {id(root)}
    waiting = deque([("", root, 0)])
    while waiting:
        path, module, level = waiting.popleft()
        if path and _is_container(module):
            level -= 1
        else:
            yield path, module
        if level == depth or isinstance(module, torch.jit.ScriptModule):
            continue
        for name, child in module.named_children():
            if id(child) not in seen:
                seen.add(id(child))
                waiting.append((f"{path}.{name}" if path else name, child, level + 1))


def _is_container(module: Any) -> bool:
    return type(module) in (torch.nn.ModuleList, torch.nn.ModuleDict)


def _type_of(module: Any) -> str:
    """The class's name, seen through `torch.compile` and TorchScript."""
    inner = dict(module._modules.items()).get("_orig_mod", module)
    scripted = isinstance(inner, torch.jit.ScriptModule)
    return (scripted and getattr(inner, "original_name", "")) or type(inner).__name__


def _replace_methods() -> None:
    """Some methods of `Module` assume that the slot is theirs alone."""
    for name, wrap in (
        ("compile", _keeping_ours),
        ("_replicate_for_data_parallel", _without_ours),
        ("__setstate__", _restoring_bare),
    ):
        if name not in _replaced_methods:
            original = getattr(torch.nn.Module, name)
            ours = functools.wraps(original)(wrap(original))
            _replaced_methods[name] = original, ours
            setattr(torch.nn.Module, name, ours)


def _restore_methods_if_unused() -> None:
    if _models or Automatic.adopt is not None:
        return
    for name, (original, ours) in list(_replaced_methods.items()):
        if getattr(torch.nn.Module, name) is ours:
            setattr(torch.nn.Module, name, original)
            del _replaced_methods[name]


def _keeping_ours(compile_in_place: Callable[..., None]) -> Callable[..., Any]:
    def compile(module: Any, /, *args: Any, **kwargs: Any) -> None:
        before = vars(module).get(_SLOT)
        compile_in_place(module, *args, **kwargs)
        with _lock:
            if isinstance(before, Interceptor):
                before.direct(vars(module)[_SLOT], before.model)
                vars(module)[_SLOT] = before
            elif Automatic.adopt is not None:
                _interceptor_of(module)

    return compile


def _without_ours(replicate: Callable[[Any], Any]) -> Callable[..., Any]:
    def replicate_bare(module: Any) -> Any:
        # With the original's interceptor, a replica would run the original, on the wrong GPU.
        replica = replicate(module)
        if isinstance(found := vars(replica).get(_SLOT), Interceptor):
            vars(replica)[_SLOT] = found.compiled
        elif found is None and Automatic.adopt is not None:
            vars(replica)[_SLOT] = None  # Or each new replica would be adopted.
        return replica

    return replicate_bare


def _restoring_bare(restore: Callable[[Any, Any], None]) -> Callable[..., Any]:
    def restore_bare(module: Any, state: Any) -> None:
        # A shallow copy of an LSTM would share the interceptor, and so run the original.
        restore(module, state)
        if isinstance(vars(module).get(_SLOT), Interceptor):
            del vars(module)[_SLOT]

    return restore_bare
