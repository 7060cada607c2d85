"""Recognises a file by its content, and hands each part to its format's reader."""

import struct
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Final

from otel_infer._tools.importers import (
    chrome,
    console_spans,
    jaeger_json,
    onnxruntime_events,
    onnxruntime_profile,
    otlp_json,
    totals,
    triton_trace,
    unsupported,
)
from otel_infer._tools.importers.json_stream import CutOffError, JsonStream
from otel_infer._tools.importers.source import ImportOptions, Source
from otel_infer._tools.importers.span_list import SpanList
from otel_infer._util.errors import ProfileError
from otel_infer._util.text import one_line

_FORMATS: Final = (
    "a Chrome trace, an ONNX Runtime profile or OTLP JSON, nor spans from Jaeger, Tempo, Triton or"
    " the console, nor the per-layer totals of trtexec or benchmark_app"
)
_HEAD_BYTES: Final = 2**16
_MALFORMED: Final = (
    ValueError,
    TypeError,
    KeyError,
    AttributeError,
    OverflowError,
    struct.error,
    RecursionError,
)


@contextmanager
def malformed(source: Source, place: Callable[[], str]) -> Iterator[None]:
    """Turns what a reader raises into a ProfileError."""
    try:
        yield
    except _MALFORMED as error:
        cause = one_line(error)
        if isinstance(error, KeyError):
            cause = f"{error} is missing"
        elif isinstance(error, TypeError | AttributeError):
            cause = f"a field has the wrong type ({cause})"
        raise source.error(place(), cause) from None


class Contents:
    """After `read`, which raises ProfileError, one of the readers holds the file."""

    def __init__(self, source: Source, asked: ImportOptions) -> None:
        self.chrome = chrome.ChromeReader()
        self.spans = SpanList()
        self.onnxruntime: onnxruntime_profile.OnnxRuntimeReader | None = None
        self.triton: triton_trace.TritonReader | None = None
        self.header: dict[str, Any] = {}
        self.in_whole_traces = False  # so that a cut leaves no run in part
        self._source = source
        self._asked = asked

    def read(self) -> None:
        source, head = self._source, self._source.head()
        if console_spans.recognises(head):
            with self._reading_spans():
                console_spans.read(source, self.spans)
            whole = len(self.spans.spans)
        elif totals.recognises(head[:_HEAD_BYTES]):
            found = totals.read(source.chunks(), source, self._asked.model)
            raise totals.OnlyTotalsError(found, source.path)
        elif refusal := unsupported.refusal(source):
            raise ProfileError(f"{source.path}: {refusal}")
        else:
            whole = self._read_json(JsonStream(source))
        if source.cut_off:
            source.warn(f"cut off; read the {whole} events that are whole")

    def _read_json(self, stream: JsonStream) -> int:
        """Returns how many events or spans it read."""
        if stream.peek() not in (b"[", b"{"):
            raise stream.error(f"not {_FORMATS}" if stream.peek() else "the file is empty")
        recognised = stream.peek() == b"["
        try:
            if recognised:
                self._read_array(stream)
            while stream.peek() == b"{":
                recognised |= self._read_object(stream)
        except CutOffError:
            self._source.cut_off = recognised = True
        if not self._source.cut_off and stream.peek().strip(b"\0\x1a"):
            raise stream.error("not JSON: there is more after its end")
        if not recognised:
            raise self._source.error("the top level", f"not {_FORMATS}")
        if self._source.cut_off and not (stream.elements or self.spans.spans):
            raise stream.error("the file is cut off before its first whole event")
        return len(self.spans.spans) or stream.elements

    def _read_array(self, stream: JsonStream) -> None:
        head = stream.head()
        if otlp_json.is_array_of_requests(head) or jaeger_json.is_array_of_responses(head):
            for _ in stream.items():
                self._read_object(stream)
        elif jaeger_json.is_array_of_traces(head):
            self._read_jaeger(stream)
        elif triton_trace.recognises(head):
            self._read_triton(stream)
        else:
            self._read_events(stream)

    def _read_object(self, stream: JsonStream, wrapped: bool = False) -> bool:
        recognised, fields = False, {}
        for key in stream.keys():  # noqa: SIM118
            if key == "traceEvents":
                self._read_events(stream)
            elif key in otlp_json.KEYS:
                self._read_otlp(stream)
            elif key == "data" and jaeger_json.is_array_of_traces(stream.head()):
                self._read_jaeger(stream)
            elif key in ("result", "trace") and not wrapped and stream.peek() == b"{":
                # Jaeger's and Tempo's APIs wrap OTLP.
                recognised |= self._read_object(stream, wrapped=True)
                continue
            else:
                self.header[key] = fields[key] = stream.value()
                continue
            recognised = True
        if jaeger_json.is_trace(fields):
            self._add_jaeger(fields)
            return True
        return self._heed_server(fields, recognised)

    def _heed_server(self, fields: dict[str, Any], recognised: bool) -> bool:
        """A server says beside the traces what they lack."""
        is_jaegers = self.in_whole_traces or "data" in fields
        if is_jaegers and (complaints := "; ".join(jaeger_json.complaints(fields)[:3])):
            if not (recognised or self.spans.spans):
                raise self._source.error("the top level", f"Jaeger answered: {complaints}")
            self._source.warn(f"Jaeger also answered: {complaints}")
        if recognised and self.spans.spans and fields.get("status") == "PARTIAL":
            self._source.warn("Tempo gave only part of the trace, so runs may lack jobs")
        return recognised or (fields.get("data") == [] and "total" in fields)

    def _reading_spans(self) -> AbstractContextManager[None]:
        return malformed(self._source, lambda: f"span {len(self.spans.spans) + 1}")

    def _read_otlp(self, stream: JsonStream) -> None:
        with self._reading_spans():
            try:
                for batch in stream.batches(otlp_json.decode):
                    otlp_json.add(batch, self.spans)
            except CutOffError:
                # One resource can hold all the spans.
                otlp_json.add(stream.salvage(otlp_json.decode, otlp_json.AROUND_A_SPAN), self.spans)
                raise

    def _read_jaeger(self, stream: JsonStream) -> None:
        with self._reading_spans():
            for batch in stream.batches(jaeger_json.decode):
                for trace in batch:
                    self._add_jaeger(trace)

    def _add_jaeger(self, trace: dict[str, Any]) -> None:
        self.in_whole_traces = True
        with self._reading_spans():
            jaeger_json.add(trace, self.spans)

    def _read_triton(self, stream: JsonStream) -> None:
        self.triton, number = triton_trace.TritonReader(), 0
        with malformed(self._source, lambda: f"element {number}"):
            for batch in stream.batches(triton_trace.decode):
                for entry in batch:
                    number += 1
                    self.triton.add(entry)

    def _read_events(self, stream: JsonStream) -> None:
        is_onnxruntime = onnxruntime_profile.recognises(stream.head())
        (self._read_onnxruntime if is_onnxruntime else self._read_chrome)(stream)

    def _read_chrome(self, stream: JsonStream) -> None:
        number = 0
        with malformed(self._source, lambda: f"event {number}"):
            for batch in stream.batches(chrome.decode):
                for event in batch:
                    number += 1
                    self.chrome.add(event)

    def _read_onnxruntime(self, stream: JsonStream) -> None:
        self.onnxruntime = onnxruntime_profile.OnnxRuntimeReader(self._asked, self._source)
        with malformed(self._source, lambda: f"up to event {stream.elements}"):
            for batch in stream.batches(onnxruntime_events.decode):
                self.onnxruntime.add(batch)
