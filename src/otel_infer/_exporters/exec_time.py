"""Feeds successful jobs to an exec-time table. It never writes the file."""

from collections.abc import Iterable

from otel_infer import _attributes as names
from otel_infer._exec_time.rules import MAX_SIZE, UNSUPPORTED, Key
from otel_infer._exec_time.table import ExecTimeTable, table_key
from otel_infer._exporters.prepared import Prepared
from otel_infer._jobs import Job
from otel_infer._log import warn
from otel_infer._pipeline.exporter import Delivery, Exporter
from otel_infer._records import Record


def _place(job: Job) -> tuple[Key, int, object]:
    key = table_key(job.backend, job.operation_type, job.quantized)
    return key, job.size, job.attributes.get(names.TIME_KIND)


class ExecTimeExporter(Exporter):
    def __init__(self, table: ExecTimeTable) -> None:
        table._check_writable()
        self._table = table
        self._places = Prepared(_place)

    def span_count(self, record: Record) -> int:
        return len(record.jobs) - sum(not own.measured for own in record.annotations.values())

    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        for record in records:
            rows = zip(self._places.of(record.jobs), record.unpacked(), strict=True)
            for index, ((key, size, kind), (start, end, _, _)) in enumerate(rows):
                duration = end - start
                if own := record.annotations.get(index):
                    if not own.measured:
                        continue
                    kind = own.attributes.get(names.TIME_KIND, kind)
                    duration = own.attributes.get(names.DEVICE_NS, duration)
                if kind == names.LAUNCH_TIME:
                    warn(
                        "exec time: jobs on %s are left out, as they hold only launch time", key[0]
                    )
                elif size > MAX_SIZE:
                    warn("exec time: %s is left out, as onert's sizes end at 4 GiB", key[1])
                elif not self._table._has_room_for(key):
                    warn("exec time: the table is full, so %s is left out", key[1])
                else:
                    self._table._update(key, size, min((duration + 500) // 1000, UNSUPPORTED - 1))
            delivery.delivered(self.span_count(record))

    def after_fork(self) -> None:
        self._table._after_fork()
