"""Spans that write straight into a record's annotations, at a fraction of the SDK's cost."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

from opentelemetry.attributes import BoundedAttributes
from opentelemetry.trace import Link, Span, SpanContext, Status, StatusCode

from otel_infer._model.ids import job_span_id
from otel_infer._model.limits import is_full
from otel_infer._model.records import Annotations, SpanEvent
from otel_infer._run.current import OpenRun, OpenSpan
from otel_infer._run.failures import exception_attributes
from otel_infer._util.log import warn
from otel_infer._util.text import encodable

P = ParamSpec("P")
_Attributes = Mapping[str, Any] | None


def _never_raising(method: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(method)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> None:
        try:
            method(*arguments, **keywords)
        except Exception:
            warn("a span ignored a bad call of %s", method.__name__, traceback=True)

    return guarded


class _OwnSpan(Span):
    """Changes go to `_target()`. It ends with its `with` block, and then ignores them."""

    _run: OpenSpan

    def _target(self) -> Annotations:
        raise NotImplementedError

    def _annotations(self) -> Annotations:
        # By then a worker may be reading the real ones.
        return self._target() if self.is_recording() else Annotations()

    def end(self, end_time: int | None = None) -> None:
        pass

    @_never_raising
    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    @_never_raising
    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._run._route.limits.add_attributes(self._annotations(), attributes)

    @_never_raising
    def add_event(
        self, name: str, attributes: _Attributes = None, timestamp: int | None = None
    ) -> None:
        own, limits = self._annotations(), self._run._route.limits
        if is_full(own.events, limits.events):
            own.dropped_events += 1
            return
        if timestamp is None:
            timestamp = time.monotonic_ns() + self._run.wall_offset_ns
        cleaned = BoundedAttributes(limits.event_attributes, attributes, True, limits.value_length)
        own.events = (*own.events, SpanEvent(encodable(str(name)), int(timestamp), dict(cleaned)))

    @_never_raising
    def add_link(self, context: SpanContext, attributes: _Attributes = None) -> None:
        own, limits = self._annotations(), self._run._route.limits
        if is_full(own.links, limits.links):
            own.dropped_links += 1
        elif context.is_valid:
            cleaned = BoundedAttributes(
                limits.link_attributes, attributes, True, limits.value_length
            )
            own.links = (*own.links, Link(context, cleaned))

    def update_name(self, name: str) -> None:
        self._annotations().name = encodable(str(name))

    @_never_raising
    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        status = status if isinstance(status, Status) else Status(StatusCode(status), description)
        if not status.is_unset:
            self._annotations().status = status

    @_never_raising
    def record_exception(
        self,
        exception: BaseException,
        attributes: _Attributes = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        described = exception_attributes(exception, self._run._route.error_messages)
        self.add_event("exception", {**described, **(attributes or {})}, timestamp)


class RunSpan(_OwnSpan):
    """The span of a run, or of a stage, where the application has no provider."""

    def __init__(self, run: OpenSpan) -> None:
        self._run = run

    def _target(self) -> Annotations:
        return self._run._own_annotations()

    def get_span_context(self) -> SpanContext:
        return self._run._span_context

    def is_recording(self) -> bool:
        return not self._run._finished


class JobSpan(_OwnSpan):
    """What code inside `run.job()` finds current. It stores nothing until it is used."""

    _run: OpenRun

    def __init__(self, run: OpenRun, index: int) -> None:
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
        return not (self.ended or self._run._finished)
