"""Gives an Interpreter our delegate as it is made. Later, that would reset its tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import ai_edge_litert

from otel_infer._adapters import c_table, native
from otel_infer._runtimes.hooks import NativeHook, run_trial
from otel_infer._util import environment
from otel_infer._util.log import warn

PATH: Final = "_otel_infer_path"  # An Interpreter forgets the file that it came from.
_DELEGATES: Final = "experimental_delegates"
_PLACE: Final = 3  # of that argument, after self, model_path and model_content
TRIAL: Final = Path(__file__).with_name("trial.py")


def _install_hook(module: Any) -> None:
    run_trial(TRIAL, ai_edge_litert, [native, module])
    if not module.connect(c_table()):
        raise RuntimeError("the hook was built for another version of otel-infer")


HOOK: Final = NativeHook(
    "LiteRT",
    "delegate that times nodes",
    ai_edge_litert.__version__,
    f"{__package__}._delegate",
    _install_hook,
)


def hooks_are_wanted() -> bool:
    """An interpreter can be made before any `Telemetry`, which is what reports a wrong value."""
    is_disabled = environment.read("OTEL_SDK_DISABLED").lower() == "true"
    hooks = environment.read("OTEL_INFER_NATIVE_HOOKS") or "true"
    return not is_disabled and hooks.lower() in ("true", "1")


def initialize(
    init: Callable[..., None],
    given: tuple[Any, ...],
    keywords: dict[str, Any],
    native_hooks: bool,
) -> None:
    """`given` begins with the interpreter."""
    try:
        setattr(given[0], PATH, given[1] if len(given) > 1 else keywords.get("model_path"))
        if (module := HOOK.status(native_hooks).module) is not None:
            kind = module.Probe
            is_positional = len(given) > _PLACE
            delegates = list((given[_PLACE] if is_positional else keywords.get(_DELEGATES)) or ())
            if not any(isinstance(one, kind) for one in delegates):
                # First, since LiteRT plans a graph's memory again for one that follows another.
                delegates.insert(0, kind())
            if is_positional:
                given = (*given[:_PLACE], delegates, *given[_PLACE + 1 :])
            else:
                keywords = {**keywords, _DELEGATES: delegates}
    except Exception:
        warn("a LiteRT interpreter could not be given the delegate", traceback=True)
    init(*given, **keywords)


def probe_of(interpreter: Any, kind: type) -> Any:
    """None if it was made without one."""
    for delegate in getattr(interpreter, "_delegates", None) or ():
        if isinstance(delegate, kind):
            probe: Any = delegate
            probe.belong_to(interpreter._interpreter)
            return probe
    return None
