"""Writes the Load and Run table of Tizen's inference-engine profiler, in Markdown."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from otel_infer._delivery.channel import Delivery, Exporter
from otel_infer._model import attributes as names
from otel_infer._model.records import Record
from otel_infer._util import files, forks
from otel_infer._util.errors import ConfigurationError, OtelInferError
from otel_infer._util.interrupts import new_lock
from otel_infer._util.log import warn
from otel_infer._util.text import markdown_cell, one_line

_COLUMNS: Final = (
    *("backend", "target devices", "model name", "Function name", "Latency(ms)"),
    *("Memory before(MiB)", "Memory after(MiB)", "Count", "Status"),
)
_MAX_MODELS: Final = 1024


@dataclass(slots=True)
class _FunctionTotals:
    """Sums a model's loads or runs. Failures are counted apart, so that they enter no average."""

    succeeded: int = 0
    failed: int = 0
    nanoseconds: int = 0
    with_memory: int = 0
    before: int = 0
    after: int = 0

    def add(self, record: Record) -> None:
        if record.run.failed:
            self.failed += 1
            return
        self.succeeded += 1
        self.nanoseconds += record.end_ns - record.start_ns
        if names.MEMORY_AFTER in record.run.attributes:
            self.with_memory += 1
            self.before += record.run.attributes.get(names.MEMORY_BEFORE, 0)
            self.after += record.run.attributes[names.MEMORY_AFTER]

    def rows(self) -> Iterator[tuple[object, ...]]:
        if self.succeeded:
            memory = [
                f"{total / self.with_memory / 2**20:.1f}" if self.with_memory else "-"
                for total in (self.before, self.after)
            ]
            yield f"{self.nanoseconds / self.succeeded / 1e6:.3f}", *memory, self.succeeded, "ok"
        if self.failed:
            yield 0, 0, 0, self.failed, "failed"


@dataclass(slots=True)
class _ModelTotals:
    runtime: str = "-"
    devices: set[str] = field(default_factory=set)
    load: _FunctionTotals = field(default_factory=_FunctionTotals)
    run: _FunctionTotals = field(default_factory=_FunctionTotals)

    def add(self, record: Record) -> None:
        self.runtime = str(record.run.attributes.get(names.RUNTIME_NAME, self.runtime))
        if names.BACKEND in record.run.attributes:
            self.devices.add(str(record.run.attributes[names.BACKEND]))
        else:
            self.devices.update(job.backend for job in record.jobs)
        (self.load if record.is_load else self.run).add(record)
        if record.is_load and record.run.failed:
            self.run.failed += 1  # Programs that read the table expect both rows.


class _SummaryTable:
    """The totals for one path, shared by all in the process that name it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._after_fork()
        self._needs_pid_in_name = files.is_written_by_sibling(path)
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = new_lock()
        self._models: dict[str, _ModelTotals] = {}
        self.unflushed = False
        self._needs_pid_in_name = self._is_taken = True

    def claim(self) -> None:
        """Note what is at the path now, which a flush may then replace."""
        with self._lock:
            self._is_taken = self._needs_pid_in_name  # whether the path is another process's
            self._written_at = files.written_at(self.path)

    def add(self, record: Record) -> bool:
        with self._lock:
            if record.model not in self._models and len(self._models) >= _MAX_MODELS:
                warn("summary: only the first %d models are listed", _MAX_MODELS)
                return False
            self._models.setdefault(record.model, _ModelTotals()).add(record)
            self.unflushed = True
            return True

    def flush(self, timeout: float) -> None:
        with self._lock:
            if not self.unflushed:
                return
            lines = ["|".join(_COLUMNS), "|".join(["--"] * len(_COLUMNS))]
            for name, model in self._models.items():
                labels = (model.runtime, ", ".join(sorted(model.devices)) or "-", name)
                for title, function in (("Load", model.load), ("Run", model.run)):
                    rows = ((*labels, title, *row) for row in function.rows())
                    lines += ["|".join(markdown_cell(str(cell)) for cell in row) for row in rows]
            self._write("\n".join([*lines, ""]).encode(), timeout)
            self.unflushed = False

    def _write(self, content: bytes, timeout: float) -> None:
        path = self.path
        try:
            with files.locked(self.path, timeout):
                self._is_taken |= files.written_at(self.path) not in (0, self._written_at)
                path = files.with_pid(self.path) if self._is_taken else self.path
                with files.replacing(path) as file:
                    file.write(content)
                self._written_at = files.written_at(self.path)
        except OSError as error:
            raise OtelInferError(f"cannot write {path}: {one_line(error)}") from None


_tables: Final = files.SharedWriters[_SummaryTable]()


class SummaryExporter(Exporter):
    """Counts every load and run. Only `flush` writes the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            files.check_replaceable(path)
        except OSError as error:
            raise ConfigurationError(f"cannot write {path}: {one_line(error)}") from None
        self._table = _tables.join(self, path, lambda: _SummaryTable(path))
        self._table.claim()

    @property
    def unflushed(self) -> bool:
        return self._table.unflushed

    def lost_count(self, record: Record) -> int:
        return 0

    def span_count(self, record: Record) -> int:
        return int(bool(record.model))

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        for record in records:
            if record.model and self._table.add(record):
                delivery.delivered(1)

    def flush(self, timeout: float) -> None:
        self._table.flush(timeout)

    def close(self) -> None:
        _tables.leave(self)
