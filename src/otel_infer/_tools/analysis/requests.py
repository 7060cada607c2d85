"""Joins spans and runs into requests. A request is a tree of spans that holds a model's work."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from otel_infer._model.ids import job_index
from otel_infer._tools.analysis.results import RunInfo
from otel_infer._tools.analysis.run_log import FIRST_RUN, RunLog
from otel_infer._tools.analysis.samples import Samples
from otel_infer._tools.analysis.span_log import LoggedSpan, SpanKey
from otel_infer._tools.importers.stages import StageNames

RUN: Final = "infer"
MISSING_REQUEST: Final = "(the request)"
_MAX_JOBS: Final = 2**32


class LoggedRun(NamedTuple):
    log: RunLog
    number: int

    def info(self) -> RunInfo:
        return self.log.info(self.number)


@dataclass(slots=True, eq=False)
class Node:
    """A span or a run in its tree. `kind` is empty for one of the application's."""

    span: LoggedSpan
    kind: str
    run: LoggedRun | None = None
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)
    batch: "Node | None" = None  # that served a `batched` span

    @property
    def duration_ns(self) -> int:
        return self.span.end_ns - self.span.start_ns

    @property
    def root(self) -> "Node":
        node = self
        while node.parent:
            node = node.parent
        return node

    def info(self) -> RunInfo:
        return self.run.info() if self.run else self.span.info()

    def walk(self, into_runs: bool = True) -> Iterator[tuple["Node", int]]:
        """Yield it and all beneath it or in its batches, each with its depth, parents first."""
        stack, batches = [(self, 0)], set[Node]()
        while stack:
            node, depth = stack.pop()
            yield node, depth
            if into_runs or not node.run:
                stack += [(child, depth + 1) for child in reversed(node.children)]
            if node.batch and node.batch not in batches:
                batches.add(node.batch)
                stack.append((node.batch, depth + 1))

    def verdict(self) -> RunInfo | None:
        """Return the verdict within it that lost the most time. Of equals, the outermost."""
        verdicts = (node.span.verdict for node, _ in self.walk() if node.span.verdict)
        return max(verdicts, key=_lost_ns, default=None)


def _lost_ns(info: RunInfo) -> int:
    return info.duration_ns if info.cause == FIRST_RUN else info.excess_ns or 0


def _run_node(log: RunLog, number: int) -> Node:
    start_ns, key = log.starts[number], (log.trace_ids[number], log.span_ids[number])
    span = LoggedSpan(
        f"{RUN} {log.model}",
        RUN,
        key,
        log.parent_ids[number],
        start_ns,
        start_ns + log.durations[number],
        verdict=log.slow.get(number),
    )
    return Node(span, RUN, LoggedRun(log, number))


class Requests:
    """The trees in some samples. `roots` has the requests, and the runs that are in none."""

    def __init__(self, samples: Samples) -> None:
        stages = StageNames(samples.models, (span.name for span in samples.spans.values()))
        self.nodes: dict[SpanKey, Node] = {
            key: Node(span, span.kind or stages.kind(span.name))
            for key, span in samples.spans.items()
        }
        without_ids = []
        for log in (model.log for model in samples.models.values()):
            for number in range(len(log)):
                node = _run_node(log, number)
                if not log.trace_ids[number]:
                    without_ids.append(node)
                elif node.span.key not in self.nodes or number in log.jobs:  # of two copies
                    self.nodes[node.span.key] = node
        roots = self._join()
        for node in self.nodes.values():
            if node.kind == "batched" and node.span.link in self.nodes:
                batch = self.nodes[node.span.link].root
                node.batch = batch if batch.kind == "batch" else None
        self.batches = {node.batch for node in self.nodes.values() if node.batch}
        self.with_work = set[Node]()  # the nodes that are, or hold, a model's run or call
        for node in self.nodes.values():
            holder = node if node.kind not in ("", "load") else None
            while holder and holder not in self.with_work:
                self.with_work.add(holder)
                holder = holder.parent
        # A call that lost runs as warm-ups would be explained wrongly.
        warm_ups = [self.nodes[key] for key in samples.warm_ups if key in self.nodes]
        kept = self.with_work - {node.root for node in warm_ups if node.kind}
        self.roots = without_ids + [root for root in roots if root in kept]

    def _join(self) -> list[Node]:
        """Give each node its parent, and return the roots. Spans in a circle are in no tree."""
        roots: list[Node] = []
        orphans: dict[SpanKey, list[Node]] = {}
        open_runs: dict[int, list[Node]] = {}
        for node in sorted(self.nodes.values(), key=lambda n: (n.span.start_ns, -n.span.end_ns)):
            trace_id, parent_id = node.span.key[0], node.span.parent_id
            runs = open_runs.setdefault(trace_id, [])
            while runs and runs[-1].span.end_ns < node.span.start_ns:
                runs.pop()
            if not parent_id:
                roots.append(node)
            elif parent := self.nodes.get((trace_id, parent_id)) or _owner_of_job(parent_id, runs):
                parent.children.append(node)
            else:
                orphans.setdefault((trace_id, parent_id), []).append(node)
            if node.run:
                runs.append(node)
        roots += [_stand_in(key, siblings) for key, siblings in orphans.items()]
        for root in roots:
            for node, _ in root.walk():
                for child in node.children:
                    child.parent = node
        # Without a parent, what is in a circle counts as alone.
        in_trees = {node for root in roots for node, _ in root.walk()}
        for node in self.nodes.values():
            if node not in in_trees:
                node.children.clear()
                roots.append(node)
        return roots


def _owner_of_job(span_id: int, open_runs: list[Node]) -> Node | None:
    """Find the run, among the last few to begin, that has a job with this id."""
    latest = reversed(open_runs[-16:])
    return next((run for run in latest if job_index(run.span.key[1], span_id) < _MAX_JOBS), None)


def _stand_in(key: SpanKey, siblings: list[Node]) -> Node:
    """Make the root for spans whose parent is not in the files. A run may say when that began."""
    first = siblings[0]
    age_ns = first.run.log.request_ages[first.run.number] if first.run else 0
    if len(siblings) == 1 and not age_ns:
        return first
    start_ns = max(0, first.span.start_ns - age_ns)
    end_ns = max(node.span.end_ns for node in siblings)
    return Node(LoggedSpan(MISSING_REQUEST, "", key, 0, start_ns, end_ns), "", children=siblings)
