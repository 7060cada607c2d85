"""Makes runs of the slices that a rule has picked, in a trace that has no ids."""

import difflib
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, Final, NamedTuple

from otel_infer._model import attributes as names
from otel_infer._model.records import Record
from otel_infer._tools.importers.source import NoSuchRunError
from otel_infer._tools.importers.tree import Node, Tree, as_run, made_up_run, service

VITALS: Final = (
    names.CPU_NS,
    names.QUEUE_WAIT_NS,
    names.THROTTLED_NS,
    names.GC_NS,
    names.COMPILE_NS,
    names.IDLE_NS,
    names.VOLUNTARY_SWITCHES,
    names.INVOLUNTARY_SWITCHES,
    names.MINOR_FAULTS,
    names.MAJOR_FAULTS,
)
_OF_A_RUN: Final[Mapping[str, type]] = {
    **dict.fromkeys((*VITALS, names.SLOW_TYPICAL_NS, names.SLOW_EXCESS_NS), int),
    **dict.fromkeys((names.SLOW_CAUSE, names.SLOW_EXPLANATION, names.SLOW_JOB), str),
    names.INPUT_SHAPES: str,
    names.SLOW_OWN_WORK: bool,
}
_OF_A_JOB: Final[Mapping[str, type]] = {
    names.JOB_TYPICAL_NS: int,
    names.PAUSE_NS: int,
    names.PAUSE_CAUSE: str,
}
_WORDS: Final = {int: "a whole number from 0 up", str: "text", bool: "true or false"}
WHOLE_FILE: Final = "whole-file"  # as the value of --run
_NUMBER: Final = re.compile(r"(?<=[^\d#_. ])[#_. ]?\d{1,20}$")
# As opposed to `layer_3`, which is a part of one call.
_COUNTS_CALLS: Final = re.compile(
    r"(#|(step|iter|iteration|batch|request|run|call)[_ ]?)\d+$", re.I
)
_NAMES_LISTED: Final = 8
_LEVELS_SEARCHED: Final = 4


def _as(kind: type, value: object) -> object | None:
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower())
    if kind is str:
        return value if isinstance(value, str) else None
    try:
        number = Decimal(str(value))
        return round(number) if 0 <= number <= 2**63 - 1 else None
    except ArithmeticError:
        return None


class TypeRestorer:
    """A value that cannot have its type stays as it is, so that a conversion loses nothing."""

    def __init__(self) -> None:
        self._unusable: Counter[tuple[str, type]] = Counter()

    def restore(self, record: Record) -> None:
        self._restore(record.run.attributes, _OF_A_RUN)
        for own in record.annotations.values():
            self._restore(own.attributes, _OF_A_JOB)

    def _restore(self, attributes: dict[str, Any], kinds: Mapping[str, type]) -> None:
        for key in attributes.keys() & kinds.keys():
            if (value := _as(kinds[key], attributes[key])) is None:
                self._unusable[key, kinds[key]] += 1
            else:
                attributes[key] = value

    def warnings(self) -> Iterator[str]:
        for (key, kind), count in sorted(self._unusable.items()):
            spans = f"{count} span{'s' * (count > 1)}"
            yield f"{key} is not {_WORDS[kind]} in {spans}, so reports take it as unknown"


class Found(NamedTuple):
    """Without runs, the whole file is one."""

    runs: Sequence[Node] = ()
    rule: str = "the whole file"


def outermost(nodes: Iterable[Node], wanted: Callable[[Node], bool]) -> list[Node]:
    """The wanted nodes, among these and within them, that no other wanted node holds."""
    found, waiting = [], list(nodes)
    for node in waiting:
        if wanted(node):
            found.append(node)
        else:
            waiting += node.children
    return sorted(found, key=lambda node: (node.start, node.end, node.name))


def everything_in(nodes: Iterable[Node]) -> Iterator[Node]:
    """They and their descendants, parents first."""
    waiting = list(nodes)
    for node in waiting:
        yield node
        waiting += node.children


def is_on_device(node: Node) -> bool:
    return node.job is not None and node.job.attributes.get(names.TIME_KIND) == names.DEVICE_TIME


def launched(launcher: Node, work: Node) -> None:
    launcher.children.append(work)
    launcher.own.attributes[names.TIME_KIND] = names.LAUNCH_TIME


