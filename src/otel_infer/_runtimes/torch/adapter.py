"""Points the interceptors of a module and its submodules at a model, and away again."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Final

import torch

from otel_infer._adapters import Host, Options
from otel_infer._runtimes.torch import slot
from otel_infer._runtimes.torch.calls import SLOT, Automatic, Interceptor, Model, Site
from otel_infer._util.log import warn

_lock: Final = threading.RLock()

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
        interceptor = slot.interceptors.get(id(module))
        if interceptor is not None and interceptor.model is not None:
            _detach(interceptor.model)


def instrument_all(host: Host) -> Callable[[], None]:
    """Instrument each outermost module when it is first called in eval mode. Returns the undo."""

    def adopt(module: Any) -> Model:
        with _lock:
            # Another thread's first call may have come just before.
            if (model := slot.interceptor_of(module).model) is None:
                model = Model(host, _type_of(module), synchronize=False, automatic=True)
                _attach(module, model, None)
            return model

    def undo() -> None:
        with _lock:
            if Automatic.adopt is adopt:
                Automatic.adopt = None
            for interceptor in slot.interceptors.copy().values():
                model = interceptor.model
                if model is not None and model.automatic and model.host is host:
                    _detach(model)
                _settle(interceptor)

    with _lock:
        Automatic.adopt = adopt
        # A global hook would make `torch.compile` warn, and replacing `__call__` would change
        # how it traces.
        slot.intercept_strangers()
        for interceptor in slot.interceptors.copy().values():
            _settle(interceptor)
    return undo


def _attach(module: Any, model: Model, depth: int | None) -> None:
    places = [
        (each, Site(path or model.name, _type_of(each))) for path, each in _walk(module, depth)
    ]
    with _lock:
        for each, site in places:
            interceptor = slot.interceptor_of(each)
            model.sites[interceptor] = site
            interceptor.users.add(model)
            _settle(interceptor)
        root = slot.interceptor_of(module)
        root.bypassable = False
        previous, root.model = root.model, model
        if previous is not None:
            _detach(previous)
    for each, _ in places:
        if slot.is_hidden_from(each):
            kind = type(each).__name__
            warn("calls of %s are not traced: the class defines %s", kind, SLOT, topic=kind)


def _detach(model: Model) -> None:
    for interceptor in model.sites:
        interceptor.users.discard(model)
        if interceptor.model is model:
            interceptor.model = None
        _settle(interceptor)


def _settle(interceptor: Interceptor) -> None:
    interceptor.idle = not interceptor.users and Automatic.adopt is None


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
