"""Names the calling thread."""

import os
import threading
from typing import NamedTuple


class Thread(NamedTuple):
    id: int  # the operating system's, which fits the 32 bits that Perfetto allows
    name: str


_local = threading.local()


def current_thread() -> Thread:
    try:
        thread: Thread = _local.thread
    except AttributeError:
        thread = _local.thread = Thread(threading.get_native_id(), threading.current_thread().name)
    return thread


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: vars(_local).clear())
