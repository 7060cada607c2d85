"""Encodes records as ExportTraceServiceRequest messages, without making span objects.

Protobuf messages can be joined end to end. So the fields of a span that never change are encoded
once, and the core fills in each job's ids and times between them.
"""

import mmap
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby, repeat, starmap
from typing import Any, Final, cast

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span
from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import SpanContext, TraceState

from otel_infer._core import core, native
from otel_infer._core.fallback.encode import varint
from otel_infer._delivery.caps import kept_entries
from otel_infer._exporters.otlp.settings import MAX_REQUEST_BYTES
from otel_infer._model import attributes as names
from otel_infer._model.job_cache import JobCache, encode_annotated
from otel_infer._model.jobs import SIZING_KEYS, Job, SizedJob, Sizing, span_attributes
from otel_infer._model.limits import Limits
from otel_infer._model.records import Annotations, GroupedJobs, GroupedRun, Record
from otel_infer._model.shapes import NamedShapes, input_shapes
from otel_infer._util.text import encodable
from otel_infer._util.threads import Thread, rest_if_due
from otel_infer._version import __version__

_ADDED_TO_EACH_JOB: Final = 2  # attributes: the model and the thread
# The runs that are grouped with a record share all its attributes but these.
_FIGURES: Final = (*names.RUN_FIGURES, names.STEP_INDEX)
_PER_RUN_KEYS: Final = (*_FIGURES, names.INPUT_SHAPES, names.JOBS_DROPPED)
_JOBS_PER_PIECE: Final = 4096
_MAX_UNSIZED_JOBS: Final = 16384
_REMOTENESS_KNOWN: Final = 0x100
_REMOTE: Final = 0x200
_MAX_CACHED_CHARACTERS: Final = 256
_UINT64: Final = 2**64 - 1
# Each after its tag: trace id, span id, start, end and flags.
_IDS_AND_TIMES: Final = struct.Struct("<2s16s2s8scQcQ2sI")
_FIGURE_KEYS: Final = {key: KeyValue(key=key).SerializeToString() for key in _FIGURES}
_SCOPE: Final = ScopeSpans(
    scope=InstrumentationScope(name=names.SCOPE_NAME, version=__version__)
).SerializeToString()


@dataclass(slots=True)
class Encoded:
    """A whole request, or a piece of one, and how many spans it holds."""

    body: bytes | memoryview
    spans: int


def split_in_half(request: Encoded) -> Iterator[Encoded]:
    """Split a request of ours, which has one resource and one scope."""
    middle = request.spans // 2
    for unwanted in (slice(middle, None), slice(middle)):
        message = ExportTraceServiceRequest.FromString(bytes(request.body))
        spans = message.resource_spans[0].scope_spans[0].spans
        del spans[unwanted]
        half = Encoded(message.SerializeToString(), len(spans))
        del message, spans  # Or they would stay in memory while the half is sent.
        yield half


def _field_header(tag: bytes, size: int) -> bytes:
    return tag + varint(size)


