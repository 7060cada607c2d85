"""The delegate that times nodes, and how an Interpreter is given one as it is created.

Adding a delegate later would reset the interpreter's tensors. The delegate's class is `Probe`.
"""

from pathlib import Path
from typing import Any, Final

import ai_edge_litert

from otel_infer._adapters import c_table, native
from otel_infer._runtimes.hooks import Args, Kwargs, Method, NativeHook, run_trial
from otel_infer._util import environment
from otel_infer._util.log import warn

TRIAL: Final = Path(__file__).with_name("trial.py")
PATH_ATTRIBUTE: Final = "_otel_infer_path"  # An Interpreter forgets the file that it came from.
THREADS_ATTRIBUTE: Final = "_otel_infer_threads"
_DELEGATES_KEYWORD: Final = "experimental_delegates"
_DELEGATES_POSITION: Final = 2  # after model_path and model_content


def _install(module: Any) -> None:
    run_trial(TRIAL, ai_edge_litert, [native, module])
    if not module.connect(c_table()):
        raise RuntimeError("the hook was built for another version of otel-infer")


HOOK: Final = NativeHook(
    "LiteRT",
    "delegate that times nodes",
    ai_edge_litert.__version__,
    f"{__package__}._delegate",
    _install,
)


def environment_allows_hooks() -> bool:
    """Say whether the environment allows native hooks, without checking its values.

    An interpreter can be created before any `Telemetry`, which is what reports a wrong value.
    """
    is_disabled = environment.read("OTEL_SDK_DISABLED").lower() == "true"
    hooks = environment.read("OTEL_INFER_NATIVE_HOOKS") or "true"
    return not is_disabled and hooks.lower() in ("true", "1")


def init_with_probe(
    init: Method, interpreter: Any, args: Args, kwargs: Kwargs, native_hooks: bool
) -> None:
    """Call an interpreter's bound `__init__`, with a probe among its delegates if we have one."""
    try:
        setattr(interpreter, PATH_ATTRIBUTE, args[0] if args else kwargs.get("model_path"))
        threads = [*args[_DELEGATES_POSITION + 1 :], kwargs.get("num_threads")][0]
        setattr(
            interpreter, THREADS_ATTRIBUTE, threads if type(threads) is int and threads > 0 else 1
        )
        if (module := HOOK.status(native_hooks).module) is not None:
            args, kwargs = _add_probe(module.Probe, args, kwargs)
    except Exception:
        warn("a LiteRT interpreter could not be given the delegate", traceback=True)
    init(*args, **kwargs)


def _add_probe(probe_class: type, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Return the arguments of `__init__`, with a copy of their delegates that has a probe."""
    position = _DELEGATES_POSITION
    is_positional = len(args) > position
    delegates = list((args[position] if is_positional else kwargs.get(_DELEGATES_KEYWORD)) or ())
    if not any(isinstance(delegate, probe_class) for delegate in delegates):
        # First, since LiteRT plans a graph's memory again for a delegate that follows another.
        delegates.insert(0, probe_class())
    if is_positional:
        return (*args[:position], delegates, *args[position + 1 :]), kwargs
    return args, {**kwargs, _DELEGATES_KEYWORD: delegates}


def find_probe(interpreter: Any, probe_class: Any) -> Any:
    """Return an interpreter's probe, ready to record, or None if it was created without one."""
    for delegate in getattr(interpreter, "_delegates", None) or ():
        if isinstance(delegate, probe_class):
            delegate.set_owner(interpreter._interpreter)
            return delegate
    return None
