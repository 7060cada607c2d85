"""The parts of a span that the core does not encode.

Protobuf messages can be joined end to end, so each function encodes only some fields of a Span.
"""

import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import starmap
from typing import Any, Final

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span
from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import SpanContext, TraceState

from otel_infer._core.fallback.encode import varint
from otel_infer._model import attributes as names
from otel_infer._model.records import Annotations
from otel_infer._util.text import encodable
from otel_infer._util.threads import Thread
from otel_infer._version import __version__

_REMOTENESS_KNOWN: Final = 0x100
_REMOTE: Final = 0x200
_SHORT_TEXT: Final = 256
_UINT64: Final = 2**64 - 1
# Each after its tag: trace id, span id, start, end and flags.
_PLACE: Final = struct.Struct("<2s16s2s8scQcQ2sI")
_CPU_KEY: Final = KeyValue(key=names.CPU_NS).SerializeToString()

SCOPE: Final = ScopeSpans(
    scope=InstrumentationScope(name=names.SCOPE_NAME, version=__version__)
).SerializeToString()


def _set_value(target: AnyValue, value: object) -> None:
    """The official encoder's is private, and raises for a lone surrogate or a huge integer."""
    if isinstance(value, str):
        target.string_value = encodable(value)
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


_remembered_attribute = lru_cache(maxsize=4096, typed=True)(_encode_attribute)


def cpu_field(cpu_ns: int) -> bytes:
    number = varint(cpu_ns)
    pair = _CPU_KEY + bytes([0x12, len(number) + 1, 0x18]) + number
    return bytes([0x4A, len(pair)]) + pair


def _attribute_field(key: str, value: object) -> bytes:
    """Jobs have most of theirs in common, and every run has a CPU time of its own."""
    if key is names.CPU_NS and type(value) is int and 0 <= value < 2**63:
        return cpu_field(value)
    is_short = type(value) is str and len(key) + len(value) < _SHORT_TEXT
    plain = is_short or type(value) in (int, bool)
    return _remembered_attribute(key, value) if plain else _encode_attribute(key, value)


def _flags(trace_flags: int, maybe_remote: SpanContext | None) -> int:
    remote = _REMOTE if maybe_remote is not None and maybe_remote.is_remote else 0
    return trace_flags & 0xFF | _REMOTENESS_KNOWN | remote


def _state_of(context: SpanContext) -> str:
    return context.trace_state.to_header() if context.trace_state else ""


def _describe(span: Span, name: str, own: Annotations) -> bytes:
    """All but its attributes."""
    span.name = encodable(name)
    # The official encoder sends an empty status too.
    span.status.SetInParent()
    if own.status is not None and not own.status.is_unset:
        span.status.code = own.status.status_code.value  # type: ignore[assignment]
        span.status.message = encodable(str(own.status.description or ""))
    for event in own.events:
        added = span.events.add(
            name=encodable(event.name), time_unix_nano=event.time_unix_ns & _UINT64
        )
        _add_attributes(added.attributes, event.attributes)
    for link in own.links:
        linked = span.links.add(
            trace_id=link.context.trace_id.to_bytes(16),
            span_id=link.context.span_id.to_bytes(8),
            trace_state=_state_of(link.context),
            dropped_attributes_count=link.dropped_attributes,
            flags=_flags(link.context.trace_flags, link.context),
        )
        _add_attributes(linked.attributes, link.attributes)
    if own.kind is not None:
        span.kind = own.kind  # type: ignore[assignment]
    span.dropped_attributes_count = own.dropped_attributes
    span.dropped_events_count = own.dropped_events
    span.dropped_links_count = own.dropped_links
    return span.SerializeToString()


def _attribute_fields(own: Annotations) -> bytes:
    return b"".join(starmap(_attribute_field, own.attributes.items()))


def job_fields(name: str, own: Annotations) -> bytes:
    return _describe(Span(), name, own) + _attribute_fields(own)


def fields_common_to_jobs(trace_id: int, flags: int, state: TraceState | None, model: str) -> bytes:
    rest = _common_to_runs(state.to_header() if state else "", _flags(flags, None), model)
    return b"\x0a\x10" + trace_id.to_bytes(16) + rest


@lru_cache(maxsize=256)
def _common_to_runs(state: str, flags: int, model: str) -> bytes:
    span = Span(trace_state=state, flags=flags, kind=Span.SPAN_KIND_INTERNAL)
    return span.SerializeToString() + _encode_attribute(names.MODEL_NAME, model)


@lru_cache(maxsize=1024)
def thread_fields(thread: Thread) -> bytes:
    return _encode_attribute(names.THREAD_ID, thread.id)


def run_fields(name: str, own: Annotations) -> bytes:
    if len(name) < _SHORT_TEXT and own == Annotations(own.attributes):
        return _of_a_plain_run(name) + _attribute_fields(own)
    return _describe(Span(kind=Span.SPAN_KIND_INTERNAL), name, own) + _attribute_fields(own)


@lru_cache(maxsize=256)
def _of_a_plain_run(name: str) -> bytes:
    return _describe(Span(kind=Span.SPAN_KIND_INTERNAL), name, Annotations())


def place_of_run(
    trace_id: int,
    span_id: int,
    flags: int,
    parent: SpanContext | None,
    start_unix_ns: int,
    end_unix_ns: int,
    state: TraceState | None,
) -> bytes:
    """The fields that differ in every run. Packing them is cheaper than building a message."""
    packed = _PLACE.pack(
        *(b"\x0a\x10", trace_id.to_bytes(16), b"\x12\x08", span_id.to_bytes(8)),
        *(b"\x39", start_unix_ns, b"\x41", end_unix_ns, b"\x85\x01", _flags(flags, parent)),
    )
    if parent is not None:
        packed += b"\x22\x08" + parent.span_id.to_bytes(8)
    if state:
        packed += Span(trace_state=state.to_header()).SerializeToString()
    return packed


def resource_fields(resource: Resource) -> bytes:
    """All of a ResourceSpans but its spans."""
    message = ResourceSpans(schema_url=resource.schema_url)
    message.resource.SetInParent()
    _add_attributes(message.resource.attributes, resource.attributes)
    return message.SerializeToString()
