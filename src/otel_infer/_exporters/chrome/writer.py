"""Writes a Chrome trace as a series of files, and keeps their names, clock and tracks."""

import errno
import io
import itertools
import os
import re
import sys
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from otel_infer._exporters.chrome import CHROME_TRACE_MAX_BYTES, CHROME_TRACE_MAX_FILES, events
from otel_infer._exporters.chrome.lanes import Interval, ThreadLanes
from otel_infer._model.records import CHROME_TRACE_FORMAT
from otel_infer._util import files, forks
from otel_infer._util.errors import ConfigurationError
from otel_infer._util.interrupts import new_lock
from otel_infer._util.log import warn
from otel_infer._util.text import one_line
from otel_infer._util.threads import Thread
from otel_infer._version import __version__

_END: Final = b"\n]\n"
_HOUR_NS: Final = 3600 * 10**9
# A viewer holds microseconds in doubles, which lose nanoseconds when they grow too large.
_MAX_FILE_NS: Final = 7 * 24 * _HOUR_NS
_MAX_THREADS: Final = 4096
_FIRST_EXTRA_TID: Final = 2**30  # above the ids that operating systems give


class FileInUseError(OSError):
    """Another writer holds the file."""


def _lock_file(descriptor: int) -> None:
    """Lock an open file against other writers, or raise FileInUseError."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error means a file system without locks.
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise FileInUseError(error.errno, "another process is writing it") from None


def _is_in_use(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            _lock_file(file.fileno())
    except OSError as error:
        return isinstance(error, FileInUseError)
    return False


def _begins_with(path: Path, text: bytes) -> bool:
    """Say whether a file begins with `text`, once it is decompressed if need be."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1024)
    with suppress(zlib.error):
        head = zlib.decompressobj(wbits=31).decompress(head, len(text))
    return head.startswith(text)


class TraceFile:
    """One trace file, which is whole JSON after every write and loads even if cut off in one.

    It is a bare array, the only form that Perfetto loads unfinished. Each write ends the array, and
    the next writes over that end. Compressed, each write and the end are gzip members.
    """

    def __init__(self, path: Path, first_event: bytes) -> None:
        self.path = path
        self.size = 0  # uncompressed, which is what a viewer must hold
        self._is_compressed = path.suffix.lower() == ".gz"
        self._end = self._compress(_END)
        self._position = 0
        files.make_folder(path.parent)
        # Opened without truncating, in case it is another writer's. Unbuffered, for forks.
        # A pipe that we could read would never tell us that its reader had gone.
        self._is_regular = path.is_file() or not path.exists()
        flags = os.O_CREAT | getattr(os, "O_BINARY", 0)
        flags |= os.O_RDWR if self._is_regular else os.O_WRONLY
        mode: Final = "r+b" if self._is_regular else "wb"
        self._file = io.FileIO(os.open(path, flags, 0o666), mode)
        try:
            self._stat_at_open = path.stat()
            if self._is_regular:
                _lock_file(self._file.fileno())
                self._file.truncate(0)
            self.append(b"[" + first_event.removeprefix(b","))
        except OSError:
            self._file.close()
            raise

    def is_at_its_path(self) -> bool:
        try:
            return not self._is_regular or os.path.samestat(self._stat_at_open, self.path.stat())
        except OSError as error:
            # A server that has given up its privileges can still write what it cannot look up.
            return not isinstance(error, FileNotFoundError | NotADirectoryError)

    def is_deleted(self) -> bool:
        return not (self.is_at_its_path() or os.fstat(self._file.fileno()).st_nlink)

    def is_truncated(self) -> bool:
        """Detect a cut such as logrotate's `copytruncate`. A later write leaves zeros before it."""
        if not self._is_regular:
            return False
        self._file.seek(0)
        return self._file.read(1) == b"\0" or self._file.seek(0, os.SEEK_END) < self._position

    def append(self, events: bytes) -> None:
        """Add events. After an OSError, as from a full disk, the file is as it was before."""
        content = self._compress(events)
        if not self._is_regular:
            self._write(content)
        else:
            try:
                self._file.seek(self._position)
                self._write(content)
                self._write(self._end)
            except OSError:
                with suppress(OSError):
                    self._file.truncate(self._position)
                    if self._position:
                        self._file.seek(self._position)
                        self._write(self._end)
                raise
        self._position += len(content)
        self.size += len(events)

    def close(self) -> None:
        with self._file:
            if not self._is_regular:
                self._write(self._end)

    def abandon(self) -> None:
        """Close a forked child's copy. The parent keeps the file and its lock."""
        self._file.close()

    def _compress(self, text: bytes) -> bytes:
        return zlib.compress(text, level=1, wbits=31) if self._is_compressed else text

    def _write(self, content: bytes) -> None:
        remaining = memoryview(content)
        while remaining:
            remaining = remaining[self._file.write(remaining) :]


