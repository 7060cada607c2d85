"""Writes files so that no crash leaves half of one, and no two writers spoil one another's."""

import errno
import functools
import os
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Final, Generic, TypeVar

from otel_infer._util import forks
from otel_infer._util.interrupts import new_lock

# When the command that this process is part of began, in Unix nanoseconds.
_STARTED_VARIABLE: Final = "_OTEL_INFER_STARTED"
Writer = TypeVar("Writer")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is whole and on disk."""
    path = path.resolve()  # Replacing a link would leave its target stale.
    if path.is_char_device():  # such as /dev/null, which renaming would destroy
        with path.open("wb") as device:
            yield device
        return
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise OSError(errno.EINVAL, "it is not a regular file")
    temporary = path.with_name(f".{path.name[:200]}.{os.urandom(4).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, timeout: float) -> Iterator[None]:
    """Keep other processes of ours from writing `path`. Raises TimeoutError."""
    import filelock

    target = path.resolve()
    make_folder(target.parent)
    try:
        with filelock.FileLock(target.with_name(f".{target.name}.lock"), timeout=timeout):
            yield
    except filelock.Timeout:
        raise TimeoutError("another process holds it") from None


def written_at(path: Path) -> int:
    """Return when a file was written in Unix nanoseconds, or 0 if it is missing or empty."""
    try:
        status = path.stat()
    except OSError:
        return 0
    return status.st_mtime_ns if status.st_size else 0


def check_replaceable(path: Path) -> None:
    """Raise the OSError that `replacing` would, after making the folder."""
    import tempfile

    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "it is a folder")
    make_folder(path.resolve().parent)
    tempfile.TemporaryFile(dir=path.resolve().parent).close()


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(errno.ENOTDIR, f"{path} is a file, not a folder") from None


def begin_command(*, afresh: bool) -> None:
    """Mark the time, so that this process and its descendants spare one another's files."""
    if afresh or _STARTED_VARIABLE not in os.environ:
        os.environ[_STARTED_VARIABLE] = str(time.time_ns())


def is_written_by_sibling(path: Path) -> bool:
    """Say whether another process of this command had written `path` when this one first asked."""
    started = os.environ.get(_STARTED_VARIABLE, "")
    return started.isdecimal() and _was_written(path.resolve(), int(started), os.getpid())


@functools.cache
def _was_written(path: Path, since: int, asking_pid: int) -> bool:
    return written_at(path) > since


def with_pid(path: Path) -> Path:
    return with_mark(path, f"pid{os.getpid()}")


def with_mark(path: Path, mark: object) -> Path:
    """Insert a mark before the suffixes: trace.json.gz becomes trace.MARK.json.gz."""
    compressed = path.suffix if path.suffix.lower() == ".gz" else ""
    plain = Path(path.name.removesuffix(compressed))
    return path.with_name(f"{plain.stem}.{mark}{plain.suffix}{compressed}")


class SharedWriters(Generic[Writer]):
    """Keeps one writer for each file, for as long as that has a user."""

    def __init__(self) -> None:
        self._by_user: weakref.WeakKeyDictionary[object, tuple[Path, Writer]]
        self._by_user = weakref.WeakKeyDictionary()
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = new_lock()

    def join(self, user: object, path: Path, make: Callable[[], Writer]) -> Writer:
        target = path.resolve()
        with self._lock:
            self._by_user[user] = target, dict(self._by_user.values()).get(target) or make()
            return self._by_user[user][1]

    def leave(self, user: object, close: Callable[[Writer], None] | None = None) -> None:
        """Remove a user. The last one closes the writer, before anyone can make its successor."""
        with self._lock:
            left = self._by_user.pop(user, None)
            if close and left and left not in self._by_user.values():
                close(left[1])
