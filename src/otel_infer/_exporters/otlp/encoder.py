"""Turns records into ExportTraceServiceRequest messages, without making span objects."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, Final

from otel_infer._core import core
from otel_infer._core.fallback.encode import varint
from otel_infer._delivery.caps import kept_entries
from otel_infer._exporters.otlp import messages
from otel_infer._exporters.otlp.settings import MAX_REQUEST_BYTES
from otel_infer._model.job_cache import JobCache, annotated
from otel_infer._model.jobs import span_attributes
from otel_infer._model.limits import Limits
from otel_infer._model.records import Annotations, Record

_ADDED_TO_EACH_JOB: Final = 2  # attributes: the model and the thread
_JOBS_A_PIECE: Final = 4096


@dataclass(slots=True)
class Encoded:
    body: bytes
    spans: int


def _field(tag: bytes, size: int) -> bytes:
    return tag + varint(size)


class OtlpEncoder:
    def __init__(
        self, max_request_bytes: int = MAX_REQUEST_BYTES, limits: Limits | None = None
    ) -> None:
        self._max_request_bytes = max_request_bytes
        self._limits = limits or Limits()
        self._prepared = JobCache(
            lambda job: self._job_fields(job.name, span_attributes(job), Annotations())
        )

    def _job_fields(self, name: str, attributes: dict[str, Any], own: Annotations) -> bytes:
        return messages.job_fields(name, self._limits.applied(own, attributes, _ADDED_TO_EACH_JOB))

    def _run_fields(self, name: str, own: Annotations) -> bytes:
        return messages.run_fields(name, self._limits.applied(own, own.attributes))

    def requests(self, records: Iterable[Record]) -> Iterator[Encoded]:
        """Each is within the size limit, unless one span alone is not."""
        for _, group in groupby(records, key=lambda record: id(record.resource)):
            yield from self._requests_of_one_resource(group)

    def _requests_of_one_resource(self, records: Iterator[Record]) -> Iterator[Encoded]:
        first = next(records)
        resource = messages.resource_fields(first.resource)
        room = self._max_request_bytes - len(resource) - len(messages.SCOPE) - 12
        pieces: list[Encoded] = []
        size = 0
        for record in chain([first], records):
            for piece in self._pieces(record, room):
                if pieces and size + len(piece.body) > room:
                    yield _request(resource, pieces, size)
                    pieces, size = [], 0
                pieces.append(piece)
                size += len(piece.body)
        if pieces:
            yield _request(resource, pieces, size)

    def _pieces(self, record: Record, room: int) -> Iterator[Encoded]:
        """Runs of the `spans` field, parents first."""
        if record.owns_run_span:
            span = messages.place_of_run(record) + self._run_fields(record.name, record.run)
            yield Encoded(_field(b"\x12", len(span)) + span, 1)
        if not record.job_spans:
            return
        prepared: tuple[bytes | None, ...]
        prepared = annotated(self._prepared.of(record.jobs), record, self._job_fields)
        if (kept := kept_entries(record)) is not None:
            prepared = tuple(part if i in kept else None for i, part in enumerate(prepared))
        per_thread = tuple(map(messages.thread_fields, record.threads))
        common = messages.fields_common_to_jobs(
            record, record.model[: self._limits.span_value_length]
        )
        span_id, offset = record.span_context.span_id, record.wall_offset_ns

        def encode(first: int, parts: tuple[bytes | None, ...]) -> Iterator[Encoded]:
            body = core.encode_otlp(
                record.entries, first, parts, per_thread, common, span_id, offset
            )
            if len(body) <= room or len(parts) == 1:
                yield Encoded(body, len(parts) - (0 if kept is None else parts.count(None)))
            else:
                half = len(parts) // 2
                yield from encode(first, parts[:half])
                yield from encode(first + half, parts[half:])

        for first in range(0, len(prepared), _JOBS_A_PIECE):
            yield from encode(first, prepared[first : first + _JOBS_A_PIECE])


def _request(resource: bytes, pieces: list[Encoded], size: int) -> Encoded:
    scope_spans = _field(b"\x12", len(messages.SCOPE) + size) + messages.SCOPE
    head = _field(b"\x0a", len(resource) + len(scope_spans) + size) + resource + scope_spans
    body = b"".join([head, *(piece.body for piece in pieces)])
    return Encoded(body, sum(piece.spans for piece in pieces))
