"""The trace of `torch.profiler`, old and new. Its categories are Kineto's activity types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Operation
from otel_infer._tools.importers import runs, torch_memory
from otel_infer._tools.importers.chrome import Slice, without_crossing, word
from otel_infer._tools.importers.json_stream import frame_name
from otel_infer._tools.importers.runs import Found, everything_in, outermost
from otel_infer._tools.importers.source import ImportOptions
from otel_infer._tools.importers.torch_memory import Allocation
from otel_infer._tools.importers.tree import Jobs, Node, Tree, made_up_run, nest_by_time
from otel_infer._util.threads import Thread

_RUNTIME: Final = "pytorch"
_OPERATORS: Final = ("cpu_op", "operator")
_ON_HOST: Final = (*_OPERATORS, "user_annotation", "python_function")
# By their endings, since each accelerator has its own: cuda_runtime, xpu_driver, gpu_memcpy.
_LAUNCHES: Final = ("runtime", "_driver")
_ON_DEVICE: Final = ("kernel", "memcpy", "memset", "mtia_ccp_events")
_ON_EITHER: Final = ("hpu_op", "collective_comm")  # Their process tells which.
_NOT_GPUS: Final = ("mtia", "hpu", "xpu", "privateuse1")
_NOT_TENSORS: Final = ("", "Scalar", "ScalarList", "TensorList", "GenericList")
_Allocations = dict[tuple[str, str], list[Allocation]]  # by pid and tid


@dataclass(slots=True)
class Kinds:
    """The host's nodes. Those in none of these are the user's annotations."""

    operators: set[Node] = field(default_factory=set)
    launches: set[Node] = field(default_factory=set)  # all calls of an accelerator's runtime
    frames: set[Node] = field(default_factory=set)


def is_step(node: Node) -> bool:
    return node.name.startswith("ProfilerStep#")


def has_work(nodes: Sequence[Node], kinds: Kinds) -> bool:
    """The profiler's own stopping shows as frames, and as a call that waits for the device."""
    return any(n not in kinds.frames and n not in kinds.launches for n in everything_in(nodes))


def without_idle_frames(roots: list[Node], kinds: Kinds) -> list[Node]:
    """A thread that only waits would count the same time again."""
    return [n for n in roots if n not in kinds.frames or has_work([n], kinds)] or roots


def without_closing_steps(calls: Sequence[Node], kinds: Kinds) -> Sequence[Node]:
    """The last `step()` opens one more step, which lasts until the profiler stops."""
    last = {call.thread: call for call in calls}.values()
    closing = {call for call in last if is_step(call) and not has_work(call.children, kinds)}
    return [call for call in calls if call not in closing] or calls


def find(roots: list[Node], kinds: Kinds, warn: Callable[[str], None]) -> tuple[Found, list[Node]]:
    """The runs, and the outermost nodes, which are new if the runs had to be made up."""
    if steps := outermost(roots, is_step):
        return Found(steps, "each ProfilerStep"), roots
    tops = outermost(roots, lambda n: n not in kinds.frames or n.name.startswith("nn.Module: "))
    work = [n for n in tops if n not in kinds.launches and not runs.is_on_device(n)]
    marked = runs.repeated(work, lambda node: node not in kinds.operators)
    if marked.runs:
        return marked, roots
    calls = _repeats(work)
    if not calls:
        return Found(), roots
    length = len(calls[0].children)
    warn(
        f"nothing marks its calls, so each of the {len(calls)} repeats of the same {length} "
        f"outermost slices is taken as a run; if they are one call, say --run {runs.WHOLE_FILE}"
    )
    taken = {child for call in calls for child in call.children}
    rest = _adopt_between(calls, [node for node in tops if node not in taken])
    return Found(calls, "each repeat of the same operators"), calls + rest


def _signature(node: Node) -> tuple[object, ...]:
    return node.name, *(node.job.attributes.values() if node.job else ())


def _period(items: Sequence[object]) -> int:
    """The length of the shortest part of which they are whole repeats."""
    count = len(items)
    return next(
        length
        for length in range(1, count + 1)
        if count % length == 0 and items[length:] == items[: count - length]
    )


def _repeats(work: list[Node]) -> list[Node]:
    """A node for each repeat, if all that the busiest thread did is one sequence repeated."""
    threads: dict[Thread, list[Node]] = {}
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
                calls.append(Node("", part[0].start, part[-1].end, thread, children=part))
    return calls


def _adopt_between(calls: list[Node], others: list[Node]) -> list[Node]:
    """Give each made-up run what its thread did between its operators. Returns the rest."""
    rest = []
    latest: dict[Thread, Node] = {}
    made_up = set(calls)
    for node in sorted(calls + others, key=lambda node: node.start):
        if node in made_up:
            latest[node.thread] = node
        elif (call := latest.get(node.thread)) and node.end <= call.end:
            call.children.append(node)
        else:
            rest.append(node)
    return rest


