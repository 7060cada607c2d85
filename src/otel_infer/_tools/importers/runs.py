"""Decides which slices are runs in a trace that has no ids, and makes trees of runs."""

import difflib
import functools
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Final, NamedTuple

from opentelemetry.sdk.resources import Resource

from otel_infer._model import attributes as names
from otel_infer._tools.importers.source import NoSuchRunError
from otel_infer._tools.importers.tree import RunTree, TreeNode

WHOLE_FILE: Final = "whole-file"  # as the value of --run
_TRAILING_NUMBER: Final = re.compile(r"(?<=[^\d#_. ])[#_. ]?\d{1,20}$")
# A number that counts calls, as opposed to that of `layer_3`, which is a part of one call.
_CALL_NUMBER: Final = re.compile(r"(#|(step|iter|iteration|batch|request|run|call)[_ ]?)\d+$", re.I)
_MAX_NAMES_LISTED: Final = 8
_MAX_LEVELS_SEARCHED: Final = 4


class RunSelection(NamedTuple):
    """The slices that are runs, and the rule that picked them. If none, the whole file is one."""

    runs: Sequence[TreeNode] = ()
    rule: str = "the whole file"


def outermost(nodes: Iterable[TreeNode], matches: Callable[[TreeNode], bool]) -> list[TreeNode]:
    """Find the matching nodes, at any depth, that no other matching node holds."""
    matching, queue = [], list(nodes)
    for node in queue:
        if matches(node):
            matching.append(node)
        else:
            queue += node.children
    return sorted(matching, key=lambda node: (node.start, node.end, node.name))


def walk(nodes: Iterable[TreeNode]) -> Iterator[TreeNode]:
    """Yield the nodes and their descendants, parents first."""
    queue = list(nodes)
    for node in queue:
        yield node
        queue += node.children


def is_on_device(node: TreeNode) -> bool:
    return node.job is not None and node.job.attributes.get(names.TIME_KIND) == names.DEVICE_TIME


def add_device_work(launcher: TreeNode, work: TreeNode) -> None:
    launcher.children.append(work)
    launcher.attributes[names.TIME_KIND] = names.LAUNCH_TIME


def stem(name: str) -> str:
    """Remove the number from the end of a name: `step` for `step#3`."""
    return _TRAILING_NUMBER.sub("", name)


def call_name(name: str) -> str:
    """Remove a number only if it counts calls: that of `step#3`, but not that of `resnet18`."""
    return stem(name) if _CALL_NUMBER.search(name) else name


def select_named(roots: Sequence[TreeNode], name: str) -> RunSelection:
    """Select the slices that `--run` names. Raises NoSuchRunError, which suggests other names."""
    runs = outermost(roots, lambda n: name in (n.name, stem(n.name)) and not is_on_device(n))
    if runs:
        return RunSelection(runs, f"each {name}, as --run says")
    if name == WHOLE_FILE:
        return RunSelection()
    times, counts = Counter[str](), Counter[str]()
    for node in walk(roots):
        if not is_on_device(node):
            times[stem(node.name)] += node.end - node.start
            counts[stem(node.name)] += 1
    longest = [other for other, _ in times.most_common(1000)]
    repeats_first = sorted(longest, key=lambda other: counts[other] < 2)
    likely = list(dict.fromkeys(difflib.get_close_matches(name, longest) + repeats_first))
    listed = ", ".join(f"{other[:80]!r} ({counts[other]})" for other in likely[:_MAX_NAMES_LISTED])
    raise NoSuchRunError(f"no slice is named {name!r}; likely names and their counts: {listed}")


def select_repeated(
    nodes: Sequence[TreeNode], may_be_a_run: Callable[[TreeNode], bool]
) -> RunSelection:
    """Select the nodes of one name, if they are several and hold two thirds of all the slices."""
    groups: dict[str, list[TreeNode]] = {}
    for node in filter(may_be_a_run, nodes):
        groups.setdefault(call_name(node.name), []).append(node)
    total = count_nodes(nodes)
    for name, group in groups.items():
        if len(group) > 1 and 3 * count_nodes(group) >= 2 * total:
            return RunSelection(group, f"each {name}")
    return RunSelection()


