"""An adapter's run that has no parent, no provider, no observer and no detail.

In the cold caches after a model, a `Run` costs half as much again as this.
"""

from time import monotonic_ns, time_ns
from typing import TYPE_CHECKING, Any, Self

from opentelemetry import context as context_api
from opentelemetry import trace

from otel_infer import _ids
from otel_infer._events.event import FORWARD
from otel_infer._jobs import Job
from otel_infer._log import warn
from otel_infer._observers.failures import as_failure
from otel_infer._observers.own_spans import RunSpan
from otel_infer._observers.route import RunRequest
from otel_infer._observers.spans import SpanObserver, current
from otel_infer._pipeline.channel import Channel
from otel_infer._pipeline.route import Route
from otel_infer._threads import current_thread

if TYPE_CHECKING:
    from otel_infer._run import Run


class PlainRun(SpanObserver):
    """Its own observer, with as much of `Run` as an adapter uses. It gives the same span."""

    detailed = tentative = finished = _takes_jobs = False
    recorder = _parent = _spans = None
    _sampled = True

    def __init__(
        self, route: Route, request: RunRequest, context: context_api.Context, channel: Channel
    ) -> None:
        self.route = route
        self._request = request
        self._annotations = request.described
        self._context = context
        self._channel = channel

    def __enter__(self) -> Self:
        self.run: Run | Any = self
        self._process = _ids.process_mark
        self.thread = current_thread()
        self.span_context = _ids.new_root()
        self.span = span = RunSpan(self, self.span_context)
        wall_ns = time_ns()
        self.start_ns = self.end_ns = start_ns = monotonic_ns()
        self.wall_offset_ns = wall_ns - start_ns
        self._context_token = context_api.attach(trace.set_span_in_context(span, self._context))
        self._current_token = current.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None or self.recorder is not None or FORWARD._listeners:
                self._end_eventfully(as_failure(error))
                return
            self.end_ns, self.finished, self.run = monotonic_ns(), True, None
            self.leave_context()
            # They refer back to us, and the tokens to all the caller's context variables.
            del self._context_token, self._current_token
            self.span = trace.INVALID_SPAN
            if self._process is _ids.process_mark:
                if self._annotations.shared:
                    self._channel.put_unmade(self.record)
                else:
                    self._channel.put(self.record())
        except Exception:
            warn("a run of %r could not be traced", self._request.model, traceback=True)

    def _end_eventfully(self, error: BaseException | None) -> None:
        try:
            self.stop(error)
            if error is None:
                FORWARD._notify(self.end_ns - self.start_ns, None)
        finally:
            self.leave_context()
            self.finish()

    def _set_attribute(self, key: str, value: Any) -> None:
        self.set_attribute(key, value)

    def begin(self, job: Job, /) -> None:
        pass

    def end(self, job: Job, /) -> None:
        pass

    def fail(self, job: Job, error: BaseException) -> None:
        pass
