"""Splits a request's time into parts, such as the queue and the prefill, and finds the slow one."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_low
from typing import Final, NamedTuple

from otel_infer._tools.analysis.requests import MISSING_REQUEST, LoggedRun, Node
from otel_infer._tools.analysis.results import PartJob, RequestPart, RequestTime, RunInfo
from otel_infer._tools.analysis.run_log import DECODE, PREFILL
from otel_infer._tools.importers.stages import CALLS
from otel_infer._util.text import counted, duration

_BEFORE: Final = "before the model"
_BETWEEN: Final = "between calls"
_AFTER: Final = "after the model"
_QUEUE: Final = "in the queue"
_TOKENISING: Final = "tokenising"
_PREPROCESSING: Final = "preprocessing"
_POSTPROCESSING: Final = "postprocessing"
_GENERATION: Final = "generation"
_BATCH: Final = "in the batch"
_IN_THE_MODEL: Final = "in the model"
_REST: Final = "rest of the call"
_LAST: Final = {_REST: 1, _AFTER: 2}  # The other parts come in order of their start.
_PARTS_BY_CAUSE: Final = {
    "queue": (_QUEUE,),
    "output_length": (DECODE,),
    "cache_miss": (PREFILL,),
    "processing": (_TOKENISING, _PREPROCESSING, _POSTPROCESSING, _REST),
}
_MIN_PEERS: Final = 3
_MAX_PEERS: Final = 50
_MIN_EXTRA: Final = 0.25  # of the typical request
_MAX_NAMED: Final = 2


class _Stretch(NamedTuple):
    """Time that belongs to a part, except where a deeper stretch lies over it."""

    start_ns: int
    end_ns: int
    depth: int
    part: str
    node: Node


@dataclass(slots=True)
class _Part:
    duration_ns: int = 0
    nodes: dict[Node, None] = field(default_factory=dict)  # in order
    other_spans: Counter[str] = field(default_factory=Counter)  # the application's

    @property
    def runs(self) -> list[LoggedRun]:
        return [node.run for node in self.nodes if node.run]

    @property
    def excess_ns(self) -> int:
        """The time that its runs lost, by their verdicts."""
        verdicts = (node.span.verdict for node in self.nodes if node.run)
        return sum(verdict.excess_ns or 0 for verdict in verdicts if verdict)


def _stretches_of(
    node: Node, preparing: str, several_models: bool
) -> Iterator[tuple[int, int, str]]:
    """Yield the start, the end and the part of each stretch of one of our spans."""
    span, kind = node.span, node.kind
    start, end = span.start_ns, span.end_ns
    taken = min(end, start + (span.queue_ns or 0))
    yield start, taken, _QUEUE
    if node.run:
        step = node.run.log.peer_groups[node.run.number].step
        whole = span.name if several_models else _IN_THE_MODEL
        yield taken, end, "encoder" if step == "encode" else step or whole
    elif kind == "generate" and span.first_token_ns is not None:
        # The caps may have dropped steps, and an engine has none, but these figures are whole.
        first_token = min(end, max(taken, start + span.first_token_ns))
        yield taken, first_token, PREFILL
        yield first_token, end, DECODE if span.later_tokens or not span.steps else _REST
    elif kind in CALLS:
        kinds = {child.kind for child in node.children}
        if kinds and "preprocess" not in kinds:  # It can end before `Detail` picks its call.
            taken = min(end, max(taken, node.children[0].span.start_ns))
            yield start, taken, preparing
        yield taken, end, _REST
    else:
        parts = {"preprocess": preparing, "postprocess": _POSTPROCESSING, "load": "loading"}
        yield taken, end, parts.get(kind, _GENERATION if kind == "generate" else _BATCH)


def _takes_tokens(node: Node) -> bool:
    if node.run:
        return "input_ids" in node.run.log.peer_groups[node.run.number].input_shapes
    return bool(node.span.input_tokens)


def _split(request: Node) -> dict[str, _Part]:
    """Give each moment of a request to one part."""
    start, end = request.span.start_ns, request.span.end_ns
    nodes = list(request.walk(into_runs=False))
    preparing = _TOKENISING if any(_takes_tokens(node) for node, _ in nodes) else _PREPROCESSING
    several_models = len({node.span.model for node, _ in nodes if node.run}) > 1
    stretches = [
        _Stretch(max(first, start), min(last, end), depth, part, node)
        for node, depth in nodes
        if node.kind
        for first, last, part in _stretches_of(node, preparing, several_models)
        if max(first, start) < min(last, end)
    ]
    stretches.sort(key=lambda stretch: stretch.start_ns)
    began = stretches[0].start_ns if stretches else end
    ended = max((stretch.end_ns for stretch in stretches), default=end)
    edges = sorted({start, end, *(time for stretch in stretches for time in stretch[:2])})

    parts: dict[str, _Part] = {}
    deepest: list[tuple[int, int]] = []  # a heap of the stretches that have begun
    begun = 0
    for first, last in pairwise(edges):
        while begun < len(stretches) and stretches[begun].start_ns <= first:
            heapq.heappush(deepest, (-stretches[begun].depth, begun))
            begun += 1
        while deepest and stretches[deepest[0][1]].end_ns <= first:
            heapq.heappop(deepest)
        if deepest:
            name = stretches[deepest[0][1]].part
        else:
            name = _BEFORE if first < began else _AFTER if first >= ended else _BETWEEN
        parts.setdefault(name, _Part()).duration_ns += last - first
    for stretch in stretches:
        if stretch.part in parts:
            parts[stretch.part].nodes[stretch.node] = None

    for node in _beside_the_model([node for node, _ in nodes]):
        for name, low, high in (
            (_BEFORE, start, began),
            (_BETWEEN, began, ended),
            (_AFTER, ended, end),
        ):
            within_ns = min(node.span.end_ns, high) - max(node.span.start_ns, low)
            if name in parts and within_ns > 0:
                parts[name].other_spans[node.span.name] += within_ns
    return dict(sorted(parts.items(), key=lambda item: _LAST.get(item[0], 0)))


def _beside_the_model(nodes: Sequence[Node]) -> Iterator[Node]:
    """Yield the application's outermost spans that hold none of ours. `nodes` has parents first."""
    holders = set[Node]()
    for node in reversed(nodes):
        if node.kind or not holders.isdisjoint(node.children):
            holders.add(node)
    for node in nodes:
        if node in holders and not node.kind:
            yield from (child for child in node.children if child not in holders)


