"""Turns what the observer hook recorded into jobs, named as they are in an imported trace."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, Final

from otel_infer._model import attributes as names
from otel_infer._model.flops import count, lite_formula, parse_tensors
from otel_infer._model.jobs import Job, Operation

_UNSIZED: Final = {names.SIZE_UNKNOWN: True}


class ObserverJobs:
    """The jobs of one native session. Call it with the ids of that session's latest run."""

    def __init__(self, hook: Any, binding: Any) -> None:
        self.binding = weakref.ref(binding)
        self.graphs = hook.new_graphs()
        self._hook = hook
        self._as_compiled: dict[int, Job] = {}
        self._when_resized: dict[int, Job] = {}

    def __call__(self, ids: Sequence[int]) -> list[Job]:
        resized, incomplete = self._hook.latest_run(self.graphs)
        if incomplete:
            raise RuntimeError("the hook could not observe all of the run")
        cache = self._when_resized if resized else self._as_compiled
        return [cache.get(id) or cache.setdefault(id, self._job(id, resized)) for id in ids]

    def ended_ns(self) -> int:
        """Return when the latest asynchronous run ended, or 0."""
        return int(self._hook.ended_ns(self.graphs))

    def _job(self, id: int, resized: bool) -> Job:
        return _make_job(*self._hook.describe(self.graphs, id), resized)


# So that a model that is loaded again has the same jobs, and takes no new room in the exporters.
@functools.lru_cache(maxsize=16384)
def _make_job(subgraph_index: int, node: tuple[Any, ...] | None, resized: bool) -> Job:
    """Make the job for a node, or for the subgraph itself if there is no node."""
    subgraph = f"${subgraph_index} subg"
    if node is None:
        return Job(subgraph, "onert", [Operation("Subgraph")], _UNSIZED)
    index, op_type, backend, size, quantized, inputs, outputs = node
    name = f"{subgraph} @{index} {op_type}" if subgraph_index else f"@{index} {op_type}"
    if resized or size < 0:
        return Job(name, backend, [Operation(op_type, 0, quantized)], _UNSIZED)
    shapes = {names.INPUT_SHAPES: inputs, names.OUTPUT_SHAPES: outputs}
    taken, given = ([tensor.shape for tensor in parse_tensors(text)] for text in (inputs, outputs))
    flops = count(lite_formula(op_type), taken, given)
    return Job(name, backend, [Operation(op_type, size, quantized, flops)], shapes)
