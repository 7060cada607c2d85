"""Spans with ids, from a file of spans or from our Chrome trace, as runs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Final

from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import Link, SpanContext, TraceState

from otel_infer._model import attributes as names
from otel_infer._model.ids import job_index, job_span_id
from otel_infer._model.jobs import Job, Operation
from otel_infer._tools.importers.source import NoSuchRunError
from otel_infer._tools.importers.tree import (
    SAMPLED,
    Jobs,
    Node,
    Tree,
    descendants,
    made_up_run,
    natural_number,
)

_CONSTANT: Final = (names.INPUT_SHAPES, names.OUTPUT_SHAPES, names.TIME_KIND)
_MICROSECOND: Final = 1000
_MILLISECOND: Final = 10**6
_Key = tuple[int, int]  # a trace id and a span id


@dataclass(slots=True, eq=False)
class Span:
    node: Node
    trace_id: int
    span_id: int
    parent_id: int  # 0 if it has none
    resource: Resource
    flags: int = 0
    state: str = ""

    @property
    def key(self) -> _Key:
        return self.trace_id, self.span_id

    @property
    def parent_key(self) -> _Key:
        return self.trace_id, self.parent_id


def context(
    trace_id: int, span_id: int, remote: bool = False, state: TraceState | None = None
) -> SpanContext:
    return SpanContext(trace_id, span_id, remote, SAMPLED, state)


def _job_of(node: Node, jobs: Jobs) -> Job:
    """Moves what is constant about a job out of the span's attributes."""
    take = node.own.attributes.pop
    kind, size = take(names.OPERATION_TYPE, node.name), take(names.OPERATION_SIZE, 0)
    kinds, sizes = take(names.OPERATION_TYPES, [kind]), take(names.OPERATION_SIZES, [size])
    if len(kinds) != len(sizes):
        raise ValueError(f"{names.OPERATION_TYPES} and {names.OPERATION_SIZES} differ in length")
    quantized = take(names.OPERATION_QUANTIZED, False) in (True, "true")
    take(names.MODEL_NAME, None)
    take(names.THREAD_ID, None)
    if (device_ns := take(names.DEVICE_NS, None)) is not None:
        node.own.attributes[names.DEVICE_NS] = natural_number(device_ns, names.DEVICE_NS)
    operations = [
        Operation(str(kind) or "(unnamed)", natural_number(size, names.OPERATION_SIZE), quantized)
        for kind, size in zip(kinds, sizes, strict=True)
    ]
    constant = {key: str(take(key)) for key in _CONSTANT if key in node.own.attributes}
    name = str(node.own.attributes.get(names.JOB_NAME, node.name))
    if name != node.name:
        node.own.name = node.name
    return jobs.get(name, str(take(names.BACKEND, "unknown")), *operations, **constant)


def _is_job(span: Span, parent: Span | None, any_of_ours: bool) -> bool:
    if names.OPERATION_TYPE in span.node.own.attributes:
        return bool(span.parent_id)
    if any_of_ours or parent is None or parent.resource is not span.resource:
        return False
    step = _rounding_step(span.node, parent.node)
    return parent.node.start - step <= span.node.start and span.node.end <= parent.node.end + step


def _rounding_step(child: Node, parent: Node) -> int:
    """How far rounding alone can put a child outside its parent.

    Jaeger rounds starts and durations apart, Grafana passes times through floats, and some SDKs
    take their starts from a clock that counts milliseconds.
    """
    is_ours = names.OPERATION_TYPE in child.own.attributes
    is_coarse = not (is_ours or child.start % _MILLISECOND or parent.start % _MILLISECOND)
    return _MILLISECOND if is_coarse else _MICROSECOND


def _undo_rounding(root: Node) -> None:
    """Puts each job back within its parent. One that is further out, as device work is, stays."""
    moves = [
        (node, parent)
        for node, parent in descendants(root)
        if node.own.attributes.get(names.TIME_KIND) != names.DEVICE_TIME
        and parent.start - (step := _rounding_step(node, parent)) <= node.start
        and node.end <= parent.end + step
    ]
    for node, parent in moves:
        node.start = min(max(node.start, parent.start), parent.end)
        node.end = max(min(node.end, parent.end), node.start)


def _jobs_within(runs: Iterable[Span], spans: dict[_Key, Span]) -> set[Span]:
    children: dict[_Key, list[Span]] = {}
    for span in spans.values():
        if (parent := spans.get(span.parent_key)) and _is_job(span, parent, False):
            children.setdefault(span.parent_key, []).append(span)
    jobs, waiting = set(), list(runs)
    while waiting:
        inner = children.pop(waiting.pop().key, [])
        jobs.update(inner)
        waiting += inner
    return jobs


def any_is_ours(spans: Iterable[Span]) -> bool:
    return any(names.MODEL_NAME in span.node.own.attributes for span in spans)