def _describe(name: str, part: _Part) -> str:
    """Say in a few words what a part consists of."""
    if not part.nodes:
        large = part.other_spans.most_common(_MAX_NAMED)
        return ", ".join(f"{n} {duration(ns)}" for n, ns in large if 20 * ns >= part.duration_ns)
    stages = [node.span for node in part.nodes if not node.run]
    if name == PREFILL and (tokens := sum(span.input_tokens or 0 for span in stages)):
        return counted(tokens, "token")
    if name == DECODE and (tokens := sum(span.later_tokens for span in stages)):
        return f"{counted(tokens, 'token')}, {duration(part.duration_ns / tokens)} each"
    if name in (_QUEUE, _BATCH) and (size := stages[0].batch_size):
        return f"a batch of {size}"
    if runs := part.runs:
        return counted(len(runs))
    kinds = Counter(node.kind for node in part.nodes)
    return ", ".join(counted(count, f"{kind} span") for kind, count in kinds.items())


def _jobs(runs: Sequence[LoggedRun]) -> tuple[int, list[PartJob]]:
    """Return how many of the runs have jobs, and their jobs by self time."""
    detailed = [(log, run) for log, run in runs if run in log.jobs]
    times, on_device = Counter[str](), set[str]()
    for log, run in detailed:
        times.update(log.self_times(run))
        on_device |= log.on_device(run)
    whole = sum(log.durations[run] for log, run in detailed) or 1
    jobs = [PartJob(job, ns, ns / whole, job in on_device) for job, ns in times.most_common()]
    return len(detailed), jobs


def _slowness(run: LoggedRun) -> tuple[bool, int, bool, int]:
    """A sort key, by which the run that is most worth a look comes last."""
    log, number = run
    excess_ns = log.slow[number].excess_ns if number in log.slow else None
    return number in log.slow, excess_ns or 0, number in log.jobs, log.durations[number]


