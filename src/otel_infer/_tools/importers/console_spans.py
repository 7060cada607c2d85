"""What the Python SDK's ConsoleSpanExporter prints, among whatever else the program does."""

import codecs
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, Final

from opentelemetry.trace import Link, Status, StatusCode, TraceState

from otel_infer._model.records import Annotations, SpanEvent
from otel_infer._tools.importers import json_stream
from otel_infer._tools.importers.source import Source
from otel_infer._tools.importers.span_list import SpanList, enum, hex_id, node, span_kind
from otel_infer._tools.importers.spans import Span, context
from otel_infer._tools.importers.tree import natural_number, shallow
from otel_infer._util.text import encodable

_KIND: Final = re.compile(rb'"kind": ?"SpanKind\.')
_CONTEXT: Final = re.compile(rb'"context": ?\{[^{}]{0,999}"trace_id": ?"0x')
# The second key is the first once a tool has sorted them.
_START: Final = re.compile(r'\{\s{0,99}"(?:name|attributes)":')
_ONCE_A_SPAN: Final = '"SpanKind.'
_MARGIN: Final = 128  # longer than either of those, and than a token that a cut could break
_STATE: Final = re.compile(r"\{key=(.*?), value=(.*?)\}['\"]")
_EPOCH: Final = datetime.fromtimestamp(0, UTC)
_decode_at: Final = json.JSONDecoder().raw_decode


def recognises(head: bytes) -> bool:
    return bool(_KIND.search(head) and _CONTEXT.search(head))


def _time(text: Any) -> int:
    moment = datetime.fromisoformat(text)
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
    return natural_number(since // timedelta(microseconds=1) * 1000, "a time")


def _attributes(attributes: Any) -> dict[str, Any]:
    """Python's json, unlike msgspec, lets lone surrogates through."""
    return {
        encodable(key): encodable(value) if isinstance(value, str) else shallow(value)
        for key, value in (attributes or {}).items()
    }


def _context(message: dict[str, Any]) -> tuple[int, int, str]:
    """The trace's state is printed as Python shows it."""
    ids = message["context"]
    state = ",".join(map("=".join, _STATE.findall(str(ids.get("trace_state"))[:512])))
    return hex_id(ids["trace_id"], 16), hex_id(ids["span_id"], 8), state


def _link(link: dict[str, Any]) -> Link:
    trace_id, span_id, state = _context(link)
    linked = context(trace_id, span_id, state=TraceState.from_header([state]))
    return Link(linked, _attributes(link.get("attributes")))


def _add(span: dict[str, Any], found: SpanList) -> None:
    if not span["end_time"]:
        found.left_out["spans that never ended"] += 1
        return
    status = span.get("status") or {}
    code = StatusCode(enum(status.get("status_code", 0), ("UNSET", "OK", "ERROR")))
    message = str(status.get("description", "")) if code is StatusCode.ERROR else None
    own = Annotations(
        _attributes(span.get("attributes")),
        None if code is StatusCode.UNSET else Status(code, message),
        tuple(
            SpanEvent(str(e["name"]), _time(e["timestamp"]), _attributes(e.get("attributes")))
            for e in span.get("events") or ()
        ),
        tuple(map(_link, span.get("links") or ())),
        kind=span_kind(span["kind"]),
    )
    resource = span.get("resource") or {}
    # Older SDKs print its attributes alone.
    resource = found.resource(_attributes(resource.get("attributes", resource)))
    trace_id, span_id, state = _context(span)
    timed = node(
        span["name"], _time(span["start_time"]), _time(span["end_time"]), own, "start_time"
    )
    parent_id = hex_id(span.get("parent_id") or "", 8)
    found.add(Span(timed, trace_id, span_id, parent_id, resource, state=state))


class _Scanner:
    """Finds the JSON objects in a text. `damaged` counts the spans in all that it steps over."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._chunks = codecs.iterdecode(source.chunks(), "utf-8", "replace")
        self._text, self._at = "", 0
        self.damaged = 0

    def objects(self) -> Iterator[dict[str, Any]]:
        while self._find_start():
            try:
                found, self._at = _decode_at(self._text, self._at)
            except json.JSONDecodeError as error:
                rest = len(self._text) - error.pos
                if rest > _MARGIN and not error.msg.startswith("Unterminated"):
                    self._step_to(self._at + 1)
                elif not self._fill():
                    self._at_the_end(error)
            except RecursionError:
                limit = json_stream.MAX_DEPTH
                raise ValueError(f"nested deeper than the limit of {limit}") from None
            else:
                yield found

    def _at_the_end(self, error: json.JSONDecodeError) -> None:
        if "\n" in self._text[error.pos :].rstrip():
            self._step_to(self._at + 1)
        else:
            self._source.cut_off = True
            self._at = len(self._text)

    def _find_start(self) -> bool:
        while not (start := _START.search(self._text, self._at)):
            self._step_to(max(self._at, len(self._text) - _MARGIN))
            if not self._fill():
                self._step_to(len(self._text))
                return False
        self._step_to(start.start())
        return True

    def _step_to(self, position: int) -> None:
        self.damaged += self._text.count(_ONCE_A_SPAN, self._at, position + len(_ONCE_A_SPAN) - 1)
        self._at = position

    def _fill(self) -> bool:
        """Doubles what is left, so that a large span is not decoded over and over."""
        parts = [self._text[self._at :]]
        if (wanted := len(parts[0])) > json_stream.MAX_ELEMENT_BYTES:
            raise ValueError(f"it is over the limit of {json_stream.MAX_ELEMENT_BYTES >> 20} MiB")
        for chunk in self._chunks:
            parts.append(chunk)
            if (wanted := wanted - len(chunk)) <= 0:
                break
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1


def read(source: Source, found: SpanList) -> None:
    """Raises ValueError, TypeError, KeyError or AttributeError for a span that cannot be used."""
    scanner = _Scanner(source)
    for one in scanner.objects():
        if "context" in one and "start_time" in one:
            _add(one, found)
    if scanner.damaged and not found.spans:
        raise ValueError("other text breaks up the console's spans; remove any prefix of its lines")
    if scanner.damaged:
        found.left_out["spans that other output broke up"] += scanner.damaged
