"""The span of a run or a stage, which is either the provider's or one of our own."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, Final, ParamSpec, cast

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
from otel_infer._util.text import encodable
from otel_infer._util.threads import Thread, current_thread

P = ParamSpec("P")
_Attributes = Mapping[str, Any] | None
_FLAGS: Final = tuple(map(trace.TraceFlags, range(4)))


class SpanOwner(Deliverable):
    """What a run and a stage share: `_place`, `_start_span`, `_end_span`, and then `_as_record`."""

    start_ns: int
    end_ns: int
    wall_offset_ns: int
    detailed: bool  # whether its jobs become spans, and the files get it
    _is_open: bool
    _route: Route
    _process: object
    _thread: Thread
    _outside: Context | None
    _parent: SpanContext | None
    _span: Span | None
    _trace_id: int
    _span_id: int
    _trace_flags: int
    _name: str
    _described: Annotations  # as it began, perhaps shared
    # These are set only once there is something to say.
    _changed: Annotations | None = None
    _made_context: SpanContext | None = None
    _baggage: Context | None = None
    _is_delivered = False

    @property
    def span(self) -> Span:
        """Its own span, an ordinary one."""
        if self._span is not None:
            return self._span
        return trace.NonRecordingSpan(self._span_context) if self.start_ns else trace.INVALID_SPAN

    @property
    def _span_context(self) -> SpanContext:
        if self._made_context is None:  # The C core leaves only the numbers.
            flags, state = _FLAGS[self._trace_flags], self._parent and self._parent.trace_state
            self._made_context = SpanContext(self._trace_id, self._span_id, False, flags, state)
        return self._made_context

    @property
    def _sampled(self) -> bool:
        return bool(self._trace_flags & trace.TraceFlags.SAMPLED)

    def _place(self, route: Route, context: Context, outer: "SpanOwner | None") -> int:
        """Find the parent, and return the time. An open `outer` lends its clock offset."""
        self._route, self._outside = route, context
        self._process, self._thread = ids.process_mark, current_thread()
        parent = trace.get_current_span(context).get_span_context() if context else None
        self._parent = parent if parent is not None and parent.is_valid else None
        # Reading the wall clock first keeps the span inside a parent timed by that clock.
        wall_ns, now_ns = time.time_ns(), time.monotonic_ns()
        is_nested = outer is not None and outer._is_open
        self.wall_offset_ns = outer.wall_offset_ns if outer and is_nested else wall_ns - now_ns
        if route.worker is not None:
            route.worker.start()
        return now_ns

    def _start_span(self, start_ns: int) -> None:
        if (sampler := self._route.sampler) is not None:
            own = sampler.new_span_context(self._name, self._outside or Context(), self._parent)
            self._span = span = RunSpan()
            span._run = self
        else:
            own = self._start_providers_span(start_ns + self.wall_offset_ns)
        self._made_context, self._trace_flags = own, own.trace_flags
        self.start_ns = self.end_ns = start_ns

    def _start_providers_span(self, start_unix_ns: int) -> SpanContext:
        parent = self._parent or trace.INVALID_SPAN_CONTEXT
        attributes = dict((self._changed or self._described).attributes)
        try:
            self._span = cast(trace.Tracer, self._route.tracer).start_span(
                self._name, self._outside, attributes=attributes, start_time=start_unix_ns
            )
        except Exception:
            warn("the tracer provider could not start a run's span", traceback=True)
            self._span = trace.NonRecordingSpan(parent)
        own = self._span.get_span_context()
        if own.span_id in (0, parent.span_id):
            # A no-op provider makes no ids, and the Chrome trace still needs them.
            trace_id = parent.trace_id or ids.new_trace_id()
            return SpanContext(trace_id, ids.new_span_id(), is_remote=False)
        return own

    def _withhold_span(self, parent: SpanContext, start_ns: int) -> None:
        """Leave it to the files, with its parent still current. `_start_span` may yet follow."""
        self._span, self._trace_flags = trace.NonRecordingSpan(parent), 0
        flags = parent.trace_flags
        self._made_context = SpanContext(parent.trace_id, ids.new_span_id(), False, flags)
        self.start_ns = self.end_ns = start_ns

    def _end_span(self) -> None:
        """It can be repeated. Afterwards nothing refers to the request's span or context."""
        if self._route.tracer is None:
            self._span = None  # Ours refers back to us.
        elif self._is_open:
            self._baggage = trace.set_span_in_context(trace.INVALID_SPAN, self._outside)
            self.span.end(self.end_ns + self.wall_offset_ns)
        self._is_open, self._outside = False, None

    def _as_record(self, model: str, is_load: bool = False, **jobs: Any) -> Record:
        route, own = self._route, self._changed or self._described
        if route.tracer is not None and (route.local or route.every):
            own = annotations_of_span(self._span) or own  # Only these want more than the jobs.
        return Record(
            own.name or self._name,
            model,
            self._span_context,
            self._parent,
            route.resource,
            self._thread,
            self.start_ns,
            self.end_ns,
            self.wall_offset_ns,
            own,
            is_load,
            self.detailed,
            route.tracer is None,
            self._baggage,
            **jobs,
        )

    def _mark_failed(self, error: BaseException) -> None:
        with_message, span = self._route.error_messages, self.span
        status = self._own_annotations().status = failures.error_status(error, with_message)
        span.set_status(status)
        self.set_attribute(names.ERROR_TYPE, failures.error_type(error))
        if span.is_recording():
            described = failures.exception_attributes(error, with_message)
            span.add_event("exception", described, self.end_ns + self.wall_offset_ns)

    def set_attribute(self, key: str, value: Any) -> None:
        """Set an attribute of ours, which needs no cleaning."""
        self._set_attributes({key: value})

    def _set_attributes(self, attributes: dict[str, Any]) -> None:
        """They are kept even for a span that the sampler drops, since the files show it too."""
        if attributes:
            self._own_annotations().attributes.update(attributes)
            if self._is_open and self._route.tracer is not None:
                self.span.set_attributes(attributes)

    def _own_annotations(self) -> Annotations:
        """Return annotations that this span may change. Two threads may ask at once."""
        own = self._changed or Annotations(dict(self._described.attributes))
        return self._changed or cast(Annotations, vars(self).setdefault("_changed", own))


def _never_raising(method: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(method)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> None:
        try:
            method(*arguments, **keywords)
        except Exception:
            warn("a span ignored a bad call of %s", method.__name__, traceback=True)

    return guarded


class OwnSpan(Span):
    """Changes go to `_target()`. It ends with its `with` block, and then ignores them."""

    _run: "SpanOwner"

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
        described = failures.exception_attributes(exception, self._run._route.error_messages)
        self.add_event("exception", {**described, **(attributes or {})}, timestamp)


class RunSpan(OwnSpan):
    """The span of a run, or of a stage, unless the application's provider has to see it."""

    def _target(self) -> Annotations:
        return self._run._own_annotations()

    def get_span_context(self) -> SpanContext:
        return self._run._span_context

    def is_recording(self) -> bool:
        return self._run._is_open