def is_the_profilers_own(one: Slice) -> bool:
    """The slice that only says for how long the profiler was on."""
    return one.tid == "PyTorch Profiler"


def recognises(slices: list[Slice]) -> bool:
    return any(s.category.lower() in _ON_HOST or is_the_profilers_own(s) for s in slices)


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


def _accelerator(slices: list[Slice]) -> str:
    """Kernels have the same category on all of them, but other events name it."""
    makers = {one.category.partition("_")[0] for one in slices}
    return next((one for one in _NOT_GPUS if one in makers and "cuda" not in makers), "gpu")


def _id(args: dict[str, Any], *keys: str) -> str | None:
    return next((word(args[key]) for key in keys if args.get(key) not in (None, 0, "0")), None)


def _timeline(
    slices: list[Slice], allocations: _Allocations, kinds: Kinds, warn: Callable[[str], None]
) -> list[Node]:
    """The outermost nodes, with each device's work beneath the operator that launched it."""
    jobs, on_host, on_device = Jobs(), [], []
    by_correlation: dict[str | None, Node] = {}
    by_external_id: dict[str | None, Node] = {}
    hosts = {one.pid for one in slices if one.category.lower() in _ON_HOST}
    accelerator = _accelerator(slices)
    for one in slices:
        node, category = one.node, one.category.lower()
        args, node.own.attributes = node.own.attributes, {}
        correlation, external = _id(args, "correlation"), _id(args, "External id", "external id")
        if category.endswith(_ON_DEVICE) or (category in _ON_EITHER and one.pid not in hosts):
            kind = category[-6:] if category.endswith(("memcpy", "memset")) else "kernel"
            backend = f"{accelerator}:{word(args.get('device', one.pid))}"
            timed = {names.TIME_KIND: names.DEVICE_TIME}
            node.job = jobs.get(node.name, backend, Operation(kind), **timed)
            on_device.append((node, correlation, external))
            continue
        if category.endswith(_LAUNCHES) or category in _ON_EITHER:
            kinds.launches.add(node)
            by_correlation[correlation] = node
        elif category == "python_function":
            kinds.frames.add(node)
            node.name = frame_name(node.name)
        elif category in _ON_HOST:
            by_external_id[external] = node
            if category in _OPERATORS:
                kinds.operators.add(node)
        else:
            continue
        node.job = jobs.get(node.name, "cpu", **_shapes(args))
        on_host.append(node)
    roots = nest_by_time(without_crossing(on_host, kinds.frames))
    if allocations:
        threads = {(one.pid, one.tid): one.node.thread for one in slices}
        by_thread = [(threads.get(key), own) for key, own in allocations.items()]
        if unplaced := torch_memory.give(by_thread, roots, kinds.operators, accelerator):
            warn(f"left out allocations that are in no slice: {unplaced}")

    operator_around: dict[Node, Node] = {}
    for node in runs.everything_in(roots if on_device else ()):
        if operator := node if node in kinds.operators else operator_around.get(node):
            operator_around.update(dict.fromkeys(node.children, operator))
    for node, correlation, external in on_device:
        if correlation and (launch := by_correlation.get(correlation)):
            runs.launched(operator_around.get(launch, launch), node)
        elif external and (operator := by_external_id.get(external)):
            runs.launched(operator, node)
        else:
            roots.append(node)
    return roots


def to_trees(
    slices: list[Slice],
    allocations: _Allocations,
    asked: ImportOptions,
    warn: Callable[[str], None],
) -> list[Tree]:
    kinds, model = Kinds(), asked.model
    roots = _timeline(slices, allocations, kinds, warn)
    if asked.run is None:
        found, roots = find(roots, kinds, warn)
    else:
        found = runs.named(roots, asked.run)
    if not found.runs:
        return runs.whole_file(without_idle_frames(roots, kinds), model, _RUNTIME)
    outside = runs.gather(roots, found.runs, kinds.frames)
    calls = without_closing_steps(found.runs, kinds)
    closing = set(found.runs).difference(calls)
    for one in slices:
        if one.node in closing:
            one.category = "the profiler's empty closing step"
    of_steps = asked.run is None and is_step(calls[0])
    trees = [runs.to_tree(call, found.rule, model, _RUNTIME, model) for call in calls]
    if of_steps and has_work(outside, kinds):
        rest = f"{model} (outside any step)"
        run = made_up_run(outside, rest)
        trees.append(runs.to_tree(run, "all that is in no step", rest, _RUNTIME, model))
    return trees