class OtlpEncoder:
    """Makes requests within a size limit, which only a span that is too large alone exceeds."""

    def __init__(
        self, max_request_bytes: int = MAX_REQUEST_BYTES, limits: Limits | None = None
    ) -> None:
        self._max_request_bytes = max_request_bytes
        self._buffer = mmap.mmap(-1, max_request_bytes, access=mmap.ACCESS_COPY)  # lazily paged in
        self._limits = limits or Limits()
        self._grouped_fields = lru_cache(maxsize=1024)(self._make_grouped_fields)
        self._job_cache = JobCache(self._plain_job_fields)
        self._unsized_fields = lru_cache(maxsize=_MAX_UNSIZED_JOBS)(self._make_unsized_fields)

    def _make_unsized_fields(self, job: Job) -> bytes | None:
        """Encode what no sizing changes, or return None if the limits must see the two together."""
        own = {key: one for key, one in span_attributes(job).items() if key not in SIZING_KEYS}
        plain = Annotations(own)
        is_whole = self._limits.apply(plain, own, _ADDED_TO_EACH_JOB + len(SIZING_KEYS)) is plain
        return _span_fields(job.name, plain) if is_whole else None

    def _plain_job_fields(self, job: Job) -> bytes:
        if isinstance(job, SizedJob) and (fields := self._unsized_fields(job._unsized)):
            return fields + _sizing_fields(job.sizing)
        plain = Annotations(span_attributes(job))
        return self._limited_job_fields(job.name, plain.attributes, plain)

    def _limited_job_fields(
        self, name: str, attributes: dict[str, Any], annotations: Annotations
    ) -> bytes:
        limited = self._limits.apply(annotations, attributes, _ADDED_TO_EACH_JOB)
        return _span_fields(name, limited)

    def requests(self, records: Iterable[Record]) -> Iterator[Encoded]:
        for request in self.borrowed_requests(records):
            yield Encoded(bytes(request.body), request.spans)

    def borrowed_requests(self, records: Iterable[Record]) -> Iterator[Encoded]:
        """Yield requests in one reused buffer. Fresh memory would cost more than the encoding."""
        for _, group in groupby(records, key=lambda record: id(record.resource)):
            yield from self._requests_of_one_resource(group)

    def _requests_of_one_resource(self, records: Iterator[Record]) -> Iterator[Encoded]:
        first = next(records)
        resource = _resource_fields(first.resource)
        start = end = len(_request_header(resource, self._max_request_bytes))
        room, spans = self._max_request_bytes - start, 0

        def request() -> Encoded:
            header = _request_header(resource, end - start)
            self._buffer[start - len(header) : start] = header
            return Encoded(memoryview(self._buffer)[start - len(header) : end], spans)

        for record in chain([first], records):
            for piece in self._pieces(record, room):
                if spans and end - start + len(piece.body) > room:
                    yield request()
                    end, spans = start, 0
                if len(piece.body) > room:
                    header = _request_header(resource, len(piece.body))
                    yield Encoded(header + piece.body, piece.spans)
                elif piece.spans:
                    self._buffer[end : end + len(piece.body)] = piece.body
                    end, spans = end + len(piece.body), spans + piece.spans
        if spans:
            yield request()

    def _grouped_pieces(self, record: Record, room: int) -> Iterator[Encoded]:
        shared = [item for item in record.run.attributes.items() if item[0] not in _PER_RUN_KEYS]
        described = record.name, tuple(shared), not record.model
        for (shapes, state, flags, jobs, threads), group in groupby(record.grouped, _what_is_alike):
            alike, fields = list(group), self._grouped_fields(described, shapes, state)
            spans = list(map(native.encode_run, alike, repeat(fields)))
            if len(body := b"".join(spans)) <= room:
                yield Encoded(body, len(spans))
            else:
                yield from map(Encoded, spans, repeat(1))
            if not jobs:
                continue
            prepared, per_thread = self._job_cache.of(jobs), tuple(map(_thread_fields, threads))
            rest = self._shared_job_fields(record.model, flags, state)
            for trace_id, span_id, _, _, _, _, offset, _, _, timed in alike:
                rest_if_due()
                entries, common = cast(GroupedJobs, timed)[1], _trace_field(trace_id) + rest
                yield from _job_pieces(prepared, entries, per_thread, common, span_id, offset, room)

    def _shared_job_fields(self, model: str, flags: int, state: str) -> bytes:
        model = model[: self._limits.span_value_length]
        return _cached_job_fields(state, _flags(flags, None), model)

    def _make_grouped_fields(
        self, described: Any, shapes: NamedShapes | None, state: str
    ) -> tuple[bytes, tuple[bytes, ...]]:
        """Encode a run but for its ids, times and figures, and name those that the limits allow."""
        name, attributes, is_stage = described
        attributes = dict(attributes)
        figures = _FIGURES if names.STEP_KIND in attributes else names.RUN_FIGURES
        attributes |= dict.fromkeys(() if is_stage else figures, 0)
        if measured := shapes and input_shapes(shapes):
            attributes[names.INPUT_SHAPES] = measured.text
        annotations = self._limits.apply(Annotations(attributes), attributes)
        allowed = annotations.attributes
        keys = tuple(
            b"" if allowed.pop(key, None) is None else field for key, field in _FIGURE_KEYS.items()
        )
        return Span(trace_state=state).SerializeToString() + _run_fields(name, annotations), keys

    def _pieces(self, record: Record, room: int) -> Iterator[Encoded]:
        """Yield a record's spans, parents first, in pieces of a request's `spans` field."""
        if record.owns_run_span:
            context, offset = record.span_context, record.wall_offset_ns
            ids = context.trace_id, context.span_id, context.trace_flags, record.parent
            times = record.start_ns + offset, record.end_ns + offset
            limited = self._limits.apply(record.run, record.run.attributes)
            span = _ids_and_times(*ids, *times, context.trace_state)
            span += _run_fields(record.name, limited)
            yield Encoded(_field_header(b"\x12", len(span)) + span, 1)
        if record.job_spans:
            yield from self._job_pieces_of(record, room)
        if record.grouped:
            yield from self._grouped_pieces(record, room)

    def _job_pieces_of(self, record: Record, room: int) -> Iterator[Encoded]:
        prepared: tuple[bytes | None, ...]
        prepared = encode_annotated(
            self._job_cache.of(record.jobs), record, self._limited_job_fields
        )
        if (kept := kept_entries(record)) is not None:
            prepared = tuple(part if i in kept else None for i, part in enumerate(prepared))
        run, offset = record.span_context, record.wall_offset_ns
        state = _state_header(run.trace_state)
        rest = self._shared_job_fields(record.model, run.trace_flags, state)
        timed = record.entries, tuple(map(_thread_fields, record.threads))
        common, has_gaps = _trace_field(run.trace_id) + rest, kept is not None
        yield from _job_pieces(prepared, *timed, common, run.span_id, offset, room, has_gaps)


