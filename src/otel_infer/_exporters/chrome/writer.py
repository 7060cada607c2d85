"""A trace as a series of files: their names, their clock and their tracks."""

import itertools
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from otel_infer._exporters.chrome import CHROME_TRACE_MAX_BYTES, CHROME_TRACE_MAX_FILES, events
from otel_infer._exporters.chrome.file import FileInUseError, TraceFile, begins_with, is_in_use
from otel_infer._exporters.chrome.lanes import Interval, ThreadLanes
from otel_infer._model.records import CHROME_TRACE_FORMAT
from otel_infer._util import forks
from otel_infer._util.errors import ConfigurationError
from otel_infer._util.files import (
    SharedWriters,
    is_a_siblings,
    of_this_process,
    with_mark,
    written_at,
)
from otel_infer._util.interrupts import new_lock
from otel_infer._util.log import warn
from otel_infer._util.text import one_line
from otel_infer._util.threads import Thread
from otel_infer._version import __version__

_HOUR_NS: Final = 3600 * 10**9
# A viewer holds microseconds in doubles, which lose nanoseconds when they grow too large.
_LONGEST_FILE_NS: Final = 7 * 24 * _HOUR_NS
_THREADS_REMEMBERED: Final = 4096
_FIRST_EXTRA_TID: Final = 2**30  # above the ids that operating systems give


def _rotated_from(first_path: Path) -> list[Path]:
    """The files that a trace of ours rotated into."""
    before, _, after = with_mark(first_path, "\0").name.partition("\0")
    numbered = re.compile(rf"{re.escape(before)}\d+{re.escape(after)}")
    with suppress(OSError):
        named = (path for path in first_path.parent.iterdir() if numbered.fullmatch(path.name))
        return [path for path in named if begins_with(path, b'[\n{"name":"otel_infer"')]
    return []


class TraceWriter:
    """Holding `lock`, call `prepare` before each piece of work, which goes whole into one file.

    All in a process that name one path share its writer, from `join` to `leave`.
    """

    def __init__(self, path: Path) -> None:
        self.lock = new_lock()
        self.written: deque[Path] = deque()
        self._path = path
        self._max_bytes, self._max_files = CHROME_TRACE_MAX_BYTES, CHROME_TRACE_MAX_FILES
        self._only_own_name = is_a_siblings(path)
        self._first_path: Path | None = None  # of the series, once there is one
        self._number = 0
        self._pid = os.getpid()
        self._file: TraceFile | None = None
        forks.call_in_child(self._after_fork)

    @staticmethod
    def join(user: object, path: Path, max_bytes: int, max_files: int) -> "TraceWriter":
        """The limits are those of the last to join. Raises ConfigurationError."""
        writer = _writers.join(user, path, lambda: TraceWriter(path))
        try:
            with writer.lock:
                writer._max_bytes, writer._max_files = max_bytes, max_files
                writer._return_to_the_named_file()
                writer._usable_file()
        except OSError as error:
            TraceWriter.leave(user)
            raise ConfigurationError(f"cannot write {path}: {one_line(error)}") from None
        return writer

    @staticmethod
    def leave(user: object) -> None:
        _writers.leave(user, TraceWriter._close)

    def _return_to_the_named_file(self) -> None:
        """The process that had it may have ended."""
        if self._first_path in (None, self._path) or self._only_own_name:
            return
        if not any(map(is_in_use, [self._path, *_rotated_from(self._path)])):
            self._close()
            self._first_path = None

    def _usable_file(self) -> TraceFile:
        file = self._file
        if file is None:
            return self._open()
        in_place = file.is_at_its_path()
        if in_place and not file.is_cut():
            return file
        self._file = None
        file.close()
        self.written.pop()
        self._number -= 1
        if not in_place and written_at(file.path):  # What has taken its place is somebody else's.
            self._first_path = None
        again = self._open(replacing=False)
        message = "%s was deleted, moved or cut while it was written; the trace goes on in %s"
        warn(message, file.path, again.path, topic=str(self._path))
        return again

    def _candidates(self) -> Iterator[Path]:
        if not self._only_own_name:
            yield self._path
        yield of_this_process(self._path)
        for attempt in itertools.count(2):
            yield with_mark(self._path, f"pid{self._pid}-{attempt}")

    def _next_file(self, replacing: bool) -> TraceFile:
        about = {"format": CHROME_TRACE_FORMAT, "version": __version__}
        first_event = events.metadata("otel_infer", self._pid, 0, about)
        if (first := self._first_path) is not None:
            with suppress(FileInUseError):
                return TraceFile(
                    with_mark(first, self._number) if self._number else first, first_event
                )
            replacing = False
        for first in self._candidates():
            # Replacing a trace includes the files that it rotated into. Its writer holds the last.
            rotated = _rotated_from(first)
            if any(map(is_in_use, rotated)) or (not replacing and (rotated or written_at(first))):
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
        self._unwritten_metadata = bytearray()
        while len(self.written) > self._max_files:
            self.written.popleft().unlink(missing_ok=True)
        return self._file

    def prepare(self, start_ns: int, end_ns: int, service: str) -> int:
        """Rotate if need be. Returns the Unix time that the file's times count from."""
        file = self._usable_file()
        base = self._base_ns
        if base is not None and (
            file.size >= self._max_bytes or start_ns < base or end_ns > base + _LONGEST_FILE_NS
        ):
            self._close()
            self._open()
        if self._base_ns is None:
            # Early, because work is written when it ends, and Perfetto drops negative times.
            self._base_ns = start_ns - start_ns % 10**9 - _HOUR_NS
            clock = {"base_time_unix_ns": str(self._base_ns)}
            self._unwritten_metadata += events.metadata("otel_infer_clock", self._pid, 0, clock)
            name = {"name": service}
            self._unwritten_metadata += events.metadata("process_name", self._pid, 0, name)
        return self._base_ns

    def track(self, thread: Thread, work: Interval, can_hold: Callable[[Interval], bool]) -> bytes:
        """Find the work a lane. Returns the end of its events, which names that lane."""
        if thread not in self._lanes and len(self._lanes) >= _THREADS_REMEMBERED:
            # A forgotten thread may come back, so from now on every lane gets a new id.
            self._lanes.clear()
        lanes = self._lanes[thread]
        if (tid := lanes.take(work, can_hold)) is None:
            tid = self._new_tid(thread)
            lanes.add(tid, work)
            name = {"name": thread.name + (f" (lane {len(lanes)})" if len(lanes) > 1 else "")}
            self._unwritten_metadata += events.metadata("thread_name", self._pid, tid, name)
        return b',"pid":%d,"tid":%d}' % (self._pid, tid)

    def _new_tid(self, thread: Thread) -> int:
        usable = 0 < thread.id < _FIRST_EXTRA_TID and len(self._tids_in_use) < _THREADS_REMEMBERED
        if usable and thread.id not in self._tids_in_use:
            self._tids_in_use.add(thread.id)
            return thread.id
        return next(self._extra_tids)

    def write(self, text: bytes) -> None:
        file = self._file or self._open()
        file.append(bytes(self._unwritten_metadata) + text)
        self._unwritten_metadata.clear()

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            if self._base_ns is not None and file.is_deleted():
                warn("%s was deleted while it was written", file.path, topic=str(self._path))
            file.close()

    def _after_fork(self) -> None:
        """The child writes files of its own, from its first run on."""
        if self._file is not None:
            self._file.abandon()
        self.lock = new_lock()
        self._file, self._pid = None, os.getpid()
        self._first_path, self._only_own_name = None, True
        self.written.clear()


_writers: Final = SharedWriters[TraceWriter]()
