"""Caches what an exporter derives from each job, so that it is not worked out in every run."""

from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar

from otel_infer._model.jobs import Job, span_attributes
from otel_infer._model.records import Annotations, Record
from otel_infer._util.threads import rest_if_due

T = TypeVar("T")

# An ONNX model has new jobs for each input shape. This holds about 180 shapes of MiniLM.
_MAX_BYTES: Final = 24 * 2**20
_SPARE_JOBS: Final = 1024


class JobCache(dict[Job, T]):
    """Maps each job to `prepare(job)`. It stays bounded, however many new jobs are made."""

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
        """Return the prepared value of each of a run's jobs."""
        latest, prepared = self._latest
        if jobs is latest or jobs == latest:  # Comparing is far quicker than looking each one up.
            return prepared
        # One run always fits, however large its model.
        self._largest_run = max(self._largest_run, len(jobs))
        if self._bytes > _MAX_BYTES and len(self) > self._largest_run + _SPARE_JOBS:
            self.clear()
            self._bytes = 0
        self._latest = jobs[:], (prepared := tuple(map(self.__getitem__, jobs)))
        return prepared


def encode_annotated(
    prepared: tuple[bytes, ...],
    record: Record,
    encode: Callable[[str, dict[str, Any], Annotations], bytes],
) -> tuple[bytes, ...]:
    """Return `prepared`, with each entry that has annotations of its own encoded again."""
    if not record.annotations:
        return prepared
    parts = list(prepared)
    for index, annotations in record.annotations.items():
        job = record.jobs[index]
        attributes = span_attributes(job, annotations.attributes)
        parts[index] = encode(annotations.name or job.name, attributes, annotations)
    return tuple(parts)
