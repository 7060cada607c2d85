"""Points the interceptors of a module and its submodules at a model, and away again."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Final

import torch

from otel_infer._adapters import Host, Options
from otel_infer._adapters.interface import model_id
from otel_infer._runtimes.torch import calls, slot
from otel_infer._runtimes.torch.calls import Automatic, Interceptor, Model
from otel_infer._runtimes.torch.compat import CAN_INTERCEPT, SLOT, plain_tensors
from otel_infer._runtimes.torch.operators.tap import HOOK
from otel_infer._util import forks
from otel_infer._util.interrupts import new_lock
from otel_infer._util.log import warn

_lock: Final = new_lock()

forks.register(
    before=_lock.acquire,
    after_in_parent=_lock.release,
    after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
)


def accepts(target: object) -> bool:
    return isinstance(target, torch.nn.Module)


def instrument(
    host: Host, module: Any, options: Options, parts: Mapping[str, Any] = MappingProxyType({})
) -> None:
    """Make each call of a module a run, and each call of a submodule within it a job.

    `parts` are submodules that its methods also call by themselves, by the ends of their names.
    """
    if options.operators and options.synchronize:
        raise TypeError("synchronize cannot wait for each operator: pass it or operators, not both")
    if not _is_supported():
        return
    by_default = host.operators and not options.synchronize
    wanted = by_default if options.operators is None else options.operators
    hook = HOOK.status_or_warn(host.native_hooks).module if wanted else None
    name = options.name or _distinct_name(host, module)

    def attach(each: Any, ending: str) -> Model:
        model = Model(host, name + ending, each, options.synchronize, options.automatic, hook)
        _attach(each, model, options.depth)
        return model

    with _lock:
        if not (options.automatic and _is_instrumented_by_hand(module)):
            whole = attach(module, "")
            whole.parts = [
                attach(part, ending)
                for ending, part in parts.items()
                if part is not module and not _is_instrumented_by_hand(part)
            ]


def _is_supported() -> bool:
    if not CAN_INTERCEPT:
        warn("PyTorch %s calls its modules in a new way, so they are not traced", torch.__version__)
    return CAN_INTERCEPT


def _is_instrumented_by_hand(module: Any) -> bool:
    model = slot.interceptor_of(module).model
    return model is not None and not model.automatic


def call_as_run(
    module: Any, call: calls.Call, args: calls.Arguments, kwargs: calls.Keywords
) -> Any:
    """For a call that goes round `Module.__call__`."""
    interceptor = slot.interceptors.get(id(module))
    if interceptor is None or interceptor.model is None or calls.is_within_a_call():
        return call(*args, **kwargs)
    return calls.call_outermost(module, interceptor.model, call, args, kwargs)


def uninstrument(module: Any) -> None:
    """A submodule that another instrumented module holds stays a job of that one."""
    with _lock:
        interceptor = slot.interceptors.get(id(module))
        if interceptor is not None and interceptor.model is not None:
            _detach(interceptor.model)


def instrument_all(host: Host) -> Callable[[], None]:
    """Instrument each outermost module when it is first called for inference. Returns the undo."""
    if not _is_supported():
        return lambda: None
    # Now, since its trial takes seconds that no request should wait for.
    hook = HOOK.status_or_warn(host.native_hooks).module if host.operators else None

    def adopt(module: Any) -> Model:
        with _lock:
            # Another thread's first call may have come just before.
            if (model := slot.interceptor_of(module).model) is None:
                name = _distinct_name(host, module)
                model = Model(host, name, module, False, True, hook)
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
                _update_idle(interceptor)

    with _lock:
        Automatic.adopt = adopt
        # A global hook would make `torch.compile` warn, and replacing `__call__` would change
        # how it traces.
        slot.intercept_strangers()
        for interceptor in slot.interceptors.copy().values():
            _update_idle(interceptor)
    return undo


def _attach(module: Any, model: Model, depth: int | None) -> None:
    places = list(_walk(module, depth))
    with _lock:
        for path, each in places:
            interceptor = slot.interceptor_of(each)
            model.add_site(interceptor, path or model.name, _type_of(each))
            interceptor.users.add(model)
            _update_idle(interceptor)
        root = slot.interceptor_of(module)
        root.bypassable = False
        previous, root.model = root.model, model
        if previous is not None:
            _detach(previous)
    for _, each in places:
        if slot.is_hidden_from(each):
            kind = type(each).__name__
            warn("calls of %s are not traced: the class defines %s", kind, SLOT, topic=kind)


def _detach(model: Model) -> None:
    for part in model.parts:
        _detach(part)
    for interceptor in model.sites:
        interceptor.users.discard(model)
        if interceptor.model is model:
            interceptor.model = None
        _update_idle(interceptor)


def _update_idle(interceptor: Interceptor) -> None:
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


def _distinct_name(host: Host, module: Any) -> str:
    """Models are told apart by what they were loaded from, and by their layers."""
    source = str(getattr(calls.own_state(module).get("config"), "_name_or_path", ""))
    layers = [(path, type(each).__qualname__) for path, each in _walk(module, None)]
    with plain_tensors():
        weights = [
            (str(weight.dtype), tuple(weight.shape))
            for weight in module.parameters()
            if not torch.nn.parameter.is_lazy(weight)
        ]
    identity = hash((_type_of(module), source, *layers, *weights))
    return host.names.distinct(identity, _type_of(module), model_id(source))


def _type_of(module: Any) -> str:
    """The class's name, seen through `torch.compile` and TorchScript."""
    inner = dict(module._modules.items()).get("_orig_mod", module)
    scripted = isinstance(inner, torch.jit.ScriptModule)
    return (scripted and getattr(inner, "original_name", "")) or type(inner).__name__
