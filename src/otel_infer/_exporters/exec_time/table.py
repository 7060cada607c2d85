"""The table in memory, and how it is merged into the file."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Final

from otel_infer._exporters.exec_time import file, rules
from otel_infer._exporters.exec_time.rules import MAX_SIZE, UNSUPPORTED, Key, Times
from otel_infer._model.jobs import checked_count, checked_name
from otel_infer._util.errors import ExecTimeError
from otel_infer._util.files import check_replaceable, locked
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.locks import new_lock
from otel_infer._util.text import one_line

_MOST_ENTRIES: Final = 20_000  # that runs may add


def table_key(backend: str, operation: str, quantized: bool) -> Key:
    return (
        file.storable(checked_name(backend, "backend")),
        file.storable(checked_name(operation, "operation")),
        bool(quantized),
    )


class ExecTimeTable:
    """Execution times in onert's `exec_time.json`. Only `flush` writes.

    Raises `ExecTimeError` if the file exists but is not such a table.
    """

    UNSUPPORTED: Final = UNSUPPORTED

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._lock = new_lock(held_while_waiting=True)
        self._stored = file.read(self.path)  # as last read or written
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
        key = table_key(backend, operation, quantized)
        size = checked_count(size, "size", MAX_SIZE)
        self._update(key, size, checked_count(time_us, "time_us", UNSUPPORTED))

    def lookup(self, backend: str, operation: str, quantized: bool, size: int) -> int | None:
        """The time in microseconds, interpolated between sizes, or None if none is known."""
        key = table_key(backend, operation, quantized)
        size = checked_count(size, "size", 2**63)
        with self._lock:
            return rules.lookup(self._changed.get(key) or self._stored.get(key, {}), size)

    def update_transfer(
        self, source: str, destination: str, quantized: bool, size: int, time_us: int
    ) -> None:
        """Store the time of a copy between backends."""
        self.update(source, destination, quantized, size, time_us)

    def lookup_transfer(
        self, source: str, destination: str, quantized: bool, size: int
    ) -> int | None:
        """The time of a copy between backends, which is 0 within one."""
        return 0 if source == destination else self.lookup(source, destination, quantized, size)

    def mark_unsupported(
        self, backend: str, operation: str, quantized: bool, size: int = 0
    ) -> None:
        """From now on every lookup of it gives `UNSUPPORTED`."""
        self.update(backend, operation, quantized, size, UNSUPPORTED)

    def fastest_backend(
        self, operation: str, quantized: bool, size: int, backends: Iterable[str] | None = None
    ) -> str | None:
        """Of `backends`, or of all. None if none is known to support the operation."""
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
            with locked(self.path, max(0.0, deadline - time.monotonic())):
                merged = file.read(self.path)
                for key, ours in self._changed.items():
                    _merge(merged.setdefault(key, {}), self._stored.get(key, {}), ours)
                file.write(self.path, merged)
            self._stored, self._changed, self._added = merged, {}, 0
        except OSError as error:
            pass_on_interruption()
            raise ExecTimeError(f"cannot write {self.path}: {one_line(error)}") from None
        finally:
            self._lock.release()

    def _update(self, key: Key, size: int, time_us: int, provisional: bool = False) -> None:
        """A provisional time stands only until there is a true one."""
        with self._lock:
            known = self._changed.get(key) or self._stored.get(key, {})
            doubted = self._provisional.get(key) or set()
            if provisional and size in known and size not in doubted:
                return
            if key not in self._changed:
                self._changed[key] = dict(known)
                self._added += key not in self._stored
            times = self._changed[key]
            if size in doubted and not provisional:
                doubted.remove(size)
                if times.get(size) != UNSUPPORTED:
                    times.pop(size, None)
            rules.update(times, size, time_us)
            if provisional:
                self._provisional[key] = {*doubted, size} & times.keys()

    def _has_room_for(self, key: Key) -> bool:
        return (
            key in self._changed
            or key in self._stored
            or len(self._stored) + self._added < _MOST_ENTRIES
        )

    def _check_writable(self) -> None:
        try:
            check_replaceable(self.path)
        except OSError as error:
            pass_on_interruption()
            raise ExecTimeError(f"cannot write {self.path}: {one_line(error)}") from None

    def _after_fork(self) -> None:
        """The parent writes its own updates."""
        self._lock = new_lock(held_while_waiting=True)
        self._changed, self._added = {}, 0


def _merge(theirs: Times, base: Times, ours: Times) -> None:
    """Bring what we changed since `base` into `theirs`, which another process may have changed."""
    for size, time_us in ours.items():
        if size in theirs and time_us == base.get(size):
            continue
        if theirs.get(size) == base.get(size) != UNSUPPORTED:
            theirs.pop(size, None)  # Ours has that old time in its mean already.
        rules.update(theirs, size, time_us)
