"""Imports Triton Inference Server's trace file, which holds named timestamps of each request."""

import re
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, Final

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Operation
from otel_infer._tools.importers.runs import mark_as_run, service_resource
from otel_infer._tools.importers.tree import JobInterner, RunTree, TreeNode, nest_by_time
from otel_infer._tools.importers.values import parse_int, parse_uint
from otel_infer._util.text import truncate_attribute
from otel_infer._util.threads import Thread

_THREAD: Final = Thread(0, "requests")
_BACKEND: Final = "triton"
# Any other NAME_START and NAME_END, as a backend may report, make a job too.
_PHASES: Final = (
    ("receive", "HTTP_RECV_START", "HTTP_RECV_END"),
    ("queue", "QUEUE_START", "COMPUTE_START"),
    ("compute", "COMPUTE_START", "COMPUTE_END"),
    ("compute input", "COMPUTE_START", "COMPUTE_INPUT_END"),
    ("compute infer", "COMPUTE_INPUT_END", "COMPUTE_OUTPUT_START"),
    ("compute output", "COMPUTE_OUTPUT_START", "COMPUTE_END"),
    ("send", "HTTP_SEND_START", "HTTP_SEND_END"),
    ("send", "GRPC_SEND_START", "GRPC_SEND_END"),
)
# From then on the server waits for a request that may be long in coming.
_BEFORE_THE_REQUEST: Final = "GRPC_WAITREAD_START"
# These count towards a request's extent, and make no job.
_BOUNDS: Final = frozenset(
    ("REQUEST_START", "REQUEST_END", "GRPC_WAITREAD_END", "INFER_RESPONSE_COMPLETE")
)
_SIGNATURE: Final = re.compile(
    rb'\[\s*\{(?=.{0,400}?"id"\s*:)[^{}]{0,400}?"(?:timestamps"\s*:\s*\[|model_version"|activity")',
    re.DOTALL,
)


def recognises(head: bytes) -> bool:
    return _SIGNATURE.match(head) is not None


@dataclass(slots=True)
class _Request:
    model: str = ""
    parent: int = 0
    attributes: dict[str, Any] = field(default_factory=dict)
    timestamps: dict[str, list[int]] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)


def _intervals(starts: list[int], ends: list[int]) -> list[tuple[int, int]]:
    """Pair starts with ends. There are several where a model streams its responses."""
    pending, intervals = deque(sorted(starts)), []
    for end in sorted(ends):
        if pending and pending[0] <= end:
            intervals.append((pending.popleft(), end))
    return intervals