def _rotated_files(first_path: Path) -> list[Path]:
    """Return the numbered files that a trace of ours at `first_path` rotated into."""
    before, _, after = files.with_mark(first_path, "\0").name.partition("\0")
    numbered = re.compile(rf"{re.escape(before)}\d+{re.escape(after)}")
    with suppress(OSError):
        named = (path for path in first_path.parent.iterdir() if numbered.fullmatch(path.name))
        return [path for path in named if _begins_with(path, b'[\n{"name":"otel_infer"')]
    return []


class TraceWriter:
    """The series of files at one path, shared by all in the process from `join` to `leave`.

    Hold `lock`, and call `prepare` before each piece of work, which then goes whole into one file.
    """

    def __init__(self, path: Path) -> None:
        self.lock = new_lock()
        self.written: deque[Path] = deque()
        self._path = path
        self._max_bytes, self._max_files = CHROME_TRACE_MAX_BYTES, CHROME_TRACE_MAX_FILES
        self._needs_pid_in_name = files.is_written_by_sibling(path)
        self._first_path: Path | None = None  # of the series, once there is one
        self._number = 0
        self._pid = os.getpid()
        self._file: TraceFile | None = None
        forks.call_in_child(self._after_fork)

    @staticmethod
    def join(user: object, path: Path, max_bytes: int, max_files: int) -> "TraceWriter":
        """Return the path's writer, which now has these limits. Raises ConfigurationError."""
        writer = _writers.join(user, path, lambda: TraceWriter(path))
        try:
            with writer.lock:
                writer._max_bytes, writer._max_files = max_bytes, max_files
                writer._return_to_the_named_file()
                writer._current_file()
        except OSError as error:
            TraceWriter.leave(user)
            raise ConfigurationError(f"cannot write {path}: {one_line(error)}") from None
        return writer

    @staticmethod
    def leave(user: object) -> None:
        _writers.leave(user, TraceWriter._close)

    def _return_to_the_named_file(self) -> None:
        """Go back to the path that was asked for, if the process that held it has let it go."""
        if self._first_path in (None, self._path) or self._needs_pid_in_name:
            return
        if not any(map(_is_in_use, [self._path, *_rotated_files(self._path)])):
            self._close()
            self._first_path = None

    def _current_file(self) -> TraceFile:
        """Return the open file, or a new one if that was deleted, moved or truncated."""
        file = self._file
        if file is None:
            return self._open()
        in_place = file.is_at_its_path()
        if in_place and not file.is_truncated():
            return file
        self._file = None
        file.close()
        self.written.pop()
        self._number -= 1
        if not in_place and files.written_at(
            file.path
        ):  # What has taken its place is somebody else's.
            self._first_path = None
        reopened = self._open(replacing=False)
        message = "%s was deleted, moved or cut while it was written; the trace goes on in %s"
        warn(message, file.path, reopened.path, topic=str(self._path))
        return reopened

    def _candidate_paths(self) -> Iterator[Path]:
        if not self._needs_pid_in_name:
            yield self._path
        yield files.with_pid(self._path)
        for attempt in itertools.count(2):
            yield files.with_mark(self._path, f"pid{self._pid}-{attempt}")

    def _next_file(self, replacing: bool) -> TraceFile:
        """Open the next file of the series, or begin a series at the first path that is free."""
        header = {"format": CHROME_TRACE_FORMAT, "version": __version__}
        first_event = events.metadata("otel_infer", self._pid, 0, header)
        if (first := self._first_path) is not None:
            path = files.with_mark(first, self._number) if self._number else first
            with suppress(FileInUseError):
                return TraceFile(path, first_event)
            replacing = False
        for first in self._candidate_paths():
            # Replacing a trace includes the files that it rotated into. Its writer holds the last.
            rotated = _rotated_files(first)
            if any(map(_is_in_use, rotated)) or (
                not replacing and (rotated or files.written_at(first))
            ):
                continue
            with suppress(FileInUseError):
                file = TraceFile(first, first_event)
                break
        self._first_path, self._number = first, 0
        for path in rotated:
            with suppress(OSError):
                path.unlink()
        return file

    def _open(self, replacing: bool = True) -> TraceFile:
        self._file = self._next_file(replacing)
        self._number += 1
        self.written.append(self._file.path)
        self._base_ns: int | None = None
        self._lanes: defaultdict[Thread, ThreadLanes] = defaultdict(ThreadLanes)
        self._tids_in_use: set[int] = set()
        self._extra_tids = itertools.count(_FIRST_EXTRA_TID)
        self._pending_metadata = bytearray()
        while len(self.written) > self._max_files:
            self.written.popleft().unlink(missing_ok=True)
        return self._file

    def prepare(self, start_ns: int, end_ns: int, service: str) -> int:
        """Rotate if need be, and return the Unix time that the file's times count from."""
        file = self._current_file()
        base = self._base_ns
        if base is not None and (
            file.size >= self._max_bytes or start_ns < base or end_ns > base + _MAX_FILE_NS
        ):
            self._close()
            self._open()
        if self._base_ns is None:
            # Early, because work is written when it ends, and Perfetto drops negative times.
            self._base_ns = start_ns - start_ns % 10**9 - _HOUR_NS
            clock = {"base_time_unix_ns": str(self._base_ns)}
            self._pending_metadata += events.metadata("otel_infer_clock", self._pid, 0, clock)
            name = {"name": service}
            self._pending_metadata += events.metadata("process_name", self._pid, 0, name)
        return self._base_ns

    def track(self, thread: Thread, work: Interval, can_hold: Callable[[Interval], bool]) -> bytes:
        """Put the work on a lane, and return the end of its events, which names that lane."""
        if thread not in self._lanes and len(self._lanes) >= _MAX_THREADS:
            # A forgotten thread may come back, so from now on every lane gets a new id.
            self._lanes.clear()
        lanes = self._lanes[thread]
        if (tid := lanes.place(work, can_hold)) is None:
            tid = self._new_tid(thread)
            lanes.add(tid, work)
            name = {"name": thread.name + (f" (lane {len(lanes)})" if len(lanes) > 1 else "")}
            self._pending_metadata += events.metadata("thread_name", self._pid, tid, name)
        return b',"pid":%d,"tid":%d}' % (self._pid, tid)

    def _new_tid(self, thread: Thread) -> int:
        usable = 0 < thread.id < _FIRST_EXTRA_TID and len(self._tids_in_use) < _MAX_THREADS
        if usable and thread.id not in self._tids_in_use:
            self._tids_in_use.add(thread.id)
            return thread.id
        return next(self._extra_tids)

    def write(self, text: bytes) -> None:
        file = self._file or self._open()
        file.append(bytes(self._pending_metadata) + text)
        self._pending_metadata.clear()

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            if self._base_ns is not None and file.is_deleted():
                warn("%s was deleted while it was written", file.path, topic=str(self._path))
            file.close()

    def _after_fork(self) -> None:
        """Leave the parent's files alone. The child writes its own, from its first run on."""
        if self._file is not None:
            self._file.abandon()
        self.lock = new_lock()
        self._file, self._pid = None, os.getpid()
        self._first_path, self._needs_pid_in_name = None, True
        self.written.clear()


_writers: Final = files.SharedWriters[TraceWriter]()
