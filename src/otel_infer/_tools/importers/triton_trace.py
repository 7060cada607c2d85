"""Triton Inference Server's trace file: named moments in the life of each request."""

import re
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Operation
from otel_infer._model.records import Annotations
from otel_infer._tools.importers.tree import (
    Jobs,
    Node,
    Tree,
    as_run,
    natural_number,
    nest_by_time,
    service,
    whole_number,
)
from otel_infer._util.text import encodable, within_attribute_limit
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
_BOUNDS: Final = frozenset(("REQUEST_START", "REQUEST_END", "GRPC_WAITREAD_END"))
_SIGNS: Final = re.compile(
    rb'\[\s*\{(?=.{0,400}?"id"\s*:)[^{}]{0,400}?"(?:timestamps"\s*:\s*\[|model_version"|activity")',
    re.DOTALL,
)
decode: Final = msgspec.json.Decoder(list[dict[str, Any]]).decode


def recognises(head: bytes) -> bool:
    return _SIGNS.match(head) is not None


@dataclass(slots=True)
class _Request:
    model: str = ""
    parent: int = 0
    attributes: dict[str, Any] = field(default_factory=dict)
    moments: dict[str, list[int]] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)


def _intervals(starts: list[int], ends: list[int]) -> list[tuple[int, int]]:
    """Several where a model streams its responses."""
    waiting, found = deque(sorted(starts)), []
    for end in sorted(ends):
        if waiting and waiting[0] <= end:
            found.append((waiting.popleft(), end))
    return found


class TritonReader:
    """`add` raises ValueError, TypeError, KeyError or AttributeError for what is not Triton's."""

    def __init__(self) -> None:
        self.left_out: Counter[str] = Counter()
        self._requests: dict[int, _Request] = {}
        self._jobs = Jobs()

    def add(self, entry: dict[str, Any]) -> None:
        number = whole_number(entry["id"], "id")
        request = self._requests.setdefault(number, _Request())
        if "model_name" in entry:
            if request.model:
                raise ValueError(f"a second request has the id {number}; name each file by itself")
            request.model = encodable(str(entry["model_name"])) or "(unnamed)"
            request.parent = whole_number(entry.get("parent_id") or 0, "parent_id")
            request.attributes["triton.trace_id"] = number
            for key in entry.keys() & ("model_version", "request_id"):
                request.attributes[f"triton.{key}"] = str(entry[key])
        for moment in entry.get("timestamps") or ():
            # The first releases wrote "request handler start".
            name = str(moment["name"]).upper().replace(" ", "_").replace("_HANDLER_", "_")
            if name != _BEFORE_THE_REQUEST:
                request.moments.setdefault(name, []).append(natural_number(moment["ns"], "ns"))
        if entry.get("activity") == "TENSOR_QUEUE_INPUT":
            request.inputs.append(f"{entry['tensor']['name']}[{entry['tensor']['shape']}]")

    def trees(self) -> list[Tree]:
        """A step of an ensemble, or a call by a model's script, is a job of the outer request."""
        whole = {}
        for number, request in self._requests.items():
            if not request.model:
                self.left_out["requests that reached no model"] += 1
            elif not request.moments.keys() >= {"REQUEST_START", "REQUEST_END"}:
                self.left_out["requests without REQUEST_START and REQUEST_END"] += 1
            else:
                whole[number] = request
        steps: dict[int, list[int]] = {}
        for number, request in whole.items():
            steps.setdefault(request.parent if request.parent in whole else -1, []).append(number)
        order = list(outermost := steps.get(-1, []))
        for number in order:
            order += steps.get(number, ())
        if len(order) < len(whole):
            raise ValueError("some requests are their own ancestors")
        nodes: dict[int, Node] = {}
        for number in reversed(order):
            inner = [nodes[step] for step in steps.get(number, ())]
            nodes[number] = self._node(whole[number], inner, whole[number].parent in whole)
        resource, trees = service("triton"), []
        for number in outermost:
            root = as_run(nodes[number], whole[number].model, "triton")
            root.own.attributes[names.RUN_RULE] = "each request to Triton"
            trees.append(Tree(root, whole[number].model, resource))
        return trees

    def _node(self, request: _Request, steps: list[Node], is_step: bool) -> Node:
        times = [time for times in request.moments.values() for time in times]
        times += [time for step in steps for time in (step.start, step.end)]
        node = Node(request.model, min(times), max(times), _THREAD, Annotations(request.attributes))
        if request.inputs:
            node.own.attributes[names.INPUT_SHAPES] = within_attribute_limit(
                ", ".join(request.inputs)
            )
        node.job = self._jobs.get(request.model, _BACKEND, Operation("request"))
        phases = self._phases(request, f"{request.model}/" * is_step, bool(steps))
        node.children = _nested(phases, steps)
        return node

    def _phases(self, request: _Request, prefix: str, has_steps: bool) -> list[Node]:
        moments, nodes = request.moments, []
        known = _BOUNDS.union(*(phase[1:] for phase in _PHASES))
        custom = [
            (name[:-6].lower(), name, f"{name[:-6]}_END")
            for name in moments
            if name.endswith("_START") and name not in known
        ]
        used: Counter[str] = Counter()
        for phase, first, last in (*_PHASES, *custom):
            intervals = _intervals(moments.get(first, []), moments.get(last, []))
            used |= Counter({first: len(intervals), last: len(intervals)})
            job = self._jobs.get(prefix + phase, _BACKEND, Operation(phase or "(unnamed)"))
            nodes += [Node(job.name, *interval, _THREAD, job=job) for interval in intervals]
        # An ensemble's own queue has no end, since only its steps compute.
        for name in moments.keys() - _BOUNDS - ({"QUEUE_START"} if has_steps else set()):
            if unused := len(moments[name]) - used[name]:
                self.left_out[f"{name[:40]} timestamps that bound no phase"] += unused
        return nodes


def _count_once(phases: list[Node]) -> None:
    """Another thread sends a response, and may begin while the model is still at work. That time
    counts as the model's.
    """
    kinds = [(one, one.job and one.job.operation_type) for one in phases]
    computed = max((one.end for one, kind in kinds if kind == "compute"), default=0)
    for one, kind in kinds:
        if kind == "send" and one.start < computed < one.end:
            one.start = computed


def _nested(phases: list[Node], steps: list[Node]) -> list[Node]:
    """Steps may run at the same time, so none is put within another."""
    _count_once(phases)
    outermost = nest_by_time(phases)
    script = next((p for p in phases if p.job and p.job.operation_type == "compute infer"), None)
    for step in steps:
        if script and script.start <= step.start <= script.end:
            script.children.append(step)
        else:
            outermost.append(step)
    return outermost
