"""Imports the JSON trace that XLA's profiler writes for JAX or TensorBoard."""

import re
from bisect import bisect_right
from typing import Final

from otel_infer._tools.importers import runs
from otel_infer._tools.importers.chrome import Slice, as_text, without_crossing_frames
from otel_infer._tools.importers.runs import RunSelection, outermost, walk
from otel_infer._tools.importers.source import ImportOptions
from otel_infer._tools.importers.tree import JobInterner, RunTree, TreeNode, nest_by_time

_DEVICE: Final = re.compile(r"/device:(\w+:\d+)")
_CALL: Final = re.compile(
    r"PjitFunction\((.*)\)|(?:EagerExecute: )?__inference_(.*)_\d+|SessionRun", re.DOTALL
)
# A device's other lines are derived from the first of these that it has.
_LINES_OF_WORK: Final = ("Stream #", "XLA Ops", "TensorFlow Ops", "Framework Ops")
_MARKERS: Final = ("ThreadpoolListener::", "end: ")


def recognises(processes: dict[str, str]) -> bool:
    return any(name.endswith("/host:CPU") or _DEVICE.search(name) for name in processes.values())


def _callee(node: TreeNode) -> str | None:
    """Return the name of the compiled function that a node is a call of, or None."""
    call = _CALL.fullmatch(node.name)
    return call and (call[1] or call[2] or "")


def _is_call(node: TreeNode) -> bool:
    return _callee(node) is not None


def _leaves(slices: list[Slice]) -> list[Slice]:
    """Keep the slices that hold no other, since a loop's only repeats the time of its body's."""
    nest_by_time(item.node for item in slices)
    return [item for item in slices if not item.node.children]


def _device_work(slices: list[Slice]) -> list[Slice]:
    """Pick the line that has one device's work. Its operators inherit their module's ids."""
    modules = [item.node for item in slices if item.node.thread.name == "XLA Modules"]
    for item in slices:
        item.category = item.node.thread.name
    for line in _LINES_OF_WORK:
        if work := [item for item in slices if item.category.startswith(line)]:
            break
    for node in (item.node for item in work):
        index = bisect_right(modules, node.start, key=lambda module: module.start)
        if index and node.start < (module := modules[index - 1]).end:
            node.attributes.setdefault("hlo_module", module.name.partition("(")[0])
            node.attributes.setdefault("run_id", module.attributes.get("run_id", module.start))
    return work if line == _LINES_OF_WORK[0] else _leaves(work)


def _attach_to_launchers(roots: list[TreeNode], work: list[TreeNode]) -> list[TreeNode]:
    """Put device work beneath what launched it. Return the work whose launcher is unknown."""
    launchers: dict[tuple[str, str], TreeNode] = {}
    for node in walk(roots):
        for key in ("correlation_id", "run_id"):
            if key in node.attributes:
                launchers.setdefault((key, as_text(node.attributes[key])), node)
    calls: dict[str, list[TreeNode]] = {}
    for call in outermost(roots, _is_call):
        # JAX writes a call twice, and the inner one is still a job where the outer is the run.
        inner = next((child for child in call.children if child.name == call.name), call)
        calls.setdefault(_alphanumeric(_callee(call) or ""), []).append(inner)
    orphans: list[TreeNode] = []
    executions: dict[str, dict[str, list[TreeNode]]] = {}
    for node in sorted(work, key=lambda node: node.start):
        args = node.attributes
        correlation, run_id = as_text(args.get("correlation_id")), as_text(args.get("run_id"))
        launcher = launchers.get(("correlation_id", correlation))
        if launcher := launcher or launchers.get(("run_id", run_id)):
            runs.add_device_work(launcher, node)
        else:
            function = _alphanumeric(str(args.get("hlo_module")).removeprefix("jit_"))
            executions.setdefault(function, {}).setdefault(run_id, []).append(node)
    for function, groups in executions.items():
        callers, queued = calls.get(function, []), list(groups.values())
        # Calls return at once, and their executions follow in the same order.
        in_order = len(callers) == len(queued) and all(
            call.start <= group[0].start for call, group in zip(callers, queued, strict=True)
        )
        for number, group in enumerate(queued, 1):
            for node in group:
                start = node.start if "run_id" not in node.attributes else group[0].start
                index = number if in_order else bisect_right(callers, start, key=lambda c: c.start)
                if index:
                    runs.add_device_work(callers[index - 1], node)
                else:
                    orphans.append(node)
    return orphans


def _alphanumeric(function: str) -> str:
    """Keep only letters and digits, since a module's name has underscores for all else."""
    return re.sub(r"[\W_]", "", function)


def _select_runs(roots: list[TreeNode], frames: set[TreeNode]) -> RunSelection:
    steps = outermost(roots, lambda n: "step_num" in n.attributes and not runs.is_on_device(n))
    if steps:
        return RunSelection(steps, "each step")
    holding = [n for n in outermost(roots, lambda n: n not in frames) if outermost([n], _is_call)]
    if (annotated := runs.select_repeated(holding, lambda node: not _is_call(node))).runs:
        return annotated
    calls = outermost(roots, _is_call)
    return RunSelection(calls, "each call of a compiled function") if calls else RunSelection()


def to_trees(
    slices: list[Slice], processes: dict[str, str], options: ImportOptions
) -> list[RunTree]:
    jobs = JobInterner()
    devices: dict[str, list[Slice]] = {}
    callers = {item.node.thread for item in slices if _is_call(item.node)}
    # XLA runs a CPU's operators as it does a device's: on other threads, after the call returned.
    workers = {item.node.thread for item in slices if "hlo_op" in item.node.attributes} - callers
    on_host, on_workers, frames = [], [], set()
    for item in slices:
        node = item.node
        if device := _DEVICE.search(processes.get(item.pid, "")):
            devices.setdefault(device[1].lower(), []).append(item)
        elif node.thread in workers and "hlo_op" in node.attributes:
            on_workers.append(item)
        elif node.thread in workers or node.name.startswith(_MARKERS):
            item.category = "XLA's bookkeeping"
        else:
            node.job = jobs.get(node.name, "cpu")
            on_host.append(node)
            if node.name.startswith("$"):
                item.category = "Python frames"
                frames.add(node)
    work = [(backend, item) for backend, lines in devices.items() for item in _device_work(lines)]
    for item in _leaves(on_workers):
        work.append((f"cpu:{as_text(item.node.attributes.get('device_ordinal', 0))}", item))
    for backend, item in work:
        op_type = re.sub(r"\.\d+$", "", item.node.name) or "kernel"
        item.node.job = jobs.on_device(item.node.name, backend, op_type)
    roots = nest_by_time(without_crossing_frames(on_host, frames))
    roots += _attach_to_launchers(roots, [item.node for _, item in work])

    name = options.run
    selection = _select_runs(roots, frames) if name is None else runs.select_named(roots, name)
    for item in slices:
        item.node.attributes.pop("_src", None)
    if not selection.runs:
        return runs.whole_file_trees(roots, options.model, "xla")
    runs.adopt_other_threads(roots, selection.runs, frames)
    models = {run: options.model_of(_callee(run) or "") for run in selection.runs}
    return [runs.to_tree(run, selection.rule, models[run], "xla", options.model) for run in models]
