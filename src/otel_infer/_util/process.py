"""Tells the objects that must know of the process's forks and exit."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Final, Protocol

from otel_infer._util.interrupts import pass_on_interruption

WORKER_PREFIX: Final = "otel-infer "  # of our threads' names


class ForkAware(Protocol):
    def _after_fork(self) -> None: ...


_finalizer: tuple[int, Any] | None = None  # with the pid that it is for
_follows_multiprocessing = False
_stand_ins: dict[Callable[[], None], None] = {}
_exit_handlers: dict[Callable[[], None], None] = {}
_fork_aware: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()
_worker_greenlets: "weakref.WeakSet[Any]" = weakref.WeakSet()


def watch_forks(watcher: ForkAware) -> None:
    _fork_aware.add(watcher)


def call_first_at_exit(handler: Callable[[], None]) -> None:
    """Exit handlers run last first, so calling this again moves ours ahead of newer ones."""
    atexit.unregister(handler)
    atexit.register(handler)
    _exit_handlers[handler] = None
    _cover_multiprocessing_exit()


def cancel_at_exit(*handlers: Callable[[], None]) -> None:
    for handler in handlers:
        atexit.unregister(handler)
        _exit_handlers.pop(handler, None)
        _stand_ins.pop(handler, None)


def call_first_if_exit_is_skipped(handler: Callable[[], None]) -> None:
    """It stands in for an exit handler of somebody else's."""
    _stand_ins[handler] = None


def run_exit_handlers() -> None:
    """For a process that is about to end without running `atexit`."""
    with ExitStack() as handlers:  # As with `atexit`, one that raises does not stop the rest.
        for handler in reversed([*_stand_ins, *_exit_handlers]):
            handlers.callback(handler)


def _work_until_a_fork(work: Callable[[], None]) -> None:
    monkey = sys.modules.get("gevent.monkey")
    if monkey is None or not monkey.is_module_patched("threading"):
        work()
        return
    greenlet = sys.modules["greenlet"]
    _worker_greenlets.add(greenlet.getcurrent())
    try:
        work()
    except greenlet.GreenletExit:
        # The child's `threading` has forgotten this worker, and would raise if it ended.
        threading.Event().wait()


def start_worker(name: str, work: Callable[[], None]) -> threading.Thread | None:
    """None if the system, or an interpreter that is exiting, refuses a thread."""
    worker = threading.Thread(
        target=_work_until_a_fork, args=(work,), name=WORKER_PREFIX + name, daemon=True
    )
    try:
        worker.start()
    except RuntimeError:
        pass_on_interruption()
        return None
    return worker


def _is_multiprocessing_child() -> bool:
    module = sys.modules["multiprocessing.process"]
    importing_main = getattr(module.current_process(), "_inheriting", False)
    return importing_main or module.parent_process() is not None


def _cover_multiprocessing_exit() -> None:
    """A child of `multiprocessing` may leave by `os._exit`, running only that module's finalizers.

    It clears them as a forked child starts, and then calls this again.
    """
    global _finalizer, _follows_multiprocessing
    util = sys.modules.get("multiprocessing.util")
    # Another thread may be half way through importing it.
    if util is None or not (_exit_handlers and hasattr(util, "Finalize")):
        return
    if not _follows_multiprocessing:
        _follows_multiprocessing = True
        util.register_after_fork(_cover_multiprocessing_exit, lambda cover: cover())
    covered = _finalizer and _finalizer[0] == os.getpid() and _finalizer[1].still_active()
    if not covered and _is_multiprocessing_child():
        _finalizer = os.getpid(), util.Finalize(None, run_exit_handlers, exitpriority=0)


def _end_inherited_workers() -> None:
    """Unlike a thread, a greenlet outlives a fork, and would go on with the parent's work."""
    for worker in list(_worker_greenlets):
        worker.kill(block=False)
    _worker_greenlets.clear()


def _after_fork() -> None:
    _end_inherited_workers()
    for watcher in list(_fork_aware):
        watcher._after_fork()
    _cover_multiprocessing_exit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