def stem(name: str) -> str:
    """Without the number that counts its calls: `step` for `step#3`."""
    return _NUMBER.sub("", name)


def call_name(name: str) -> str:
    """The same for `step#3` and `step#4`, but not for `resnet18` and `resnet50`."""
    return stem(name) if _COUNTS_CALLS.search(name) else name


def named(roots: Sequence[Node], name: str) -> Found:
    """What `--run` asks for."""
    runs = outermost(roots, lambda n: name in (n.name, stem(n.name)) and not is_on_device(n))
    if runs:
        return Found(runs, f"each {name}, as --run says")
    if name == WHOLE_FILE:
        return Found()
    times, counts = Counter[str](), Counter[str]()
    for node in everything_in(roots):
        if not is_on_device(node):
            times[stem(node.name)] += node.end - node.start
            counts[stem(node.name)] += 1
    longest = [one for one, _ in times.most_common(1000)]
    likely = difflib.get_close_matches(name, longest) + sorted(longest, key=lambda n: counts[n] < 2)
    listed = ", ".join(
        f"{one[:80]!r} ({counts[one]})" for one in list(dict.fromkeys(likely))[:_NAMES_LISTED]
    )
    raise NoSuchRunError(f"no slice is named {name!r}; likely names and their counts: {listed}")


def repeated(nodes: Sequence[Node], may_be_a_run: Callable[[Node], bool]) -> Found:
    """Those of one name, if there are several and they hold two thirds of all the slices."""
    groups: dict[str, list[Node]] = {}
    for node in filter(may_be_a_run, nodes):
        groups.setdefault(call_name(node.name), []).append(node)
    total = size_of(nodes)
    for name, group in groups.items():
        if len(group) > 1 and 3 * size_of(group) >= 2 * total:
            return Found(group, f"each {name}")
    return Found()


def repeated_within(run: Node) -> Found:
    """What may be the calls in a loop, or just as well the layers of one call."""
    for _ in range(_LEVELS_SEARCHED):
        found = repeated(run.children, lambda node: bool(node.children) and "::" not in node.name)
        if found.runs or not run.children:
            break
        run = max(run.children, key=lambda child: child.end - child.start)
    return found


def size_of(nodes: Iterable[Node]) -> int:
    return sum(1 for _ in everything_in(nodes))


class Holders:
    """Finds the run in whose time a slice of another thread lies."""

    def __init__(self, runs: Iterable[Node]) -> None:
        self._runs = sorted(runs, key=lambda run: run.start)
        self._starts = [run.start for run in self._runs]
        self._threads = {run.thread for run in self._runs}

    def of(self, node: Node) -> Node | None:
        index = bisect_right(self._starts, node.start)
        if not index or (node.thread in self._threads and not is_on_device(node)):
            return None
        run = self._runs[index - 1]
        fits = node.end <= run.end or is_on_device(node)
        return run if node.start < run.end and fits else None


def gather(roots: Sequence[Node], runs: Sequence[Node], frames: Container[Node] = ()) -> list[Node]:
    """Give each run what other threads did meanwhile. Returns what is in no run.

    What holds a run is left out, and so are the `frames` beside runs, but not what is in them.
    """
    for run in runs:
        outlast(run)
    picked, holders = set(runs), Holders(runs)
    around: set[Node] = set()
    for node in reversed(list(everything_in(roots))):
        if any(child in picked or child in around for child in node.children):
            around.add(node)
    outside: list[Node] = []
    for node in outermost(roots, lambda n: n in picked or not (n in around or n in frames)):
        if node not in picked:
            holder = holders.of(node)
            (holder.children if holder else outside).append(node)
    return outside


def outlast(run: Node) -> None:
    """A run is over when the last of the work that it launched is."""
    run.end = max(node.end for node in everything_in([run]))


def to_tree(run: Node, rule: str, model: str, runtime: str | None, file_model: str) -> Tree:
    outlast(run)
    run.own.attributes.pop(names.TIME_KIND, None)
    run.own.attributes[names.RUN_RULE] = rule
    return Tree(as_run(run, model, runtime), model, service(file_model))


def whole_file(roots: Sequence[Node], model: str, runtime: str | None) -> list[Tree]:
    if not roots:
        return []
    return [to_tree(made_up_run(roots, model), Found().rule, model, runtime, model)]
