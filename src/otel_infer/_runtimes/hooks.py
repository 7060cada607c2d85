"""A native hook rests on a private layout, so it is tried first in a process of its own."""

import importlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, NamedTuple

from otel_infer._adapters import native
from otel_infer._util import forks
from otel_infer._util.interrupts import new_lock, pass_on_interruption
from otel_infer._util.log import logger
from otel_infer._util.text import one_line

_HOST: Final = Path(__file__).with_name("trial_host.py")
_TRIAL_SECONDS: Final = 60
_POLL_SECONDS: Final = 0.005


class TrialError(RuntimeError):
    """`kind` is "failed" if the script raised, or else "crashed", "hung" or "not run"."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


class HookStatus(NamedTuple):
    module: Any  # The hook's native module, or None.
    problem: str = ""  # Why it is None.
    layout: Any = None  # What the trial found out about the runtime.


class NativeHook:
    """One runtime's hook. It is tried and installed at most once in a process.

    `install` is given the native module. It calls `run_trial`, puts the hook in place and returns
    the layout, or else raises RuntimeError with the reason.
    """

    def __init__(
        self,
        title: str,
        noun: str,
        version: str,
        module: str,
        install: Callable[[Any], Any],
        without_it: str = "runs have no job spans",
    ) -> None:
        self._title, self._noun, self._version = title, noun, version
        self._module, self._install, self._without_it = module, install, without_it
        self._statuses: dict[bool, HookStatus] = {}
        self._warnings: set[str] = set()
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = new_lock(
            held_while_waiting=True
        )  # A trial that was under way is the parent's.

    def status(self, enabled: bool) -> HookStatus:
        """Return the outcome of the trial. Threads that ask meanwhile wait for it."""
        with self._lock:
            if enabled not in self._statuses:
                self._statuses[enabled] = self._load(enabled)
            return self._statuses[enabled]

    def status_or_warn(self, enabled: bool) -> HookStatus:
        status = self.status(enabled)
        with self._lock:
            if status.problem and status.problem not in self._warnings:
                self._warnings.add(status.problem)
                logger.warning("%s %s", self._title, self.describe(enabled))
        return status

    def why_no_jobs(self, status: HookStatus) -> str:
        """Return the value of `infer.jobs.missing`, which is empty if the hook works."""
        return status.problem and f"{self._title} has no {self._noun}: {status.problem}"

    def describe(self, enabled: bool) -> str:
        """Return the runtime's version and the hook's state, as `doctor` prints them."""
        if problem := self.status(enabled).problem:
            return f"{self._version} has no {self._noun} ({problem}), so {self._without_it}"
        return f"{self._version}, the {self._noun} works"

    def _load(self, enabled: bool) -> HookStatus:
        if not enabled:
            return HookStatus(None, "OTEL_INFER_NATIVE_HOOKS is false")
        if sys.platform != "linux":
            return HookStatus(None, "the hook is for Linux only")
        if native is None:
            return HookStatus(None, "the hook needs the C core")
        try:
            module = importlib.import_module(self._module)
            return HookStatus(module, "", self._install(module))
        except ImportError as error:
            return HookStatus(None, f"the hook needs a C++ compiler at installation: {error}")
        except (RuntimeError, OSError, MemoryError) as error:
            pass_on_interruption()
            return HookStatus(None, one_line(error))


def run_trial(
    script: Path,
    runtime: Any,
    modules: Sequence[Any] = (),
    arguments: Sequence[Any] = (),
    variables: Mapping[str, str] | None = None,
    function: str = "main",
) -> Any:
    """Call `function(runtime, *modules, *arguments)` of the script in a new process.

    Return what it returns, which must be JSON, or raise TrialError.
    """
    is_python = Path(sys.executable or "").name.startswith("python")
    if getattr(sys, "frozen", False) or not is_python or not hasattr(os, "posix_spawn"):
        raise TrialError("not run", "there is no Python interpreter to check it in")
    request = {
        "search_path": list(map(str, sys.path)),
        "script": str(script),
        "function": function,
        "runtime": [runtime.__name__, runtime.__file__],
        "files": [module.__file__ for module in modules],
        "arguments": arguments,
        "seconds": _TRIAL_SECONDS,
    }
    # Isolated, so that it runs no start-up hooks, ours included.
    command = [sys.executable, "-I", "-S", str(_HOST), json.dumps(request)]
    try:
        answer = json.loads(_output_of(command, {**os.environ, **(variables or {})}))
    except (OSError, ValueError) as error:
        pass_on_interruption()
        cause = one_line(error) if isinstance(error, OSError) else "it gave no answer"
        raise TrialError("not run", f"a trial process could not be run: {cause}") from None
    if "result" not in answer:
        raise TrialError(answer["kind"], answer["reason"])
    return answer["result"]


def _output_of(command: list[str], variables: dict[str, str]) -> bytes:
    """Run the command, and return the short line that it prints.

    `subprocess` waits for the end of pipes that another thread's fork can hold open, and gevent's
    version of it, or of `os`, works only on the main thread.
    """
    import posix

    reading, writing = posix.pipe()
    parent, child = os.getpid(), 0
    try:
        quiet = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in (0, 2)]
        actions = [(os.POSIX_SPAWN_DUP2, writing, 1), *quiet]
        child = posix.posix_spawn(command[0], command, variables, file_actions=actions, setpgroup=0)
        deadline = time.monotonic() + 2 * _TRIAL_SECONDS
        with suppress(ChildProcessError):  # SIGCHLD is ignored, or the program reaps all children.
            while not posix.waitpid(child, os.WNOHANG)[0]:
                if time.monotonic() > deadline:
                    raise TimeoutError("it did not end")
                time.sleep(_POLL_SECONDS)
        child = 0
        if os.getpid() != parent:  # A greenlet outlives a fork, and the answer is the parent's.
            return _output_of(command, variables)
        os.set_blocking(reading, False)
        with suppress(BlockingIOError):
            return posix.read(reading, 65536)
        return b""
    finally:
        posix.close(reading)
        posix.close(writing)
        if child and os.getpid() == parent:
            with suppress(OSError):
                os.killpg(child, signal.SIGKILL)
                posix.waitpid(child, 0)
