"""The run that the caller is within, as the parts below `Run` see it."""

from contextvars import ContextVar
from typing import Final, Protocol

from opentelemetry import trace

from otel_infer._delivery.route import Route
from otel_infer._model.records import Annotations
from otel_infer._run.recording import Recording


class OpenSpan(Protocol):
    wall_offset_ns: int
    _route: Route
    _span_context: trace.SpanContext
    _finished: bool

    @property
    def span(self) -> trace.Span: ...

    def _own_annotations(self) -> Annotations: ...


class OpenRun(OpenSpan, Protocol):
    detailed: bool
    takes_jobs: bool
    tentative: bool

    def _record_jobs(self) -> Recording: ...


current: Final[ContextVar[OpenRun | None]] = ContextVar("otel_infer.run", default=None)
