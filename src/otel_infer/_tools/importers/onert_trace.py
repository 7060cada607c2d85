"""The Chrome trace of onert, and of neurun before it."""

import re
from typing import Final

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Operation
from otel_infer._tools.importers.chrome import Slice
from otel_infer._tools.importers.tree import Jobs, Node, Tree, as_run, made_up_run, service

RULE: Final = "each outermost graph"
_GRAPH: Final = re.compile(r"(?:#\d+ model )?\$\d+ subg|Graph")
# "(+2)" says that the job holds two more operations, whose types are not given.
_JOB: Final = re.compile(r"[@$]\d+ (\S+)(?: \(\+(\d+)\))?")
_PLACE: Final = re.compile(r"(?:#\d+ model )?\$\d+ subg")
_CALLS_GRAPHS: Final = ("If", "While", "Call")


def _is_onerts(one: Slice) -> bool:
    return bool(_GRAPH.fullmatch(one.node.name) or _JOB.fullmatch(one.node.name))


def recognises(slices: list[Slice]) -> bool:
    return 2 * sum(map(_is_onerts, slices)) > len(slices)


def _innermost(candidates: list[Node], node: Node) -> Node | None:
    """`candidates` are in order of their start. Forgets those that have ended."""
    while candidates and candidates[-1].end < node.start:
        candidates.pop()
    return next(
        (c for c in reversed(candidates) if c.start <= node.start and node.end <= c.end), None
    )


def to_trees(slices: list[Slice], model: str) -> list[Tree]:
    jobs = Jobs()
    roots: list[Node] = []
    strays: list[Node] = []
    graphs: dict[tuple[str, str], list[Node]] = {}
    callers: dict[str, list[Node]] = {}

    def order(one: Slice) -> tuple[int, int, bool, bool]:
        # At equal times, a caller belongs within the main graph, and its body within the caller.
        is_main = "$0 subg" in one.tid or one.node.name == "Graph"
        return one.node.start, -one.node.end, not is_main, not _GRAPH.fullmatch(one.node.name)

    for one in sorted(slices, key=order):
        node, session = one.node, one.tid.partition(",")[0] if " sess" in one.tid else ""
        place = found[0] if (found := _PLACE.search(one.tid)) else ""
        node.own.attributes.clear()
        if _GRAPH.fullmatch(node.name):
            node.job = jobs.get(node.name, "onert", Operation("Subgraph"))
            caller = _innermost(callers.get(session, []), node)
            (caller.children if caller else roots).append(node)
            graphs.setdefault((session, place), []).append(node)
        elif job := _JOB.fullmatch(node.name):
            # Numbers restart in each subgraph.
            name = node.name if place in ("", "$0 subg") else f"{place} {node.name}"
            kind = f"{job[1]}+{job[2]} more" if job[2] else job[1]
            node.job = jobs.get(name, one.tid.rpartition(", ")[2], Operation(kind))
            graph = _innermost(graphs.get((session, place), []), node)
            (graph.children if graph else strays).append(node)
            if job[1] in _CALLS_GRAPHS:
                callers.setdefault(session, []).append(node)
    runs = [as_run(root, model, "onert") for root in roots]
    for run in runs:
        run.own.attributes[names.RUN_RULE] = RULE
    if strays:
        runs.append(made_up_run(strays, f"{model} (outside any run)" if roots else model, "onert"))
    return [Tree(run, run.own.attributes[names.MODEL_NAME], service(model)) for run in runs]
