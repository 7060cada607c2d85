"""A Chrome trace from any other program."""

from typing import Final

from otel_infer._tools.importers import runs
from otel_infer._tools.importers.chrome import Slice
from otel_infer._tools.importers.runs import Found, Holders, size_of, stem
from otel_infer._tools.importers.source import ImportOptions
from otel_infer._tools.importers.tree import Jobs, Node, Tree, made_up_run, nest_by_time
from otel_infer._util.threads import Thread

_THREADS_TRIED: Final = 8


def _calls(roots: list[Node]) -> list[Node]:
    """Those of one thread's outermost slices that look like calls, and not like operators."""
    holding = [root for root in roots if root.children]
    if len(holding) == len(roots):
        return roots
    kinds = {stem(root.name) for root in holding or roots}
    alike = [root for root in roots if stem(root.name) in kinds]
    return alike if len(kinds) == 1 and len(alike) > max(1, 2 * (len(roots) - len(alike))) else []


def _find_runs(roots: list[Node]) -> Found:
    """The calls of the thread whose calls hold the most, and their like on other threads."""
    threads: dict[Thread, list[Node]] = {}
    for root in roots:
        threads.setdefault(root.thread, []).append(root)
    sizes = {root: size_of([root]) for root in roots}
    tried = sorted(map(_calls, threads.values()), key=lambda c: sum(n.start - n.end for n in c))
    best: list[Node] = []
    best_rank = (False, 0)
    for own in filter(None, tried[:_THREADS_TRIED]):
        holders, kinds = Holders(own), {stem(call.name) for call in own}
        others = [root for root in roots if root.thread != own[0].thread]
        calls = own + [n for n in others if n.children and stem(n.name) in kinds]
        within = sum(sizes[n] for n in others if stem(n.name) not in kinds and holders.of(n))
        held = within + sum(sizes[call] for call in calls)
        repeats = len(calls) > len(kinds)
        # Slices that hold nothing on their own thread are calls only if they hold most others.
        plain = repeats and any(call.children for call in calls)
        holds_most = held > len(calls) and 2 * held > sum(sizes.values())
        if (plain or holds_most) and (repeats, held) > best_rank:
            best, best_rank = calls, (repeats, held)
    return Found(best, "each outermost slice that holds others") if best else Found()


def to_trees(slices: list[Slice], asked: ImportOptions, cut_off: bool) -> list[Tree]:
    jobs = Jobs()
    for one in slices:
        one.node.job = jobs.get(one.node.name, "unknown")
    roots = nest_by_time(one.node for one in slices)
    # A slice is written when it ends, so a cut can leave the last run's jobs without it.
    whole = max((n + 1 for n, root in enumerate(roots) if root.children), default=0)
    ended, rest = (roots[:whole], roots[whole:]) if cut_off and whole else (roots, [])
    found = _find_runs(ended) if asked.run is None else runs.named(roots, asked.run)
    if not found.runs:
        return runs.whole_file(roots, asked.model, None)
    outside = set(runs.gather(roots, found.runs))
    calls = sorted(found.runs, key=lambda call: call.start)
    models = [asked.model_of(asked.run or runs.call_name(call.name)) for call in calls]
    if unfinished := [node for node in rest if node in outside]:
        calls, models = [*calls, made_up_run(unfinished, models[-1])], [*models, models[-1]]
    return [
        runs.to_tree(call, found.rule, model, None, asked.model)
        for call, model in zip(calls, models, strict=True)
    ]
