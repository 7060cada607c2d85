"""Starts and ends the span of a run or a stage: the provider's span, or a lightweight one."""

import functools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, Final, ParamSpec, cast

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanContext, Status, StatusCode

from otel_infer._delivery.route import Route
from otel_infer._delivery.worker import Deliverable
from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._model.limits import is_full
from otel_infer._model.records import Annotations, Record, SpanEvent, annotations_of_span
from otel_infer._run import failures
from otel_infer._util.log import warn
from otel_infer._util.text import encodable, printable
from otel_infer._util.threads import Thread, current_thread
from otel_infer._verdict.causes import FIRST_RUN

P = ParamSpec("P")
_Attributes = Mapping[str, Any] | None
_TRACE_FLAGS: Final = tuple(map(trace.TraceFlags, range(4)))
_CLOCK_TRIES: Final = 3
_MAX_CLOCK_GAP_NS: Final = 10_000
_verdict_logger: Final = logging.getLogger("otel_infer.verdicts")


def _read_clocks() -> tuple[int, int]:
    """Return the wall and monotonic times. A pause between the two would shift the span.

    Reading the wall clock first keeps the span inside a parent that is timed by that clock.
    """
    for _ in range(_CLOCK_TRIES):
        before_ns, wall_ns, now_ns = time.monotonic_ns(), time.time_ns(), time.monotonic_ns()
        if now_ns - before_ns < _MAX_CLOCK_GAP_NS:
            break
    return wall_ns, now_ns


