"""Groups spans that have ids into runs, for OTLP, Jaeger, the console and our Chrome trace."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from operator import attrgetter
from typing import Any, Final, NamedTuple

import msgspec
from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags, TraceState

from otel_infer._model import attributes as names
from otel_infer._model.ids import job_index, job_span_id
from otel_infer._model.jobs import Job, Operation
from otel_infer._model.records import Annotations
from otel_infer._tools.importers.runs import synthetic_run
from otel_infer._tools.importers.source import NoSuchRunError
from otel_infer._tools.importers.stages import StageNames, kind_by_attributes
from otel_infer._tools.importers.tree import (
    MIN_UNIX_NS,
    SAMPLED,
    JobInterner,
    RunTree,
    TreeNode,
    descendants,
)
from otel_infer._tools.importers.values import parse_enum, parse_uint
from otel_infer._util.threads import Thread

_JOB_CONSTANTS: Final = (names.INPUT_SHAPES, names.OUTPUT_SHAPES, names.TIME_KIND)
# Jaeger and Grafana turn arrays into JSON text. Any other such text may always have been text.
_ARRAYS: Final = (names.OPERATION_TYPES, names.OPERATION_SIZES, names.JOBS_SKIPPED, names.FINDINGS)
_MICROSECOND: Final = 1000
_MILLISECOND: Final = 10**6
_PARENT_IS_REMOTE: Final = 0x200  # among OTLP's flags
_Key = tuple[int, int]  # a trace id and a span id
_name_and_times: Final = attrgetter("name", "start", "end")
_SPAN_KINDS: Final = ("UNSPECIFIED", "INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER")


@dataclass(slots=True, eq=False)
class Span:
    node: TreeNode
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


def sampled_context(
    trace_id: int, span_id: int, remote: bool = False, state: TraceState | None = None
) -> SpanContext:
    return SpanContext(trace_id, span_id, remote, SAMPLED, state)


def _job_of(node: TreeNode, jobs: JobInterner) -> Job:
    """Make a span's job, moving what is constant about it out of the span's attributes."""
    pop = node.attributes.pop
    op_type, size = pop(names.OPERATION_TYPE, node.name), pop(names.OPERATION_SIZE, 0)
    op_types, sizes = pop(names.OPERATION_TYPES, [op_type]), pop(names.OPERATION_SIZES, [size])
    if len(op_types) != len(sizes):
        raise ValueError(f"{names.OPERATION_TYPES} and {names.OPERATION_SIZES} differ in length")
    quantized = pop(names.OPERATION_QUANTIZED, False) in (True, "true")
    pop(names.MODEL_NAME, None)
    pop(names.THREAD_ID, None)
    if (device_ns := pop(names.DEVICE_NS, None)) is not None:
        node.attributes[names.DEVICE_NS] = parse_uint(device_ns, names.DEVICE_NS)
    operations = [
        Operation(str(op_type) or "(unnamed)", parse_uint(size, names.OPERATION_SIZE), quantized)
        for op_type, size in zip(op_types, sizes, strict=True)
    ]
    constant = {key: str(pop(key)) for key in _JOB_CONSTANTS if key in node.attributes}
    name = str(node.attributes.get(names.JOB_NAME, node.name))
    if name != node.name:
        node.annotations.name = node.name
    return jobs.get(name, str(pop(names.BACKEND, "unknown")), *operations, **constant)


def _is_job(span: Span, parent: Span | None, any_of_ours: bool) -> bool:
    """Tell whether a span is a job: one of ours says so, and another's lies within its parent."""
    if names.OPERATION_TYPE in span.node.attributes:
        return bool(span.parent_id)
    if any_of_ours or parent is None or parent.resource is not span.resource:
        return False
    step = _rounding_step(span.node, parent.node)
    return parent.node.start - step <= span.node.start and span.node.end <= parent.node.end + step


def _rounding_step(child: TreeNode, parent: TreeNode) -> int:
    """Return how far rounding alone can put a child outside its parent.

    Jaeger rounds starts and durations apart, Grafana passes times through floats, and some SDKs
    take their starts from a clock that counts milliseconds.
    """
    is_ours = names.OPERATION_TYPE in child.attributes
    is_coarse = not (is_ours or child.start % _MILLISECOND or parent.start % _MILLISECOND)
    return _MILLISECOND if is_coarse else _MICROSECOND


