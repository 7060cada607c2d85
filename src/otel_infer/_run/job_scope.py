"""The context manager that `Run.job` returns."""

from contextvars import Token
from types import TracebackType
from typing import Any

from opentelemetry import context as context_api
from opentelemetry import trace

from otel_infer._core import core
from otel_infer._model.jobs import Job
from otel_infer._run.current import OpenRun, current
from otel_infer._run.failures import as_failure
from otel_infer._run.own_spans import JobSpan
from otel_infer._run.presence import Presence, restore


class JobScope:
    """Times a job, and makes it current."""

    __slots__ = ("_index", "_job", "_presence", "_run", "_span", "_tokens")

    def __init__(self, run: OpenRun, job: Job) -> None:
        self._run = run
        self._job = job
        self._index = -1
        self._span: JobSpan | None = None
        self._tokens: list[Token[Any]] = []
        self._presence: Presence | None = None

    def __enter__(self) -> trace.Span:
        try:
            self._begin()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self._span or trace.INVALID_SPAN

    def _begin(self) -> None:
        run = self._run
        self._index = run._record_jobs().open(self._job, scoped=True) if run.takes_jobs else -1
        if run._finished:
            return
        # As on a thread that was started without the run's context.
        elsewhere = current.get() is not run
        if elsewhere:
            self._tokens.append(current.set(run))
        parent = run.span if elsewhere else None
        if self._index >= 0:
            recording = run._record_jobs()
            self._tokens.append(recording.scope.set(self._index))
            if run.detailed or run.tentative:
                self._span = JobSpan(run, self._index)
            # If the job may get no span, one started inside it must be the child of one that will.
            if run.detailed and recording.assure(self._index):
                parent = self._span
        if parent is not None:
            self._presence = Presence(parent, context_api.get_current())
            self._presence.enter()

    @core.insisting
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._index >= 0:
            self._run._record_jobs().close(self._index, as_failure(error))
        if self._span is not None:
            self._span.ended = True
        while self._tokens:
            restore(self._tokens.pop())
        if self._presence is not None:
            self._presence.leave()
        self._presence = self._span = None
