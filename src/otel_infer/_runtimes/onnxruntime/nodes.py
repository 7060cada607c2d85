"""Turns what the step hook recorded into jobs."""

import re
from collections.abc import Sequence
from typing import Any, Final

from otel_infer._adapters import JobSource, open_run
from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job, Operation, with_shapes
from otel_infer._util.caches import ShapeCache
from otel_infer._util.threads import rest_if_due

RUNTIME: Final = "onnxruntime"
# Their kernels return once the work is queued on the device.
_ASYNCHRONOUS: Final = frozenset(
    f"{name}ExecutionProvider"
    for name in ("CUDA", "Tensorrt", "NvTensorRTRTX", "ROCM", "MIGraphX", "Dml", "WebGpu", "CANN")
)
_QUANTIZED: Final = re.compile(r"^Q[A-Z]|Integer|[Qq]uantize|NBits")


def node_job(name: str, kind: str, provider: str, size: int, attributes: dict[str, object]) -> Job:
    if provider in _ASYNCHRONOUS:
        attributes[names.TIME_KIND] = names.LAUNCH_TIME
    operation = Operation(kind, size, bool(_QUANTIZED.search(kind)))
    return Job(name, provider, [operation], {k: value for k, value in attributes.items() if value})


def _discard_jobs(why: str) -> None:
    if (run := open_run()) is not None:
        run.discard_jobs(why)


class Nodes(JobSource):
    """Those of one session. Each entry's note has its node's id, and that execution's shapes."""

    late = True

    def __init__(self, hook: Any) -> None:
        self._hook = hook
        self.session = hook.new_session(_discard_jobs)
        self._unsized: dict[int, Job] = {}
        self._by_note = ShapeCache[bytes | None, Job]()

    def jobs(self, ids: Sequence[int], notes: Sequence[bytes | None]) -> Sequence[Job]:
        try:
            return tuple(map(self._by_note.__getitem__, notes))
        except KeyError:
            return tuple(map(self._job, ids, notes))

    def _job(self, id: int, note: bytes | None) -> Job:
        if note is None:
            return self._unsized.get(id) or self._new_unsized(id)
        if (job := self._by_note.get(note)) is None:
            rest_if_due()
            shapes = self._hook.read_note(note)[1:]
            job = self._by_note.put(note, with_shapes(self._job(id, None), *shapes))
        return job

    def _new_unsized(self, id: int) -> Job:
        """One without a name gets that which the profiler would give it."""
        *texts, index = self._hook.node(self.session, id)
        name, kind, provider = (text.decode(errors="replace") for text in texts)
        described = name or f"{kind}_{index}", kind or "unknown", provider or "unknown"
        job = node_job(*described, 0, {names.SIZE_UNKNOWN: True})
        return self._unsized.setdefault(id, job)
