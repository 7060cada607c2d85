"""Turns records into ExportTraceServiceRequest messages, without making span objects."""

import mmap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby
from typing import Any, Final, cast

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_infer._core import core
from otel_infer._core.fallback.encode import varint
from otel_infer._delivery.caps import kept_entries
from otel_infer._exporters.otlp import messages
from otel_infer._exporters.otlp.settings import MAX_REQUEST_BYTES
from otel_infer._model import attributes as names
from otel_infer._model.job_cache import JobCache, annotated
from otel_infer._model.jobs import span_attributes
from otel_infer._model.limits import Limits
from otel_infer._model.records import Annotations, Record
from otel_infer._model.shapes import NamedShapes, input_shapes
from otel_infer._util.threads import Thread, rest_if_due

_ADDED_TO_EACH_JOB: Final = 2  # attributes: the model and the thread
# Of a record's attributes, the runs that are alike to it do not have these as they are.
_NOT_SHARED: Final = (names.CPU_NS, names.INPUT_SHAPES, names.JOBS_DROPPED)
_JOBS_A_PIECE: Final = 4096


@dataclass(slots=True)
class Encoded:
    body: bytes | memoryview
    spans: int


def halves(request: Encoded) -> Iterator[Encoded]:
    """Split a request of ours, which has one resource and one scope."""
    middle = request.spans // 2
    for unwanted in (slice(middle, None), slice(middle)):
        message = ExportTraceServiceRequest.FromString(bytes(request.body))
        spans = message.resource_spans[0].scope_spans[0].spans
        del spans[unwanted]
        half = Encoded(message.SerializeToString(), len(spans))
        del message, spans
        yield half


def _field(tag: bytes, size: int) -> bytes:
    return tag + varint(size)


