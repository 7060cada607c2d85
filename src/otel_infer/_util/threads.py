"""Names the calling thread."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Final, NamedTuple


class Thread(NamedTuple):
    id: int  # the operating system's, which fits the 32 bits that Perfetto allows
    name: str


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = Thread(threading.get_native_id(), threading.current_thread().name)


_local: Final = _Local()
# After a thread's first call, this executes no Python.
current_thread: Final[Callable[[], Thread]] = functools.partial(getattr, _local, "thread")

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Local.__init__(_local))