def _undo_rounding(root: TreeNode) -> None:
    """Put each job back within its parent. One that is further out, as device work is, stays."""
    moves = [
        (node, parent)
        for node, parent in descendants(root)
        if node.attributes.get(names.TIME_KIND) != names.DEVICE_TIME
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
    jobs, stack = set(), list(runs)
    while stack:
        inner = children.pop(stack.pop().key, [])
        jobs.update(inner)
        stack += inner
    return jobs


def _is_ours(node: TreeNode) -> bool:
    attributes = node.attributes
    return names.MODEL_NAME in attributes or bool(kind_by_attributes(node.name, attributes))


def any_is_ours(spans: Iterable[Span]) -> bool:
    return any(_is_ours(span.node) for span in spans)


def _find_named(run: str, spans: dict[_Key, Span]) -> list[Span]:
    """Find the spans that `--run` names. Raises NoSuchRunError, which suggests other names."""
    if named := [span for span in spans.values() if span.node.name == run]:
        return named
    times: Counter[str] = Counter()
    for span in spans.values():
        times[span.node.name] += span.node.end - span.node.start
    likely = dict.fromkeys([*get_close_matches(run, times), *dict(times.most_common(5))])
    raise NoSuchRunError(f"no span is named {run!r}; try {', '.join(repr(n[:80]) for n in likely)}")


def spans_to_trees(
    all_spans: Iterable[Span], events: Sequence[Span] = (), run: str | None = None
) -> list[RunTree]:
    """Group spans into runs.

    Beside our runs, the application's spans become trees without jobs. In a file with none of ours,
    the runs are the spans named `run`, or else those that no parent holds.
    """
    spans = {span.key: span for span in all_spans}  # A span that was sent twice counts once.
    any_of_ours = any_is_ours(spans.values())
    if run is None:
        job_spans = {s for s in spans.values() if _is_job(s, spans.get(s.parent_key), any_of_ours)}
    else:
        job_spans = _jobs_within(_find_named(run, spans), spans)
    trees = {s.key: _make_tree(s, any_of_ours, run) for s in spans.values() if s not in job_spans}

    orphans: dict[_Key, list[Span]] = {}
    for span in filter(job_spans.__contains__, spans.values()):
        if parent := spans.get(span.parent_key):
            parent.node.children.append(span.node)
        else:
            orphans.setdefault(span.parent_key, []).append(span)
    for key, siblings in orphans.items():
        # On the direct route, the run's span went by another way.
        model = str(siblings[0].node.attributes.get(names.MODEL_NAME, "unknown"))
        root = synthetic_run([span.node for span in siblings], model)
        resource, context = siblings[0].resource, sampled_context(*key)
        trees[key] = RunTree(root, model, resource, context, owns_run_span=False)

    for tree in trees.values():
        _undo_rounding(tree.root)
    owners = _assign_jobs(trees, {span.node: span for span in job_spans})
    if len(owners) != len(job_spans) + len(trees):
        raise ValueError("some spans are their own ancestors")
    for event in events:
        if owner := owners.get(event.parent_key):
            owner.tree.events.append((event.node, owner.node))
    _remap_ids(trees.values(), owners)
    return list(trees.values())


def _make_tree(span: Span, any_of_ours: bool, run: str | None) -> RunTree:
    is_stage = kind_by_attributes(span.node.name, span.node.attributes)
    model = None if is_stage else span.node.attributes.get(names.MODEL_NAME)
    flags, state = TraceFlags(span.flags & 0xFF | SAMPLED), TraceState.from_header([span.state])
    name = "" if model is None else str(model)  # No model marks a span that is no run.
    if not any_of_ours and run in (None, span.node.name):
        name = span.node.name or "(unnamed)"
        rule = "each outermost span of a service" if run is None else f"each span named {run}"
        span.node.attributes[names.RUN_RULE] = rule
    context = SpanContext(span.trace_id, span.span_id, False, flags, state)
    is_remote = bool(span.flags & _PARENT_IS_REMOTE)
    parent = sampled_context(*span.parent_key, is_remote) if span.parent_id else None
    is_load = model is not None and span.node.name == f"load {model}"
    return RunTree(span.node, name, span.resource, context, parent, is_load)


class _Owner(NamedTuple):
    tree: RunTree
    node: TreeNode
    span_id: int  # the one that it will be exported with


def _assign_jobs(trees: dict[_Key, RunTree], spans: dict[TreeNode, Span]) -> dict[_Key, _Owner]:
    """Give each node its job and its place in its run. Return where each span has gone."""
    jobs, owners = JobInterner(), {}
    for (trace_id, run_id), tree in trees.items():
        owners[trace_id, run_id] = _Owner(tree, tree.root, run_id)
        parents = dict(descendants(tree.root))
        indexes = {node: job_index(run_id, spans[node].span_id) for node in parents}
        is_complete = sorted(indexes.values()) == list(range(len(parents)))
        if is_complete and all(indexes.get(up, -1) < indexes[n] for n, up in parents.items()):
            tree.order = sorted(parents, key=indexes.__getitem__)
        for index, node in enumerate(tree.order or parents):
            node.job = _job_of(node, jobs)
            owners[spans[node].key] = _Owner(tree, node, job_span_id(run_id, index))
    return owners


def _remap_ids(trees: Iterable[RunTree], owners: dict[_Key, _Owner]) -> None:
    """Point parents and links at the jobs' new ids, which are derived from their places."""

    def remapped(old: SpanContext) -> SpanContext:
        if (owner := owners.get((old.trace_id, old.span_id))) is None:
            return old
        return sampled_context(old.trace_id, owner.span_id, old.is_remote, old.trace_state)

    for tree in trees:
        tree.parent = tree.parent and remapped(tree.parent)
    for _, node, _ in owners.values():
        if old := node.annotations.links:
            node.annotations.links = [Link(remapped(link.context), link.attributes) for link in old]


def span_kind(value: Any) -> int | None:
    """Parse a span's kind. The default, INTERNAL, is None."""
    return kind if (kind := parse_enum(value, _SPAN_KINDS)) > 1 else None


def span_status(code: Any, message: Any) -> Status | None:
    status = StatusCode(parse_enum(code, ("UNSET", "OK", "ERROR")))
    if status is StatusCode.UNSET:
        return None
    return Status(status, str(message) if status is StatusCode.ERROR else None)


def _restore_arrays(attributes: dict[str, Any]) -> None:
    for key in _ARRAYS:
        if isinstance(text := attributes.get(key), str):
            with suppress(msgspec.DecodeError):
                attributes[key] = msgspec.json.decode(text, type=list[str | int | float])


def span_node(name: Any, start: int, end: int, annotations: Annotations, field: str) -> TreeNode:
    """Check a span's times, and make its node. `field` is the format's name for the start."""
    if not start and end >= MIN_UNIX_NS:
        raise ValueError(f"it has no {field}")
    if end < start:
        raise ValueError("it ends before it starts")
    _restore_arrays(annotations.attributes)
    number = annotations.attributes.get(names.THREAD_ID)
    thread = Thread(number, f"thread {number}") if isinstance(number, int) else Thread(0, "spans")
    return TreeNode(str(name), start, end, thread, annotations)


class SpanList:
    """Collects a file's spans in its order, and counts those that cannot be used."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.left_out: Counter[str] = Counter()
        self._resources: dict[str, Resource] = {}

    def resource(self, attributes: dict[str, Any]) -> Resource:
        """Return the same `Resource` object for equal attributes."""
        if (key := repr(sorted(attributes.items()))) not in self._resources:
            self._resources[key] = Resource(attributes)
        return self._resources[key]

    def add(self, span: Span) -> None:
        if not span.trace_id or not span.span_id:
            raise ValueError("it has no id")
        self.spans.append(span)

    def trees(self, run: str | None, only_runs: bool) -> list[RunTree]:
        """Group the spans into runs, and count in `left_out` those that are in none."""
        unique: dict[tuple[int, int], Span] = {}
        for span in self.spans:
            if _is_parentless_job(span):
                self.left_out["job spans that name no parent"] += 1
                continue
            other = unique.get(span.key, span)
            if _name_and_times(other.node) != _name_and_times(span.node):
                self.left_out["spans whose ids a different span has too"] += 1
            unique[span.key] = span
        trees = spans_to_trees(unique.values(), run=run)
        # In a trace that has spans of ours, the rest are its request, which `explain` reads.
        requests = {span.trace_id for span in unique.values() if _is_ours(span.node)}
        stages = StageNames({t.model for t in trees}, (t.root.name for t in trees if not t.model))
        others = Counter(
            tree.root.name
            for tree in trees
            if only_runs and not (tree.model or stages.kind(tree.root.name))
            if tree.context and tree.context.trace_id not in requests
        )
        if others:
            examples = ", ".join(repr(name[:60]) for name, _ in others.most_common(3))
            what = f"spans that are neither runs nor jobs, such as {examples}"
            self.left_out[what] = others.total()
        return trees


def _is_parentless_job(span: Span) -> bool:
    """Tell whether a job's span has no parent id, and so would pass for a run of its model."""
    attributes = span.node.attributes
    is_job = names.OPERATION_TYPE in attributes and names.MODEL_NAME in attributes
    is_run = span.node.name == f"infer {attributes.get(names.MODEL_NAME)}"
    return is_job and not is_run and not span.parent_id