def select_repeated_within(run: TreeNode) -> RunSelection:
    """Select repeats within a run. They may be a loop's calls, or just as well its layers."""
    for _ in range(_MAX_LEVELS_SEARCHED):
        selection = select_repeated(run.children, lambda n: bool(n.children) and "::" not in n.name)
        if selection.runs or not run.children:
            break
        run = max(run.children, key=lambda child: child.end - child.start)
    return selection


def count_nodes(nodes: Iterable[TreeNode]) -> int:
    return sum(1 for _ in walk(nodes))


class RunIndex:
    """Finds the run during which a slice of another thread took place."""

    def __init__(self, runs: Iterable[TreeNode]) -> None:
        self._runs = sorted(runs, key=lambda run: run.start)
        self._starts = [run.start for run in self._runs]
        self._threads = {run.thread for run in self._runs}

    def run_of(self, node: TreeNode) -> TreeNode | None:
        index = bisect_right(self._starts, node.start)
        if not index or (node.thread in self._threads and not is_on_device(node)):
            return None
        run = self._runs[index - 1]
        fits = node.end <= run.end or is_on_device(node)
        return run if node.start < run.end and fits else None


def adopt_other_threads(
    roots: Sequence[TreeNode], runs: Sequence[TreeNode], frames: Container[TreeNode] = ()
) -> list[TreeNode]:
    """Give each run what other threads did meanwhile, and return what is in no run.

    A slice that holds a run is left out. So are the `frames` beside runs, but not what they hold.
    """
    for run in runs:
        _extend_to_last_job(run)
    selected, index = set(runs), RunIndex(runs)
    ancestors: set[TreeNode] = set()
    for node in reversed(list(walk(roots))):
        if any(child in selected or child in ancestors for child in node.children):
            ancestors.add(node)
    outside: list[TreeNode] = []
    for node in outermost(roots, lambda n: n in selected or not (n in ancestors or n in frames)):
        if node not in selected:
            holder = index.run_of(node)
            (holder.children if holder else outside).append(node)
    return outside


def _extend_to_last_job(run: TreeNode) -> None:
    """Extend a run to the end of the last work that it launched."""
    run.end = max(node.end for node in walk([run]))


@functools.lru_cache(maxsize=64)
def service_resource(name: str) -> Resource:
    """Return one object for a name, since only records that share it can share an OTLP request."""
    return Resource({names.SERVICE_NAME: name})


def synthetic_run(nodes: Sequence[TreeNode], model: str, runtime: str | None = None) -> TreeNode:
    """Make a run around jobs whose file has none. It lasts from the first to the last."""
    root = TreeNode("", min(n.start for n in nodes), max(n.end for n in nodes), nodes[0].thread)
    root.children = list(nodes)
    return mark_as_run(root, model, runtime)


def mark_as_run(node: TreeNode, model: str, runtime: str | None) -> TreeNode:
    """Give a node the name and the attributes of a run, and return it."""
    node.name = f"infer {model}"
    node.attributes.update({names.MODEL_NAME: model, names.DETAILED: True})
    if runtime:
        node.attributes[names.RUNTIME_NAME] = runtime
    return node


def to_tree(run: TreeNode, rule: str, model: str, runtime: str | None, file_model: str) -> RunTree:
    _extend_to_last_job(run)
    run.attributes.pop(names.TIME_KIND, None)
    run.attributes[names.RUN_RULE] = rule
    return RunTree(mark_as_run(run, model, runtime), model, service_resource(file_model))


def whole_file_trees(roots: Sequence[TreeNode], model: str, runtime: str | None) -> list[RunTree]:
    if not roots:
        return []
    return [to_tree(synthetic_run(roots, model), RunSelection().rule, model, runtime, model)]
