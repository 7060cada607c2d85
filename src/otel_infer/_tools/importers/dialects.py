"""Hands a Chrome trace to the importer for the program that wrote it, or else guesses its runs."""

import shlex
from collections import Counter
from typing import Final

from otel_infer._tools.importers import (
    onert_trace,
    own_trace,
    runs,
    tensorflow_timeline,
    torch_trace,
    xla_trace,
)
from otel_infer._tools.importers.chrome import ChromeReader, Slice, warn_of_unused
from otel_infer._tools.importers.runs import RunIndex, RunSelection, count_nodes, stem, walk
from otel_infer._tools.importers.source import ImportOptions, Source
from otel_infer._tools.importers.tree import JobInterner, RunTree, TreeNode, nest_by_time
from otel_infer._util.threads import Thread

_HOUR_NS: Final = 3600 * 10**9
_MAX_THREADS_TRIED: Final = 8


def to_trees(reader: ChromeReader, options: ImportOptions, source: Source) -> list[RunTree]:
    slices = reader.slices()
    if not slices:
        return []
    if (header := reader.metadata_of("otel_infer")) is not None:
        options.ignore_run(source, "otel-infer's own trace says what its runs are")
        return own_trace.to_trees(reader, slices, header)
    slices = _without_lost_times(slices, source)
    trees = _foreign_trees(slices, reader, options, source)
    # Counted here from what is left over, so that no importer can drop a slice in silence.
    used = set(walk(tree.root for tree in trees))
    unused = Counter(
        item.category or stem(item.node.name)
        for item in slices
        if item.node not in used and item.node.end > item.node.start
        if not torch_trace.is_profiler_lifetime(item)
    )
    warn_of_unused(unused, source)
    return trees


def _foreign_trees(
    slices: list[Slice], reader: ChromeReader, options: ImportOptions, source: Source
) -> list[RunTree]:
    processes = reader.processes()
    if torch_trace.recognises(slices):
        trees = torch_trace.to_trees(slices, reader.allocations, options, source.warn)
    elif onert_trace.recognises(slices):
        options.ignore_run(source, f"in onert's trace, {onert_trace.RULE} is a run")
        return onert_trace.to_trees(slices, options.model)
    elif tensorflow_timeline.recognises(processes):
        options.ignore_run(source, "TensorFlow's timeline is of one run")
        return tensorflow_timeline.to_trees(slices, processes, options.model)
    elif xla_trace.recognises(processes):
        trees = xla_trace.to_trees(slices, processes, options)
    else:
        trees = _generic_trees(slices, options, source.cut_off)
    is_one_run = options.run is None and len(trees) == 1
    if is_one_run and (inner := runs.select_repeated_within(trees[0].root)).runs:
        name = inner.rule.removeprefix("each ")[:200]
        source.warn(
            f"read as one run, which holds {len(inner.runs)} slices named {name!r}; "
            f"if each is a call, say --run {shlex.quote(name)}"
        )
    return trees


def _without_lost_times(slices: list[Slice], source: Source) -> list[Slice]:
    """Leave out slices stamped 0 far from the rest. Profilers do that when they lose a time."""
    timed = [item for item in slices if item.node.start]
    if not timed or len(timed) == len(slices):
        return slices
    first, last = timed[0].node.start, max(item.node.end for item in timed)
    if first < max(_HOUR_NS, 10 * (last - first)):
        return slices
    source.warn(f"left out events stamped 0, long before all others: {len(slices) - len(timed)}")
    return timed


def _likely_calls(roots: list[TreeNode]) -> list[TreeNode]:
    """Pick those of one thread's outermost slices that look like calls, and not like operators."""
    parents = [root for root in roots if root.children]
    if len(parents) == len(roots):
        return roots
    stems = {stem(root.name) for root in parents or roots}
    alike = [root for root in roots if stem(root.name) in stems]
    is_majority = len(alike) > max(1, 2 * (len(roots) - len(alike)))
    return alike if len(stems) == 1 and is_majority else []


def _guess_runs(roots: list[TreeNode]) -> RunSelection:
    """Select the calls of the thread whose calls hold the most, and their like on other threads."""
    threads: dict[Thread, list[TreeNode]] = {}
    for root in roots:
        threads.setdefault(root.thread, []).append(root)
    sizes = {root: count_nodes([root]) for root in roots}
    longest_first = list(map(_likely_calls, threads.values()))
    longest_first.sort(key=lambda calls: sum(call.start - call.end for call in calls))
    best: list[TreeNode] = []
    best_rank = (False, 0)
    for candidates in filter(None, longest_first[:_MAX_THREADS_TRIED]):
        index, stems = RunIndex(candidates), {stem(call.name) for call in candidates}
        others = [root for root in roots if root.thread != candidates[0].thread]
        calls = candidates + [n for n in others if n.children and stem(n.name) in stems]
        within = sum(sizes[n] for n in others if stem(n.name) not in stems and index.run_of(n))
        held = within + sum(sizes[call] for call in calls)
        repeats = len(calls) > len(stems)
        # Slices that hold nothing on their own thread are calls only if they hold most others.
        has_jobs = repeats and any(call.children for call in calls)
        holds_most = held > len(calls) and 2 * held > sum(sizes.values())
        if (has_jobs or holds_most) and (repeats, held) > best_rank:
            best, best_rank = calls, (repeats, held)
    return RunSelection(best, "each outermost slice that holds others") if best else RunSelection()


def _generic_trees(slices: list[Slice], options: ImportOptions, cut_off: bool) -> list[RunTree]:
    """Find the runs in the trace of a program that has no importer."""
    jobs = JobInterner()
    for item in slices:
        item.node.job = jobs.get(item.node.name, "unknown")
    roots = nest_by_time(item.node for item in slices)
    # A slice is written when it ends, so a cut can leave the last run's jobs without it.
    complete = max((n + 1 for n, root in enumerate(roots) if root.children), default=0)
    ended, rest = (roots[:complete], roots[complete:]) if cut_off and complete else (roots, [])
    selection = _guess_runs(ended) if options.run is None else runs.select_named(roots, options.run)
    if not selection.runs:
        return runs.whole_file_trees(roots, options.model, None)
    outside = set(runs.adopt_other_threads(roots, selection.runs))
    calls = sorted(selection.runs, key=lambda call: call.start)
    models = [options.model_of(options.run or runs.call_name(call.name)) for call in calls]
    if unfinished := [node for node in rest if node in outside]:
        calls.append(runs.synthetic_run(unfinished, models[-1]))
        models.append(models[-1])
    return [
        runs.to_tree(call, selection.rule, model, None, options.model)
        for call, model in zip(calls, models, strict=True)
    ]
