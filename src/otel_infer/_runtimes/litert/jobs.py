"""Turns what the delegate says of its nodes into jobs, with their sizes."""

from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

from ai_edge_litert.schema_py_generated import BuiltinOperator

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, Operation
from otel_infer._util.caches import ShapeCache

_TYPES: Final = {code: name for name, code in vars(BuiltinOperator).items() if name.isupper()}
_FREE: Final = -1
SUBGRAPH: Final = "infer.litert.subgraph"
NODES: Final = "infer.litert.nodes"

_BACKENDS: Final = {"TfLiteXNNPackDelegate": "xnnpack"}


class Tensor(NamedTuple):
    number: int
    name: str
    size: int
    shape: list[int]
    signature: list[int]  # its shape in the file, if any length is free
    quantized: bool
    is_constant: bool
    is_as_in_file: bool  # whether it still has the shape that it was loaded with


class Node(NamedTuple):
    number: int
    type: str  # or a partition's delegate
    inputs: list[Tensor]
    outputs: list[Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        return self.inputs + self.outputs


class Described(NamedTuple):
    subgraph: int
    node: Node
    parts: list[Node]  # the nodes that a partition has replaced
    is_steady: bool  # whether its tensors had these shapes each time that it ran
    is_propagated: bool  # whether LiteRT updates the shapes within the partition


def described(probe: Any, id: int) -> Described:
    subgraph, node, parts, *flags = probe.describe(id)
    return Described(subgraph, _node(*node), [_node(*part) for part in parts], *flags)


def _node(number: int, code: int, custom_name: str, *sides: list[Any]) -> Node:
    inputs, outputs = ([Tensor(*one) for one in side if one is not None] for side in sides)
    return Node(number, custom_name or _TYPES.get(code, f"BUILTIN_{code}"), inputs, outputs)


def operation_sizes(job: Described) -> list[int] | None:
    """Of the partition's nodes, or else of the node. None unless all are certain."""
    if not job.is_steady:
        return None
    if job.is_propagated:
        return [sum(one.size for one in node.tensors) for node in job.parts or [job.node]]

    # XNNPACK keeps the shapes within a partition to itself, and LiteRT's stay as the file has them.
    edge = {one.number: one for one in job.node.tensors}
    within = {
        one.number: one
        for node in job.parts
        for one in node.tensors
        if one.number not in edge and not one.is_constant
    }
    batch = _batch(edge.values(), within.values()) if within else 1
    if batch is None:
        return None

    def size(tensors: Sequence[Tensor]) -> int:
        return sum(
            one.size * (batch if one.number in within and _FREE in one.signature else 1)
            for one in tensors
        )

    # These can make a free length that is not the batch's.
    for node in job.parts:
        data = {"RESHAPE": node.inputs[:1], "CONCATENATION": node.inputs}.get(node.type)
        if data is not None and size(data) != size(node.outputs):
            return None
    return [size(node.tensors) for node in job.parts]


def _batch(edge: Iterable[Tensor], within: Iterable[Tensor]) -> int | None:
    """The length of the free dimension, if the file leaves only the first one free."""
    lengths = set()
    for one in edge:
        if _FREE not in one.signature:
            if not one.is_as_in_file:
                return None
        elif one.signature == [_FREE, *one.shape[1:]]:
            lengths.add(one.shape[0])
        else:
            return None
    for one in within:
        if not one.is_as_in_file:
            return None
        is_batched = one.shape[:1] == [1] and one.signature == [_FREE, *one.shape[1:]]
        if _FREE in one.signature and not (is_batched and len(lengths) == 1):
            return None
    return min(lengths, default=1) if len(lengths) < 2 else None


class DelegateJobs:
    """It reads the tensors as they are now, so call it as the run ends, on the run's thread."""

    def __init__(self, probe: Any) -> None:
        self._probe = probe
        self._known = ShapeCache[int, Job]()
        self._name_owners: dict[str, int] = {}

    def __call__(self, ids: Sequence[int]) -> list[Job]:
        known, distinct = self._known, dict.fromkeys(ids)  # A loop repeats its ids.
        found = {}
        for id, key in zip(distinct, self._probe.keys(distinct), strict=True):
            if (job := known.get(key)) is None:
                job = self._make(id, described(self._probe, id))
                known.put(key, job, weight=len(job.operations))
            found[id] = job
        return [found[id] for id in ids]

    def _make(self, id: int, job: Described) -> Job:
        node, nodes, sizes = job.node, job.parts or [job.node], operation_sizes(job)
        operations = [
            Operation(one.type, size, any(tensor.quantized for tensor in one.tensors))
            for one, size in zip(nodes, sizes or [0] * len(nodes), strict=True)
        ]
        attributes = {SUBGRAPH: job.subgraph, NODES: [one.number for one in nodes]}
        if sizes is None:
            attributes[names.SIZE_UNKNOWN] = True
        backend = _BACKENDS.get(node.type, node.type) if job.parts else "cpu"

        # A node has no name of its own, so LiteRT's profiler too names it after its output.
        output = next((one.name for one in node.outputs if one.name), "")
        name = f"{backend} to {output}" if output and job.parts else output
        if not name or self._name_owners.setdefault(name, id) != id:
            name = f"{name or (backend if job.parts else node.type)} #{job.subgraph}.{node.number}"
        return Job(name, backend, operations, attributes)
