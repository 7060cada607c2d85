"""The context manager that `Run.job` returns, and the span that it makes current."""

from contextvars import Token
from types import TracebackType
from typing import Any

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.trace import SpanContext

from otel_infer._core import core
from otel_infer._model.ids import job_span_id
from otel_infer._model.jobs import Job
from otel_infer._model.records import Annotations
from otel_infer._run.context import ContextAttachment, current_run, restore
from otel_infer._run.failures import as_failure
from otel_infer._run.recording import Recording
from otel_infer._run.spans import OwnSpan, SpanOwner


class JobOwner(SpanOwner):
    """A run, as its jobs see it."""

    takes_jobs: bool
    _tentative: bool

    def _record_jobs(self) -> Recording:
        raise NotImplementedError


class JobSpan(OwnSpan):
    """What code inside `run.job()` finds current. It stores nothing until it is used."""

    _run: JobOwner

    def __init__(self, run: JobOwner, index: int) -> None:
        self._run = run
        self._index = index
        self.ended = False

    def _target(self) -> Annotations:
        return self._run._record_jobs().annotations_of(self._index)

    def get_span_context(self) -> SpanContext:
        self._run._record_jobs().note_reference(self._index)
        return self.context_for_link()

    def context_for_link(self) -> SpanContext:
        """A link, unlike a child, gives the job no claim to a place under the caps."""
        run = self._run._span_context
        span_id = job_span_id(run.span_id, self._index)
        return SpanContext(run.trace_id, span_id, False, run.trace_flags, run.trace_state)

    def is_recording(self) -> bool:
        return self._run._is_open and not self.ended


class JobScope:
    """Times a job, and makes it current."""

    __slots__ = ("_attachment", "_index", "_job", "_run", "_span", "_tokens")

    def __init__(self, run: JobOwner, job: Job) -> None:
        self._run = run
        self._job = job
        self._index = -1
        self._span: JobSpan | None = None
        self._tokens: list[Token[Any]] = []
        self._attachment: ContextAttachment | None = None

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
        if not run._is_open:
            return
        # As on a thread that was started without the run's context.
        elsewhere = current_run.get() is not run
        if elsewhere:
            self._tokens.append(current_run.set(run))
        parent = run.span if elsewhere else None
        if self._index >= 0:
            recording = run._record_jobs()
            self._tokens.append(recording.scope.set(self._index))
            if run.detailed or run._tentative:
                self._span = JobSpan(run, self._index)
            # If the job may get no span, one started inside it must be the child of one that will.
            if run.detailed and recording.assure(self._index, run._span_context):
                parent = self._span
        if parent is not None:
            self._attachment = ContextAttachment(parent, context_api.get_current())
            self._attachment.enter()

    @core.retry_if_interrupted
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
        if self._attachment is not None:
            self._attachment.leave()
        self._attachment = self._span = None
