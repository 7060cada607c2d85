"""What the runtimes' native hooks share: loading one, and trying it in a process of its own.

A hook relies on a runtime's private layout, so it is installed only once its trial has passed.
The packages for ONNX Runtime, OpenVINO, LiteRT, onert and llama.cpp all have these parts:

    adapter.py   the functions of an `Adapter`, the traced methods, and `HOOK` for `doctor`
    hook.py      `HOOK`, and whatever must be done for it as the runtime creates a model
    jobs.py      turns the ids that the hook records into jobs
    trial.py     checks the hook on a known model; it imports nothing of ours
    native/      the hook itself
"""

import functools
import importlib
import inspect
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, NamedTuple

import wrapt

from otel_infer._adapters import Host, Options, native
from otel_infer._util import forks
from otel_infer._util.interrupts import new_lock, reraise_signal_exception
from otel_infer._util.log import logger, warn
from otel_infer._util.text import one_line

Method = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_TRIAL_HOST: Final = Path(__file__).with_name("trial_host.py")
_TRIAL_SECONDS: Final = 60
_POLL_SECONDS: Final = 0.005


class TrialError(RuntimeError):
    """A trial gave no result.

    `kind` is "failed" if the script raised, or else "crashed", "hung" or "not run".
    """

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


class HookStatus(NamedTuple):
    """The outcome of trying and installing a hook."""

    module: Any  # The hook's native module, or None.
    problem: str = ""  # Why it is None.
    layout: Any = None  # What the trial found out about the runtime.


class NativeHook:
    """One runtime's hook, which is tried and installed at most once in a process.

    `install` is given the native module. It calls `run_trial`, puts the hook in place and returns
    the layout, or else raises RuntimeError with the reason.
    """

    def __init__(
        self,
        runtime_name: str,
        hook_name: str,
        version: str,
        module_name: str,
        install: Callable[[Any], Any],
        consequence: str = "runs have no job spans",
    ) -> None:
        self._runtime_name, self._hook_name, self.version = runtime_name, hook_name, version
        self._module_name, self._install, self._consequence = module_name, install, consequence
        self._statuses: dict[bool, HookStatus] = {}
        self._logged_problems: set[str] = set()
        self._reset_lock()
        forks.call_in_child(self._reset_lock)  # A trial that was under way is the parent's.

    def _reset_lock(self) -> None:
        self._lock = new_lock(held_while_waiting=True)

    def status(self, enabled: bool) -> HookStatus:
        """Return the outcome of the trial. Threads that ask meanwhile wait for it."""
        with self._lock:
            if enabled not in self._statuses:
                self._statuses[enabled] = self._load(enabled)
            return self._statuses[enabled]

    def status_or_warn(self, enabled: bool) -> HookStatus:
        """Return the outcome of the trial, and log a problem the first time that it is seen."""
        status = self.status(enabled)
        with self._lock:
            if status.problem and status.problem not in self._logged_problems:
                self._logged_problems.add(status.problem)
                logger.warning("%s %s", self._runtime_name, self.describe(enabled))
        return status

    def why_no_jobs(self, status: HookStatus) -> str:
        """Return the value of `infer.jobs.missing`, which is empty if the hook works."""
        return status.problem and f"{self._runtime_name} has no {self._hook_name}: {status.problem}"

    def describe(self, enabled: bool) -> str:
        """Return the runtime's version and the hook's state, as `doctor` prints them."""
        if problem := self.status(enabled).problem:
            return f"{self.version} has no {self._hook_name} ({problem}), so {self._consequence}"
        return f"{self.version}, the {self._hook_name} works"

    def _load(self, enabled: bool) -> HookStatus:
        if not enabled:
            return HookStatus(None, "OTEL_INFER_NATIVE_HOOKS is false")
        if sys.platform != "linux":
            return HookStatus(None, "the hook is for Linux only")
        if native is None:
            return HookStatus(None, "the hook needs the C core")
        try:
            module = importlib.import_module(self._module_name)
            return HookStatus(module, "", self._install(module))
        except ImportError as error:
            return HookStatus(None, f"the hook needs a C++ compiler at installation: {error}")
        except (RuntimeError, OSError, MemoryError) as error:
            reraise_signal_exception()
            return HookStatus(None, one_line(error))


