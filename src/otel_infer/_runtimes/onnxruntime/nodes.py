"""Turns what the step hook recorded into jobs."""

from collections.abc import Sequence
from typing import Any

from otel_infer._adapters import JobSource, open_run
from otel_infer._model.jobs import Job, with_shapes
from otel_infer._runtimes.onnxruntime.profile import unsized_job
from otel_infer._util.caches import ShapeCache
from otel_infer._util.pacing import rest_if_due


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
        job = unsized_job(name or f"{kind}_{index}", kind or "unknown", provider or "unknown")
        return self._unsized.setdefault(id, job)
