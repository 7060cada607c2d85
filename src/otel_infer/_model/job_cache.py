"""Works out what is constant about a job once, not in every run."""

from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar

from otel_infer._model.jobs import Job, span_attributes
from otel_infer._model.records import Annotations, Record
from otel_infer._util.threads import rest_if_due

T = TypeVar("T")

# Of jobs. An ONNX model has new ones for each input shape: this holds about 180 of MiniLM's.
_BYTES_KEPT: Final = 24 * 2**20
_SPARE_JOBS: Final = 1024


class JobCache(dict[Job, T]):
    """A cache by job, which an endless supply of new jobs cannot grow without bound."""

    def __init__(self, prepare: Callable[[Job], T]) -> None:
        super().__init__()
        self._prepare = prepare
        self._bytes = self._largest_run = 0
        self._latest: tuple[Sequence[Job], tuple[T, ...]] = (), ()

    def __missing__(self, job: Job) -> T:
        rest_if_due()
        prepared = self[job] = self._prepare(job)
        self._bytes += job._size_in_memory
        return prepared

    def of(self, jobs: Sequence[Job]) -> tuple[T, ...]:
        latest, prepared = self._latest
        if jobs is latest or jobs == latest:  # Comparing is far quicker than looking each one up.
            return prepared
        # A model of any size stays prepared.
        self._largest_run = max(self._largest_run, len(jobs))
        if self._bytes > _BYTES_KEPT and len(self) > self._largest_run + _SPARE_JOBS:
            self.clear()
            self._bytes = 0
        self._latest = jobs[:], (prepared := tuple(map(self.__getitem__, jobs)))
        return prepared


def annotated(
    prepared: tuple[bytes, ...],
    record: Record,
    encode: Callable[[str, dict[str, Any], Annotations], bytes],
) -> tuple[bytes, ...]:
    """Encode afresh the few entries that say more than their job does."""
    if not record.annotations:
        return prepared
    parts = list(prepared)
    for index, own in record.annotations.items():
        job = record.jobs[index]
        parts[index] = encode(own.name or job.name, span_attributes(job, own.attributes), own)
    return tuple(parts)
