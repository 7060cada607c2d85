"""Feeds successful jobs to an exec-time table. It never writes the file."""

from collections.abc import Iterable

from otel_infer._delivery.exporter import Delivery, Exporter
from otel_infer._exporters.exec_time.rules import MAX_SIZE, UNSUPPORTED, Key
from otel_infer._exporters.exec_time.table import ExecTimeTable, table_key
from otel_infer._model import attributes as names
from otel_infer._model.job_cache import JobCache
from otel_infer._model.jobs import Job
from otel_infer._model.records import Record
from otel_infer._util.log import warn


def _place(job: Job) -> tuple[Key, int | None, object]:
    key = table_key(job.backend, job.operation_type, job.quantized)
    size = None if names.SIZE_UNKNOWN in job.attributes else job.size
    return key, size, job.attributes.get(names.TIME_KIND)


class ExecTimeExporter(Exporter):
    def __init__(self, table: ExecTimeTable) -> None:
        table._check_writable()
        self._table = table
        self._places = JobCache(_place)

    def span_count(self, record: Record) -> int:
        return len(record.jobs) - sum(not own.measured for own in record.annotations.values())

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        for record in records:
            profiled = names.PROFILED in record.run.attributes
            rows = zip(self._places.of(record.jobs), record.unpacked(), strict=True)
            for index, ((key, size, kind), (start, end, _, _)) in enumerate(rows):
                duration = end - start
                if own := record.annotations.get(index):
                    if not own.measured or names.SIZE_UNKNOWN in own.attributes:
                        continue
                    kind = own.attributes.get(names.TIME_KIND, kind)
                    duration = own.attributes.get(names.DEVICE_NS, duration)
                if kind == names.LAUNCH_TIME:
                    warn(
                        "exec time: jobs on %s are left out, as they hold only launch time", key[0]
                    )
                elif size is None:
                    continue  # Its time would stand for a size that it may not have had.
                elif size > MAX_SIZE:
                    warn("exec time: %s is left out, as onert's sizes end at 4 GiB", key[1])
                elif not self._table._has_room_for(key):
                    warn("exec time: the table is full, so %s is left out", key[1])
                else:
                    time_us = min((duration + 500) // 1000, UNSUPPORTED - 1)
                    self._table._update(key, size, time_us, provisional=profiled)
            delivery.delivered(self.span_count(record))

    def after_fork(self) -> None:
        self._table._after_fork()
