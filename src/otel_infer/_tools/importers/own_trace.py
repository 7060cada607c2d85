"""Our own Chrome trace."""

import re
from contextlib import suppress
from typing import Any

from opentelemetry.trace import Link, Status, StatusCode

from otel_infer._model.records import CHROME_TRACE_FORMAT, Annotations, SpanEvent
from otel_infer._tools.importers import spans
from otel_infer._tools.importers.chrome import ChromeReader, Slice
from otel_infer._tools.importers.tree import Tree, natural_number, service, whole_number
from otel_infer._util.threads import Thread


def _restore(own: Annotations) -> None:
    """Take back out of `args` what the exporter put there."""
    take = own.attributes.pop
    code, message = take("otel.status_code", None), take("otel.status_description", None)
    if code in ("OK", "ERROR"):
        own.status = Status(StatusCode[code], str(message) if message and code == "ERROR" else None)
    own.events = tuple(
        SpanEvent(
            str(event["name"]),
            natural_number(event["time_unix_ns"], "an event's time_unix_ns"),
            dict(event["attributes"]),
        )
        for event in take("otel.events", ())
    )
    own.links = tuple(
        Link(spans.context(_id(link["trace_id"], 128), _id(link["span_id"], 64)))
        for link in take("otel.links", ())
    )
    for name in ("trace_id", "span_id", "parent_span_id"):
        if f"attribute.{name}" in own.attributes:
            own.attributes[name] = take(f"attribute.{name}")


def _id(text: Any, bits: int) -> int:
    with suppress(ValueError):
        if 0 <= (number := int(str(text), 16)) < 2**bits:
            return number
    raise ValueError(f"{str(text)[:40]!r} is not an id")


def to_trees(reader: ChromeReader, slices: list[Slice], about: dict[str, Any]) -> list[Tree]:
    if whole_number(about.get("format", 0), "format") > CHROME_TRACE_FORMAT:
        raise ValueError(f"a newer otel-infer wrote it, in format {about['format']}")
    clock = reader.about("otel_infer_clock") or {}
    base = whole_number(clock.get("base_time_unix_ns", 0), "base_time_unix_ns")
    resource = service(str((reader.about("process_name") or {}).get("name", "otel-infer")))
    first_lanes = {one.node.thread.name: one.node.thread for one in reversed(slices)}
    found: tuple[list[spans.Span], list[spans.Span]] = [], []
    for one in slices:
        node, is_event = one.node, one.category == "event"
        node.start, node.end = node.start + base, node.end + base
        name = re.sub(r" \(lane \d+\)$", "", node.thread.name)
        name = name.removesuffix(" events") if is_event else name
        node.thread = first_lanes.get(name) or Thread(node.thread.id, name)
        take = node.own.attributes.pop
        ids = (
            _id(take("trace_id"), 128),
            _id(take("span_id", 0), 64),
            _id(take("parent_span_id", 0), 64),
        )
        _restore(node.own)
        found[is_event].append(spans.Span(node, *ids, resource))
    return spans.to_trees(*found)