class RequestAnalysis:
    """One request against the ordinary requests of its name. `run` is the one to go down to."""

    def __init__(self, request: Node, others: Sequence[Node], run: LoggedRun | None) -> None:
        self._request, self._parts = request, _split(request)
        self._nodes = [node for node, _ in request.walk()]
        self._calls = [node for node in self._nodes if node.span.verdict and not node.run]
        self._peers = self._ordinary_peers(others)
        self._typical_ns: int | None = None
        self._typical_parts: dict[str, int] = {}
        if self._peers:
            splits = list(map(_split, self._peers))
            self._typical_ns = median_low(peer.duration_ns for peer in self._peers)
            for name in self._parts:
                times = (split[name].duration_ns if name in split else 0 for split in splits)
                self._typical_parts[name] = median_low(times)
        self._slow_part, self._reason = self._find_slow_part()

        self.runs = [node.run for node in self._nodes if node.run]
        self._jobs_part = self._find_jobs_part(run)
        in_part = self._parts[self._jobs_part].runs if self._jobs_part else []
        self.run = run or max(in_part or self.runs, key=_slowness, default=None)

    def _ordinary_peers(self, others: Sequence[Node]) -> list[Node]:
        """Pick the requests nearest in time that have its name and its models, and no verdict."""
        request = self._request

        def work(root: Node) -> set[str]:
            return {node.span.model for node, _ in root.walk() if node.kind}

        alike = [o for o in others if o.span.name == request.span.name and o is not request]
        alike.sort(key=lambda other: abs(other.span.start_ns - request.span.start_ns))
        models, peers = work(request), list[Node]()
        for other in alike:
            if not (other.span.error or other.verdict()) and work(other) == models:
                peers.append(other)
                if len(peers) == _MAX_PEERS:
                    break
        return peers if len(peers) >= _MIN_PEERS else []

    def _find_slow_part(self) -> tuple[str, str]:
        times = {name: part.duration_ns for name, part in self._parts.items()}
        if not times:
            return "", ""
        if self._typical_ns and self._request.duration_ns > (1 + _MIN_EXTRA) * self._typical_ns:
            return max(times, key=lambda name: times[name] - self._typical_parts[name]), "extra"
        verdict = self._request.verdict()
        # One slow step among hundreds does not say where the request's time went.
        if verdict and (verdict.excess_ns or 0) > _MIN_EXTRA * self._request.duration_ns:
            named = [name for name in _PARTS_BY_CAUSE.get(verdict.cause, ()) if name in times]
            if named:
                return max(named, key=times.__getitem__), "verdict"
            excess = {name: part.excess_ns for name, part in self._parts.items()}
            if any(excess.values()):
                return max(excess, key=excess.__getitem__), "verdict"
        return max(times, key=times.__getitem__), "largest"

    def _find_jobs_part(self, run: LoggedRun | None) -> str:
        """Return the part that holds `run`, or the slow part, or else another that has runs."""
        with_runs = {name: p for name, p in self._parts.items() if p.runs}
        if run:
            return next((name for name, part in with_runs.items() if run in part.runs), "")
        if self._slow_part in with_runs:
            return self._slow_part

        def weight(name: str) -> tuple[int, int]:
            return with_runs[name].excess_ns, with_runs[name].duration_ns

        return max(with_runs, key=weight, default="")

    def call(self) -> RunInfo:
        """Return the outermost of our spans, which stands for a run where the files have none."""
        return next((node for node in self._nodes if node.kind), self._request).info()

    def result(self) -> RequestTime:
        request, whole = self._request, self._request.duration_ns or 1
        parts = [
            RequestPart(
                name,
                part.duration_ns,
                part.duration_ns / whole,
                self._typical_parts.get(name),
                _describe(name, part),
            )
            for name, part in self._parts.items()
        ]
        runs = self._parts[self._jobs_part].runs if self._jobs_part else []
        runs_with_jobs, jobs = _jobs(runs)
        first_tokens = [
            span.start_ns + span.first_token_ns - request.span.start_ns
            for span in (node.span for node in self._nodes if node.kind == "generate")
            if span.first_token_ns is not None
        ]
        # A call around a generation, or a request in a batch, repeats the verdict within it.
        calls: dict[tuple[str, int | None], RunInfo] = {}
        for info in (node.info() for node in self._calls):
            calls.setdefault((info.cause, info.excess_ns), info)
        return RequestTime(
            span=request.info(),
            parts=parts,
            slow_part=self._slow_part,
            slow_part_rule=self._reason,
            typical_ns=self._typical_ns,
            typical_requests=len(self._peers),
            first_token_ns=min(first_tokens, default=None),
            calls=sorted(calls.values(), key=lambda info: -(info.excess_ns or 0)),
            jobs_part=self._jobs_part,
            runs=len(runs),
            runs_with_jobs=runs_with_jobs,
            jobs=jobs,
            notes=list(self._notes()),
        )

    def _notes(self) -> Iterator[str]:
        request, nodes = self._request, self._nodes
        if request.span.name == MISSING_REQUEST:
            yield (
                "The request's own span is not in the files, so it may have taken longer. Any run "
                "that they lack counts as time outside the model."
            )
        elif request.kind and request.span.parent_id and not request.parent:
            yield "The span around it is not in the files, so the time before and after is unknown."
        if any(node.kind == "batched" and not node.batch for node in nodes):
            yield "The trace of its batch is not in the files."
        if any(node.kind and node.span.end_ns > request.span.end_ns + 10**6 for node in nodes):
            yield "The model's work went on after the request's span ended, and that is left out."
        runs = [node for node, _ in request.walk(into_runs=False) if node.run]
        runs.sort(key=lambda node: node.span.start_ns)
        if any(b.span.start_ns + 1000 < a.span.end_ns for a, b in pairwise(runs)):
            yield "Some runs overlapped. Their common time counts once."
