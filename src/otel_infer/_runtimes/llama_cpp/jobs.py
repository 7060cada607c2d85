"""Turns what the node hook recorded into jobs, with their shapes in NumPy's order."""

from collections.abc import Sequence
from typing import Any, Final

from otel_infer._adapters import JobSource, native
from otel_infer._model import attributes as names
from otel_infer._model import flops
from otel_infer._model.jobs import Job, Operation
from otel_infer._util.caches import ShapeCache
from otel_infer._util.threads import rest_if_due

_FORMULAS: Final[dict[str, flops.Formula]] = {
    "MUL_MAT": flops.matmul,
    "MUL_MAT_ID": flops.matmul,
    "FLASH_ATTN_EXT": flops.attention_by_heads,
}


class NodeJobs(JobSource):
    """The jobs of one model. A node's note has its id and its shapes, and a layer has none."""

    late = True

    def __init__(self, hook: Any) -> None:
        self._hook = hook
        self._made = ShapeCache[bytes | int, Job]()

    def jobs(self, ids: Sequence[int], notes: Sequence[bytes | None]) -> Sequence[Job]:
        made = self._made
        return [
            made.get(note or id) or made.put(note or id, self._new_job(id, note))
            for id, note in zip(ids, notes, strict=True)
        ]

    def _new_job(self, id: int, note: bytes | None) -> Job:
        rest_if_due()
        described = native.describe_job(id) or b"(unregistered)\0CPU\0unknown"
        name, backend, op_type = described.decode(errors="replace").split("\0")[:3]
        name = name.strip() or op_type
        if note is None:
            return Job(name, backend, [Operation(op_type)], {names.SIZE_UNKNOWN: True})
        is_fused, tensors = self._hook.read_note(note)
        output, *inputs = (flops.Tensor(kind, _trimmed(shape)) for kind, shape, _, _ in tensors)
        count = flops.count(_FORMULAS.get(op_type), [one.shape for one in inputs], [output.shape])
        sizes, quantized = [tensor[2] for tensor in tensors], any(tensor[3] for tensor in tensors)
        fused = [Operation("MUL", sizes.pop())] if is_fused else []
        shapes = {
            names.INPUT_SHAPES: flops.format_tensors(inputs),
            names.OUTPUT_SHAPES: flops.format_tensors([output]),
        }
        operations = [Operation(op_type, sum(sizes), quantized, count), *fused]
        return Job(name, backend, operations, shapes)


def _trimmed(shape: Sequence[int]) -> Sequence[int]:
    """Drop the outer lengths of 1, down to a matrix. Every tensor of ggml has four."""
    while len(shape) > 2 and shape[0] == 1:
        shape = shape[1:]
    return shape
