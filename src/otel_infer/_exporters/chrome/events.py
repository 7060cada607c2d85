"""Encodes Chrome trace events. Each begins with the comma that parts it from the one before."""

import math
from collections.abc import Mapping
from typing import Any, Final

import msgspec

from otel_infer._model.records import Annotations
from otel_infer._util.text import encodable

_MAX_EXACT_INTEGER: Final = 2**63 - 1


def _jsonable(value: Any) -> Any:
    if isinstance(value, bool) or value is None:
        return value
    if isinstance(value, int):
        return int(value) if abs(value) <= _MAX_EXACT_INTEGER else hex(value)
    if isinstance(value, float):
        # JSON has no NaN or infinity.
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, Mapping):
        return {_jsonable(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, bytes):
        return value.hex()
    # Attributes, and the names of threads and of other tracers' spans, arrive unchecked.
    return encodable(str.__str__(value) if isinstance(value, str) else str(value))


def encode(value: object) -> bytes:
    """Encode JSON in raw UTF-8. Perfetto refuses the escapes that `json.dumps` uses for emoji."""
    return msgspec.json.encode(_jsonable(value))


def slice_head(
    category: str, name: str, attributes: Mapping[str, Any], annotations: Annotations
) -> bytes:
    """Encode a slice up to the ids in its `args`: the part that is the same in every run."""
    args = dict(attributes)
    for reserved in ("trace_id", "span_id", "parent_span_id"):
        if reserved in args:
            args[f"attribute.{reserved}"] = args.pop(reserved)
    if annotations.status is not None and not annotations.status.is_unset:
        args["otel.status_code"] = annotations.status.status_code.name
        if annotations.status.description:
            args["otel.status_description"] = annotations.status.description
    if annotations.events:
        args["otel.events"] = [
            {"name": e.name, "time_unix_ns": str(e.time_unix_ns), "attributes": e.attributes}
            for e in annotations.events
        ]
    if annotations.links:
        args["otel.links"] = [
            {"trace_id": f"{link.context.trace_id:032x}", "span_id": f"{link.context.span_id:016x}"}
            for link in annotations.links
        ]
    start = b',\n{"name":%b,"cat":"%b","ph":"X","args":{' % (encode(name), category.encode())
    return start + encode(args)[1:-1] + b"," if args else start


def microseconds(nanoseconds: int) -> bytes:
    return b"%d.%03d" % divmod(nanoseconds, 1000)


def slice_rest(
    trace_id: int, span_id: int | None, parent_id: int | None, start: int, end: int
) -> bytes:
    """Encode a slice's ids and times, which go between `slice_head` and the track."""
    ids = b'"trace_id":"%032x"' % trace_id
    if span_id is not None:
        ids += b',"span_id":"%016x"' % span_id
    if parent_id is not None:
        ids += b',"parent_span_id":"%016x"' % parent_id
    return ids + b'},"ts":%b,"dur":%b' % (microseconds(start), microseconds(end - start))


def metadata(name: str, pid: int, tid: int, args: Mapping[str, Any]) -> bytes:
    return b",\n" + encode({"name": name, "ph": "M", "pid": pid, "tid": tid, "args": args})