def _named(run: str, spans: dict[_Key, Span]) -> list[Span]:
    if named := [span for span in spans.values() if span.node.name == run]:
        return named
    time: Counter[str] = Counter()
    for span in spans.values():
        time[span.node.name] += span.node.end - span.node.start
    likely = dict.fromkeys([*get_close_matches(run, time), *dict(time.most_common(5))])
    raise NoSuchRunError(f"no span is named {run!r}; try {', '.join(repr(n[:80]) for n in likely)}")


def to_trees(
    given: Iterable[Span], events: Sequence[Span] = (), run: str | None = None
) -> list[Tree]:
    """Beside our runs, the application's spans are kept as records without jobs. In a file with
    none of ours, each span that no parent holds is a run, or else each that is named `run`, and
    those within it are its jobs.
    """
    spans = {span.key: span for span in given}  # A span that was sent twice counts once.
    any_of_ours = any_is_ours(spans.values())
    if run is None:
        job_spans = {s for s in spans.values() if _is_job(s, spans.get(s.parent_key), any_of_ours)}
    else:
        job_spans = _jobs_within(_named(run, spans), spans)
    trees = {s.key: _tree(s, any_of_ours, run) for s in spans.values() if s not in job_spans}

    orphans: dict[_Key, list[Span]] = {}
    for span in filter(job_spans.__contains__, spans.values()):
        if parent := spans.get(span.parent_key):
            parent.node.children.append(span.node)
        else:
            orphans.setdefault(span.parent_key, []).append(span)
    for key, siblings in orphans.items():
        # On the direct route, the run's span went by another way.
        model = str(siblings[0].node.own.attributes.get(names.MODEL_NAME, "unknown"))
        root = made_up_run([span.node for span in siblings], model)
        trees[key] = Tree(root, model, siblings[0].resource, context(*key), owns_run_span=False)

    for tree in trees.values():
        _undo_rounding(tree.root)
    owners = _give_jobs(trees, {span.node: span for span in job_spans})
    if len(owners) != len(job_spans) + len(trees):
        raise ValueError("some spans are their own ancestors")
    for event in events:
        if owner := owners.get(event.parent_key):
            owner[0].events.append((event.node, owner[1]))
    _follow_new_ids(trees.values(), owners)
    return list(trees.values())


def _tree(span: Span, any_of_ours: bool, run: str | None) -> Tree:
    model = span.node.own.attributes.get(names.MODEL_NAME)
    flags, state = type(SAMPLED)(span.flags & 0xFF | SAMPLED), TraceState.from_header([span.state])
    name = "" if model is None else str(model)  # No model marks a span that reports pass over.
    if not any_of_ours and run in (None, span.node.name):
        name = span.node.name or "(unnamed)"
        rule = "each outermost span of a service" if run is None else f"each span named {run}"
        span.node.own.attributes[names.RUN_RULE] = rule
    return Tree(
        span.node,
        name,
        span.resource,
        SpanContext(span.trace_id, span.span_id, False, flags, state),
        context(*span.parent_key, bool(span.flags & 0x200)) if span.parent_id else None,
        is_load=model is not None and span.node.name == f"load {model}",
    )


_Owner = tuple[Tree, Node, int]  # a span's run, its node, and the id that it will be exported with


def _give_jobs(trees: dict[_Key, Tree], spans: dict[Node, Span]) -> dict[_Key, _Owner]:
    jobs, owners = Jobs(), {}
    for (trace_id, run_id), tree in trees.items():
        owners[trace_id, run_id] = (tree, tree.root, run_id)
        parents = dict(descendants(tree.root))
        indexes = {node: job_index(run_id, spans[node].span_id) for node in parents}
        whole = sorted(indexes.values()) == list(range(len(parents)))
        if whole and all(
            indexes.get(parent, -1) < indexes[node] for node, parent in parents.items()
        ):
            tree.order = sorted(parents, key=indexes.__getitem__)
        for index, node in enumerate(tree.order or parents):
            node.job = _job_of(node, jobs)
            owners[spans[node].key] = (tree, node, job_span_id(run_id, index))
    return owners


def _follow_new_ids(trees: Iterable[Tree], owners: dict[_Key, _Owner]) -> None:
    """A job's id is derived from its place, so parents and links must follow where it changes."""

    def renamed(old: SpanContext) -> SpanContext:
        owner = owners.get((old.trace_id, old.span_id))
        return context(old.trace_id, owner[2], old.is_remote, old.trace_state) if owner else old

    for tree in trees:
        tree.parent = tree.parent and renamed(tree.parent)
    for _, node, _ in owners.values():
        if node.own.links:
            node.own.links = [
                Link(renamed(link.context), link.attributes) for link in node.own.links
            ]
