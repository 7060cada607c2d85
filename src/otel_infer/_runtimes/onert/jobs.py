"""Turns what the hook copied from onert's graphs into jobs."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, Final

from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, Operation

_UNSIZED: Final = {names.SIZE_UNKNOWN: True}


class SessionJobs:
    """The jobs of one native session. They have the names that an imported trace gives them."""

    def __init__(self, hook: Any, binding: Any) -> None:
        self.binding = weakref.ref(binding)
        self.graphs = hook.new_graphs()
        self._hook = hook
        self._made: tuple[dict[int, Job], ...] = ({}, {})  # as compiled, and with resized inputs

    def __call__(self, ids: Sequence[int]) -> list[Job]:
        resized, incomplete = self._hook.latest_run(self.graphs)
        if incomplete:
            raise RuntimeError("the hook could not observe all of the run")
        made = self._made[resized]
        return [made.get(id) or made.setdefault(id, self._job(id, resized)) for id in ids]

    def ended_ns(self) -> int:
        """When the latest asynchronous run ended, or 0."""
        return int(self._hook.ended_ns(self.graphs))

    def _job(self, id: int, resized: bool) -> Job:
        return _described(*self._hook.describe(self.graphs, id), resized)


# So that a model that is loaded again has the same jobs, and takes no new room in the exporters.
@functools.lru_cache(maxsize=16384)
def _described(number: int, node: tuple[Any, ...] | None, resized: bool) -> Job:
    subgraph = f"${number} subg"
    if node is None:
        return Job(subgraph, "onert", [Operation("Subgraph")], _UNSIZED)
    index, kind, backend, size, quantized, inputs, outputs = node
    name = f"{subgraph} @{index} {kind}" if number else f"@{index} {kind}"
    if resized or size < 0:
        return Job(name, backend, [Operation(kind, 0, quantized)], _UNSIZED)
    shapes = {names.INPUT_SHAPES: inputs, names.OUTPUT_SHAPES: outputs}
    return Job(name, backend, [Operation(kind, size, quantized)], shapes)
