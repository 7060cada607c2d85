"""Imports the spans that the SDK's ConsoleSpanExporter prints, among a program's other output."""

import codecs
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, Final

from opentelemetry.trace import Link, TraceState

from otel_infer._model.records import Annotations, SpanEvent
from otel_infer._tools.importers import json_stream
from otel_infer._tools.importers.source import Source
from otel_infer._tools.importers.spans import (
    Span,
    SpanList,
    sampled_context,
    span_kind,
    span_node,
    span_status,
)
from otel_infer._tools.importers.values import JSON_DECODER, limit_depth, parse_hex_id, parse_uint

_KIND: Final = re.compile(rb'"kind": ?"SpanKind\.')
_CONTEXT: Final = re.compile(rb'"context": ?\{[^{}]{0,999}"trace_id": ?"0x')
# The second key is the first once a tool has sorted them.
_START: Final = re.compile(r'\{\s{0,99}"(?:name|attributes)":')
_SPAN_MARKER: Final = '"SpanKind.'
_MARGIN: Final = 128  # longer than either of those, and than a token that a cut could break
_STATE: Final = re.compile(r"\{key=(.*?), value=(.*?)\}['\"]")
_EPOCH: Final = datetime.fromtimestamp(0, UTC)


def recognises(head: bytes) -> bool:
    return bool(_KIND.search(head) and _CONTEXT.search(head))


def _time(text: Any) -> int:
    moment = datetime.fromisoformat(text)
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
    return parse_uint(since // timedelta(microseconds=1) * 1000, "a time")


def _attributes(attributes: Any) -> dict[str, Any]:
    return {key: limit_depth(value) for key, value in (attributes or {}).items()}


def _context(message: dict[str, Any]) -> tuple[int, int, str]:
    """Return the trace id, the span id and the trace state, which is printed as its repr."""
    ids = message["context"]
    state = ",".join(map("=".join, _STATE.findall(str(ids.get("trace_state"))[:512])))
    return parse_hex_id(ids["trace_id"], 16), parse_hex_id(ids["span_id"], 8), state


def _link(link: dict[str, Any]) -> Link:
    trace_id, span_id, state = _context(link)
    linked = sampled_context(trace_id, span_id, state=TraceState.from_header([state]))
    return Link(linked, _attributes(link.get("attributes")))


def _add_span(span: dict[str, Any], spans: SpanList) -> None:
    if not span["end_time"]:
        spans.left_out["spans that never ended"] += 1
        return
    status = span.get("status") or {}
    annotations = Annotations(
        _attributes(span.get("attributes")),
        span_status(status.get("status_code", 0), status.get("description", "")),
        tuple(
            SpanEvent(str(e["name"]), _time(e["timestamp"]), _attributes(e.get("attributes")))
            for e in span.get("events") or ()
        ),
        tuple(map(_link, span.get("links") or ())),
        kind=span_kind(span["kind"]),
    )
    resource = span.get("resource") or {}
    # Older SDKs print its attributes alone.
    resource = spans.resource(_attributes(resource.get("attributes", resource)))
    trace_id, span_id, state = _context(span)
    start, end = _time(span["start_time"]), _time(span["end_time"])
    node = span_node(span["name"], start, end, annotations, "start_time")
    parent_id = parse_hex_id(span.get("parent_id") or "", 8)
    spans.add(Span(node, trace_id, span_id, parent_id, resource, state=state))


class _Scanner:
    """Finds the JSON objects in a text. `damaged` counts the spans in the text that it skips."""

    def __init__(self, source: Source) -> None:
        self._source = source
        # Decoded first, so that each chunk is whole characters.
        self._chunks = map(str.encode, codecs.iterdecode(source.chunks(), "utf-8", "replace"))
        self._text, self._position = "", 0
        self.damaged = 0

    def objects(self) -> Iterator[dict[str, Any]]:
        while self._find_start():
            try:
                decoded, self._position = JSON_DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                rest = len(self._text) - error.pos
                if rest > _MARGIN and not error.msg.startswith("Unterminated"):
                    self._skip_to(self._position + 1)
                elif not self._fill():
                    self._handle_last_error(error)
            except RecursionError:
                limit = json_stream.MAX_DEPTH
                raise ValueError(f"nested deeper than the limit of {limit}") from None
            else:
                yield decoded

    def _handle_last_error(self, error: json.JSONDecodeError) -> None:
        if "\n" in self._text[error.pos :].rstrip():
            self._skip_to(self._position + 1)
        else:
            self._source.cut_off = True
            self._position = len(self._text)

    def _find_start(self) -> bool:
        while not (start := _START.search(self._text, self._position)):
            self._skip_to(max(self._position, len(self._text) - _MARGIN))
            if not self._fill():
                self._skip_to(len(self._text))
                return False
        self._skip_to(start.start())
        return True

    def _skip_to(self, position: int) -> None:
        end = position + len(_SPAN_MARKER) - 1
        self.damaged += self._text.count(_SPAN_MARKER, self._position, end)
        self._position = position

    def _fill(self) -> bool:
        unread = bytearray(self._text[self._position :].encode())
        if grown := json_stream.read_more(unread, self._chunks):
            self._text, self._position = unread.decode(), 0
        return grown


def read(source: Source, spans: SpanList) -> None:
    """Add the file's spans to `spans`."""
    scanner = _Scanner(source)
    for candidate in scanner.objects():
        if "context" in candidate and "start_time" in candidate:
            _add_span(candidate, spans)
    if scanner.damaged and not spans.spans:
        raise ValueError("other text breaks up the console's spans; remove any prefix of its lines")
    if scanner.damaged:
        spans.left_out["spans that other output broke up"] += scanner.damaged
