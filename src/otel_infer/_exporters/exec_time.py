"""Keeps onert's table of execution times: its rules, its file, and the exporter that feeds it."""

import json
import os
import re
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

from otel_infer._delivery.channel import Delivery, Exporter
from otel_infer._model import attributes as names
from otel_infer._model.job_cache import JobCache
from otel_infer._model.jobs import Job, checked_count, checked_name
from otel_infer._model.records import Record
from otel_infer._util import forks
from otel_infer._util.errors import ExecTimeError
from otel_infer._util.files import check_replaceable, locked, replacing
from otel_infer._util.interrupts import new_lock, reraise_signal_exception
from otel_infer._util.log import warn
from otel_infer._util.text import one_line

UNSUPPORTED: Final = 2**31 - 1
_MAX_SIZE: Final = 2**32 - 1
_MAX_SIZES_PER_ENTRY: Final = 64

Times = dict[int, int]  # microseconds by size
Key = tuple[str, str, bool]  # backend, operation, quantized
# onert's reader decodes no escapes, and loses an entry whose name holds one.
_NEEDS_ESCAPE: Final = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')
_EMPTY: Final = ("", "{")  # onert writes an empty table as a lone brace
_MAX_ENTRIES: Final = 20_000  # that runs may add


def _store(times: Times, size: int, time_us: int) -> None:
    """Store a time as onert does: at a size that is known, the mean of the old and the new."""
    # An unsupported entry has one pair, so its first time tells.
    if UNSUPPORTED in (time_us, next(iter(times.values()), None)):
        times.clear()
        times[size] = UNSUPPORTED
    elif size in times:
        times[size] = (times[size] + time_us) // 2
    else:
        times[size] = time_us
        if len(times) > _MAX_SIZES_PER_ENTRY:
            del times[_most_crowded_size(sorted(times))]


def _most_crowded_size(sizes: list[int]) -> int:
    """Return the size whose neighbours are nearest by ratio. The rest spread over the range."""
    neighbours = zip(sizes, sizes[1:], sizes[2:], strict=False)
    return min(((above + 1) / (below + 1), size) for below, size, above in neighbours)[1]


def _interpolate(times: Times, size: int) -> int | None:
    """Estimate a time as onert does: on the line through the two nearest sizes."""
    if size in times:
        return times[size]
    if len(times) < 2:
        return next(iter(times.values()), None)
    sizes = sorted(times)
    upper = min(max(bisect_left(sizes, size), 1), len(sizes) - 1)
    low, high = sizes[upper - 1], sizes[upper]
    rise = (size - low) * (times[high] - times[low])
    toward_zero = abs(rise) // (high - low) * (1 if rise >= 0 else -1)
    estimate = times[low] + toward_zero
    if estimate < 0 and size > high:
        return times[low]
    return max(estimate, 1)


def _sanitize(name: str) -> str:
    return _NEEDS_ESCAPE.sub("_", name)


def _read_table(path: Path) -> dict[Key, Times]:
    """Read a table, which is empty if the file is missing. Raises ExecTimeError."""
    try:
        if path.exists() and not path.is_file():
            raise ExecTimeError(f"cannot read {path}: it is not a regular file")
        content = path.read_bytes()
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ExecTimeError(f"cannot read {path}: {one_line(error)}") from None
    try:
        text = content.decode(json.detect_encoding(content)).strip()
        if text in _EMPTY:
            return {}
        return _parse_table(json.loads(text, object_pairs_hook=_reject_duplicates))
    except (ValueError, RecursionError) as error:
        raise ExecTimeError(
            f"{path} is not an exec-time table ({one_line(error)}); mend it or move it away"
        ) from None


