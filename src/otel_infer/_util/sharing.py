"""Lets all in one process that name the same file write it together."""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from otel_infer._util import process
from otel_infer._util.locks import new_lock

Writer = TypeVar("Writer")


class SharedWriters(Generic[Writer]):
    """One writer for each file, for as long as it has a user."""

    def __init__(self) -> None:
        self._of_user: weakref.WeakKeyDictionary[object, tuple[Path, Writer]]
        self._of_user = weakref.WeakKeyDictionary()
        self._after_fork()
        process.watch_forks(self)

    def _after_fork(self) -> None:
        self._lock = new_lock()

    def join(self, user: object, path: Path, make: Callable[[], Writer]) -> Writer:
        target = path.resolve()
        with self._lock:
            self._of_user[user] = target, dict(self._of_user.values()).get(target) or make()
            return self._of_user[user][1]

    def leave(self, user: object, close: Callable[[Writer], None] | None = None) -> None:
        """The last to leave closes the writer, before anyone can make its successor."""
        with self._lock:
            left = self._of_user.pop(user, None)
            if close and left and left not in self._of_user.values():
                close(left[1])
