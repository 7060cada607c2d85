"""Charges a queue for jobs that only its records keep alive."""

from operator import attrgetter
from typing import Final

from otel_infer._model.jobs import Job
from otel_infer._model.records import Record

_SIZE: Final = attrgetter("_size_in_memory")
_SAMPLED: Final = 64


class JobMemory:
    """A runtime that reuses its jobs costs nothing here. One that keeps making them is charged
    for as many as were made since, at the size of a sample of the record's.
    """

    def __init__(self) -> None:
        self._charged_until = Job._made

    def of(self, record: Record) -> int:
        jobs = record.jobs
        new = min(Job._made - self._charged_until, len(jobs))
        if new <= 0:
            return 0
        self._charged_until += new
        sample = jobs[:: max(1, len(jobs) // _SAMPLED)]
        size: int = new * sum(map(_SIZE, sample)) // len(sample)
        return size