def _reject_duplicates(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object, refusing equal keys: one of them would be lost at the next flush."""
    unique: dict[str, Any] = {}
    for name, value in members:
        if name in unique:
            raise ValueError(f"{name!r} occurs twice")
        unique[name] = value
    return unique


def _members(value: object, place: str) -> list[tuple[str, Any]]:
    if not isinstance(value, dict):
        raise ValueError(f"{place} must be an object")
    return list(value.items())


def _parse_table(document: object) -> dict[Key, Times]:
    table: dict[Key, Times] = {}
    for backend, operations in _members(document, "the top level"):
        for operation, flags in _members(operations, repr(backend)):
            place = f"{operation!r} on {backend!r}"
            for flag, pairs in _members(flags, place):
                if flag not in ("0", "1"):
                    raise ValueError(f'{place} has the key {flag!r}, not "0" or "1"')
                key = (_sanitize(backend), _sanitize(operation), flag == "1")
                if key in table:
                    raise ValueError(f"{place} occurs twice, in two spellings")
                table[key] = _parse_times(pairs, place)
    return table


def _parse_times(pairs: object, place: str) -> Times:
    if not isinstance(pairs, list):
        raise ValueError(f"{place} must hold a list of [size, time] pairs")
    times: Times = {}
    for pair in pairs:
        match pair:
            case [int(size), int(time)] if (
                0 <= size <= _MAX_SIZE and time >= 0 and bool not in (type(size), type(time))
            ):
                times[size] = time
            case _:
                found = json.dumps(pair)[:40]
                raise ValueError(f"{place} holds {found}, not a pair of whole numbers from 0 up")
    unsupported = [size for size, time_us in times.items() if time_us == UNSUPPORTED]
    return {unsupported[0]: UNSUPPORTED} if unsupported else times


def _write_table(path: Path, table: dict[Key, Times]) -> None:
    document: dict[str, dict[str, dict[str, list[tuple[int, int]]]]] = {}
    for (backend, operation, quantized), times in sorted(table.items()):
        if times:
            flags = document.setdefault(backend, {}).setdefault(operation, {})
            flags[str(int(quantized))] = sorted(times.items())
    with replacing(path) as file:
        file.write(json.dumps(document, ensure_ascii=False).encode() + b"\n")


@contextmanager
def _reporting_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reraise_signal_exception()
        raise ExecTimeError(f"cannot write {path}: {one_line(error)}") from None


def _table_key(backend: str, operation: str, quantized: bool) -> Key:
    backend, operation = checked_name(backend, "backend"), checked_name(operation, "operation")
    return _sanitize(backend), _sanitize(operation), bool(quantized)


class ExecTimeTable:
    """Execution times in onert's `exec_time.json`. Only `flush` writes.

    Raises `ExecTimeError` if the file exists but is not such a table.
    """

    UNSUPPORTED: Final = UNSUPPORTED

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._lock = new_lock(held_while_waiting=True)
        self._stored = _read_table(self.path)  # as last read or written
        self._changed: dict[Key, Times] = {}  # whole entries, as updated since
        self._added = 0  # how many of those are not stored
        self._provisional: dict[Key, set[int]] = {}  # sizes whose times a profiler has inflated

    @property
    def unflushed(self) -> bool:
        """Whether there are updates that the file lacks."""
        return bool(self._changed)

    def update(
        self, backend: str, operation: str, quantized: bool, size: int, time_us: int
    ) -> None:
        """Store a time. At a known size, store the mean of the old time and the new."""
        key = _table_key(backend, operation, quantized)
        size = checked_count(size, "size", _MAX_SIZE)
        self._update(key, size, checked_count(time_us, "time_us", UNSUPPORTED))

    def lookup(self, backend: str, operation: str, quantized: bool, size: int) -> int | None:
        """Return the microseconds, interpolated between sizes, or None if no time is known."""
        key = _table_key(backend, operation, quantized)
        size = checked_count(size, "size", 2**63)
        with self._lock:
            return _interpolate(self._changed.get(key) or self._stored.get(key, {}), size)

    def update_transfer(
        self, source: str, destination: str, quantized: bool, size: int, time_us: int
    ) -> None:
        """Store the time of a copy between backends."""
        self.update(source, destination, quantized, size, time_us)

    def lookup_transfer(
        self, source: str, destination: str, quantized: bool, size: int
    ) -> int | None:
        """Return the time of a copy between backends, which is 0 within one."""
        return 0 if source == destination else self.lookup(source, destination, quantized, size)

    def mark_unsupported(
        self, backend: str, operation: str, quantized: bool, size: int = 0
    ) -> None:
        """Make every later lookup of the operation on this backend give `UNSUPPORTED`."""
        self.update(backend, operation, quantized, size, UNSUPPORTED)

    def fastest_backend(
        self, operation: str, quantized: bool, size: int, backends: Iterable[str] | None = None
    ) -> str | None:
        """Return the fastest of `backends`, or of all. None if none is known to support it."""
        times: dict[str, int] = {}
        with self._lock:
            if backends is None:
                backends = sorted({key[0] for key in (*self._stored, *self._changed)})
            for backend in [backends] if isinstance(backends, str) else backends:
                time_us = self.lookup(backend, operation, quantized, size)
                if time_us is not None and time_us != UNSUPPORTED:
                    times[backend] = time_us
        return min(times, key=times.__getitem__, default=None)

    def flush(self, timeout: float | None = 10.0) -> None:
        """Merge the updates into the file as it is now, and replace it atomically.

        Raises `ExecTimeError`, and keeps the updates, if the file is corrupt or unwritable, or
        another process holds its lock for more than `timeout` seconds.
        """
        if not self._changed and self.path.exists():
            return
        timeout = 1e6 if timeout is None else min(max(timeout, 0), 1e6)
        deadline = time.monotonic() + timeout
        if not self._lock.acquire(timeout=timeout):
            raise ExecTimeError(f"cannot write {self.path}: another thread is still writing it")
        try:
            left = max(0.0, deadline - time.monotonic())
            with _reporting_write_errors(self.path), locked(self.path, left):
                merged = _read_table(self.path)
                for key, ours in self._changed.items():
                    _merge(merged.setdefault(key, {}), self._stored.get(key, {}), ours)
                _write_table(self.path, merged)
            self._stored, self._changed, self._added = merged, {}, 0
        finally:
            self._lock.release()

    def _update(self, key: Key, size: int, time_us: int, provisional: bool = False) -> None:
        """Store a time. A provisional one stands only until there is a true one."""
        with self._lock:
            known = self._changed.get(key) or self._stored.get(key, {})
            provisional_sizes = self._provisional.get(key) or set()
            if provisional and size in known and size not in provisional_sizes:
                return
            if key not in self._changed:
                self._changed[key] = dict(known)
                self._added += key not in self._stored
            times = self._changed[key]
            if size in provisional_sizes and not provisional:
                provisional_sizes.remove(size)
                if times.get(size) != UNSUPPORTED:
                    times.pop(size, None)
            _store(times, size, time_us)
            if provisional:
                self._provisional[key] = {*provisional_sizes, size} & times.keys()

    def _has_room_for(self, key: Key) -> bool:
        is_known = key in self._changed or key in self._stored
        return is_known or len(self._stored) + self._added < _MAX_ENTRIES

    def _after_fork(self) -> None:
        """Forget the updates, since the parent writes those."""
        self._lock = new_lock(held_while_waiting=True)
        self._changed, self._added = {}, 0


def _merge(theirs: Times, base: Times, ours: Times) -> None:
    """Bring what we changed since `base` into `theirs`, which another process may have changed."""
    for size, time_us in ours.items():
        if size in theirs and time_us == base.get(size):
            continue
        if theirs.get(size) == base.get(size) != UNSUPPORTED:
            theirs.pop(size, None)  # Ours has that old time in its mean already.
        _store(theirs, size, time_us)


def _entry_of(job: Job) -> tuple[Key, int | None, object]:
    """Return a job's key in the table, its size if that is known, and its kind of time."""
    key = _table_key(job.backend, job.operation_type, job.quantized)
    size = None if names.SIZE_UNKNOWN in job.attributes else job.size
    return key, size, job.attributes.get(names.TIME_KIND)


class ExecTimeExporter(Exporter):
    def __init__(self, table: ExecTimeTable) -> None:
        with _reporting_write_errors(table.path):
            check_replaceable(table.path)
        self._table = table
        self._entries = JobCache(_entry_of)
        forks.call_in_child(table._after_fork)

    def span_count(self, record: Record) -> int:
        return len(record.jobs) - sum(not job.measured for job in record.annotations.values())

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        for record in records:
            profiled = names.PROFILED in record.run.attributes
            rows = zip(self._entries.of(record.jobs), record.unpacked(), strict=True)
            for index, ((key, size, time_kind), (start, end, _, _)) in enumerate(rows):
                duration = end - start
                if annotations := record.annotations.get(index):
                    if not annotations.measured or names.SIZE_UNKNOWN in annotations.attributes:
                        continue
                    time_kind = annotations.attributes.get(names.TIME_KIND, time_kind)
                    duration = annotations.attributes.get(names.DEVICE_NS, duration)
                if time_kind == names.LAUNCH_TIME:
                    warn(
                        "exec time: jobs on %s are left out, as they hold only launch time", key[0]
                    )
                elif size is None:
                    continue  # Its time would stand for a size that it may not have had.
                elif size > _MAX_SIZE:
                    warn("exec time: %s is left out, as onert's sizes end at 4 GiB", key[1])
                elif not self._table._has_room_for(key):
                    warn("exec time: the table is full, so %s is left out", key[1])
                else:
                    time_us = min((duration + 500) // 1000, UNSUPPORTED - 1)
                    self._table._update(key, size, time_us, provisional=profiled)
            delivery.delivered(self.span_count(record))