class SpanOwner(Deliverable):
    """The base of runs and stages, which each have one span.

    A subclass calls `_place_in_trace`, `_start_span`, `_end_span` and `_as_record`, in that order.
    """

    start_ns: int
    end_ns: int
    wall_offset_ns: int
    detailed: bool  # whether its jobs become spans, and the files get it
    _is_open: bool
    _route: Route
    _process: object
    _thread: Thread
    _outer_context: Context | None
    _parent: SpanContext | None
    _parent_start: int | None
    _span: Span | None
    _trace_id: int
    _span_id: int
    _trace_flags: int
    _name: str
    _initial_annotations: Annotations  # what its span starts with, which other runs may share
    # These are set only when they are needed.
    _modified: Annotations | None = None  # a copy of its own
    _cached_span_context: SpanContext | None = None
    _baggage: Context | None = None  # the caller's context, without its span
    _is_delivered = False
    _is_withheld = False  # It has no span of its own in the trace.
    _is_rescued = False  # from the sampler, and so the root of a trace of its own
    _logs_verdict = False

    @property
    def span(self) -> Span:
        """Its span, which takes what any OpenTelemetry span does."""
        if self._span is not None:
            return self._span
        return trace.NonRecordingSpan(self._span_context) if self.start_ns else trace.INVALID_SPAN

    @property
    def _span_context(self) -> SpanContext:
        if self._cached_span_context is None:  # The C core leaves only the numbers.
            flags, state = (
                _TRACE_FLAGS[self._trace_flags],
                self._parent and self._parent.trace_state,
            )
            self._cached_span_context = SpanContext(
                self._trace_id, self._span_id, False, flags, state
            )
        return self._cached_span_context

    @property
    def _sampled(self) -> bool:
        return bool(self._trace_flags & trace.TraceFlags.SAMPLED)

    @property
    def _is_wanted(self) -> bool:
        """Whether any channel takes its record."""
        return self._is_rescued or self._route.wants_record(self.detailed, self._sampled)

    def _place_in_trace(self, route: Route, context: Context, outer: "SpanOwner | None") -> int:
        """Find the parent span, and return the time. An open `outer` lends its clock offset."""
        self._route, self._outer_context = route, context
        self._process, self._thread = ids.process_token, current_thread()
        span = trace.get_current_span(context) if context else trace.INVALID_SPAN
        parent = span.get_span_context()
        self._parent = parent if parent is not None and parent.is_valid else None
        self._parent_start = (
            start if type(start := getattr(span, "start_time", None)) is int else None
        )
        wall_ns, now_ns = _read_clocks()
        is_nested = outer is not None and outer._is_open
        self.wall_offset_ns = outer.wall_offset_ns if outer and is_nested else wall_ns - now_ns
        if route.worker is not None:
            route.worker.start()
        return now_ns

    def _start_span(self, start_ns: int) -> None:
        if (sampler := self._route.sampler) is not None:
            outer = self._outer_context or Context()
            context = sampler.new_span_context(self._name, outer, self._parent)
            self._span = span = RunSpan()
            span._run = self
        else:
            context = self._start_providers_span(start_ns + self.wall_offset_ns)
        self._cached_span_context, self._trace_flags = context, context.trace_flags
        self.start_ns = self.end_ns = start_ns

    def _start_providers_span(self, start_unix_ns: int) -> SpanContext:
        parent = self._parent or trace.INVALID_SPAN_CONTEXT
        attributes = dict((self._modified or self._initial_annotations).attributes)
        try:
            self._span = cast(trace.Tracer, self._route.tracer).start_span(
                self._name, self._outer_context, attributes=attributes, start_time=start_unix_ns
            )
            if (divert := self._route.divert) is not None:
                divert(self._span)
        except Exception:
            warn("the tracer provider could not start a run's span", traceback=True)
            self._span = trace.NonRecordingSpan(parent)
        context = self._span.get_span_context()
        if context.span_id in (0, parent.span_id):
            # A no-op provider makes no ids, and the Chrome trace still needs them.
            trace_id = parent.trace_id or ids.new_trace_id()
            return SpanContext(trace_id, ids.new_span_id(), is_remote=False)
        return context

    def _withhold_span(self, parent: SpanContext, start_ns: int) -> None:
        """Start with a span that only the files get. `_release_span` may yet replace it."""
        self._span, self._trace_flags, self._is_withheld = trace.NonRecordingSpan(parent), 0, True
        flags = parent.trace_flags
        self._cached_span_context = SpanContext(parent.trace_id, ids.new_span_id(), False, flags)
        self.start_ns, self.end_ns = start_ns, max(start_ns, self.end_ns)

    def _release_span(self) -> None:
        """Give a span after all to work that has ended without one."""
        end_ns, self._is_withheld = self.end_ns, False
        self._start_span(self.start_ns)
        self.end_ns = end_ns

    def _end_span(self) -> None:
        """End the span, and let go of the request's span and context. It can be repeated."""
        if self._route.tracer is None:
            self._span = None  # Ours refers back to us.
        elif self._is_open:
            self._baggage = trace.set_span_in_context(trace.INVALID_SPAN, self._outer_context)
            self.span.end(self.end_ns + self.wall_offset_ns)
        self._is_open, self._outer_context = False, None

    def _outlive_sampler(self, model: str, cause: str | None, failed: bool) -> None:
        """Have a slow or failed span that the sampler dropped exported after all, or logged."""
        route, is_slow = self._route, cause not in (None, FIRST_RUN)
        if self._sampled or not (is_slow or failed) or isinstance(route.tracer, trace.NoOpTracer):
            return
        if route.keeps_unsampled and route.policy.take_unsampled_token(model):
            annotations = self._mutable_annotations()
            annotations.attributes[names.UNSAMPLED] = self._is_rescued = True
            annotations.links = (*annotations.links, Link(self._parent or self._span_context))
            self._trace_id, self._span_id = ids.new_trace_id(), self._span_context.span_id
            self._trace_flags = ids.RANDOM_TRACE_ID | trace.TraceFlags.SAMPLED
            self._parent = self._cached_span_context = None
        elif cause is not None and is_slow:
            self._logs_verdict = route.policy.take_log_token(model, cause)

    def _log_verdict(self) -> None:
        """Log the verdict in the span's context, by which a handler can tie it to the request."""
        attributes, context = self._mutable_annotations().attributes, self._span_context
        cause, said = attributes[names.SLOW_CAUSE], printable(attributes[names.SLOW_EXPLANATION])
        extra = {key: value for key, value in attributes.items() if key.startswith("infer.")}
        token = context_api.attach(trace.set_span_in_context(trace.NonRecordingSpan(context)))
        try:
            message = "%r in the unsampled trace %032x was slow, with the cause %s. %s"
            _verdict_logger.warning(message, self._name, context.trace_id, cause, said, extra=extra)
        finally:
            context_api.detach(token)

    def _as_record(self, model: str, is_load: bool = False, **job_fields: Any) -> Record:
        route, annotations = self._route, self._modified or self._initial_annotations
        is_ours = route.tracer is None or self._is_rescued
        if not is_ours and (route.local_channels or route.every_run_channels):
            # Only these channels want more than the jobs.
            annotations = annotations_of_span(self._span) or annotations
        return Record(
            annotations.name or self._name,
            model,
            self._span_context,
            self._parent,
            route.resource,
            self._thread,
            self.start_ns,
            self.end_ns,
            self.wall_offset_ns,
            annotations,
            is_load,
            self.detailed,
            is_ours,
            self._baggage,
            **job_fields,
        )

    def _mark_failed(self, error: BaseException) -> None:
        with_message, span = self._route.error_messages, self.span
        status = self._mutable_annotations().status = failures.error_status(error, with_message)
        span.set_status(status)
        self.set_attribute(names.ERROR_TYPE, failures.error_type(error))
        if span.is_recording():
            attributes = failures.exception_attributes(error, with_message)
            span.add_event("exception", attributes, self.end_ns + self.wall_offset_ns)
        elif self._route.keeps_unsampled:
            attributes = failures.exception_attributes(error, with_message)
            event = SpanEvent("exception", self.end_ns + self.wall_offset_ns, attributes)
            self._mutable_annotations().events = (event,)

    def set_attribute(self, key: str, value: Any) -> None:
        """Set an attribute of ours, which needs no cleaning."""
        self._set_attributes({key: value})

    def _set_attributes(self, attributes: dict[str, Any]) -> None:
        """Set attributes of ours. They are kept even if it is not sampled, for the files."""
        if attributes:
            self._mutable_annotations().attributes.update(attributes)
            if self._is_open and self._route.tracer is not None:
                self.span.set_attributes(attributes)

    def _mutable_annotations(self) -> Annotations:
        """Return annotations that this span may change, copying shared ones first."""
        if self._modified is None:
            copy = Annotations(dict(self._initial_annotations.attributes))
            vars(self).setdefault("_modified", copy)  # Two threads may get here at once.
        return self._modified  # type: ignore[return-value]