class TritonReader:
    """Collects the requests. `add` raises one of the errors that `files` reports as malformed."""

    run_rule = "in Triton's trace, each request is a run"

    def __init__(self) -> None:
        self.left_out: Counter[str] = Counter()
        self._requests: dict[int, _Request] = {}
        self._jobs = JobInterner()

    def add(self, entry: dict[str, Any]) -> None:
        number = parse_int(entry["id"], "id")
        request = self._requests.setdefault(number, _Request())
        if "model_name" in entry:
            if request.model:
                raise ValueError(f"a second request has the id {number}; name each file by itself")
            request.model = str(entry["model_name"]) or "(unnamed)"
            request.parent = parse_int(entry.get("parent_id") or 0, "parent_id")
            request.attributes["triton.trace_id"] = number
            for key in entry.keys() & ("model_version", "request_id"):
                request.attributes[f"triton.{key}"] = truncate_attribute(str(entry[key]))
        for timestamp in entry.get("timestamps") or ():
            # The first releases wrote "request handler start".
            name = str(timestamp["name"]).upper().replace(" ", "_").replace("_HANDLER_", "_")
            if name != _BEFORE_THE_REQUEST:
                request.timestamps.setdefault(name, []).append(parse_uint(timestamp["ns"], "ns"))
        if entry.get("activity") == "TENSOR_QUEUE_INPUT":
            request.inputs.append(f"{entry['tensor']['name']}[{entry['tensor']['shape']}]")

    def trees(self) -> list[RunTree]:
        """Make a run of each outermost request. Ensembles' steps and scripts' calls are jobs."""
        complete = {}
        for number, request in self._requests.items():
            if not request.model:
                self.left_out["requests that reached no model"] += 1
            elif not request.timestamps.keys() >= {"REQUEST_START", "REQUEST_END"}:
                self.left_out["requests without REQUEST_START and REQUEST_END"] += 1
            else:
                complete[number] = request
        steps: dict[int, list[int]] = {}
        for number, request in complete.items():
            parent = request.parent if request.parent in complete else -1
            steps.setdefault(parent, []).append(number)
        outermost = steps.get(-1, [])
        order = list(outermost)  # parents first
        for number in order:
            order += steps.get(number, ())
        if len(order) < len(complete):
            raise ValueError("some requests are their own ancestors")
        nodes: dict[int, TreeNode] = {}
        for number in reversed(order):
            inner = [nodes[step] for step in steps.get(number, ())]
            request = complete[number]
            nodes[number] = self._request_node(request, inner, request.parent in complete)
        resource, trees = service_resource("triton"), []
        for number in outermost:
            root = mark_as_run(nodes[number], complete[number].model, "triton")
            root.attributes[names.RUN_RULE] = "each request to Triton"
            trees.append(RunTree(root, complete[number].model, resource))
        return trees

    def _request_node(self, request: _Request, steps: list[TreeNode], is_step: bool) -> TreeNode:
        times = [time for times in request.timestamps.values() for time in times]
        times += [time for step in steps for time in (step.start, step.end)]
        node = TreeNode(request.model, min(times), max(times), _THREAD)
        node.attributes.update(request.attributes)
        if request.inputs:
            node.attributes[names.INPUT_SHAPES] = truncate_attribute(", ".join(request.inputs))
        node.job = self._jobs.get(request.model, _BACKEND, Operation("request"))
        phases = self._phases(request, f"{request.model}/" if is_step else "", bool(steps))
        node.children = _nest(phases, steps)
        return node

    def _phases(self, request: _Request, prefix: str, has_steps: bool) -> list[TreeNode]:
        timestamps, nodes = request.timestamps, []
        known = _BOUNDS.union(*(phase[1:] for phase in _PHASES))
        custom = [
            (stem.lower(), name, f"{stem}_END")
            for name in timestamps
            if (stem := name.removesuffix("_START")) != name and name not in known
        ]
        used: Counter[str] = Counter()
        for phase, first, last in (*_PHASES, *custom):
            intervals = _intervals(timestamps.get(first, []), timestamps.get(last, []))
            used |= Counter({first: len(intervals), last: len(intervals)})
            job = self._jobs.get(prefix + phase, _BACKEND, Operation(phase or "(unnamed)"))
            nodes += [TreeNode(job.name, *interval, _THREAD, job=job) for interval in intervals]
        # An ensemble's own queue has no end, since only its steps compute.
        for name in timestamps.keys() - _BOUNDS - ({"QUEUE_START"} if has_steps else set()):
            if unused := len(timestamps[name]) - used[name]:
                self.left_out[f"{name[:40]} timestamps that bound no phase"] += unused
        return nodes


def _type_of(phase: TreeNode) -> str | None:
    return phase.job.operation_type if phase.job else None


def _trim_sends(phases: list[TreeNode]) -> None:
    """Start a send after the compute that it overlaps on another thread, whose time that is."""
    computed = max((phase.end for phase in phases if _type_of(phase) == "compute"), default=0)
    for phase in phases:
        if _type_of(phase) == "send" and phase.start < computed < phase.end:
            phase.start = computed


def _nest(phases: list[TreeNode], steps: list[TreeNode]) -> list[TreeNode]:
    """Nest a request's phases and steps. Steps may run at once, so none is put within another."""
    _trim_sends(phases)
    outermost = nest_by_time(phases)
    script = next((phase for phase in phases if _type_of(phase) == "compute infer"), None)
    for step in steps:
        if script and script.start <= step.start <= script.end:
            script.children.append(step)
        else:
            outermost.append(step)
    return outermost
