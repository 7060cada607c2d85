"""Imports otel-infer's own Chrome trace, whose slices carry their spans' ids."""

import re
from contextlib import suppress
from typing import Any

from opentelemetry.trace import Link, Status, StatusCode

from otel_infer._model.records import CHROME_TRACE_FORMAT, Annotations, SpanEvent
from otel_infer._tools.importers.chrome import ChromeReader, Slice
from otel_infer._tools.importers.runs import service_resource
from otel_infer._tools.importers.spans import Span, sampled_context, spans_to_trees
from otel_infer._tools.importers.tree import RunTree
from otel_infer._tools.importers.values import parse_int, parse_uint
from otel_infer._util.threads import Thread


def _restore_annotations(annotations: Annotations) -> None:
    """Take a span's status, events and links back out of the `args` that they were exported in."""
    pop = annotations.attributes.pop
    code, message = pop("otel.status_code", None), pop("otel.status_description", None)
    if code in ("OK", "ERROR"):
        description = str(message) if message and code == "ERROR" else None
        annotations.status = Status(StatusCode[code], description)
    annotations.events = tuple(
        SpanEvent(
            str(event["name"]),
            parse_uint(event["time_unix_ns"], "an event's time_unix_ns"),
            dict(event["attributes"]),
        )
        for event in pop("otel.events", ())
    )
    annotations.links = tuple(
        Link(sampled_context(_parse_id(link["trace_id"], 128), _parse_id(link["span_id"], 64)))
        for link in pop("otel.links", ())
    )
    for name in ("trace_id", "span_id", "parent_span_id"):
        if f"attribute.{name}" in annotations.attributes:
            annotations.attributes[name] = pop(f"attribute.{name}")


def _parse_id(text: Any, bits: int) -> int:
    with suppress(ValueError):
        if 0 <= (number := int(str(text), 16)) < 2**bits:
            return number
    raise ValueError(f"{str(text)[:40]!r} is not an id")


def to_trees(reader: ChromeReader, slices: list[Slice], header: dict[str, Any]) -> list[RunTree]:
    if parse_int(header.get("format", 0), "format") > CHROME_TRACE_FORMAT:
        raise ValueError(f"a newer otel-infer wrote it, in format {header['format']}")
    clock = reader.metadata_of("otel_infer_clock") or {}
    base = parse_int(clock.get("base_time_unix_ns", 0), "base_time_unix_ns")
    process = reader.metadata_of("process_name") or {}
    resource = service_resource(str(process.get("name", "otel-infer")))
    first_lanes = {item.node.thread.name: item.node.thread for item in reversed(slices)}
    spans: list[Span] = []
    events: list[Span] = []
    for item in slices:
        node, is_event = item.node, item.category == "event"
        node.start, node.end = node.start + base, node.end + base
        name = re.sub(r" \(lane \d+\)$", "", node.thread.name)
        name = name.removesuffix(" events") if is_event else name
        node.thread = first_lanes.get(name) or Thread(node.thread.id, name)
        pop = node.attributes.pop
        ids = (
            _parse_id(pop("trace_id"), 128),
            _parse_id(pop("span_id", 0), 64),
            _parse_id(pop("parent_span_id", 0), 64),
        )
        _restore_annotations(node.annotations)
        (events if is_event else spans).append(Span(node, *ids, resource))
    return spans_to_trees(spans, events)
