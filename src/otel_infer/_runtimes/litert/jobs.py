"""Turns what the delegate recorded into jobs, and works out their sizes.

A job is one node, or a partition: a node that another delegate has put in place of several.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

from ai_edge_litert.schema_py_generated import BuiltinOperator

from otel_infer._model import attributes as names
from otel_infer._model.flops import count, format_tensors, lite_formula
from otel_infer._model.jobs import Job, Operation
from otel_infer._util.caches import ShapeCache
from otel_infer._util.text import truncate_attribute

_SUBGRAPH: Final = "infer.litert.subgraph"
_NODES: Final = "infer.litert.nodes"
_OP_TYPES: Final = {code: name for name, code in vars(BuiltinOperator).items() if name.isupper()}
_BACKENDS: Final = {"TfLiteXNNPackDelegate": "xnnpack"}
_FREE: Final = -1  # the length of a dimension that the file leaves free


class _LiteTensor(NamedTuple):
    number: int
    name: str
    size: int
    shape: list[int]
    signature: list[int]  # its shape in the file, if any length is free
    quantized: bool
    is_constant: bool
    has_file_shape: bool  # whether it still has the shape that it was loaded with


class _LiteNode(NamedTuple):
    number: int
    type: str  # or a partition's delegate
    inputs: list[_LiteTensor]
    outputs: list[_LiteTensor]

    @property
    def tensors(self) -> list[_LiteTensor]:
        return self.inputs + self.outputs


class _JobDescription(NamedTuple):
    """What the probe's `describe` says of one job."""

    subgraph: int
    node: _LiteNode
    parts: list[_LiteNode]  # the nodes that a partition has replaced
    is_steady: bool  # whether its tensors had these shapes each time that it ran
    is_propagated: bool  # whether LiteRT updates the shapes within the partition


class DelegateJobs:
    """The jobs of one interpreter. Call it with a run's ids.

    It reads the tensors as they are now, so call it as the run ends, on the run's thread.
    """

    def __init__(self, probe: Any) -> None:
        self._probe = probe
        self._cache = ShapeCache[int, Job]()
        self._ids_by_name: dict[str, int] = {}

    def __call__(self, ids: Sequence[int]) -> list[Job]:
        cache, distinct = self._cache, dict.fromkeys(ids)  # A loop repeats its ids.
        jobs = {}
        for id, key in zip(distinct, self._probe.keys(distinct), strict=True):
            if (job := cache.get(key)) is None:
                job = self._make_job(id)
                cache.put(key, job, weight=len(job.operations))
            jobs[id] = job
        return [jobs[id] for id in ids]

    def _make_job(self, id: int) -> Job:
        job = _describe(self._probe, id)
        nodes = (as_run := _nodes_as_run(job)) or job.parts or [job.node]
        operations = [_operation(node, is_certain=as_run is not None) for node in nodes]
        attributes: dict[str, Any] = {
            _SUBGRAPH: job.subgraph,
            _NODES: [node.number for node in nodes],
        }
        if as_run is None:
            attributes[names.SIZE_UNKNOWN] = True
        elif any(operation.flops for operation in operations):
            # A partition takes all its nodes' weights, which are too many to list.
            taken = [tensor for tensor in job.node.inputs if not (job.parts and tensor.is_constant)]
            attributes[names.INPUT_SHAPES] = _shapes(taken)
            attributes[names.OUTPUT_SHAPES] = _shapes(job.node.outputs)
        backend = _BACKENDS.get(job.node.type, job.node.type) if job.parts else "cpu"

        # A node has no name of its own, so LiteRT's profiler too names it after its output.
        output = next((tensor.name for tensor in job.node.outputs if tensor.name), "")
        name = f"{backend} to {output}" if output and job.parts else output
        if not name or self._ids_by_name.setdefault(name, id) != id:
            stem = name or (backend if job.parts else job.node.type)
            name = f"{stem} #{job.subgraph}.{job.node.number}"
        return Job(name, backend, operations, attributes)


def _describe(probe: Any, id: int) -> _JobDescription:
    subgraph, node, parts, *flags = probe.describe(id)
    return _JobDescription(subgraph, _node(*node), [_node(*part) for part in parts], *flags)


def _node(number: int, code: int, custom_name: str, inputs: Any, outputs: Any) -> _LiteNode:
    return _LiteNode(
        number,
        custom_name or _OP_TYPES.get(code, f"BUILTIN_{code}"),
        [_LiteTensor(*fields) for fields in inputs if fields is not None],
        [_LiteTensor(*fields) for fields in outputs if fields is not None],
    )


def _operation(node: _LiteNode, is_certain: bool) -> Operation:
    quantized = any(tensor.quantized for tensor in node.tensors)
    if not is_certain:
        return Operation(node.type, 0, quantized)
    inputs, outputs = ([tensor.shape for tensor in side] for side in (node.inputs, node.outputs))
    flops = count(lite_formula(node.type), inputs, outputs)
    return Operation(node.type, _total_size(node.tensors), quantized, flops)


def _shapes(tensors: Iterable[_LiteTensor]) -> str:
    return truncate_attribute(format_tensors(("", tensor.shape) for tensor in tensors))


def _total_size(tensors: Iterable[_LiteTensor]) -> int:
    return sum(tensor.size for tensor in tensors)


def _nodes_as_run(job: _JobDescription) -> list[_LiteNode] | None:
    """Return a job's nodes with the tensors that they had, or None unless all are certain."""
    if not job.is_steady:
        return None
    if job.is_propagated:
        return job.parts or [job.node]

    # XNNPACK keeps the shapes within a partition to itself, and LiteRT's stay as the file has them.
    boundary = {tensor.number: tensor for tensor in job.node.tensors}
    interior = {
        tensor.number: tensor
        for node in job.parts
        for tensor in node.tensors
        if tensor.number not in boundary and not tensor.is_constant
    }
    batch = _batch_size(boundary.values(), interior.values()) if interior else 1
    if batch is None:
        return None

    def batched(tensors: Sequence[_LiteTensor]) -> list[_LiteTensor]:
        return [
            tensor._replace(size=tensor.size * batch, shape=[batch, *tensor.shape[1:]])
            if tensor.number in interior and _FREE in tensor.signature
            else tensor
            for tensor in tensors
        ]

    parts = [n._replace(inputs=batched(n.inputs), outputs=batched(n.outputs)) for n in job.parts]
    # These two can make a free length that is not the batch's. Their sizes then do not add up.
    for node in parts:
        if node.type in ("RESHAPE", "CONCATENATION"):
            data = node.inputs[:1] if node.type == "RESHAPE" else node.inputs
            if _total_size(data) != _total_size(node.outputs):
                return None
    return parts


def _batch_size(boundary: Iterable[_LiteTensor], interior: Iterable[_LiteTensor]) -> int | None:
    """Return the length of a partition's first dimension, or None unless only that one varies."""
    lengths = set()
    for tensor in boundary:
        if _FREE not in tensor.signature:
            if not tensor.has_file_shape:
                return None
        elif tensor.signature == [_FREE, *tensor.shape[1:]]:
            lengths.add(tensor.shape[0])
        else:
            return None
    for tensor in interior:
        if not tensor.has_file_shape:
            return None
        is_batched = tensor.shape[:1] == [1] and tensor.signature == [_FREE, *tensor.shape[1:]]
        if _FREE in tensor.signature and not (is_batched and len(lengths) == 1):
            return None
    if len(lengths) > 1:
        return None
    return lengths.pop() if lengths else 1
