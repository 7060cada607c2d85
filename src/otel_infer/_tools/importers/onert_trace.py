"""Imports the Chrome trace of onert, and of neurun before it."""

import re
from typing import Final

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Operation
from otel_infer._tools.importers.chrome import Slice
from otel_infer._tools.importers.runs import mark_as_run, service_resource, synthetic_run
from otel_infer._tools.importers.tree import JobInterner, RunTree, TreeNode

RULE: Final = "each outermost graph"
_GRAPH: Final = re.compile(r"(?:#\d+ model )?\$\d+ subg|Graph")
# "(+2)" says that the job holds two more operations, whose types are not given.
_JOB: Final = re.compile(r"[@$]\d+ (\S+)(?: \(\+(\d+)\))?")
_SUBGRAPH: Final = re.compile(r"(?:#\d+ model )?\$\d+ subg")
_CONTROL_FLOW: Final = ("If", "While", "Call")


def recognises(slices: list[Slice]) -> bool:
    matches = [s for s in slices if _GRAPH.fullmatch(s.node.name) or _JOB.fullmatch(s.node.name)]
    return 2 * len(matches) > len(slices)


def _innermost(candidates: list[TreeNode], node: TreeNode) -> TreeNode | None:
    """Find the last of `candidates`, in order of start, that holds the node. Drop ended ones."""
    while candidates and candidates[-1].end < node.start:
        candidates.pop()
    return next(
        (c for c in reversed(candidates) if c.start <= node.start and node.end <= c.end), None
    )


def to_trees(slices: list[Slice], model: str) -> list[RunTree]:
    jobs = JobInterner()
    roots: list[TreeNode] = []
    orphans: list[TreeNode] = []
    graphs: dict[tuple[str, str], list[TreeNode]] = {}
    callers: dict[str, list[TreeNode]] = {}

    def order(item: Slice) -> tuple[int, int, bool, bool]:
        # At equal times, a caller belongs within the main graph, and its body within the caller.
        is_main = "$0 subg" in item.tid or item.node.name == "Graph"
        return item.node.start, -item.node.end, not is_main, not _GRAPH.fullmatch(item.node.name)

    for item in sorted(slices, key=order):
        node = item.node
        session = item.tid.partition(",")[0] if " sess" in item.tid else ""
        subgraph = match[0] if (match := _SUBGRAPH.search(item.tid)) else ""
        node.attributes.clear()
        if _GRAPH.fullmatch(node.name):
            node.job = jobs.get(node.name, "onert", Operation("Subgraph"))
            caller = _innermost(callers.get(session, []), node)
            (caller.children if caller else roots).append(node)
            graphs.setdefault((session, subgraph), []).append(node)
        elif job := _JOB.fullmatch(node.name):
            # Numbers restart in each subgraph.
            name = node.name if subgraph in ("", "$0 subg") else f"{subgraph} {node.name}"
            op_type = f"{job[1]}+{job[2]} more" if job[2] else job[1]
            node.job = jobs.get(name, item.tid.rpartition(", ")[2], Operation(op_type))
            graph = _innermost(graphs.get((session, subgraph), []), node)
            (graph.children if graph else orphans).append(node)
            if job[1] in _CONTROL_FLOW:
                callers.setdefault(session, []).append(node)
    runs = [mark_as_run(root, model, "onert") for root in roots]
    for run in runs:
        run.attributes[names.RUN_RULE] = RULE
    if orphans:
        name = f"{model} (outside any run)" if roots else model
        runs.append(synthetic_run(orphans, name, "onert"))
    return [RunTree(run, run.attributes[names.MODEL_NAME], service_resource(model)) for run in runs]
