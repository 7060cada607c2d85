"""Reads a file of any known format into records, recognising the format by its content."""

import re
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Final

from otel_infer._model import attributes as names
from otel_infer._model.records import Record
from otel_infer._tools.importers import (
    chrome,
    console_spans,
    dialects,
    jaeger_json,
    onnxruntime_events,
    onnxruntime_profile,
    otlp_json,
    source,
    totals,
    triton_text,
    triton_trace,
    trtexec_times,
    unsupported,
)
from otel_infer._tools.importers.json_stream import CutOffError, JsonStream, decode_objects
from otel_infer._tools.importers.source import ImportOptions, NoSuchRunError, Source
from otel_infer._tools.importers.spans import SpanList, any_is_ours
from otel_infer._tools.importers.tree import MIN_UNIX_NS, RunTree, to_record
from otel_infer._tools.importers.values import TypeRestorer, parse_int
from otel_infer._util.errors import ProfileError
from otel_infer._util.text import encodable, one_line

# ONNX Runtime and PyTorch put the time into their files' names.
_NAME_SUFFIX: Final = re.compile(r"(_+[\d_-]{19,}|\.\d+\.pt\.trace|\.chrome)?(\.jsonl?)?(\.gz)?$")
_KNOWN_FORMATS: Final = (
    "a Chrome trace, an ONNX Runtime profile or OTLP JSON, nor spans from Jaeger, Tempo, Triton or"
    " the console, nor the times of trtexec or benchmark_app"
)
_HEAD_BYTES: Final = 2**16
_RowReader = triton_trace.TritonReader | trtexec_times.TrtexecTimesReader
_MALFORMED_ERRORS: Final = (
    ValueError,
    TypeError,
    KeyError,
    AttributeError,
    OverflowError,
    struct.error,
    RecursionError,
)


