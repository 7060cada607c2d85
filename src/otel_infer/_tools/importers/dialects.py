"""Tells which program wrote a Chrome trace, and has its importer find the runs."""

import shlex
from collections import Counter
from typing import Final

from otel_infer._tools.importers import (
    chrome,
    onert_trace,
    other_trace,
    own_trace,
    runs,
    tensorflow_timeline,
    torch_trace,
    xla_trace,
)
from otel_infer._tools.importers.chrome import Slice, warn_of_unused
from otel_infer._tools.importers.source import ImportOptions, Source
from otel_infer._tools.importers.tree import Tree

_HOUR_NS: Final = 3600 * 10**9


def to_trees(reader: chrome.ChromeReader, asked: ImportOptions, source: Source) -> list[Tree]:
    slices = reader.slices()
    if not slices:
        return []
    if (about := reader.about("otel_infer")) is not None:
        if asked.run is not None:
            source.warn("--run is ignored: otel-infer's own trace says what its runs are")
        return own_trace.to_trees(reader, slices, about)
    slices = _with_true_times(slices, source)
    trees = _of_another_writer(slices, reader, asked, source)
    # Counted here from what is left over, so that no importer can drop a slice in silence.
    used = set(runs.everything_in(tree.root for tree in trees))
    unused = Counter(
        one.category or runs.stem(one.node.name)
        for one in slices
        if one.node not in used and one.node.end > one.node.start
        if not torch_trace.is_the_profilers_own(one)
    )
    warn_of_unused(unused, source)
    return trees


def _of_another_writer(
    slices: list[Slice], reader: chrome.ChromeReader, asked: ImportOptions, source: Source
) -> list[Tree]:
    processes = reader.processes()
    if torch_trace.recognises(slices):
        trees = torch_trace.to_trees(slices, reader.allocations, asked, source.warn)
    elif onert_trace.recognises(slices):
        if asked.run is not None:
            source.warn(f"--run is ignored: in onert's trace, {onert_trace.RULE} is a run")
        return onert_trace.to_trees(slices, asked.model)
    elif tensorflow_timeline.recognises(processes):
        if asked.run is not None:
            source.warn("--run is ignored: TensorFlow's timeline is of one run")
        return tensorflow_timeline.to_trees(slices, processes, asked.model)
    elif xla_trace.recognises(processes):
        trees = xla_trace.to_trees(slices, processes, asked)
    else:
        trees = other_trace.to_trees(slices, asked, source.cut_off)
    if (
        asked.run is None
        and len(trees) == 1
        and (inner := runs.repeated_within(trees[0].root)).runs
    ):
        name = inner.rule.removeprefix("each ")[:200]
        source.warn(
            f"read as one run, which holds {len(inner.runs)} slices named {name!r}; "
            f"if each is a call, say --run {shlex.quote(name)}"
        )
    return trees


def _with_true_times(slices: list[Slice], source: Source) -> list[Slice]:
    """Profilers stamp an event 0 when they lost its time, which shows if the rest are far off."""
    timed = [one for one in slices if one.node.start]
    if not timed or len(timed) == len(slices):
        return slices
    first, last = timed[0].node.start, max(one.node.end for one in timed)
    if first < max(_HOUR_NS, 10 * (last - first)):
        return slices
    source.warn(f"left out events stamped 0, long before all others: {len(slices) - len(timed)}")
    return timed
