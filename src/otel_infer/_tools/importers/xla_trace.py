"""The JSON trace in a profile folder of JAX or TensorBoard, which XLA's profiler writes."""

import re
from bisect import bisect_right
from typing import Final

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Operation
from otel_infer._tools.importers import runs
from otel_infer._tools.importers.chrome import Slice, without_crossing
from otel_infer._tools.importers.runs import Found, everything_in, outermost
from otel_infer._tools.importers.source import ImportOptions
from otel_infer._tools.importers.tree import Jobs, Node, Tree, nest_by_time

_DEVICE: Final = re.compile(r"/device:(\w+:\d+)")
_CALL: Final = re.compile(
    r"PjitFunction\((.*)\)|(?:EagerExecute: )?__inference_(.*)_\d+|SessionRun", re.DOTALL
)
# A device's other lines are derived from the first of these that it has.
_LINES_OF_WORK: Final = ("Stream #", "XLA Ops", "TensorFlow Ops", "Framework Ops")
_MARKERS: Final = ("ThreadpoolListener::", "end: ")


def recognises(processes: dict[str, str]) -> bool:
    return any(name.endswith("/host:CPU") or _DEVICE.search(name) for name in processes.values())


def _function(node: Node) -> str | None:
    """The compiled function that this is a call of."""
    call = _CALL.fullmatch(node.name)
    return call and (call[1] or call[2] or "")


def _is_call(node: Node) -> bool:
    return _function(node) is not None


def _leaves(slices: list[Slice]) -> list[Slice]:
    """A loop's slice only repeats the time of its body's."""
    nest_by_time(one.node for one in slices)
    return [one for one in slices if not one.node.children]


def _device_work(slices: list[Slice]) -> list[Slice]:
    """One device's. An operator that does not name its execution takes its module's."""
    modules = [one.node for one in slices if one.node.thread.name == "XLA Modules"]
    for one in slices:
        one.category = one.node.thread.name
    for line in _LINES_OF_WORK:
        if work := [one for one in slices if one.category.startswith(line)]:
            break
    for node in (one.node for one in work):
        index = bisect_right(modules, node.start, key=lambda module: module.start)
        if index and node.start < (module := modules[index - 1]).end:
            node.own.attributes.setdefault("hlo_module", module.name.partition("(")[0])
            node.own.attributes.setdefault(
                "run_id", module.own.attributes.get("run_id", module.start)
            )
    return work if line == _LINES_OF_WORK[0] else _leaves(work)


def _attach(roots: list[Node], work: list[Node]) -> list[Node]:
    """Put each beneath what launched it. Returns the work that nothing is known to have."""
    launchers: dict[tuple[str, str], Node] = {}
    for node in everything_in(roots):
        for key in ("correlation_id", "run_id"):
            if key in node.own.attributes:
                launchers.setdefault((key, str(node.own.attributes[key])), node)
    calls: dict[str, list[Node]] = {}
    for call in outermost(roots, _is_call):
        # JAX writes a call twice, and the inner one is still a job where the outer is the run.
        inner = next((child for child in call.children if child.name == call.name), call)
        calls.setdefault(_plain(_function(call) or ""), []).append(inner)
    strays: list[Node] = []
    executions: dict[str, dict[str, list[Node]]] = {}
    for node in sorted(work, key=lambda node: node.start):
        args = node.own.attributes
        keys = [(key, str(args.get(key))) for key in ("correlation_id", "run_id")]
        if launcher := launchers.get(keys[0]) or launchers.get(keys[1]):
            runs.launched(launcher, node)
        else:
            function = _plain(str(args.get("hlo_module")).removeprefix("jit_"))
            executions.setdefault(function, {}).setdefault(keys[1][1], []).append(node)
    for function, groups in executions.items():
        own, queued = calls.get(function, []), list(groups.values())
        # Calls return at once, and their executions follow in the same order.
        in_order = len(own) == len(queued) and all(
            call.start <= group[0].start for call, group in zip(own, queued, strict=True)
        )
        for number, group in enumerate(queued, 1):
            for node in group:
                start = node.start if "run_id" not in node.own.attributes else group[0].start
                index = number if in_order else bisect_right(own, start, key=lambda c: c.start)
                if index:
                    runs.launched(own[index - 1], node)
                else:
                    strays.append(node)
    return strays


def _plain(function: str) -> str:
    """A module's name has underscores for the odd characters in its function's."""
    return re.sub(r"[\W_]", "", function)


def _find_runs(roots: list[Node], frames: set[Node]) -> Found:
    steps = outermost(roots, lambda n: "step_num" in n.own.attributes and not runs.is_on_device(n))
    if steps:
        return Found(steps, "each step")
    holding = [n for n in outermost(roots, lambda n: n not in frames) if outermost([n], _is_call)]
    if (annotated := runs.repeated(holding, lambda node: not _is_call(node))).runs:
        return annotated
    calls = outermost(roots, _is_call)
    return Found(calls, "each call of a compiled function") if calls else Found()


def to_trees(slices: list[Slice], processes: dict[str, str], asked: ImportOptions) -> list[Tree]:
    jobs, timed = Jobs(), {names.TIME_KIND: names.DEVICE_TIME}
    devices: dict[str, list[Slice]] = {}
    callers = {one.node.thread for one in slices if _is_call(one.node)}
    # XLA runs a CPU's operators as it does a device's: on other threads, after the call returned.
    workers = {one.node.thread for one in slices if "hlo_op" in one.node.own.attributes} - callers
    on_host, on_workers, frames = [], [], set()
    for one in slices:
        node = one.node
        if device := _DEVICE.search(processes.get(one.pid, "")):
            devices.setdefault(device[1].lower(), []).append(one)
        elif node.thread in workers and "hlo_op" in node.own.attributes:
            on_workers.append(one)
        elif node.thread in workers or node.name.startswith(_MARKERS):
            one.category = "XLA's bookkeeping"
        else:
            node.job = jobs.get(node.name, "cpu")
            on_host.append(node)
            if node.name.startswith("$"):
                one.category = "Python frames"
                frames.add(node)
    work = [(backend, one) for backend, own in devices.items() for one in _device_work(own)]
    for one in _leaves(on_workers):
        work.append((f"cpu:{one.node.own.attributes.get('device_ordinal', 0)}", one))
    for backend, one in work:
        kind = Operation(re.sub(r"\.\d+$", "", one.node.name) or "kernel")
        one.node.job = jobs.get(one.node.name, backend, kind, **timed)
    roots = nest_by_time(without_crossing(on_host, frames))
    roots += _attach(roots, [one.node for _, one in work])

    found = _find_runs(roots, frames) if asked.run is None else runs.named(roots, asked.run)
    for one in slices:
        one.node.own.attributes.pop("_src", None)
    if not found.runs:
        return runs.whole_file(roots, asked.model, "xla")
    runs.gather(roots, found.runs, frames)
    return [
        runs.to_tree(run, found.rule, asked.model_of(_function(run) or ""), "xla", asked.model)
        for run in found.runs
    ]
