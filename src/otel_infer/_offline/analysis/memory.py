"""The memory that jobs took, where their profile tells of it."""

from collections.abc import Mapping

from otel_infer._model import attributes as names
from otel_infer._offline.analysis.device import JobKey
from otel_infer._offline.analysis.report import Memory, MemoryRow


class MemoryUse:
    """Keeps the largest figures, since a runtime that reuses memory allocates it only once."""

    def __init__(self) -> None:
        self._allocated: dict[tuple[str, str, str], int] = {}
        self._peaks: dict[str, int] = {}

    def add(self, job: JobKey, attributes: Mapping[str, object]) -> None:
        for name, size in attributes.items():
            if name.startswith(names.ALLOCATED_PREFIX) and (size := _bytes(size)):
                key = job.name, job.operation_type, name.removeprefix(names.ALLOCATED_PREFIX)
                self._allocated[key] = max(size, self._allocated.get(key, 0))
            elif name.startswith(names.PEAK_PREFIX) and (size := _bytes(size)):
                device = name.removeprefix(names.PEAK_PREFIX)
                self._peaks[device] = max(size, self._peaks.get(device, 0))

    def report(self) -> Memory | None:
        rows = [MemoryRow(*key, size) for key, size in self._allocated.items()]
        rows.sort(key=lambda row: (-row.allocated_bytes, row.name, row.device))
        return Memory(dict(sorted(self._peaks.items())), rows) if rows or self._peaks else None


def _bytes(value: object) -> int:
    """A backend may have turned it into text or a decimal. It is 0 if it is no size."""
    try:
        size = float(str(value))
    except ValueError:
        return 0
    return int(size) if 0 < size < 2**63 else 0
