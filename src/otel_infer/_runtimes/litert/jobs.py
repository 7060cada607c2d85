"""Turns the ids that a probe wrote into jobs."""

from collections.abc import Sequence
from typing import Any, Final

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, Operation
from otel_infer._runtimes.litert.nodes import Described, described, operation_sizes
from otel_infer._util.caches import ShapeCache

SUBGRAPH: Final = "infer.litert.subgraph"
NODES: Final = "infer.litert.nodes"

_BACKENDS: Final = {"TfLiteXNNPackDelegate": "xnnpack"}


class Jobs:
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
