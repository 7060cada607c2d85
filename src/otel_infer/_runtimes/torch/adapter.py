"""Instruments a module, by attaching a model to its interceptor and those of its submodules."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Final

import torch

from otel_infer._adapters import Host, Options
from otel_infer._adapters.interface import model_id
from otel_infer._runtimes.torch import calls, compat, slot
from otel_infer._runtimes.torch.calls import InstrumentedModel, Interceptor
from otel_infer._runtimes.torch.compat import CAN_INTERCEPT, SLOT
from otel_infer._runtimes.torch.operators.hook import HOOK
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

    `parts` are submodules that its methods also call directly, by the suffix of their runs' name.
    """
    if options.operators and options.synchronize:
        raise TypeError("synchronize cannot wait for each operator: pass it or operators, not both")
    if options.device_time and (options.operators or options.synchronize):
        raise TypeError("device_time times only runs and modules: drop operators and synchronize")
    if not _check_support():
        return
    by_default = host.operators and not options.synchronize
    operators = by_default if options.operators is None else options.operators
    hook = HOOK.status_or_warn(host.native_hooks).module if operators else None
    name = options.name or distinct_name(host, module)

    def attach(root: Any, name: str) -> InstrumentedModel:
        model = InstrumentedModel(host, name, root, options, hook)
        _attach(root, model, options.depth)
        return model

    with _lock:
        if not (options.automatic and _is_instrumented_manually(module)):
            model = attach(module, name)
            model.parts = [
                attach(part, name + suffix)
                for suffix, part in parts.items()
                if part is not module and not _is_instrumented_manually(part)
            ]


def _check_support() -> bool:
    if not CAN_INTERCEPT:
        warn("PyTorch %s calls its modules in a new way, so they are not traced", torch.__version__)
    return CAN_INTERCEPT


def _is_instrumented_manually(module: Any) -> bool:
    model = slot.interceptor_of(module).model
    return model is not None and not model.automatic


def call_as_run(module: Any, call: calls.Call, args: calls.Args, kwargs: calls.Kwargs) -> Any:
    """Make a run of a call that bypasses `Module.__call__`, such as a direct one of `forward`."""
    interceptor = slot.interceptors.get(id(module))
    if interceptor is None or interceptor.model is None or calls.is_within_a_call():
        return call(*args, **kwargs)
    return calls.call_outermost(module, interceptor.model, call, args, kwargs)


def uninstrument(module: Any) -> None:
    """Stop tracing a module. A submodule that another model holds stays a job of that one."""
    with _lock:
        interceptor = slot.interceptors.get(id(module))
        if interceptor is not None and interceptor.model is not None:
            _detach(interceptor.model)


def instrument_all(host: Host) -> Callable[[], None]:
    """Instrument each outermost module at its first inference, and return a function to undo it."""
    if not _check_support():
        return lambda: None
    # Now, since its trial takes seconds that no request should wait for.
    hook = HOOK.status_or_warn(host.native_hooks).module if host.operators else None

    def auto_instrument(module: Any) -> InstrumentedModel:
        with _lock:
            # Another thread's first call may have come just before.
            if (model := slot.interceptor_of(module).model) is None:
                name = distinct_name(host, module)
                model = InstrumentedModel(host, name, module, Options(automatic=True), hook)
                _attach(module, model, None)
            return model

    def undo() -> None:
        with _lock:
            if calls.auto_instrument is auto_instrument:
                calls.auto_instrument = None
            for interceptor in slot.interceptors.copy().values():
                model = interceptor.model
                if model is not None and model.automatic and model.host is host:
                    _detach(model)
                _update_idle(interceptor)

    with _lock:
        calls.auto_instrument = auto_instrument
        # A global hook would make `torch.compile` warn, and replacing `__call__` would change
        # how it traces.
        slot.intercept_all()
        for interceptor in slot.interceptors.copy().values():
            _update_idle(interceptor)
    return undo


def _attach(module: Any, model: InstrumentedModel, depth: int | None) -> None:
    submodules = list(_walk(module, depth))
    with _lock:
        for path, sub in submodules:
            interceptor = slot.interceptor_of(sub)
            model.add_site(interceptor, path or model.name, _type_of(sub))
            interceptor.users.add(model)
            _update_idle(interceptor)
        root = slot.interceptor_of(module)
        model.index_sites(root)
        root.bypassable = False
        previous, root.model = root.model, model
        if previous is not None:
            _detach(previous)
    for _, sub in submodules:
        if slot.is_overridden_by(sub):
            name = type(sub).__name__
            warn("calls of %s are not traced: the class defines %s", name, SLOT, topic=name)


def _detach(model: InstrumentedModel) -> None:
    for part in model.parts:
        _detach(part)
    for interceptor in model.sites:
        interceptor.users.discard(model)
        if interceptor.model is model:
            interceptor.model = None
        _update_idle(interceptor)


def _update_idle(interceptor: Interceptor) -> None:
    interceptor.idle = not interceptor.users and calls.auto_instrument is None


def _walk(root: Any, depth: int | None) -> Iterator[tuple[str, Any]]:
    """Yield each module once, with its shortest path. A mere container counts as no level."""
    seen = {id(root)}
    queue = deque([("", root, 0)])
    while queue:
        path, module, level = queue.popleft()
        if path and type(module) in (torch.nn.ModuleList, torch.nn.ModuleDict):
            level -= 1
        else:
            yield path, module
        if level == depth or isinstance(module, torch.jit.ScriptModule):
            continue
        for name, child in module.named_children():
            if id(child) not in seen:
                seen.add(id(child))
                queue.append((f"{path}.{name}" if path else name, child, level + 1))


def distinct_name(host: Host, module: Any) -> str:
    """Name a module after its class, and tell it from others by its source, layers and weights."""
    source = str(getattr(compat.instance_dict(module).get("config"), "_name_or_path", ""))
    layers = [(path, type(sub).__qualname__) for path, sub in _walk(module, None)]
    with compat.disable_torch_function():
        weights = [
            (str(weight.dtype), tuple(weight.shape))
            for weight in module.parameters()
            if not torch.nn.parameter.is_lazy(weight)
        ]
    identity = hash((_type_of(module), source, *layers, *weights))
    return host.names.distinct(identity, _type_of(module), model_id(source))


def _type_of(module: Any) -> str:
    """Return the name of a module's class, seen through `torch.compile` and TorchScript."""
    inner = dict(module._modules.items()).get("_orig_mod", module)
    scripted = isinstance(inner, torch.jit.ScriptModule)
    return (scripted and getattr(inner, "original_name", "")) or type(inner).__name__
