"""Encodes a run's jobs, by filling ids and times in between bytes that an exporter prepared."""

import struct
from collections.abc import Sequence
from typing import Final

from otel_infer._model.ids import job_span_id, job_span_ids
from otel_infer._model.records import ENTRY

# Span fields 2 and 4 (ids) and 7 and 8 (times), with their tags.
_OTLP_IDS_AND_TIMES: Final = struct.Struct("<2s8s2s8scQcQ")
_MASK: Final = 2**64 - 1


def varint(number: int) -> bytes:
    """Encode a number as protobuf does a length."""
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _rows(
    entries: bytes, prepared: Sequence[bytes | None], first: int, run_span_id: int
) -> "zip[tuple[int, bytes | None, tuple[int, ...]]]":
    """Pair each prepared part with its entry's span id and its entry."""
    last = first + len(prepared)
    if first < 0 or last * ENTRY.size > len(entries):
        raise ValueError("more prepared parts than entries")
    unpacked = ENTRY.iter_unpack(entries[first * ENTRY.size : last * ENTRY.size])
    return zip(job_span_ids(run_span_id, first, last), prepared, unpacked, strict=True)


def encode_otlp(
    entries: bytes,
    first: int,
    prepared: tuple[bytes | None, ...],
    per_thread: tuple[bytes, ...],
    common: bytes,
    run_span_id: int,
    offset_ns: int,
    /,
) -> bytes:
    """Encode the entries from `first` on, as the repeated `spans` field of OTLP's ScopeSpans.

    Each span is `common`, its ids and times, its part of `prepared` and its part of `per_thread`.
    An entry whose prepared part is None is left out.
    """
    pack, fixed = _OTLP_IDS_AND_TIMES.pack, len(common) + _OTLP_IDS_AND_TIMES.size
    heads: dict[int, bytes] = {}
    parts: list[bytes] = []
    last_parent, parent_id = None, b""
    for span_id, part, (start, end, parent, thread) in _rows(entries, prepared, first, run_span_id):
        if part is None:
            continue
        if parent != last_parent:
            last_parent, parent_id = parent, job_span_id(run_span_id, parent).to_bytes(8)
        tail = per_thread[thread]
        size = len(part) + len(tail)
        if size not in heads:
            heads[size] = b"\x12" + varint(fixed + size) + common
        start, end = start + offset_ns & _MASK, end + offset_ns & _MASK
        ids = span_id.to_bytes(8)
        packed = pack(b"\x12\x08", ids, b"\x22\x08", parent_id, b"\x39", start, b"\x41", end)
        parts += (heads[size], packed, part, tail)
    return b"".join(parts)


def encode_chrome(
    entries: bytes,
    first: int,
    prepared: tuple[bytes | None, ...],
    per_thread: tuple[bytes, ...],
    common: bytes,
    run_span_id: int,
    offset_ns: int,
    /,
) -> bytes:
    """Encode entries as Chrome trace events, from the same arguments as `encode_otlp`.

    A prepared part opens the event and its `args`; `common` adds to `args`; the part of
    `per_thread` closes the event.
    """
    template = b'%b%b"span_id":"%016x","parent_span_id":"%016x"},"ts":%d.%03d,"dur":%d.%03d%b'
    events = []
    for span_id, part, (start, end, parent, thread) in _rows(entries, prepared, first, run_span_id):
        if part is not None:
            ids = span_id, job_span_id(run_span_id, parent)
            times = *divmod(start + offset_ns & _MASK, 1000), *divmod(end - start & _MASK, 1000)
            events.append(template % (part, common, *ids, *times, per_thread[thread]))
    return b"".join(events)