class ProfileFile:
    """A profile or a trace, which `records` reads. `warnings` then says what was left out.

    `default_model` stands in for the file's name as the model's. With `only_runs=False`, the caller
    also uses the application's own spans, so they earn no warning.
    """

    def __init__(
        self,
        path: Path,
        model: str | None = None,
        default_model: str | None = None,
        run: str | None = None,
        *,
        only_runs: bool = True,
    ) -> None:
        self.path = source.resolve(path)
        self.warnings = source.unread_file_warnings(path)
        self.placed_at_present = False
        stem = source.log_folder_name(self.path) or _NAME_SUFFIX.sub("", self.path.name, count=1)
        name = encodable(model or default_model or stem or "model")
        self._options = ImportOptions(name, bool(model), run)
        self._only_runs = only_runs

    def records(self, advance: Callable[[int], None] = lambda size: None) -> Iterator[Record]:
        """Read the whole file, and yield its records. Raises ProfileError."""
        try:
            with self.path.open("rb") as file:
                self._source = source = Source(self.path, file, advance)
                source.warnings = self.warnings
                self._readers = _FormatReaders(source, self._options)
                self._readers.read()
        except OSError as error:
            raise ProfileError(f"cannot read {self.path}: {one_line(error)}") from None
        try:
            with _reporting_malformed(source, lambda: "its spans"):
                yield from self._make_records()
        except NoSuchRunError as error:
            raise source.error("--run", str(error)) from None

    def _trees(self) -> list[RunTree]:
        if rows := self._readers.rows:
            self._options.ignore_run(self._source, rows.run_rule)
            trees, left_out = rows.trees(), rows.left_out
        elif (span_list := self._readers.spans).spans:
            run = self._options.run
            if any_is_ours(span_list.spans):
                reason = "otel-infer's own spans say what the runs are"
                self._options.ignore_run(self._source, reason)
                run = None
            trees, left_out = span_list.trees(run, self._only_runs), span_list.left_out
            if self._only_runs:
                self._warn_of_missing_spans(trees)
        else:
            reader = self._readers.chrome
            trees, left_out = dialects.to_trees(reader, self._options, self._source), reader.skipped
        counts = [f"left out {what}: {count}" for what, count in sorted(left_out.items())]
        if counts and not trees:
            raise ProfileError(f"{self.path}: no runs; {'; '.join(counts[:5])}")
        for warning in counts:
            self._source.warn(warning)
        return trees

    def _warn_of_missing_spans(self, trees: list[RunTree]) -> None:
        warn = self._source.warn
        if count := sum(not tree.owns_run_span for tree in trees):
            warn(f"runs without their own span, timed from their first job to their last: {count}")
        with_jobs = (tree.root for tree in trees if tree.root.children)
        if count := sum(names.JOBS_DROPPED in root.attributes for root in with_jobs):
            warn(f"runs with dropped jobs, which this file may lack: {count}")

    def _written_last(self, trees: list[RunTree]) -> RunTree:
        """Find the run that was written last. Runs with ids are written as they end."""
        if trees[-1].context is None:
            return trees[-1]
        spans = self._readers.spans.spans
        node = spans[-1].node if spans else self._readers.chrome.last_read()
        return next((tree for tree in reversed(trees) if tree.holds(node)), trees[-1])

    def _make_records(self) -> Iterator[Record]:
        if onnxruntime := self._readers.onnxruntime:
            self.placed_at_present = True
            yield from onnxruntime.records(time.time_ns())
            return
        trees = sorted(self._trees(), key=lambda tree: (tree.root.start, tree.root.end, tree.model))
        base = self._readers.header.get("baseTimeNanoseconds", 0)
        offset = parse_int(base, "baseTimeNanoseconds")
        if trees and trees[0].context is None and trees[0].root.start + offset < MIN_UNIX_NS:
            self.placed_at_present = True
            offset = time.time_ns() - max(tree.root.end for tree in trees)
        cut_within_a_run = self._source.cut_off and not self._readers.in_whole_traces
        if trees and cut_within_a_run and not (last := self._written_last(trees)).is_load:
            # Nothing tells whether all of its jobs were written.
            last.root.attributes[names.UNFINISHED] = True
        types = TypeRestorer()
        for tree in trees:
            if self.placed_at_present:
                tree.root.attributes[names.PLACED_AT_IMPORT] = True
            record = to_record(tree, offset)
            types.restore(record)
            yield record
        for warning in types.warnings():
            self._source.warn(warning)


@contextmanager
def _reporting_malformed(source: Source, location: Callable[[], str]) -> Iterator[None]:
    """Turn the errors that a reader raises for unexpected data into a ProfileError."""
    try:
        yield
    except _MALFORMED_ERRORS as error:
        cause = one_line(error)
        if isinstance(error, KeyError):
            cause = f"{error} is missing"
        elif isinstance(error, TypeError | AttributeError):
            cause = f"a field has the wrong type ({cause})"
        raise source.error(location(), cause) from None


