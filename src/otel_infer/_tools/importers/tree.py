"""The tree of jobs that an importer makes of a run, and its conversion to a record."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Final

from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import SpanContext, TraceFlags

from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._model.jobs import Job, Operation
from otel_infer._model.records import ENTRY, NO_PARENT, Annotations, EventSlice, Record
from otel_infer._util.threads import Thread

SAMPLED: Final = TraceFlags(TraceFlags.SAMPLED)
# A time after 2001 is taken to count from 1970, and an earlier one from some unknown origin.
MIN_UNIX_NS: Final = 10**18


@dataclass(slots=True, eq=False)
class TreeNode:
    """A slice or a span: the root of a run, or one of its jobs. Times are nanoseconds."""

    name: str
    start: int
    end: int
    thread: Thread
    annotations: Annotations = field(default_factory=Annotations)
    job: Job | None = None
    children: list["TreeNode"] = field(default_factory=list)

    @property
    def attributes(self) -> dict[str, Any]:
        return self.annotations.attributes

    def take_attributes(self) -> dict[str, Any]:
        """Remove the attributes, such as a slice's raw arguments, and return them."""
        attributes, self.annotations.attributes = self.annotations.attributes, {}
        return attributes


@dataclass(slots=True)
class RunTree:
    """A run and its jobs. Without a `context`, it becomes a trace of its own."""

    root: TreeNode
    model: str
    resource: Resource
    context: SpanContext | None = None
    parent: SpanContext | None = None
    is_load: bool = False
    owns_run_span: bool = True
    # The jobs in the order that gives them back their span ids, where there is such an order.
    order: Sequence[TreeNode] | None = None
    events: list[tuple[TreeNode, TreeNode]] = field(default_factory=list)  # each with its owner

    def holds(self, node: TreeNode) -> bool:
        parts = chain(descendants(self.root), self.events)
        return node is self.root or any(node is part for part, _ in parts)


def check_times(name: str, start: int, end: int, wall_offset_ns: int) -> None:
    """Refuse times that a record's 64 bits cannot hold, or that no exporter can write."""
    if not 0 <= start + wall_offset_ns <= end + wall_offset_ns < 2**63 or wall_offset_ns >= 2**63:
        raise ValueError(f"a time of {name[:80]!r} is out of range: before 1970 or after 2262")


def new_context() -> SpanContext:
    return SpanContext(ids.new_trace_id(), ids.new_span_id(), False, SAMPLED)


class JobInterner:
    """Gives the same `Job` object for all jobs that are equal."""

    def __init__(self) -> None:
        self._jobs: dict[tuple[object, ...], Job] = {}

    def get(self, name: str, backend: str, *operations: Operation, **attributes: Any) -> Job:
        key = (name, backend, operations, *attributes.items())
        if key not in self._jobs:
            self._jobs[key] = Job(name or "(unnamed)", backend or "unknown", operations, attributes)
        return self._jobs[key]

    def on_device(self, name: str, device: str, op_type: str) -> Job:
        return self.get(name, device, Operation(op_type), **{names.TIME_KIND: names.DEVICE_TIME})


def nest_by_time(nodes: Iterable[TreeNode]) -> list[TreeNode]:
    """Make each node a child of the innermost that holds it on its thread. Return the roots."""
    roots: list[TreeNode] = []
    stacks: dict[Thread, list[TreeNode]] = {}
    for node in sorted(nodes, key=lambda node: (node.start, -node.end, node.name)):
        stack = stacks.setdefault(node.thread, [])
        # Writers round starts and durations apart, which can leave a child a little too long.
        while stack and not (node.start < stack[-1].end and node.end <= stack[-1].end + 1000):
            stack.pop()
        if stack:
            node.end = min(node.end, stack[-1].end)
        (stack[-1].children if stack else roots).append(node)
        stack.append(node)
    return roots


def descendants(root: TreeNode) -> Iterator[tuple[TreeNode, TreeNode]]:
    """Yield each descendant with its parent: parents first, and siblings by their start."""
    stack = [(root, root)]
    while stack:
        node, parent = stack.pop()
        if node is not root:
            yield node, parent
        ordered = sorted(node.children, key=lambda child: (child.start, child.end, child.name))
        stack += [(child, node) for child in reversed(ordered)]


def to_record(tree: RunTree, wall_offset_ns: int = 0) -> Record:
    root, parents = tree.root, dict(descendants(tree.root))
    nodes = list(parents) if tree.order is None else tree.order
    for node in (root, *nodes, *(event for event, _ in tree.events)):
        check_times(node.name, node.start, node.end, wall_offset_ns)
    index = {root: NO_PARENT} | {node: position for position, node in enumerate(nodes)}
    threads = {root.thread: 0}

    def thread_of(node: TreeNode) -> int:
        return threads.setdefault(node.thread, len(threads))

    entries = b"".join(ENTRY.pack(n.start, n.end, index[parents[n]], thread_of(n)) for n in nodes)
    events = [
        EventSlice(n.name, n.start, n.end, thread_of(n), index[owner], n.attributes.get("value"))
        for n, owner in tree.events
    ]
    empty = Annotations()
    return Record(
        name=root.name,
        model=tree.model,
        span_context=tree.context or new_context(),
        parent=tree.parent,
        resource=tree.resource,
        thread=root.thread,
        start_ns=root.start,
        end_ns=root.end,
        wall_offset_ns=wall_offset_ns,
        run=root.annotations,
        is_load=tree.is_load,
        detailed=bool(nodes or events),
        owns_run_span=tree.owns_run_span,
        jobs=[node.job or Job(node.name or "(unnamed)", "unknown") for node in nodes],
        entries=entries,
        threads=list(threads),
        annotations={i: n.annotations for i, n in enumerate(nodes) if n.annotations != empty},
        events=events,
        has_own_ids=tree.context is not None,
    )
