"""A native hook rests on a private layout, so it is tried first in a process of its own."""

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

from otel_infer._adapters import native
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.text import one_line

_TRIAL_SECONDS: Final = 60
_HOST: Final = Path(__file__).with_name("trial_host.py")


def hook_module(name: str, wanted: bool) -> Any:
    """Raises RuntimeError, with the reason why it cannot be had."""
    if not wanted:
        raise RuntimeError("OTEL_INFER_NATIVE_HOOKS is false")
    if sys.platform != "linux":
        raise RuntimeError("the hook is for Linux only")
    if native is None:
        raise RuntimeError("the hook needs the C core")
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise RuntimeError(f"the hook needs a C++ compiler at installation: {error}") from None


def prove_hook(script: Path, runtime: Any, hook: Any, *arguments: str, **variables: str) -> None:
    """Raises RuntimeError, with the reason, unless the script's trial of the hook succeeds."""
    printed, stopped = try_modules(script, runtime, [native, hook], *arguments, **variables)
    if "proven hook" not in printed:
        raise RuntimeError(stopped or "checking it gave no answer")


def try_modules(
    script: Path, runtime: Any, modules: Sequence[Any], *arguments: str, **variables: str
) -> tuple[str, str]:
    """Has trial_host.py call the script's `main`, and answers as `run_trial` does."""
    files = [module.__file__ for module in modules]
    given = [str(script), runtime.__name__, runtime.__file__, files, arguments]
    return run_trial(_HOST, [list(map(str, sys.path)), *given], **variables)


def run_trial(script: Path, given: list[Any], **variables: str) -> tuple[str, str]:
    """What it printed, and why it stopped early if it did. It prints "proven hook" last."""
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.startswith("python"):
        return "", "there is no Python interpreter to check it in"
    try:
        result = subprocess.run(
            # Isolated, so that it runs no start-up hooks, ours included.
            [sys.executable, "-I", "-S", script, json.dumps(given)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_SECONDS,
            env={**os.environ, **variables},
        )
    except subprocess.TimeoutExpired as error:
        return (error.stdout or b"").decode(errors="replace"), "checking it hung a trial process"
    except OSError as error:
        pass_on_interruption()
        return "", one_line(error)
    if result.returncode < 0:
        # A crash on the way out may be the hook's doing too.
        return result.stdout.partition("proven hook")[0], "checking it crashed a trial process"
    return result.stdout, result.stderr.strip().rpartition("\n")[2]
