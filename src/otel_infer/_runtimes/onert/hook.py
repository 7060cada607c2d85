"""The observer hook, and how to learn which file a session was loaded from."""

import importlib.metadata
import os
import weakref
from pathlib import Path
from typing import Any, Final

import onert
from onert.native.libnnfw_api_pybind import nnfw_session

from otel_infer._adapters import c_table, native
from otel_infer._runtimes.hooks import Args, HookStatus, Kwargs, Method, NativeHook, run_trial

TRIAL: Final = Path(__file__).with_name("trial.py")

# What native sessions were loaded from, so that zero-code mode can name them without the hook.
_paths: Final = weakref.WeakKeyDictionary[Any, str]()


def _install(module: Any) -> None:
    run_trial(TRIAL, onert, [native, module])
    module.install(c_table())


def _version() -> str:
    try:
        return importlib.metadata.version("onert")
    except importlib.metadata.PackageNotFoundError:
        return "(of an unknown version)"


HOOK: Final = NativeHook(
    "onert", "observer hook", _version(), f"{__package__}._observer_hook", _install
)


def init_and_record_path(init: Method, session: Any, args: Args, kwargs: Kwargs) -> None:
    """Call a session's `__init__`, and remember the path that it was given."""
    init(*args, **kwargs)
    _paths[session.session] = os.fsdecode(args[0] if args else kwargs["path"])


def model_path(session: Any, status: HookStatus) -> Path | None:
    """Return a session's file, or its package's folder. Only the native session knows that."""
    if type(binding := vars(session).get("session")) is not nnfw_session:
        return None
    text = _paths.get(binding) if status.module is None else status.module.model_path(binding)
    if not text:
        return None
    path = Path(text).absolute()
    return path.parent if (path.parent / "metadata" / "MANIFEST").is_file() else path
