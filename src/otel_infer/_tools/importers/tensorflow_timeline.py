"""The trace that TensorFlow's `timeline.Timeline` makes of one step."""

import re
from bisect import bisect_right
from typing import Final

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Operation
from otel_infer._tools.importers import runs
from otel_infer._tools.importers.chrome import Slice
from otel_infer._tools.importers.tree import Jobs, Node, Tree

_DEVICE: Final = re.compile(r"([a-z_]{1,20}:\d+)/(stream:\w+|memcpy)")
_SUMMARIES: Final = ("memcpy", "stream:all")  # Each may repeat the streams, and those before it.


def recognises(processes: dict[str, str]) -> bool:
    return any(name.startswith("/") and name.endswith(" Compute") for name in processes.values())


def to_trees(slices: list[Slice], processes: dict[str, str], model: str) -> list[Tree]:
    """Its threads are only lanes for drawing, so nothing nests by time."""
    jobs, roots = Jobs(), []
    launches: dict[str, list[Node]] = {}
    on_device: list[tuple[Slice, str, str]] = []
    lanes = {pid: _DEVICE.search(name.lower()) for pid, name in processes.items()}
    has_executor = any(name.startswith("/job:") for name in processes.values())
    for one in slices:
        node = one.node
        if lane := lanes.get(one.pid):
            on_device.append((one, lane[1], lane[2]))
        elif has_executor and processes.get(one.pid, "").startswith("/host:"):
            one.category = "/host:CPU"  # a second tracer's view of the same operators
        else:
            kind, node.name = node.name, str(node.own.attributes.get("name") or node.name)
            node.job, node.own.attributes = jobs.get(node.name, "cpu", Operation(kind or "Op")), {}
            launches.setdefault(node.name, []).append(node)
            roots.append(node)

    seen: set[tuple[str, int, int]] = set()
    on_device.sort(key=lambda work: _SUMMARIES.index(work[2]) if work[2] in _SUMMARIES else -1)
    for one, device, stream in on_device:
        node = one.node
        if stream in _SUMMARIES and (device, node.start, node.end) in seen:
            one.category = stream
            continue
        seen.add((device, node.start, node.end))
        args, node.own.attributes = node.own.attributes, {}
        operator = str(args.get("name") or node.name)
        kind = "memcpy" if "memcpy" in f"{stream}{node.name}".lower() else "kernel"
        node.name = str(args.get("kernel") or f"{operator} ({kind})")
        timed = {names.TIME_KIND: names.DEVICE_TIME}
        node.job = jobs.get(node.name, device, Operation(kind), **timed)
        launchers = launches.get(operator, [])
        if index := bisect_right(launchers, node.start, key=lambda launcher: launcher.start):
            runs.launched(launchers[index - 1], node)
        else:
            roots.append(node)
    return runs.whole_file(roots, model, "tensorflow")
