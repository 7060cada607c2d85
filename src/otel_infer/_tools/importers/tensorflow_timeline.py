"""Imports the trace that TensorFlow's `timeline.Timeline` makes of one step."""

import re
from bisect import bisect_right
from typing import Final

from otel_infer._model.jobs import Operation
from otel_infer._tools.importers import runs
from otel_infer._tools.importers.chrome import Slice
from otel_infer._tools.importers.tree import JobInterner, RunTree, TreeNode

_DEVICE: Final = re.compile(r"([a-z_]{1,20}:\d+)/(stream:\w+|memcpy)")
_SUMMARIES: Final = ("memcpy", "stream:all")  # Each may repeat the streams, and those before it.


def recognises(processes: dict[str, str]) -> bool:
    return any(name.startswith("/") and name.endswith(" Compute") for name in processes.values())


def to_trees(slices: list[Slice], processes: dict[str, str], model: str) -> list[RunTree]:
    """Make one run of all the slices. Threads are only lanes for drawing, so nothing nests."""
    jobs, roots = JobInterner(), []
    launches: dict[str, list[TreeNode]] = {}
    on_device: list[tuple[Slice, str, str]] = []
    lanes = {pid: _DEVICE.search(name.lower()) for pid, name in processes.items()}
    has_executor = any(name.startswith("/job:") for name in processes.values())
    for item in slices:
        node = item.node
        if lane := lanes.get(item.pid):
            on_device.append((item, lane[1], lane[2]))
        elif has_executor and processes.get(item.pid, "").startswith("/host:"):
            item.category = "/host:CPU"  # a second tracer's view of the same operators
        else:
            operation = Operation(node.name or "Op")
            node.name = str(node.take_attributes().get("name") or node.name)
            node.job = jobs.get(node.name, "cpu", operation)
            launches.setdefault(node.name, []).append(node)
            roots.append(node)

    seen: set[tuple[str, int, int]] = set()
    on_device.sort(key=lambda work: _SUMMARIES.index(work[2]) if work[2] in _SUMMARIES else -1)
    for item, device, stream in on_device:
        node = item.node
        if stream in _SUMMARIES and (device, node.start, node.end) in seen:
            item.category = stream
            continue
        seen.add((device, node.start, node.end))
        args = node.take_attributes()
        operator = str(args.get("name") or node.name)
        op_type = "memcpy" if "memcpy" in f"{stream}{node.name}".lower() else "kernel"
        node.name = str(args.get("kernel") or f"{operator} ({op_type})")
        node.job = jobs.on_device(node.name, device, op_type)
        launchers = launches.get(operator, [])
        if index := bisect_right(launchers, node.start, key=lambda launcher: launcher.start):
            runs.add_device_work(launchers[index - 1], node)
        else:
            roots.append(node)
    return runs.whole_file_trees(roots, model, "tensorflow")
