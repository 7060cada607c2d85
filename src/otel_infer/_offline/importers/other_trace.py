"""A Chrome trace from any other program."""

from otel_infer._offline.importers.chrome import Slice
from otel_infer._offline.importers.tree import (
    Jobs,
    Tree,
    as_run,
    made_up_run,
    nest_by_time,
    service,
)


def to_trees(slices: list[Slice], model: str, one_model: bool, cut_off: bool) -> list[Tree]:
    """If the outermost slices are on one thread and all hold others, each is a run, of the model
    that it names unless `one_model`. Otherwise the whole file is one run.
    """
    jobs, resource = Jobs(), service(model)
    for one in slices:
        one.node.job = jobs.get(one.node.name, "unknown")
    roots = nest_by_time(one.node for one in slices)
    # A slice is written when it ends, so a cut can leave the last run's jobs without it.
    whole = max((n + 1 for n, root in enumerate(roots) if root.children), default=0)
    runs, rest = (roots[:whole], roots[whole:]) if cut_off else (roots, [])
    if len({run.thread for run in runs}) != 1 or not all(run.children for run in runs):
        return [Tree(made_up_run(roots, model), model, resource)]
    models = [model if one_model else run.name or model for run in runs]
    trees = [
        Tree(as_run(r, name, None), name, resource) for r, name in zip(runs, models, strict=True)
    ]
    return trees + [Tree(made_up_run(rest, models[-1]), models[-1], resource) for _ in rest[:1]]