class _FormatReaders:
    """Recognises a file's format, and feeds its parts to that format's reader.

    After `read`, which raises ProfileError, one of the readers holds all of it.
    """

    def __init__(self, source: Source, options: ImportOptions) -> None:
        self.chrome = chrome.ChromeReader()
        self.spans = SpanList()
        self.onnxruntime: onnxruntime_profile.OnnxRuntimeReader | None = None
        self.rows: _RowReader | None = None
        self.header: dict[str, Any] = {}
        self.in_whole_traces = False  # so that a cut leaves no run in part
        self._source = source
        self._options = options

    def read(self) -> None:
        source, head = self._source, self._source.head()
        if triton_text.recognises(head):  # first, since a client's text can look like any format
            count = self._read_json(JsonStream(source, triton_text.json_chunks(source)))
        elif console_spans.recognises(head):
            with self._reading_spans():
                console_spans.read(source, self.spans)
            count = len(self.spans.spans)
        elif totals.recognises(head[:_HEAD_BYTES]):
            layers = totals.read(source, self._options.model)
            raise totals.OnlyTotalsError(layers, source.path)
        elif refusal := unsupported.refusal(source):
            raise ProfileError(f"{source.path}: {refusal}")
        else:
            count = self._read_json(JsonStream(source, source.chunks()))
        if source.cut_off:
            source.warn(f"cut off; read the {count} events that are whole")

    def _read_json(self, stream: JsonStream) -> int:
        """Read the top-level JSON values. Return how many events or spans they held."""
        if not stream.peek():
            raise stream.error("the file is empty")
        if stream.peek() not in (b"[", b"{"):
            start = stream.head()[:30].decode(errors="replace")
            raise stream.error(f"not {_KNOWN_FORMATS}; it begins with {start!r}")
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
            raise self._source.error("the top level", f"not {_KNOWN_FORMATS}")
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
            self._read_rows(stream, triton_trace.TritonReader())
        elif trtexec_times.recognises(head):
            self.in_whole_traces = True
            self._read_rows(stream, trtexec_times.TrtexecTimesReader(self._options.model))
        else:
            self._read_events(stream)

    def _read_object(self, stream: JsonStream, wrapped: bool = False) -> bool:
        """Read the next object, and tell whether it is of a known format."""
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
        return self._check_server_response(fields, recognised)

    def _check_server_response(self, fields: dict[str, Any], recognised: bool) -> bool:
        """Report what Jaeger or Tempo says is missing. Tell whether the format is known."""
        is_jaegers = self.in_whole_traces or "data" in fields
        if is_jaegers and (errors := "; ".join(jaeger_json.error_messages(fields)[:3])):
            if not (recognised or self.spans.spans):
                raise self._source.error("the top level", f"Jaeger answered: {errors}")
            self._source.warn(f"Jaeger also answered: {errors}")
        if recognised and self.spans.spans and fields.get("status") == "PARTIAL":
            self._source.warn("Tempo gave only part of the trace, so runs may lack jobs")
        return recognised or (fields.get("data") == [] and "total" in fields)

    def _reading_spans(self) -> AbstractContextManager[None]:
        return _reporting_malformed(self._source, lambda: f"span {len(self.spans.spans) + 1}")

    def _read_otlp(self, stream: JsonStream) -> None:
        with self._reading_spans():
            try:
                for batch in stream.batches(decode_objects):
                    otlp_json.add(batch, self.spans)
            except CutOffError:
                # One resource can hold all the spans.
                otlp_json.add(stream.salvage(decode_objects, otlp_json.AROUND_A_SPAN), self.spans)
                raise

    def _read_jaeger(self, stream: JsonStream) -> None:
        with self._reading_spans():
            for batch in stream.batches(decode_objects):
                for trace in batch:
                    self._add_jaeger(trace)

    def _add_jaeger(self, trace: dict[str, Any]) -> None:
        self.in_whole_traces = True
        with self._reading_spans():
            jaeger_json.add(trace, self.spans)

    def _read_rows(self, stream: JsonStream, reader: _RowReader) -> None:
        self.rows, number = reader, 0
        with _reporting_malformed(self._source, lambda: f"element {number}"):
            for batch in stream.batches(decode_objects):
                for entry in batch:
                    number += 1
                    reader.add(entry)

    def _read_events(self, stream: JsonStream) -> None:
        if onnxruntime_profile.recognises(head := stream.head()):
            self._read_onnxruntime(stream)
            return
        number = 0
        with _reporting_malformed(self._source, lambda: f"event {number}"):
            for batch in stream.batches(chrome.decoder(head)):
                for event in batch:
                    number += 1
                    self.chrome.add(event)

    def _read_onnxruntime(self, stream: JsonStream) -> None:
        self.onnxruntime = onnxruntime_profile.OnnxRuntimeReader(self._options, self._source)
        with _reporting_malformed(self._source, lambda: f"up to event {stream.elements}"):
            for batch in stream.batches(onnxruntime_events.decode):
                self.onnxruntime.add(batch)
