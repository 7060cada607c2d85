"""What the pipeline asks of an exporter, and what it offers in return."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Protocol

from otel_infer._model.records import Record


class Delivery(Protocol):
    """One batch on its way. Whatever of it is not reported as delivered counts as dropped."""

    @property
    def abandoned(self) -> bool:
        """Whether shutdown's deadline has passed, so that the exporter should give up."""

    def delivered(self, spans: int) -> None: ...

    def pause(self, seconds: float, *, firm: bool) -> bool:
        """Wait before a retry; False means give up. A flush shortens it unless it is firm."""


class Exporter(ABC):
    """Takes batches of records to one destination. Only its own worker calls `export`."""

    queue_bytes = 32 * 2**20
    queue_spans = sys.maxsize
    linger_seconds = 0.5  # how long a batch that is not full waits for more

    @abstractmethod
    def span_count(self, record: Record) -> int:
        """How many of the record's spans belong here."""

    def lost_count(self, record: Record) -> int:
        """How many more would belong here, had they been recorded."""
        return record.dropped_jobs

    def capped_count(self, record: Record) -> int:
        """How many are left out on purpose: dropped, but no failure of a flush."""
        return 0

    @abstractmethod
    def export(self, records: Iterable[Record], delivery: Delivery) -> None:
        """Take each record only when ready for it: the worker rests between them."""

    def close(self) -> None:  # noqa: B027
        """Release files and connections."""

    def after_fork(self) -> None:  # noqa: B027
        """Let go of what belongs to the parent process, without disturbing it."""
