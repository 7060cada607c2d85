"""From a file to its records."""

import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final

from otel_infer._model import attributes as names
from otel_infer._model.records import Record
from otel_infer._tools.importers import dialects, source, spans
from otel_infer._tools.importers.contents import Contents, malformed
from otel_infer._tools.importers.runs import TypeRestorer
from otel_infer._tools.importers.source import ImportOptions, NoSuchRunError, Source
from otel_infer._tools.importers.tree import EARLIEST_UNIX_NS, Tree, to_record, whole_number
from otel_infer._util.errors import ProfileError
from otel_infer._util.text import encodable, one_line

# ONNX Runtime and PyTorch put the time into their files' names.
_NAME_ENDING: Final = re.compile(r"(_+[\d_-]{19,}|\.\d+\.pt\.trace|\.chrome)?(\.jsonl?)?(\.gz)?$")


class ProfileFile:
    """`records` raises ProfileError. Once it is done, `warnings` says what was left out.

    Whoever uses the records that are not runs too says `only_runs=False`.
    """

    def __init__(
        self,
        path: Path,
        model: str | None = None,
        unnamed: str | None = None,
        run: str | None = None,
        *,
        only_runs: bool = True,
    ) -> None:
        self.path = source.resolve(path)
        self.warnings = source.passed_over(path)
        self.placed_at_present = False
        own = source.log_name(self.path) or _NAME_ENDING.sub("", self.path.name, count=1)
        name = encodable(model or unnamed or own or "model")
        self._asked = ImportOptions(name, bool(model), run)
        self._only_runs = only_runs

    def records(self, advance: Callable[[int], None] = lambda size: None) -> Iterator[Record]:
        try:
            with self.path.open("rb") as file:
                self._source = source = Source(self.path, file, advance)
                source.warnings = self.warnings
                self._contents = Contents(source, self._asked)
                self._contents.read()
        except OSError as error:
            raise ProfileError(f"cannot read {self.path}: {one_line(error)}") from None
        try:
            with malformed(source, lambda: "its spans"):
                yield from self._make_records()
        except NoSuchRunError as error:
            raise source.error("--run", str(error)) from None

    def _ignore_run(self, reason: str) -> None:
        if self._asked.run is not None:
            self._source.warn(f"--run is ignored: {reason}")

    def _trees(self) -> list[Tree]:
        if triton := self._contents.triton:
            self._ignore_run("in Triton's trace, each request is a run")
            trees, left_out = triton.trees(), triton.left_out
        elif (found := self._contents.spans).spans:
            run = self._asked.run
            if spans.any_is_ours(found.spans):
                self._ignore_run("otel-infer's own spans say what the runs are")
                run = None
            trees, left_out = found.trees(run, self._only_runs), found.left_out
            if self._only_runs:
                self._warn_of_missing_spans(trees)
        else:
            chrome = self._contents.chrome
            trees, left_out = dialects.to_trees(chrome, self._asked, self._source), chrome.skipped
        counts = [f"left out {what}: {count}" for what, count in sorted(left_out.items())]
        if counts and not trees:
            raise ProfileError(f"{self.path}: no runs; {'; '.join(counts[:5])}")
        for warning in counts:
            self._source.warn(warning)
        return trees

    def _warn_of_missing_spans(self, trees: list[Tree]) -> None:
        warn = self._source.warn
        if count := sum(not tree.owns_run_span for tree in trees):
            warn(f"runs without their own span, timed from their first job to their last: {count}")
        with_jobs = (tree.root for tree in trees if tree.root.children)
        if count := sum(names.JOBS_DROPPED in root.own.attributes for root in with_jobs):
            warn(f"runs with dropped jobs, which this file may lack: {count}")

    def _written_last(self, trees: list[Tree]) -> Tree:
        """Runs with ids are written as they end, so it need not be the last to have begun."""
        if trees[-1].context is None:
            return trees[-1]
        found = self._contents.spans.spans
        node = found[-1].node if found else self._contents.chrome.last_read()
        return next((tree for tree in reversed(trees) if tree.holds(node)), trees[-1])

    def _make_records(self) -> Iterator[Record]:
        if onnxruntime := self._contents.onnxruntime:
            self.placed_at_present = True
            yield from onnxruntime.records(time.time_ns())
            return
        trees = sorted(self._trees(), key=lambda tree: (tree.root.start, tree.root.end, tree.model))
        base = self._contents.header.get("baseTimeNanoseconds", 0)
        offset = whole_number(base, "baseTimeNanoseconds")
        if trees and trees[0].context is None and trees[0].root.start + offset < EARLIEST_UNIX_NS:
            self.placed_at_present = True
            offset = time.time_ns() - max(tree.root.end for tree in trees)
        cut_within_a_run = self._source.cut_off and not self._contents.in_whole_traces
        if trees and cut_within_a_run and not (last := self._written_last(trees)).is_load:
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
