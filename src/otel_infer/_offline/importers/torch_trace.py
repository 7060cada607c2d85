"""The trace of `torch.profiler`, old and new."""

from bisect import bisect_right
from typing import Any, Final

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Operation
from otel_infer._offline.importers.chrome import Slice
from otel_infer._offline.importers.tree import (
    Jobs,
    Node,
    Tree,
    as_run,
    descendants,
    made_up_run,
    nest_by_time,
    service,
)

_OPERATORS: Final = ("cpu_op", "operator")
_ON_HOST: Final = (*_OPERATORS, "user_annotation", "python_function")
_LAUNCHES: Final = ("cuda_runtime", "runtime", "cuda_driver", "xpu_runtime")
_ON_DEVICE: Final = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_NOT_TENSORS: Final = ("", "Scalar", "ScalarList", "TensorList", "GenericList")


def recognises(slices: list[Slice]) -> bool:
    return any(s.category.lower() in _OPERATORS or s.tid == "PyTorch Profiler" for s in slices)


def _shapes(args: dict[str, Any]) -> dict[str, str]:
    """From `record_shapes`. A job's size stays 0, since the trace does not tell of outputs."""
    kinds, dims = args.get("Input type"), args.get("Input Dims") or args.get("Input dims")
    if not isinstance(kinds, list) or not isinstance(dims, list):
        return {}
    tensors = [
        f"{kind}[{','.join(map(str, shape))}]"
        for kind, shape in zip(kinds, dims, strict=False)
        if kind not in _NOT_TENSORS and isinstance(shape, list)
    ]
    return {names.INPUT_SHAPES: ", ".join(tensors)} if tensors else {}


def _parents(roots: list[Node]) -> dict[Node, Node]:
    return {node: parent for root in roots for node, parent in descendants(root)}


def _attach_kernels(
    roots: list[Node], launches: dict[str, Node], kernels: list[tuple[str, Node]]
) -> list[Node]:
    """Put each beneath the operator around its launch. Returns those that have none."""
    parents, strays = _parents(roots), []
    for correlation, kernel in kernels:
        launch = launches.get(correlation)
        if launch is None:
            strays.append(kernel)
            continue
        launcher = parents.get(launch, launch)
        launcher.children.append(kernel)
        launcher.own.attributes[names.TIME_KIND] = names.LAUNCH_TIME
    return strays


def _beside_steps(roots: list[Node], steps: set[Node]) -> list[Node]:
    """The outermost nodes that are not steps, nor within one, nor an annotation around one."""
    parents = _parents(roots)
    around: set[Node] = set()
    for node in steps:
        while node in parents and parents[node] not in around:
            around.add(node := parents[node])
    beside, waiting = [], list(roots)
    for node in waiting:
        if node in steps:
            continue
        if node in around:
            waiting += node.children
        else:
            beside.append(node)
    return beside


def to_trees(slices: list[Slice], model: str) -> list[Tree]:
    """Each profiler step is a run. Without steps, the whole trace is one."""
    jobs, on_host, launches, kernels = Jobs(), [], {}, []
    for one in slices:
        node, category = one.node, one.category.lower()
        args, node.own.attributes = node.own.attributes, {}
        if category in _ON_DEVICE:
            kind = "kernel" if category == "kernel" else category.removeprefix("gpu_")
            timed = {names.TIME_KIND: names.DEVICE_TIME}
            node.job = jobs.get(
                node.name, f"gpu:{args.get('device', one.pid)}", Operation(kind), **timed
            )
            kernels.append((str(args.get("correlation")), node))
        elif category in _ON_HOST or category in _LAUNCHES:
            node.job = jobs.get(node.name, "cpu", **_shapes(args))
            on_host.append(node)
            if category in _LAUNCHES and "correlation" in args:
                launches[str(args["correlation"])] = node
    roots = nest_by_time(on_host)
    if kernels:
        roots += _attach_kernels(roots, launches, kernels)
    if not roots:
        return []

    steps = [node for node in on_host if node.name.startswith("ProfilerStep#")]
    if not steps:
        return [Tree(made_up_run(roots, model, "pytorch"), model, service(model))]
    starts = [step.start for step in steps]
    outside: list[Node] = []
    # Such as the backward pass, which has a thread of its own.
    for node in _beside_steps(roots, set(steps)):
        step = steps[bisect_right(starts, node.start) - 1]
        (step.children if step.start <= node.start < step.end else outside).append(node)
    trees = [Tree(as_run(step, model, "pytorch"), model, service(model)) for step in steps]
    if outside:
        rest = f"{model} (outside any step)"
        trees.append(Tree(made_up_run(outside, rest, "pytorch"), rest, service(model)))
    return trees