def _what_is_alike(run: GroupedRun) -> tuple[Any, ...]:
    """Return a run's shapes, trace state, flags, jobs and threads."""
    _, _, flags, parent, _, _, _, _, shapes, timed = run
    state = "" if parent is None else _state_header(parent.trace_state)
    return (shapes, state, flags, timed[0], timed[2]) if timed else (shapes, state, 0, (), ())


def _trace_field(trace_id: int) -> bytes:
    return b"\x0a\x10" + trace_id.to_bytes(16)


def _job_pieces(
    prepared: tuple[bytes | None, ...],
    entries: bytes,
    per_thread: tuple[bytes, ...],
    common: bytes,
    span_id: int,
    offset_ns: int,
    room: int,
    has_gaps: bool = False,
    first: int = 0,
) -> Iterator[Encoded]:
    """Encode the jobs whose `prepared` fields are not None, halving any piece that is too large."""
    if len(prepared) <= _JOBS_PER_PIECE:
        body = core.encode_otlp(entries, first, prepared, per_thread, common, span_id, offset_ns)
        if len(body) <= room or len(prepared) == 1:
            yield Encoded(body, len(prepared) - (prepared.count(None) if has_gaps else 0))
            return
    half, rest = len(prepared) // 2, (per_thread, common, span_id, offset_ns, room, has_gaps)
    yield from _job_pieces(prepared[:half], entries, *rest, first)
    yield from _job_pieces(prepared[half:], entries, *rest, first + half)


def _request_header(resource: bytes, size: int) -> bytes:
    """Return all of a request that comes before so many bytes of spans."""
    scope_spans = _field_header(b"\x12", len(_SCOPE) + size) + _SCOPE
    return _field_header(b"\x0a", len(resource) + len(scope_spans) + size) + resource + scope_spans


def _set_value(target: AnyValue, value: object) -> None:
    """Set a value. The official encoder raises for a lone surrogate or a huge integer."""
    if isinstance(value, str):
        target.string_value = encodable(value)  # Attributes arrive unchecked, to spare the run.
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int):
        if -(2**63) <= value < 2**63:
            target.int_value = value
        else:
            target.string_value = hex(value)
    elif isinstance(value, float):
        target.double_value = value
    elif isinstance(value, bytes):
        target.bytes_value = value
    elif isinstance(value, Mapping):
        target.kvlist_value.SetInParent()
        _add_attributes(target.kvlist_value.values, value)
    elif isinstance(value, Sequence):
        target.array_value.SetInParent()
        for item in value:
            _set_value(target.array_value.values.add(), item)
    else:
        target.SetInParent()


def _add_attributes(target: Any, attributes: Mapping[str, object] | None) -> None:
    for key, value in (attributes or {}).items():
        _set_value(target.add(key=encodable(key)).value, value)


def _encode_attribute(key: str, value: object) -> bytes:
    span = Span()
    _add_attributes(span.attributes, {key: value})
    return span.SerializeToString()


_cached_attribute = lru_cache(maxsize=4096, typed=True)(_encode_attribute)


@lru_cache(maxsize=64)
def _figure_head(key: str, size: int) -> bytes:
    pair = _FIGURE_KEYS[key] + bytes([0x12, size + 1, 0x18])
    return bytes([0x4A, len(pair) + size]) + pair


def _figure_field(key: str, figure: int) -> bytes:
    number = varint(figure)
    return _figure_head(key, len(number)) + number


def _attribute_field(key: str, value: object) -> bytes:
    """Encode an attribute. Jobs share most of theirs, but each run has its own figures."""
    if key in _FIGURE_KEYS and type(value) is int and 0 <= value < 2**63:
        return _figure_field(key, value)
    is_short = type(value) is str and len(key) + len(value) < _MAX_CACHED_CHARACTERS
    is_cached = is_short or type(value) in (int, bool)
    return _cached_attribute(key, value) if is_cached else _encode_attribute(key, value)


