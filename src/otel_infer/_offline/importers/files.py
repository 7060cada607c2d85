"""Recognises a file by its content, and reads it."""

import re
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

from otel_infer._model import attributes as names
from otel_infer._model.records import Record
from otel_infer._offline.importers import (
    chrome,
    dialects,
    onnxruntime_profile,
    otlp_json,
    spans,
)
from otel_infer._offline.importers.json_stream import CutOffError, JsonStream
from otel_infer._offline.importers.source import Source
from otel_infer._offline.importers.tree import EARLIEST_UNIX_NS, Tree, to_record, whole_number
from otel_infer._offline.importers.verdicts import TypeRestorer
from otel_infer._runtimes.onnxruntime import profile
from otel_infer._util.errors import ProfileError
from otel_infer._util.text import encodable, one_line

_FORMATS: Final = "a Chrome trace, an ONNX Runtime profile or OTLP JSON"
_MALFORMED: Final = (
    ValueError,
    TypeError,
    KeyError,
    AttributeError,
    OverflowError,
    struct.error,
    RecursionError,
)
# ONNX Runtime and PyTorch put the time into their files' names.
_NAME_ENDING: Final = re.compile(r"(_+[\d_-]{19,}|\.\d+\.pt\.trace|\.chrome)?(\.jsonl?)?(\.gz)?$")


def resolve(path: Path) -> Path:
    """A folder stands for the trace that `profile` wrote there."""
    return path / "trace.json" if path.is_dir() else path


class ProfileFile:
    """`records` raises ProfileError. Once it is done, `warnings` says what was left out."""

    def __init__(
        self,
        path: Path,
        model: str | None = None,
        unnamed: str | None = None,
        run: str | None = None,
    ) -> None:
        self.path = resolve(path)
        self.warnings: list[str] = []
        self.placed_at_present = False
        name = encodable(
            model or unnamed or _NAME_ENDING.sub("", self.path.name, count=1) or "model"
        )
        self._asked = dialects.Asked(name, bool(model), run)
        self._chrome = chrome.ChromeReader()
        self._otlp = otlp_json.OtlpReader()
        self._onnxruntime: onnxruntime_profile.OnnxRuntimeReader | None = None
        self._header: dict[str, Any] = {}

    def records(self, advance: Callable[[int], None] = lambda size: None) -> Iterator[Record]:
        try:
            with self.path.open("rb") as file:
                self._source = source = Source(self.path, file, advance)
                self.warnings = source.warnings
                self._read(JsonStream(source))
        except OSError as error:
            raise ProfileError(f"cannot read {self.path}: {one_line(error)}") from None
        with self._malformed(lambda: "its spans"):
            yield from self._make_records()

    @contextmanager
    def _malformed(self, place: Callable[[], str]) -> Iterator[None]:
        try:
            yield
        except _MALFORMED as error:
            cause = one_line(error)
            if isinstance(error, KeyError):
                cause = f"{error} is missing"
            elif isinstance(error, TypeError | AttributeError):
                cause = f"a field has the wrong type ({cause})"
            raise self._source.error(place(), cause) from None

    def _read(self, stream: JsonStream) -> None:
        if stream.peek() not in (b"[", b"{"):
            raise stream.error(f"not {_FORMATS}" if stream.peek() else "the file is empty")
        recognised = stream.peek() == b"["
        try:
            if otlp_json.is_array_of_requests(stream.head()):
                for _ in stream.items():
                    self._read_object(stream)
            elif recognised:
                self._read_events(stream)
            while stream.peek() == b"{":
                recognised |= self._read_object(stream)
        except CutOffError:
            self._source.cut_off = recognised = True
        if not self._source.cut_off and stream.peek().strip(b"\0\x1a"):
            raise stream.error("not JSON: there is more after its end")
        if not recognised:
            raise self._source.error("the top level", f"not {_FORMATS}")
        if self._source.cut_off:
            if not stream.elements:
                raise stream.error("the file is cut off before its first whole event")
            count = len(self._otlp.spans) or stream.elements
            self._source.warn(f"cut off; read the {count} events that are whole")

    def _read_object(self, stream: JsonStream) -> bool:
        recognised = False
        for key in stream.keys():  # noqa: SIM118
            if key == "traceEvents":
                self._read_events(stream)
            elif key in otlp_json.KEYS:
                self._read_otlp(stream)
            elif key in ("result", "trace") and not self._header.get(key) and stream.peek() == b"{":
                self._header[key] = True  # Jaeger's and Tempo's APIs wrap OTLP, once.
                recognised |= self._read_object(stream)
                self._header[key] = False
                continue
            else:
                self._header[key] = stream.value()
                continue
            recognised = True
        return recognised

    def _read_events(self, stream: JsonStream) -> None:
        is_onnxruntime = onnxruntime_profile.recognises(stream.head())
        (self._read_onnxruntime if is_onnxruntime else self._read_chrome)(stream)

    def _read_otlp(self, stream: JsonStream) -> None:
        with self._malformed(lambda: f"span {len(self._otlp.spans) + 1}"):
            try:
                for batch in stream.batches(otlp_json.decode):
                    self._otlp.add(batch)
            except CutOffError:
                # One resource can hold all the spans.
                self._otlp.add(stream.salvage(otlp_json.decode, otlp_json.AROUND_A_SPAN))
                raise

    def _read_chrome(self, stream: JsonStream) -> None:
        number = 0
        with self._malformed(lambda: f"event {number}"):
            for batch in stream.batches(chrome.decode):
                for event in batch:
                    number += 1
                    self._chrome.add(event)

    def _read_onnxruntime(self, stream: JsonStream) -> None:
        self._onnxruntime = onnxruntime_profile.OnnxRuntimeReader(self._asked.model)
        with self._malformed(lambda: f"up to event {stream.elements}"):
            for batch in stream.batches(profile.decode):
                self._onnxruntime.add(batch)

    def _trees(self) -> list[Tree]:
        if self._otlp.spans:
            return spans.to_trees(self._otlp.spans)
        return dialects.to_trees(self._chrome, self._asked, self._source)

    def _written_last(self, trees: list[Tree]) -> Tree:
        """Runs with ids are written as they end, so it need not be the last to have begun."""
        if trees[-1].context is None:
            return trees[-1]
        node = self._otlp.spans[-1].node if self._otlp.spans else self._chrome.last_read()
        return next((tree for tree in reversed(trees) if tree.holds(node)), trees[-1])

    def _make_records(self) -> Iterator[Record]:
        if self._onnxruntime is not None:
            self.placed_at_present = True
            yield from self._onnxruntime.records(time.time_ns())
            return
        trees = sorted(self._trees(), key=lambda tree: (tree.root.start, tree.root.end, tree.model))
        offset = whole_number(self._header.get("baseTimeNanoseconds", 0), "baseTimeNanoseconds")
        if trees and trees[0].context is None and trees[0].root.start + offset < EARLIEST_UNIX_NS:
            self.placed_at_present = True
            offset = time.time_ns() - max(tree.root.end for tree in trees)
        if trees and self._source.cut_off and not (last := self._written_last(trees)).is_load:
            # Nothing tells whether all of its jobs were written.
            last.root.own.attributes[names.UNFINISHED] = True
        types = TypeRestorer()
        for tree in trees:
            if self.placed_at_present:
                tree.root.own.attributes[names.PLACED_AT_IMPORT] = True
            record = to_record(tree, offset)
            types.restore(record)
            yield record
        for warning in types.warnings():
            self._source.warn(warning)
