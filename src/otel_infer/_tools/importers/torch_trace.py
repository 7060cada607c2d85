"""Imports the trace of `torch.profiler`, old and new. Categories are Kineto's activity types."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec

from otel_infer._model import attributes as names
from otel_infer._model.flops import parse_tensors
from otel_infer._model.jobs import Operation
from otel_infer._runtimes.torch.flops import COUNTED_OPERATORS, operator_flops
from otel_infer._tools.importers import runs
from otel_infer._tools.importers.chrome import Allocation, Slice, as_text, without_crossing_frames
from otel_infer._tools.importers.json_stream import restore_backslashes
from otel_infer._tools.importers.runs import RunSelection, outermost, walk
from otel_infer._tools.importers.source import ImportOptions
from otel_infer._tools.importers.tree import JobInterner, RunTree, TreeNode, nest_by_time
from otel_infer._util.threads import Thread

_RUNTIME: Final = "pytorch"
_OPERATORS: Final = ("cpu_op", "operator")
_ON_HOST: Final = (*_OPERATORS, "user_annotation", "python_function")
# By their endings, since each accelerator has its own: cuda_runtime, xpu_driver, gpu_memcpy.
_LAUNCHES: Final = ("runtime", "_driver")
_ON_DEVICE: Final = ("kernel", "memcpy", "memset", "mtia_ccp_events")
_ON_EITHER: Final = ("hpu_op", "collective_comm")  # Their process tells which.
_OTHER_ACCELERATORS: Final = ("mtia", "hpu", "xpu", "privateuse1")
_NOT_TENSORS: Final = ("", "Scalar", "ScalarList", "TensorList", "GenericList")
_Allocations = dict[tuple[str, str], list[Allocation]]  # by pid and tid


@dataclass(slots=True)
class _HostRoles:
    """The host's nodes, by their role. Those in none of these sets are the user's annotations."""

    operators: set[TreeNode] = field(default_factory=set)
    launches: set[TreeNode] = field(default_factory=set)  # all calls of an accelerator's runtime
    frames: set[TreeNode] = field(default_factory=set)


def _is_step(node: TreeNode) -> bool:
    return node.name.startswith("ProfilerStep#")


def _has_work(nodes: Sequence[TreeNode], roles: _HostRoles) -> bool:
    """Tell whether any node is work. Stopping the profiler shows as frames and a runtime call."""
    return any(n not in roles.frames and n not in roles.launches for n in walk(nodes))


def _without_idle_frames(roots: list[TreeNode], roles: _HostRoles) -> list[TreeNode]:
    """Leave out frames that hold no work: a thread that only waits repeats another's time."""
    return [n for n in roots if n not in roles.frames or _has_work([n], roles)] or roots


def _without_closing_steps(calls: Sequence[TreeNode], roles: _HostRoles) -> Sequence[TreeNode]:
    """Leave out the empty step that lasts from the last `step()` until the profiler stops."""
    last = {call.thread: call for call in calls}.values()
    closing = {call for call in last if _is_step(call) and not _has_work(call.children, roles)}
    return [call for call in calls if call not in closing] or calls


def _select_runs(
    roots: list[TreeNode], roles: _HostRoles, warn: Callable[[str], None]
) -> tuple[RunSelection, list[TreeNode]]:
    """Select the runs. Also return the roots, which are new if the runs had to be synthesised."""
    if steps := outermost(roots, _is_step):
        return RunSelection(steps, "each ProfilerStep"), roots
    tops = outermost(roots, lambda n: n not in roles.frames or n.name.startswith("nn.Module: "))
    work = [n for n in tops if n not in roles.launches and not runs.is_on_device(n)]
    annotated = runs.select_repeated(work, lambda node: node not in roles.operators)
    if annotated.runs:
        return annotated, roots
    calls = _synthesise_repeats(work)
    if not calls:
        return RunSelection(), roots
    length = len(calls[0].children)
    warn(
        f"nothing marks its calls, so each of the {len(calls)} repeats of the same {length} "
        f"outermost slices is taken as a run; if they are one call, say --run {runs.WHOLE_FILE}"
    )
    taken = {child for call in calls for child in call.children}
    rest = _adopt_between(calls, [node for node in tops if node not in taken])
    return RunSelection(calls, "each repeat of the same operators"), calls + rest


def _signature(node: TreeNode) -> tuple[object, ...]:
    return node.name, *(node.job.attributes.values() if node.job else ())


def _period(items: Sequence[object]) -> int:
    """Return the length of the shortest prefix of which the items are whole repeats."""
    count = len(items)
    return next(
        length
        for length in range(1, count + 1)
        if count % length == 0 and items[length:] == items[: count - length]
    )


