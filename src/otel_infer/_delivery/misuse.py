"""Counts and logs calls that could not become a span."""

from typing import Final

from otel_infer._model.jobs import Job
from otel_infer._util.locks import new_lock
from otel_infer._util.log import warn

_MESSAGES: Final = {
    "unmatched": "end() was called for job %s, which no begin() has left open",
    "late": "job %s was ignored: its run has ended",
    "type": "a %s was given where a Job belongs, and ignored",
    "times": "job %s was ignored: it needs integer times, the end not before the start",
    "parent": "job %s was ignored: its parent is not a handle from this run",
}


class MisuseCounter:
    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = new_lock()
        self.count = 0

    def report(self, kind: str, job: object) -> None:
        with self._lock:
            self.count += 1
        warn(_MESSAGES[kind], repr(job.name) if isinstance(job, Job) else type(job).__name__)
