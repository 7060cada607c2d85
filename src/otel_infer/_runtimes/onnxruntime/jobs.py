"""Turns what the step hook recorded into jobs. It imports no ONNX Runtime, for the importers."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final

from otel_infer._adapters import JobSource, open_run
from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, Operation, SizedJob, Sizing
from otel_infer._runtimes.onnxruntime.flops import FORMULAS, count_node
from otel_infer._util.caches import ShapeCache
from otel_infer._util.threads import rest_if_due

RUNTIME: Final = "onnxruntime"
# Their kernels return once the work is queued on the device.
_ASYNC_PROVIDERS: Final = frozenset(
    f"{name}ExecutionProvider"
    for name in ("CUDA", "Tensorrt", "NvTensorRTRTX", "ROCM", "MIGraphX", "Dml", "WebGpu", "CANN")
)
_QUANTIZED_TYPE: Final = re.compile(r"^Q[A-Z]|Integer|[Qq]uantize|NBits")


def node_job(
    name: str, op_type: str, provider: str, size: int, attributes: dict[str, object]
) -> Job:
    """Make the job for one node, leaving out any attribute that is empty."""
    if provider in _ASYNC_PROVIDERS:
        attributes[names.TIME_KIND] = names.LAUNCH_TIME
    inputs, outputs = attributes.get(names.INPUT_SHAPES), attributes.get(names.OUTPUT_SHAPES)
    is_counted = inputs and outputs and op_type in FORMULAS
    flops = count_node(op_type, inputs, outputs, "")[0] if is_counted else None
    operation = Operation(op_type, size, bool(_QUANTIZED_TYPE.search(op_type)), flops)
    attributes = {key: value for key, value in attributes.items() if value}
    return Job(name, provider, [operation], attributes)


@lru_cache(maxsize=256)  # A model's layers repeat them.
def _sizing(size: int, inputs: str, outputs: str, counted: tuple[str, str] | None) -> Sizing:
    flops, packed = count_node(counted[0], inputs, outputs, counted[1]) if counted else (None, "")
    return Sizing(size, flops, inputs, outputs, packed)


def _discard_jobs(why: str) -> None:
    if (run := open_run()) is not None:
        run.discard_jobs(why)


class StepJobs(JobSource):
    """The jobs of one session. An entry's note has its node's id, and that execution's shapes."""

    late = True

    def __init__(self, hook: Any) -> None:
        self._hook = hook
        self.session = hook.new_session(_discard_jobs)
        self._unsized: dict[int, Job] = {}
        self._counted: dict[int, tuple[str, str]] = {}  # a type with a formula, and declared inputs
        self._by_note = ShapeCache[bytes | None, Job]()

    def jobs(self, ids: Sequence[int], notes: Sequence[bytes | None]) -> Sequence[Job]:
        try:
            return tuple(map(self._by_note.__getitem__, notes))
        except KeyError:
            return tuple(map(self._job, ids, notes))

    def _job(self, id: int, note: bytes | None) -> Job:
        unsized = self._unsized.get(id) or self._new_unsized_job(id)
        if note is None:
            return unsized
        if (job := self._by_note.get(note)) is None:
            rest_if_due()
            _, size, inputs, outputs = self._hook.read_note(note)
            sizing = _sizing(size, inputs, outputs, self._counted.get(id))
            job = self._by_note.put(note, SizedJob(unsized, sizing))
        return job

    def _new_unsized_job(self, id: int) -> Job:
        """Make a node's job. A node without a name gets the one that the profiler would give it."""
        *texts, index, declared = self._hook.node(self.session, id)
        name, op_type, provider = (text.decode(errors="replace") for text in texts)
        name = name or f"{op_type}_{index}"
        if op_type in FORMULAS:
            self._counted[id] = op_type, declared
        attributes: dict[str, object] = {names.SIZE_UNKNOWN: True}
        job = node_job(name, op_type or "unknown", provider or "unknown", 0, attributes)
        return self._unsized.setdefault(id, job)