class OtlpEncoder:
    def __init__(
        self, max_request_bytes: int = MAX_REQUEST_BYTES, limits: Limits | None = None
    ) -> None:
        self._max_request_bytes = max_request_bytes
        self._memory = mmap.mmap(-1, max_request_bytes, access=mmap.ACCESS_COPY)  # as it is touched
        self._limits = limits or Limits()
        self._alike_fields = lru_cache(maxsize=1024)(self._make_alike_fields)
        self._prepared = JobCache(
            lambda job: self._job_fields(job.name, span_attributes(job), Annotations())
        )

    def _job_fields(self, name: str, attributes: dict[str, Any], own: Annotations) -> bytes:
        return messages.job_fields(name, self._limits.applied(own, attributes, _ADDED_TO_EACH_JOB))

    def _run_fields(self, name: str, own: Annotations) -> bytes:
        return messages.run_fields(name, self._limits.applied(own, own.attributes))

    def requests(self, records: Iterable[Record]) -> Iterator[Encoded]:
        """Each is within the size limit, unless one span alone is not."""
        for request in self.borrowed_requests(records):
            yield Encoded(bytes(request.body), request.spans)

    def borrowed_requests(self, records: Iterable[Record]) -> Iterator[Encoded]:
        """Each body is overwritten by the next. Fresh memory would cost more than the encoding."""
        for _, group in groupby(records, key=lambda record: id(record.resource)):
            yield from self._requests_of_one_resource(group)

    def _requests_of_one_resource(self, records: Iterator[Record]) -> Iterator[Encoded]:
        first = next(records)
        resource = messages.resource_fields(first.resource)
        start = end = len(_head(resource, self._max_request_bytes))
        room, spans = self._max_request_bytes - start, 0

        def request() -> Encoded:
            head = _head(resource, end - start)
            self._memory[start - len(head) : start] = head
            return Encoded(memoryview(self._memory)[start - len(head) : end], spans)

        for record in chain([first], records):
            for piece in self._pieces(record, room):
                if spans and end - start + len(piece.body) > room:
                    yield request()
                    end, spans = start, 0
                if len(piece.body) > room:
                    yield Encoded(_head(resource, len(piece.body)) + piece.body, piece.spans)
                elif piece.spans:
                    self._memory[end : end + len(piece.body)] = piece.body
                    end, spans = end + len(piece.body), spans + piece.spans
        if spans:
            yield request()

    def _alike(self, record: Record, room: int) -> Iterator[Encoded]:
        shared = [item for item in record.run.attributes.items() if item[0] not in _NOT_SHARED]
        described = record.name, tuple(shared)
        for *place, start, end, offset, cpu_ns, shapes, jobs in record.alike:
            trace_id, span_id, flags, parent = cast(tuple[int, int, int, Any], place)
            state = parent and parent.trace_state
            times = start + offset, end + offset
            span = messages.place_of_run(trace_id, span_id, flags, parent, *times, state)
            fields, has_cpu = self._alike_fields(described, shapes)
            span += (
                fields + messages.cpu_field(cpu_ns) if has_cpu and cpu_ns is not None else fields
            )
            yield Encoded(_field(b"\x12", len(span)) + span, 1)
            if jobs is not None:
                rest_if_due()
                common = self._common_to_jobs(record.model, trace_id, flags, state)
                prepared = self._prepared.of(jobs[0])
                yield from _job_pieces(prepared, *jobs[1:], common, span_id, offset, room)

    def _common_to_jobs(self, model: str, trace_id: int, flags: int, state: Any) -> bytes:
        model = model[: self._limits.span_value_length]
        return messages.fields_common_to_jobs(trace_id, flags, state, model)

    def _make_alike_fields(self, described: Any, shapes: NamedShapes | None) -> tuple[bytes, bool]:
        """Return all but a run's place and CPU time, and whether the limits leave room for that."""
        name, attributes = described
        attributes = {**dict(attributes), names.CPU_NS: 0}
        if measured := shapes and input_shapes(shapes):
            attributes[names.INPUT_SHAPES] = measured.text
        own = self._limits.applied(Annotations(attributes), attributes)
        has_cpu = own.attributes.pop(names.CPU_NS, None) is not None
        return messages.run_fields(name, own), has_cpu

    def _pieces(self, record: Record, room: int) -> Iterator[Encoded]:
        """Runs of the `spans` field, parents first."""
        if record.owns_run_span:
            own, offset = record.span_context, record.wall_offset_ns
            ids = own.trace_id, own.span_id, own.trace_flags, record.parent
            times = record.start_ns + offset, record.end_ns + offset
            span = messages.place_of_run(*ids, *times, own.trace_state)
            span += self._run_fields(record.name, record.run)
            yield Encoded(_field(b"\x12", len(span)) + span, 1)
        if record.job_spans:
            yield from self._jobs(record, room)
        if record.alike:
            yield from self._alike(record, room)

    def _jobs(self, record: Record, room: int) -> Iterator[Encoded]:
        prepared: tuple[bytes | None, ...]
        prepared = annotated(self._prepared.of(record.jobs), record, self._job_fields)
        if (kept := kept_entries(record)) is not None:
            prepared = tuple(part if i in kept else None for i, part in enumerate(prepared))
        own, offset = record.span_context, record.wall_offset_ns
        common = self._common_to_jobs(record.model, own.trace_id, own.trace_flags, own.trace_state)
        timed = record.entries, record.threads
        yield from _job_pieces(prepared, *timed, common, own.span_id, offset, room)


def _job_pieces(
    prepared: tuple[bytes | None, ...],
    entries: bytes,
    threads: Sequence[Thread],
    common: bytes,
    span_id: int,
    offset_ns: int,
    room: int,
) -> Iterator[Encoded]:
    per_thread = tuple(map(messages.thread_fields, threads))
    waiting = [(at, _JOBS_A_PIECE) for at in reversed(range(0, len(prepared), _JOBS_A_PIECE))]
    while waiting:
        first, count = waiting.pop()
        parts = prepared[first : first + count]
        body = core.encode_otlp(entries, first, parts, per_thread, common, span_id, offset_ns)
        if len(body) <= room or len(parts) == 1:
            yield Encoded(body, len(parts) - (0 if all(parts) else parts.count(None)))
        else:
            half = len(parts) // 2
            waiting += (first + half, len(parts) - half), (first, half)


def _head(resource: bytes, size: int) -> bytes:
    """Return all of a request that comes before so many bytes of spans."""
    scope_spans = _field(b"\x12", len(messages.SCOPE) + size) + messages.SCOPE
    return _field(b"\x0a", len(resource) + len(scope_spans) + size) + resource + scope_spans