def _synthesise_repeats(work: list[TreeNode]) -> list[TreeNode]:
    """Make a node for each repeat, if all that the busiest thread did is one sequence repeated."""
    threads: dict[Thread, list[TreeNode]] = {}
    for node in work:
        threads.setdefault(node.thread, []).append(node)
    signatures = {thread: list(map(_signature, nodes)) for thread, nodes in threads.items()}
    busiest = max(signatures.values(), key=len, default=[])
    if not busiest or (length := _period(busiest)) == len(busiest):
        return []
    calls = []
    for thread, nodes in threads.items():
        if signatures[thread] == busiest[:length] * (len(nodes) // length):
            for first in range(0, len(nodes), length):
                part = nodes[first : first + length]
                calls.append(TreeNode("", part[0].start, part[-1].end, thread, children=part))
    return calls


def _adopt_between(calls: list[TreeNode], others: list[TreeNode]) -> list[TreeNode]:
    """Give each synthetic run what its thread did between its operators. Return the rest."""
    rest = []
    latest: dict[Thread, TreeNode] = {}
    synthetic = set(calls)
    for node in sorted(calls + others, key=lambda node: node.start):
        if node in synthetic:
            latest[node.thread] = node
        elif (call := latest.get(node.thread)) and node.end <= call.end:
            call.children.append(node)
        else:
            rest.append(node)
    return rest


def is_profiler_lifetime(item: Slice) -> bool:
    """Tell whether a slice only says for how long the profiler was on."""
    return item.tid == "PyTorch Profiler"


def recognises(slices: list[Slice]) -> bool:
    return any(s.category.lower() in _ON_HOST or is_profiler_lifetime(s) for s in slices)


def _shapes(args: dict[str, Any]) -> dict[str, str]:
    """Return the input shapes from `record_shapes`. Without outputs, a job's size stays 0."""
    dtypes, dims = args.get("Input type"), args.get("Input Dims") or args.get("Input dims")
    if not isinstance(dtypes, list) or not isinstance(dims, list):
        return {}
    tensors = [
        f"{dtype}[{','.join(map(str, shape))}]"
        for dtype, shape in zip(dtypes, dims, strict=False)
        if dtype not in _NOT_TENSORS and isinstance(shape, list)
    ]
    return {names.INPUT_SHAPES: ", ".join(tensors)} if tensors else {}


def _flops(name: str, shapes: str, concrete: Any) -> int | None:
    """Count an operator. `concrete` has the text of each argument that is a number or a list."""
    try:
        arguments = [msgspec.json.decode(text.lower() or "null") for text in concrete or ()]
    except (AttributeError, TypeError, ValueError):  # such as `0.` or `inf`, which no count needs
        arguments = []
    try:
        flops = operator_flops(name, [t.shape for t in parse_tensors(shapes)], (), arguments)
    except (TypeError, OverflowError):
        return None
    return flops if isinstance(flops, int) else None


def _give_flops(roots: list[TreeNode], counts: dict[TreeNode, int], jobs: JobInterner) -> None:
    """Give their counts to the outermost operators that have one, so that none counts twice."""
    for node in outermost(roots, counts.__contains__):
        operation = Operation(node.name, flops=counts[node])
        node.job = jobs.get(
            node.name, "cpu", operation, **(node.job.attributes if node.job else {})
        )


def _accelerator(slices: list[Slice]) -> str:
    """Name the accelerator. Kernels have one category on all of them, but other events differ."""
    prefixes = {item.category.partition("_")[0] for item in slices}
    others = [name for name in _OTHER_ACCELERATORS if name in prefixes]
    return others[0] if others and "cuda" not in prefixes else "gpu"


def _first_id(args: dict[str, Any], *keys: str) -> str | None:
    return next((as_text(args[key]) for key in keys if args.get(key) not in (None, 0, "0")), None)


def _allocating_node(
    time: int, nodes: Sequence[TreeNode], operators: Container[TreeNode]
) -> TreeNode | None:
    """Find the outermost operator at a time. The innermost is nearly always `aten::empty`."""
    owner = None
    while owner not in operators:
        index = bisect_right(nodes, time, key=lambda node: node.start)
        if not index or time > nodes[index - 1].end:
            break
        owner = nodes[index - 1]
        nodes = owner.children
    return owner


def _charge_allocations(
    allocations: Iterable[tuple[Thread | None, list[Allocation]]],
    roots: Iterable[TreeNode],
    operators: Container[TreeNode],
    accelerator: str,
) -> int:
    """Set the nodes' memory attributes. Return how many allocations were in no node."""
    threads: dict[Thread | None, list[TreeNode]] = {}
    for root in roots:
        threads.setdefault(root.thread, []).append(root)
    held, unplaced = Counter[tuple[TreeNode, str]](), 0
    for thread, events in allocations:
        for event in sorted(events, key=lambda event: event.time):
            if (node := _allocating_node(event.time, threads.get(thread, ()), operators)) is None:
                unplaced += event.size > 0
                continue
            device = "cpu" if event.device is None else f"{accelerator}:{event.device}"
            held[node, device] += event.size
            for key, size in (
                (names.ALLOCATED_PREFIX + device, held[node, device]),
                (names.PEAK_PREFIX + device, event.in_use),
            ):
                if event.size > 0 and size > node.attributes.get(key, 0):
                    node.attributes[key] = size
    return unplaced


def _nest_slices(
    slices: list[Slice], allocations: _Allocations, roles: _HostRoles, warn: Callable[[str], None]
) -> list[TreeNode]:
    """Nest the slices, with device work beneath the operator that launched it. Return the roots."""
    jobs, on_host, on_device = JobInterner(), [], []
    by_correlation: dict[str | None, TreeNode] = {}
    by_external_id: dict[str | None, TreeNode] = {}
    counts: dict[TreeNode, int] = {}
    hosts = {item.pid for item in slices if item.category.lower() in _ON_HOST}
    accelerator = _accelerator(slices)
    for item in slices:
        node, category = item.node, item.category.lower()
        args = node.take_attributes()
        correlation = _first_id(args, "correlation")
        external = _first_id(args, "External id", "external id")
        if category.endswith(_ON_DEVICE) or (category in _ON_EITHER and item.pid not in hosts):
            op_type = category[-6:] if category.endswith(("memcpy", "memset")) else "kernel"
            backend = f"{accelerator}:{as_text(args.get('device', item.pid))}"
            node.job = jobs.on_device(node.name, backend, op_type)
            on_device.append((node, correlation, external))
            continue
        if category.endswith(_LAUNCHES) or category in _ON_EITHER:
            roles.launches.add(node)
            by_correlation[correlation] = node
        elif category == "python_function":
            roles.frames.add(node)
            node.name = restore_backslashes(node.name)
        elif category in _ON_HOST:
            by_external_id[external] = node
            if category in _OPERATORS:
                roles.operators.add(node)
        else:
            continue
        node.job = jobs.get(node.name, "cpu", **(shapes := _shapes(args)))
        if shapes and node.name in COUNTED_OPERATORS:
            flops = _flops(node.name, shapes[names.INPUT_SHAPES], args.get("Concrete Inputs"))
            if flops is not None:
                counts[node] = flops
        on_host.append(node)
    roots = nest_by_time(without_crossing_frames(on_host, roles.frames))
    _give_flops(roots if counts else [], counts, jobs)
    if allocations:
        threads = {(item.pid, item.tid): item.node.thread for item in slices}
        by_thread = [(threads.get(key), events) for key, events in allocations.items()]
        if unplaced := _charge_allocations(by_thread, roots, roles.operators, accelerator):
            warn(f"left out allocations that are in no slice: {unplaced}")

    operator_around: dict[TreeNode, TreeNode] = {}
    for node in walk(roots if on_device else ()):
        operator = node if node in roles.operators else operator_around.get(node)
        if operator:
            operator_around.update(dict.fromkeys(node.children, operator))
    for node, correlation, external in on_device:
        if correlation and (launch := by_correlation.get(correlation)):
            runs.add_device_work(operator_around.get(launch, launch), node)
        elif external and (operator := by_external_id.get(external)):
            runs.add_device_work(operator, node)
        else:
            roots.append(node)
    return roots


def to_trees(
    slices: list[Slice],
    allocations: _Allocations,
    options: ImportOptions,
    warn: Callable[[str], None],
) -> list[RunTree]:
    roles, model = _HostRoles(), options.model
    roots = _nest_slices(slices, allocations, roles, warn)
    if options.run is None:
        selection, roots = _select_runs(roots, roles, warn)
    else:
        selection = runs.select_named(roots, options.run)
    if not selection.runs:
        return runs.whole_file_trees(_without_idle_frames(roots, roles), model, _RUNTIME)
    outside = runs.adopt_other_threads(roots, selection.runs, roles.frames)
    calls = _without_closing_steps(selection.runs, roles)
    closing = set(selection.runs).difference(calls)
    for item in slices:
        if item.node in closing:
            item.category = "the profiler's empty closing step"
    are_steps = options.run is None and _is_step(calls[0])
    trees = [runs.to_tree(call, selection.rule, model, _RUNTIME, model) for call in calls]
    if are_steps and _has_work(outside, roles):
        rest = f"{model} (outside any step)"
        run = runs.synthetic_run(outside, rest)
        trees.append(runs.to_tree(run, "all that is in no step", rest, _RUNTIME, model))
    return trees
