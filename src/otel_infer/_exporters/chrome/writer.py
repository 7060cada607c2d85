"""A trace as a series of files: their names, their clock and their tracks."""

import itertools
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from otel_infer._exporters.chrome import events
from otel_infer._exporters.chrome.file import FileInUseError, TraceFile, begins_with
from otel_infer._exporters.chrome.lanes import Interval, ThreadLanes
from otel_infer._model.records import CHROME_TRACE_FORMAT
from otel_infer._util.errors import ConfigurationError
from otel_infer._util.files import of_this_process, with_mark
from otel_infer._util.text import one_line
from otel_infer._util.threads import Thread
from otel_infer._version import __version__

_HOUR_NS: Final = 3600 * 10**9
# A viewer holds microseconds in doubles, which lose nanoseconds when they grow too large.
_LONGEST_FILE_NS: Final = 7 * 24 * _HOUR_NS
_THREADS_REMEMBERED: Final = 4096
_FIRST_EXTRA_TID: Final = 2**30  # above the ids that operating systems give


class TraceWriter:
    """Call `prepare` before each piece of work, which then goes whole into one file."""

    def __init__(self, path: Path, max_bytes: int, max_files: int) -> None:
        self._path = self._first_path = path
        self._max_bytes = max_bytes
        self._max_files = max_files
        self.written: deque[Path] = deque()
        self._number = 0
        self._pid = os.getpid()
        self._file: TraceFile | None = None
        try:
            self._open()
            self._remove_earlier_series()
        except OSError as error:
            raise ConfigurationError(f"cannot write {path}: {one_line(error)}") from None

    def _remove_earlier_series(self) -> None:
        """Replacing a trace includes the files that it rotated into, if we wrote them."""
        before, _, after = with_mark(self._first_path, "\0").name.partition("\0")
        numbered = re.compile(rf"{re.escape(before)}\d+{re.escape(after)}")
        with suppress(OSError):
            for path in self._first_path.parent.iterdir():
                if numbered.fullmatch(path.name) and begins_with(path, b'[\n{"name":"otel_infer"'):
                    path.unlink()

    def _candidates(self) -> Iterator[Path]:
        yield self._first_path
        yield of_this_process(self._path)
        for attempt in itertools.count(2):
            yield with_mark(self._path, f"pid{self._pid}-{attempt}")

    def _open(self) -> TraceFile:
        about = {"format": CHROME_TRACE_FORMAT, "version": __version__}
        first_event = events.metadata("otel_infer", self._pid, 0, about)
        for first_path in self._candidates():
            path = with_mark(first_path, self._number) if self._number else first_path
            try:
                self._file = TraceFile(path, first_event)
            except FileInUseError:
                continue
            self._first_path = first_path
            break
        assert self._file is not None
        self._number += 1
        self.written.append(self._file.path)
        if len(self.written) > self._max_files:
            self.written.popleft().unlink(missing_ok=True)
        self._base_ns: int | None = None
        self._lanes: defaultdict[Thread, ThreadLanes] = defaultdict(ThreadLanes)
        self._tids_in_use: set[int] = set()
        self._extra_tids = itertools.count(_FIRST_EXTRA_TID)
        self._unwritten_metadata = bytearray()
        return self._file

    def prepare(self, start_ns: int, end_ns: int, service: str) -> int:
        """Rotate if need be. Returns the Unix time that the file's times count from."""
        file = self._file or self._open()
        base = self._base_ns
        if base is not None and (
            file.size >= self._max_bytes or start_ns < base or end_ns > base + _LONGEST_FILE_NS
        ):
            self.close()
            self._open()
        if self._base_ns is None:
            # Early, because work is written when it ends, and Perfetto drops negative times.
            self._base_ns = start_ns - start_ns % 10**9 - _HOUR_NS
            clock = {"base_time_unix_ns": str(self._base_ns)}
            self._unwritten_metadata += events.metadata("otel_infer_clock", self._pid, 0, clock)
            process = {"name": service}
            self._unwritten_metadata += events.metadata("process_name", self._pid, 0, process)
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

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def after_fork(self) -> None:
        """The child writes files of its own, from its first run on."""
        if self._file is not None:
            self._file.abandon()
        self._file, self._pid, self._number = None, os.getpid(), 0
        self._first_path = of_this_process(self._path)
        self.written.clear()