def _flags(trace_flags: int, maybe_remote: SpanContext | None) -> int:
    remote = _REMOTE if maybe_remote is not None and maybe_remote.is_remote else 0
    return trace_flags & 0xFF | _REMOTENESS_KNOWN | remote


def _state_header(state: TraceState | None) -> str:
    return state.to_header() if state else ""


def _encode_span(span: Span, name: str, annotations: Annotations) -> bytes:
    """Encode a span's name, status, events, links and attributes, with what `span` holds."""
    span.name = name  # The names of spans and events were made encodable where they entered.
    # The official encoder sends an empty status too.
    span.status.SetInParent()
    if annotations.status is not None and not annotations.status.is_unset:
        span.status.code = annotations.status.status_code.value  # type: ignore[assignment]
        span.status.message = encodable(str(annotations.status.description or ""))
    for event in annotations.events:
        added = span.events.add(name=event.name, time_unix_nano=event.time_unix_ns & _UINT64)
        _add_attributes(added.attributes, event.attributes)
    for link in annotations.links:
        linked = span.links.add(
            trace_id=link.context.trace_id.to_bytes(16),
            span_id=link.context.span_id.to_bytes(8),
            trace_state=_state_header(link.context.trace_state),
            dropped_attributes_count=link.dropped_attributes,
            flags=_flags(link.context.trace_flags, link.context),
        )
        _add_attributes(linked.attributes, link.attributes)
    if annotations.kind is not None:
        span.kind = annotations.kind  # type: ignore[assignment]
    span.dropped_attributes_count = annotations.dropped_attributes
    span.dropped_events_count = annotations.dropped_events
    span.dropped_links_count = annotations.dropped_links
    return span.SerializeToString() + _attribute_fields(annotations)


def _attribute_fields(annotations: Annotations) -> bytes:
    return b"".join(starmap(_attribute_field, annotations.attributes.items()))


@lru_cache(maxsize=256)
def _cached_job_fields(state: str, flags: int, model: str) -> bytes:
    span = Span(trace_state=state, flags=flags, kind=Span.SPAN_KIND_INTERNAL)
    return span.SerializeToString() + _encode_attribute(names.MODEL_NAME, model)


@lru_cache(maxsize=256)
def _sizing_fields(sizing: Sizing) -> bytes:
    return _attribute_fields(Annotations(sizing.span_attributes()))


@lru_cache(maxsize=1024)
def _thread_fields(thread: Thread) -> bytes:
    return _encode_attribute(names.THREAD_ID, thread.id)


def _span_fields(name: str, annotations: Annotations, kind: Any = None) -> bytes:
    if len(name) < _MAX_CACHED_CHARACTERS and annotations == Annotations(annotations.attributes):
        return _plain_fields(name, kind) + _attribute_fields(annotations)
    return _encode_span(Span(kind=kind), name, annotations)


@lru_cache(maxsize=4096)  # Some runtimes make a job again for each shape of its input.
def _plain_fields(name: str, kind: Any) -> bytes:
    return _encode_span(Span(kind=kind), name, Annotations())


def _run_fields(name: str, annotations: Annotations) -> bytes:
    return _span_fields(name, annotations, Span.SPAN_KIND_INTERNAL)


def _ids_and_times(
    trace_id: int,
    span_id: int,
    flags: int,
    parent: SpanContext | None,
    start_unix_ns: int,
    end_unix_ns: int,
    state: TraceState | None,
) -> bytes:
    """Encode the fields that differ in every run. Packing is cheaper than building a message."""
    packed = _IDS_AND_TIMES.pack(
        *(b"\x0a\x10", trace_id.to_bytes(16), b"\x12\x08", span_id.to_bytes(8)),
        *(b"\x39", start_unix_ns, b"\x41", end_unix_ns, b"\x85\x01", _flags(flags, parent)),
    )
    if parent is not None:
        packed += b"\x22\x08" + parent.span_id.to_bytes(8)
    if state:
        packed += Span(trace_state=state.to_header()).SerializeToString()
    return packed


def _resource_fields(resource: Resource) -> bytes:
    """Encode all of a ResourceSpans but its spans."""
    message = ResourceSpans(schema_url=resource.schema_url)
    message.resource.SetInParent()
    _add_attributes(message.resource.attributes, resource.attributes)
    return message.SerializeToString()