def _ignore_errors(method: Callable[P, None]) -> Callable[P, None]:
    """Make a span's method log a bad call, and not raise it to the application."""

    @functools.wraps(method)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> None:
        try:
            method(*arguments, **keywords)
        except Exception:
            warn("a span ignored a bad call of %s", method.__name__, traceback=True)

    return guarded


class LightweightSpan(Span):
    """A span that no SDK knows of, which writes to its owner's annotations.

    It ends with its `with` block, and not by `end`. After that it ignores every change.
    """

    _run: "SpanOwner"

    def _writable_annotations(self) -> Annotations:
        raise NotImplementedError

    def _annotations_or_scratch(self) -> Annotations:
        # Once it has ended, a worker may be reading the real ones.
        return self._writable_annotations() if self.is_recording() else Annotations()

    def end(self, end_time: int | None = None) -> None:
        pass

    @_ignore_errors
    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    @_ignore_errors
    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._run._route.limits.add_attributes(self._annotations_or_scratch(), attributes)

    @_ignore_errors
    def add_event(
        self, name: str, attributes: _Attributes = None, timestamp: int | None = None
    ) -> None:
        annotations, limits = self._annotations_or_scratch(), self._run._route.limits
        if is_full(annotations.events, limits.events):
            annotations.dropped_events += 1
            return
        if timestamp is None:
            timestamp = time.monotonic_ns() + self._run.wall_offset_ns
        cleaned = BoundedAttributes(limits.event_attributes, attributes, True, limits.value_length)
        event = SpanEvent(encodable(str(name)), int(timestamp), dict(cleaned))
        annotations.events = (*annotations.events, event)

    @_ignore_errors
    def add_link(self, context: SpanContext, attributes: _Attributes = None) -> None:
        annotations, limits = self._annotations_or_scratch(), self._run._route.limits
        if is_full(annotations.links, limits.links):
            annotations.dropped_links += 1
        elif context.is_valid:
            cleaned = BoundedAttributes(
                limits.link_attributes, attributes, True, limits.value_length
            )
            annotations.links = (*annotations.links, Link(context, cleaned))

    def update_name(self, name: str) -> None:
        self._annotations_or_scratch().name = encodable(str(name))

    @_ignore_errors
    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        status = status if isinstance(status, Status) else Status(StatusCode(status), description)
        if not status.is_unset:
            self._annotations_or_scratch().status = status

    @_ignore_errors
    def record_exception(
        self,
        exception: BaseException,
        attributes: _Attributes = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        described = failures.exception_attributes(exception, self._run._route.error_messages)
        self.add_event("exception", {**described, **(attributes or {})}, timestamp)


class RunSpan(LightweightSpan):
    """The span of a run, or of a stage, unless the application's provider has to see it."""

    def _writable_annotations(self) -> Annotations:
        return self._run._mutable_annotations()

    def get_span_context(self) -> SpanContext:
        return self._run._span_context

    def is_recording(self) -> bool:
        return self._run._is_open

    @property
    def start_time(self) -> int:
        """When it began, in Unix time, as the SDK's spans say."""
        return self._run.start_ns + self._run.wall_offset_ns
