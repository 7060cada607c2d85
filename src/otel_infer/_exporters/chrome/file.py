"""One trace file, which is whole JSON after every write and loads even if cut off in one."""

import errno
import io
import os
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Final

from otel_infer._util.files import make_folder

_END: Final = b"\n]\n"


class FileInUseError(OSError):
    """Another writer holds the file."""


def _claim(descriptor: int) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error means a file system without locks.
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise FileInUseError(error.errno, "another process is writing it") from None


def is_in_use(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            _claim(file.fileno())
    except OSError as error:
        return isinstance(error, FileInUseError)
    return False


def begins_with(path: Path, text: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1024)
    with suppress(zlib.error):
        head = zlib.decompressobj(wbits=31).decompress(head, len(text))
    return head.startswith(text)


class TraceFile:
    """A bare JSON array, the only form that Perfetto loads unfinished.

    Each write ends the array, and the next writes over that end. Compressed, each write and the
    end are gzip members of their own.
    """

    def __init__(self, path: Path, first_event: bytes) -> None:
        self.path = path
        self.size = 0  # uncompressed, which is what a viewer must hold
        self._compressed = path.suffix.lower() == ".gz"
        self._end = self._pack(_END)
        self._position = 0
        make_folder(path.parent)
        # Opened without truncating, in case it is another writer's. Unbuffered, for forks.
        # A pipe that we could read would never tell us that its reader had gone.
        self._regular = path.is_file() or not path.exists()
        flags = os.O_CREAT | getattr(os, "O_BINARY", 0)
        flags |= os.O_RDWR if self._regular else os.O_WRONLY
        mode: Final = "r+b" if self._regular else "wb"
        self._file = io.FileIO(os.open(path, flags, 0o666), mode)
        try:
            self._opened = path.stat()
            if self._regular:
                _claim(self._file.fileno())
                self._file.truncate(0)
            self.append(b"[" + first_event.removeprefix(b","))
        except OSError:
            self._file.close()
            raise

    def is_at_its_path(self) -> bool:
        try:
            return not self._regular or os.path.samestat(self._opened, self.path.stat())
        except OSError as error:
            # A server that has given up its privileges can still write what it cannot look up.
            return not isinstance(error, FileNotFoundError | NotADirectoryError)

    def is_deleted(self) -> bool:
        return not (self.is_at_its_path() or os.fstat(self._file.fileno()).st_nlink)

    def is_cut(self) -> bool:
        """As by logrotate's `copytruncate`. A write after the cut leaves zeros before it."""
        if not self._regular:
            return False
        self._file.seek(0)
        return self._file.read(1) == b"\0" or self._file.seek(0, os.SEEK_END) < self._position

    def append(self, events: bytes) -> None:
        """On an OSError, such as a full disk, the file is as it was before."""
        packed = self._pack(events)
        if not self._regular:
            self._write(packed)
        else:
            try:
                self._file.seek(self._position)
                self._write(packed)
                self._write(self._end)
            except OSError:
                with suppress(OSError):
                    self._file.truncate(self._position)
                    if self._position:
                        self._file.seek(self._position)
                        self._write(self._end)
                raise
        self._position += len(packed)
        self.size += len(events)

    def close(self) -> None:
        with self._file:
            if not self._regular:
                self._write(self._end)

    def abandon(self) -> None:
        """Close a forked child's copy. The parent keeps the file and its lock."""
        self._file.close()

    def _pack(self, text: bytes) -> bytes:
        return zlib.compress(text, level=1, wbits=31) if self._compressed else text

    def _write(self, content: bytes) -> None:
        remaining = memoryview(content)
        while remaining:
            remaining = remaining[self._file.write(remaining) :]
