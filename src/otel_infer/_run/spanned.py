"""What a run and a stage share: a span, on whichever route, and its record."""

import threading
import time
from typing import Any, Final, cast

from opentelemetry import trace
from opentelemetry.context import Context

from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._model.records import Annotations, Record, annotations_of_span
from otel_infer._run import failures
from otel_infer._run.own_spans import RunSpan
from otel_infer._util.locks import LOCKS_ARE_EXPOSED, guard_locks_of
from otel_infer._util.log import warn
from otel_infer._util.threads import current_thread

_SDK: Final = "opentelemetry.sdk.trace"  # Importing it fails if one of its variables is bad.
_ROOM: Final = 64  # attributes. Near the SDK's limit, the SDK decides what is dropped.
_AS_THEY_ARE: Final = frozenset([bool, float, int, str])  # It would convert any other value.


class Spanned:
    """`_place`, then `_start_span` or `_withhold_span`, and at last `_end_span`."""

    __slots__ = [
        "__dict__",
        "__weakref__",
        "_annotations",
        "_context",
        "_finished",
        "_held",
        "_name",
        "_parent",
        "_process",
        "_route",
        "_sampled",
        "_span",
        "_span_context",
        "_span_ended",
        "detailed",
        "end_ns",
        "start_ns",
        "thread",
        "wall_offset_ns",
    ]
    # Kept even for a span that the sampler drops, since the files show it too.
    _annotations: Annotations
    _finished: bool  # also before it begins, and if it cannot
    _held: dict[str, Any] | None  # its span's own attributes, where we may write to them directly
    _span: trace.Span
    _span_ended: bool
    detailed: bool  # whether its jobs become spans, and the files get it

    @property
    def span(self) -> trace.Span:
        """Its own span, an ordinary one."""
        if self._finished and self.start_ns and self._route.tracer is None:
            return trace.NonRecordingSpan(self._span_context)
        return self._span

    def _place(self, route: Route, name: str, context: Context, outer: Any) -> int:
        """Returns the time. It reuses the clock offset of an open `outer`, so times line up."""
        self._route, self._name, self._context = route, name, context
        self._process, self.thread = ids.process_mark, current_thread()
        parent = trace.get_current_span(context).get_span_context() if context else None
        self._parent = parent if parent is not None and parent.is_valid else None
        # Reading the wall clock first keeps the span inside a parent timed by that clock.
        wall_ns, now_ns = time.time_ns(), time.monotonic_ns()
        self.wall_offset_ns: int = (
            wall_ns - now_ns if outer is None or outer._finished else outer.wall_offset_ns
        )
        return now_ns

    def _start_span(self, start_ns: int) -> None:
        if self._route.new_span_context is not None:
            own = self._route.new_span_context(self._name, self._context, self._parent)
            self._span = RunSpan(self)
        else:
            own = self._start_providers_span(start_ns + self.wall_offset_ns)
        self._span_context = own
        self._sampled: bool = own.trace_flags.sampled
        self.start_ns = self.end_ns = start_ns

    def _start_providers_span(self, start_unix_ns: int) -> trace.SpanContext:
        parent = self._parent or trace.INVALID_SPAN_CONTEXT
        try:
            self._span = cast(trace.Tracer, self._route.tracer).start_span(
                self._name,
                self._context,
                attributes=dict(self._annotations.attributes),
                start_time=start_unix_ns,
            )
        except Exception:
            warn("the tracer provider could not start a run's span", traceback=True)
            self._span = trace.NonRecordingSpan(parent)
        if LOCKS_ARE_EXPOSED:
            _guard_locks(self._span)
        self._held = _plain_attributes(self._span)
        own = self._span.get_span_context()
        if own.span_id in (0, parent.span_id):
            # A no-op provider makes no ids, and the Chrome trace still needs them.
            trace_id = parent.trace_id or ids.new_trace_id()
            return trace.SpanContext(trace_id, ids.new_span_id(), is_remote=False)
        return own

    def _withhold_span(self, parent: trace.SpanContext, start_ns: int) -> None:
        """Only the files get it, and its parent stays current. `_start_span` may still follow."""
        self._span, self._sampled = trace.NonRecordingSpan(parent), False
        self._span_context = trace.SpanContext(
            parent.trace_id, ids.new_span_id(), False, parent.trace_flags
        )
        self.start_ns = self.end_ns = start_ns

    def _end_span(self) -> None:
        if self._route.tracer is None:
            self._span = trace.INVALID_SPAN  # Ours refers back to us.
        elif not self._span_ended:
            self._span.end(self.end_ns + self.wall_offset_ns)
            self._span_ended = True

    def _as_record(self, model: str, is_load: bool, jobs: dict[str, Any]) -> Record:
        route, run, context = self._route, self._annotations, None
        if route.tracer is not None:
            if route.local or route.every:  # Only these want more than the jobs.
                run = annotations_of_span(self._span) or run
            # Without the request's span, which a waiting record must not keep alive.
            context = trace.set_span_in_context(trace.INVALID_SPAN, self._context)
        return Record(
            run.name or self._name,
            model,
            self._span_context,
            self._parent,
            route.resource,
            self.thread,
            self.start_ns,
            self.end_ns,
            self.wall_offset_ns,
            run,
            is_load,
            self.detailed,
            route.tracer is None,
            context,
            **jobs,
        )

    def _mark_failed(self, error: BaseException) -> str:
        kind, with_message = failures.error_type(error), self._route.error_messages
        status = self._own_annotations().status = failures.error_status(error, with_message)
        self._span.set_status(status)
        self.set_attribute(names.ERROR_TYPE, kind)
        if self._span.is_recording():
            described = failures.exception_attributes(error, with_message)
            self._span.add_event("exception", described, self.end_ns + self.wall_offset_ns)
        return kind

    def set_attribute(self, key: str, value: Any) -> None:
        """Set an attribute of ours, which needs no cleaning."""
        self._set_attributes({key: value})

    def _set_attributes(self, attributes: dict[str, Any]) -> None:
        if not attributes:
            return
        held = self._held
        if (
            held is not None
            and len(held) + len(attributes) < _ROOM
            and self._span._end_time is None  # type: ignore[attr-defined]
            and _AS_THEY_ARE.issuperset(map(type, attributes.values()))
        ):
            held.update(attributes)
        elif self.start_ns:
            self._own_annotations().attributes.update(attributes)
            if self._route.tracer is not None and not self._span_ended:
                self._span.set_attributes(attributes)

    def _own_annotations(self) -> Annotations:
        """For changing. Shared ones are copied first, perhaps by two threads at once."""
        if (annotations := self._annotations).shared:
            own = Annotations(dict(annotations.attributes))
            self._annotations = self.__dict__.setdefault("_copied", own)
        return self._annotations


def _guard_locks(span: Any) -> None:
    """A step that a signal cut short is repeated, and would wait for a lock that it left held."""
    # Only the main thread runs handlers.
    if threading.current_thread() is threading.main_thread() and type(span).__module__ == _SDK:
        guard_locks_of(span, span._attributes, span._events, span._links)


def _plain_attributes(span: Any) -> dict[str, Any] | None:
    """Those of the SDK's own span, unless a limit could apply. Its checks take 30 us or more."""
    bounded: Any = getattr(span, "_attributes", None)
    is_plain = type(span).__module__ == _SDK and (
        getattr(bounded, "max_value_len", 0) is None and (bounded.maxlen or 0) >= _ROOM
    )
    return getattr(bounded, "_dict", None) if is_plain else None
