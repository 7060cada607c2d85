"""The form that each importer gives its slices or spans, and its way to records."""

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
EARLIEST_UNIX_NS: Final = 10**18
# Small enough that a start, a duration and the present add up within 64 bits.
LARGEST_TIME_NS: Final = 2**61 + 2**60


@dataclass(slots=True, eq=False)
class Node:
    name: str
    start: int
    end: int
    thread: Thread
    own: Annotations = field(default_factory=Annotations)
    job: Job | None = None
    children: list["Node"] = field(default_factory=list)


@dataclass(slots=True)
class Tree:
    """A run. Without a context, it becomes a trace of its own."""

    root: Node
    model: str
    resource: Resource
    context: SpanContext | None = None
    parent: SpanContext | None = None
    is_load: bool = False
    owns_run_span: bool = True
    # The jobs in the order that gives them back their span ids, where there is such an order.
    order: Sequence[Node] | None = None
    events: list[tuple[Node, Node]] = field(default_factory=list)  # each with its owner

    def holds(self, node: Node) -> bool:
        parts = chain(descendants(self.root), self.events)
        return node is self.root or any(node is part for part, _ in parts)


def shallow(value: Any, levels: int = 8) -> Any:
    """Deeper parts become text: protobuf refuses a value nested some thirty times."""
    if not isinstance(value, (dict, list, tuple)):
        return value
    if not levels:
        return repr(value)
    if isinstance(value, dict):
        return {key: shallow(item, levels - 1) for key, item in value.items()}
    return [shallow(item, levels - 1) for item in value]


def whole_number(value: Any, field: str) -> int:
    try:
        return int(value)
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"{field} is {str(value)[:40]!r}, not a whole number") from None


def natural_number(value: Any, field: str) -> int:
    """Such as a Unix time or a duration."""
    if not 0 <= (number := whole_number(value, field)) < 2**63:
        raise ValueError(f"{field} is out of range")
    return number


def check_times(name: str, start: int, end: int, wall_offset_ns: int) -> None:
    """Records hold times in 64 bits, and no exporter can write one from before 1970."""
    if not 0 <= start + wall_offset_ns <= end + wall_offset_ns < 2**63 or wall_offset_ns >= 2**63:
        raise ValueError(f"a time of {name[:80]!r} is out of range: before 1970 or after 2262")


def new_context() -> SpanContext:
    return SpanContext(ids.new_trace_id(), ids.new_span_id(), False, SAMPLED)


def service(name: str) -> Resource:
    return Resource({names.SERVICE_NAME: name})


def made_up_run(nodes: Sequence[Node], model: str, runtime: str | None = None) -> Node:
    """For jobs whose file tells of no run: it lasts from the first to the last of them."""
    root = Node("", min(n.start for n in nodes), max(n.end for n in nodes), nodes[0].thread)
    root.children = list(nodes)
    return as_run(root, model, runtime)


def as_run(node: Node, model: str, runtime: str | None) -> Node:
    node.name = f"infer {model}"
    node.own.attributes |= {names.MODEL_NAME: model, names.DETAILED: True}
    if runtime:
        node.own.attributes[names.RUNTIME_NAME] = runtime
    return node


class Jobs:
    """Gives one `Job` for all that are alike."""

    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], Job] = {}

    def get(self, name: str, backend: str, *operations: Operation, **attributes: Any) -> Job:
        key = (name, backend, operations, *attributes.items())
        if key not in self._made:
            self._made[key] = Job(name or "(unnamed)", backend or "unknown", operations, attributes)
        return self._made[key]


def nest_by_time(nodes: Iterable[Node]) -> list[Node]:
    """Make each node a child of the innermost that holds it on its thread. Returns the others."""
    roots: list[Node] = []
    stacks: dict[Thread, list[Node]] = {}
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


def descendants(root: Node) -> Iterator[tuple[Node, Node]]:
    """Each with its parent: parents first, and siblings in order of their start."""
    waiting = [(root, root)]
    while waiting:
        node, parent = waiting.pop()
        if node is not root:
            yield node, parent
        ordered = sorted(node.children, key=lambda child: (child.start, child.end, child.name))
        waiting += [(child, node) for child in reversed(ordered)]


def to_record(tree: Tree, wall_offset_ns: int = 0) -> Record:
    root, parents = tree.root, dict(descendants(tree.root))
    nodes = list(parents) if tree.order is None else tree.order
    for node in (root, *nodes, *(event for event, _ in tree.events)):
        check_times(node.name, node.start, node.end, wall_offset_ns)
    index = {root: NO_PARENT} | {node: position for position, node in enumerate(nodes)}
    threads = {root.thread: 0}

    def thread_of(node: Node) -> int:
        return threads.setdefault(node.thread, len(threads))

    entries = b"".join(ENTRY.pack(n.start, n.end, index[parents[n]], thread_of(n)) for n in nodes)
    events = [
        EventSlice(
            n.name, n.start, n.end, thread_of(n), index[owner], n.own.attributes.get("value")
        )
        for n, owner in tree.events
    ]
    nothing = Annotations()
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
        run=root.own,
        is_load=tree.is_load,
        detailed=bool(nodes or events),
        owns_run_span=tree.owns_run_span,
        jobs=[node.job or Job(node.name or "(unnamed)", "unknown") for node in nodes],
        entries=entries,
        threads=list(threads),
        annotations={i: node.own for i, node in enumerate(nodes) if node.own != nothing},
        events=events,
        has_own_ids=tree.context is not None,
    )