def instrument_new_objects(
    host: Host,
    hook: NativeHook,
    cls: Any,
    instrument: Callable[[Host, Any, Options], None],
    description: str,
    wrap_init: Callable[[Method, Any, Args, Kwargs], None] | None = None,
) -> Callable[[], None]:
    """Instrument each object of a class as it is created. Return the function that stops this.

    `wrap_init` is a wrapper, in the sense of `wrapt`, for a hook that has a part in `__init__`.
    """
    hook.status(host.native_hooks)  # Now, or a request that loads a model would wait for the trial.

    def init_and_instrument(init: Method, target: Any, args: Args, kwargs: Kwargs) -> None:
        if wrap_init is None:
            init(*args, **kwargs)
        else:
            wrap_init(init, target, args, kwargs)
        try:
            instrument(host, target, Options(automatic=True))
        except Exception:
            warn("%s could not be instrumented", description, topic=description, traceback=True)

    original = inspect.getattr_static(cls, "__init__")
    cls.__init__ = wrapt.FunctionWrapper(original, init_and_instrument)
    return functools.partial(setattr, cls, "__init__", original)


def mapped_files() -> dict[range, str]:
    """Return the path of each file that is mapped into this process, by its addresses."""
    files = {}
    for line in Path("/proc/self/maps").read_bytes().split(b"\n"):
        if b" /" in line:
            addresses, *_, path = os.fsdecode(line).split(maxsplit=5)
            start, end = addresses.split("-")
            files[range(int(start, 16), int(end, 16))] = path
    return files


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
    command = [sys.executable, "-I", "-S", str(_TRIAL_HOST), json.dumps(request)]
    try:
        reply = json.loads(_run_and_read(command, {**os.environ, **(variables or {})}))
    except (OSError, ValueError) as error:
        reraise_signal_exception()
        cause = one_line(error) if isinstance(error, OSError) else "it gave no answer"
        raise TrialError("not run", f"a trial process could not be run: {cause}") from None
    if "result" not in reply:
        raise TrialError(reply["kind"], reply["reason"])
    return reply["result"]


def _run_and_read(command: list[str], variables: dict[str, str]) -> bytes:
    """Run the command, and return the short line that it prints.

    `subprocess` waits for the end of pipes that another thread's fork can hold open, and gevent's
    version of it, or of `os`, works only on the main thread.
    """
    import posix

    read_end, write_end = posix.pipe()
    parent, child = os.getpid(), 0
    try:
        to_null = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 2)]
        actions = [(os.POSIX_SPAWN_DUP2, write_end, 1), *to_null]
        child = posix.posix_spawn(command[0], command, variables, file_actions=actions, setpgroup=0)
        deadline = time.monotonic() + 2 * _TRIAL_SECONDS
        with suppress(ChildProcessError):  # SIGCHLD is ignored, or the program reaps all children.
            while not posix.waitpid(child, os.WNOHANG)[0]:
                if time.monotonic() > deadline:
                    raise TimeoutError("it did not end")
                time.sleep(_POLL_SECONDS)
        child = 0
        if os.getpid() != parent:  # A greenlet outlives a fork, and the output is the parent's.
            return _run_and_read(command, variables)
        os.set_blocking(read_end, False)
        with suppress(BlockingIOError):
            return posix.read(read_end, 65536)
        return b""
    finally:
        posix.close(read_end)
        posix.close(write_end)
        if child and os.getpid() == parent:
            with suppress(OSError):
                os.killpg(child, signal.SIGKILL)
                posix.waitpid(child, 0)
