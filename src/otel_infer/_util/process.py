"""Starts worker threads, also under gevent, and runs exit handlers, also in `multiprocessing`."""

import atexit
import errno
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Final

from otel_infer._util import forks
from otel_infer._util.interrupts import reraise_signal_exception

WORKER_PREFIX: Final = "otel-infer "  # of our threads' names
# Python and the dynamic loader have only words for these. The last is its compiler's.
_EXHAUSTION_MESSAGES: Final = (
    "can't start new thread",
    "can't allocate",
    "cannot allocate",
    "failed to map segment",
    "returned null without setting an exception",
)


_finalizer: tuple[int, Any] | None = None  # with the pid that it is for
_follows_multiprocessing = False
_main_hub: Any = None
_fallback_handlers: dict[Callable[[], None], None] = {}
_exit_handlers: dict[Callable[[], None], None] = {}
_worker_greenlets: "weakref.WeakSet[Any]" = weakref.WeakSet()


def call_first_at_exit(handler: Callable[[], None]) -> None:
    """Register an exit handler. They run last first, so doing it again moves it ahead again."""
    atexit.unregister(handler)
    atexit.register(handler)
    _exit_handlers[handler] = None
    _cover_multiprocessing_exit()


def cancel_at_exit(*handlers: Callable[[], None]) -> None:
    for handler in handlers:
        atexit.unregister(handler)
        _exit_handlers.pop(handler, None)
        _fallback_handlers.pop(handler, None)


def add_fallback_exit_handler(handler: Callable[[], None]) -> None:
    """Register a stand-in for somebody else's exit handler, for `run_exit_handlers` alone."""
    _fallback_handlers[handler] = None


def run_exit_handlers() -> None:
    """Run our exit handlers, in a process that is about to end without running `atexit`."""
    with ExitStack() as handlers:  # As with `atexit`, one that raises does not stop the rest.
        for handler in reversed([*_fallback_handlers, *_exit_handlers]):
            handlers.callback(handler)


def patched_gevent() -> Any:
    """Return the `gevent` module if it has made threads greenlets, or else None."""
    monkey = sys.modules.get("gevent.monkey")
    return sys.modules["gevent"] if monkey and monkey.is_module_patched("threading") else None


def note_event_loop() -> None:
    """Under gevent, have workers live on the main thread's hub, if this is that thread.

    A thread of the hub's pool runs its greenlets only while it has a task.
    """
    global _main_hub
    if (gevent := patched_gevent()) and gevent.get_hub().main_hub:
        _main_hub = gevent.get_hub()


def is_on_foreign_hub() -> bool:
    """Say whether the workers are greenlets of another thread than the caller's."""
    return _main_hub is not None and patched_gevent().get_hub() is not _main_hub


def _work_until_a_fork(work: Callable[[], None]) -> None:
    if patched_gevent() is None:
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
    """Start a daemon thread. Return None if the system or an exiting interpreter refuses one."""
    worker = threading.Thread(
        target=_work_until_a_fork, args=(work,), name=WORKER_PREFIX + name, daemon=True
    )
    try:
        if is_on_foreign_hub():
            _main_hub.loop.run_callback_threadsafe(patched_gevent().spawn, worker.start)
        else:
            worker.start()
    except RuntimeError:
        reraise_signal_exception()
        return None
    return worker


def is_exhaustion(error: BaseException | None) -> bool:
    """Say whether an error, or its cause, means that the process is out of threads or memory."""
    if error is None:
        return False
    if isinstance(error, OSError) and error.errno in (errno.ENOMEM, errno.EAGAIN):
        return True
    has_message = isinstance(error, RuntimeError | ImportError | SystemError) and any(
        words in str(error).lower() for words in _EXHAUSTION_MESSAGES
    )
    return has_message or isinstance(error, MemoryError) or is_exhaustion(error.__cause__)


def _is_multiprocessing_child() -> bool:
    module = sys.modules["multiprocessing.process"]
    importing_main = getattr(module.current_process(), "_inheriting", False)
    return importing_main or module.parent_process() is not None


def _cover_multiprocessing_exit() -> None:
    """Have our exit handlers run in a child of `multiprocessing`, which may leave by `os._exit`.

    Such a child runs only that module's finalizers. The module clears them as a forked child
    starts, and then calls this again.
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
    """Kill the parent's greenlets, which unlike threads would go on working after a fork."""
    for worker in list(_worker_greenlets):
        worker.kill(block=False)
    _worker_greenlets.clear()


def _after_fork() -> None:
    global _main_hub
    _main_hub = None
    note_event_loop()
    _end_inherited_workers()
    _cover_multiprocessing_exit()


forks.register(after_in_child=_after_fork)


def resident_bytes() -> int:
    """Return the process's resident memory, or 0 where the system will not tell."""
    import psutil

    try:
        return psutil.Process().memory_info().rss
    except (psutil.Error, OSError):
        reraise_signal_exception()
        return 0
