"""`ChromeTraceExporter`, which writes a Chrome trace from any OpenTelemetry SDK pipeline."""

import os
from collections.abc import Sequence
from pathlib import Path

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_infer._exporters.chrome import CHROME_TRACE_MAX_BYTES, CHROME_TRACE_MAX_FILES, events
from otel_infer._exporters.chrome.writer import TraceWriter
from otel_infer._model import attributes as names
from otel_infer._model.records import Annotations, annotations_of_span
from otel_infer._util.environment import Sources, positive_integer
from otel_infer._util.log import warn
from otel_infer._util.text import one_line
from otel_infer._util.threads import Thread

_NO_THREAD = Thread(0, "spans")


def _thread_of(span: ReadableSpan) -> Thread:
    attributes = span.attributes or {}
    thread_id = attributes.get(names.THREAD_ID)
    # A job goes beneath its run, whose span names no thread.
    if not isinstance(thread_id, int) or names.OPERATION_TYPE in attributes:
        return _NO_THREAD
    return Thread(thread_id, str(attributes.get(names.THREAD_NAME, f"thread {thread_id}")))


class ChromeTraceExporter(SpanExporter):
    """Streams spans to a Chrome trace, compressed if the name ends in `.gz`.

    A new file begins after `max_bytes`, and the newest `max_files` are kept. Raises
    `ConfigurationError` if the path cannot be written.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        max_bytes: int = CHROME_TRACE_MAX_BYTES,
        max_files: int = CHROME_TRACE_MAX_FILES,
    ) -> None:
        limits = [
            Sources().pick(name, limit, parse=positive_integer, default=limit)
            for name, limit in (("max_bytes", max_bytes), ("max_files", max_files))
        ]
        self._path = Path(path).expanduser().absolute()
        self._writer = TraceWriter.join(self, self._path, *limits)
        self._shut_down = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        with self._writer.lock:
            if self._shut_down:
                return SpanExportResult.FAILURE
            try:
                for span in spans:
                    self._write(span)
            except OSError as error:
                warn("cannot write %s: %s", self._path, one_line(error))
                return SpanExportResult.FAILURE
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Return True, since nothing is buffered."""
        return True

    def shutdown(self) -> None:
        with self._writer.lock:
            self._shut_down = True
        TraceWriter.leave(self)

    def _write(self, span: ReadableSpan) -> None:
        context = span.get_span_context()
        if context is None or span.start_time is None:
            return
        start, end = span.start_time, max(span.start_time, span.end_time or 0)
        service = str(span.resource.attributes.get(names.SERVICE_NAME, "unknown_service"))
        base = self._writer.prepare(start, end, service)
        parent_id = span.parent.span_id if span.parent else None
        track = self._writer.track(
            _thread_of(span), (start, end, parent_id), lambda written: written[2] == context.span_id
        )
        annotations = annotations_of_span(span) or Annotations()
        head = events.slice_head("span", span.name, annotations.attributes, annotations)
        times = start - base, end - base
        rest = events.slice_rest(context.trace_id, context.span_id, parent_id, *times)
        self._writer.write(head + rest + track)
