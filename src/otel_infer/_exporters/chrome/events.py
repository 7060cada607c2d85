"""The text of Chrome trace events. Each begins with the comma that parts it from the last."""

from collections.abc import Mapping
from typing import Any, Final

import msgspec

from otel_infer._model.records import Annotations
from otel_infer._util.text import encodable

_LARGEST_EXACT_INTEGER: Final = 2**63 - 1


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return encodable(str.__str__(value))
    if isinstance(value, bool) or value is None:
        return value
    if isinstance(value, int):
        return int(value) if abs(value) <= _LARGEST_EXACT_INTEGER else hex(value)
    if isinstance(value, float):
        # JSON has no NaN or infinity.
        return float(value) if value - value == 0 else str(float(value))
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.hex() if isinstance(value, bytes) else encodable(str(value))


def encode(value: object) -> bytes:
    """Raw UTF-8: Perfetto refuses the surrogate escapes that `json.dumps` writes for emoji."""
    return msgspec.json.encode(_plain(value))


def members(attributes: Mapping[str, Any]) -> bytes:
    """Members of a JSON object, to be followed by more."""
    return encode(attributes)[1:-1] + b"," if attributes else b""


def slice_head(category: str, name: str, attributes: Mapping[str, Any], own: Annotations) -> bytes:
    """A slice, up to the ids in its `args`."""
    args = dict(attributes)
    for reserved in ("trace_id", "span_id", "parent_span_id"):
        if reserved in args:
            args[f"attribute.{reserved}"] = args.pop(reserved)
    if own.status is not None and not own.status.is_unset:
        args["otel.status_code"] = own.status.status_code.name
        if own.status.description:
            args["otel.status_description"] = own.status.description
    if own.events:
        args["otel.events"] = [
            {"name": e.name, "time_unix_ns": str(e.time_unix_ns), "attributes": e.attributes}
            for e in own.events
        ]
    if own.links:
        args["otel.links"] = [
            {"trace_id": f"{link.context.trace_id:032x}", "span_id": f"{link.context.span_id:016x}"}
            for link in own.links
        ]
    start = b',\n{"name":%b,"cat":"%b","ph":"X","args":{' % (encode(name), category.encode())
    return start + members(args)


def microseconds(nanoseconds: int) -> bytes:
    return b"%d.%03d" % divmod(nanoseconds, 1000)


def slice_rest(
    trace_id: int, span_id: int | None, parent_id: int | None, start: int, end: int
) -> bytes:
    """What follows `slice_head`, up to the track."""
    ids = b'"trace_id":"%032x"' % trace_id
    if span_id is not None:
        ids += b',"span_id":"%016x"' % span_id
    if parent_id is not None:
        ids += b',"parent_span_id":"%016x"' % parent_id
    return ids + b'},"ts":%b,"dur":%b' % (microseconds(start), microseconds(end - start))


def metadata(name: str, pid: int, tid: int, args: Mapping[str, Any]) -> bytes:
    return b",\n" + encode({"name": name, "ph": "M", "pid": pid, "tid": tid, "args": args})
