"""A span of ours that is no run, such as a pipeline's call. It is told of the runs within it."""

import heapq
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import Token
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Final, NamedTuple, Self

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

from otel_infer._core import core
from otel_infer._delivery.caps import ROUTINE_SPANS
from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._model.records import Annotations
from otel_infer._model.shapes import NamedShapes
from otel_infer._run.context import ContextAttachment, current_run, current_stage, restore
from otel_infer._run.failures import as_failure
from otel_infer._run.spans import SpanOwner
from otel_infer._util.log import warn

_FIRST_RUNS: Final = 3  # of a stage, which the caps favour
_SLOWEST_RUNS: Final = 3
_UNTRACED: Final = "%r could not be traced"


@dataclass(slots=True)
class Place:
    """What a run, or a generation, is to the stages around it."""

    is_routine: bool
    attributes: dict[str, Any] = field(default_factory=dict)
    links: Sequence[trace.SpanContext] = ()
    step: str | None = None
    unseen_shapes: NamedShapes = ()  # what its time depends on, beside the shapes of its inputs
    shapes: NamedShapes | None = None  # of its inputs, once it has ended


class Ended(NamedTuple):
    """A run, or a generation, as the stages around it hear of its end."""

    model: str
    place: Place
    context: trace.SpanContext | None  # None if the caps left it without a span
    start_ns: int
    end_ns: int
    detailed: bool
    failed: bool
    verdict: Mapping[str, Any]  # its `infer.slow.` attributes

    @property
    def slowness(self) -> tuple[bool, int]:
        """For picking the one whose verdict matters most."""
        took = self.end_ns - self.start_ns
        return bool(self.verdict), self.verdict.get(names.SLOW_EXCESS_NS, took)


def stage_around() -> "Stage | None":
    """The open stage that the caller is in, unless it is in one of that stage's runs."""
    stage: Stage | None = current_stage.get()
    if stage is None or not stage._is_open or stage._run_around is not current_run.get():
        return None
    return stage


class Stage(SpanOwner):
    """A context manager. No tracing fault is raised from its methods."""

    def __init__(
        self, name: str, find_route: Callable[[], Route], context: Context | None = None
    ) -> None:
        self._name, self._find_route, self._given_context = name, find_route, context
        self._described = self._changed = Annotations()
        self._span = None
        self._is_open = self._has_ended = self.detailed = False
        self.start_ns = self.last_run_end_ns = self._runs = self._left_out = 0
        self._largest_excesses = [0] * _SLOWEST_RUNS  # a heap
        self._run_around: SpanOwner | None = current_run.get()
        self._outer = stage_around()
        self._attachment: ContextAttachment | None = None
        self._token: Token[Any] | None = None

    def __enter__(self) -> Self:
        try:
            try:
                outside = context_api.get_current()
                self._open(outside, None)
                self._attachment = ContextAttachment(self.span, outside, self._outside)
                self._attachment.enter()
                self._token = current_stage.set(self)
            except Exception:
                warn(_UNTRACED, self._name, traceback=True)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    @core.retry_if_interrupted
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        token, self._token = self._token, None
        restore(token)
        if self._attachment is not None:
            self._attachment.leave()
        self._attachment = None
        try:
            self._close(time.monotonic_ns(), as_failure(error))
        except Exception:
            warn(_UNTRACED, self._name, traceback=True)
        self._is_open, self._given_context = False, None

    def record(self, start_ns: int, end_ns: int, error: BaseException | None = None) -> None:
        """In place of a `with` block, for work that has already been timed."""
        try:
            if (outer := self._outer) is not None:
                self.detailed = outer.detailed
                if not outer._route.take_span(outer._span_context, ROUTINE_SPANS):
                    outer._left_out += 1
                    return
            self._open(context_api.get_current(), start_ns)
            self._close(end_ns, as_failure(error))
        except Exception:
            warn(_UNTRACED, self._name, traceback=True)

    def _open(self, outside: Context, start_ns: int | None) -> None:
        context = outside if self._given_context is None else self._given_context
        route = self._find_route()
        now_ns = self._place(route, context, self._outer or self._run_around)
        self._start_span(now_ns if start_ns is None else start_ns)
        self.detailed |= route.policy.picks_every_run
        self._is_open = True
        self._opened()

    def _close(self, end_ns: int, error: BaseException | None) -> None:
        """It can be repeated. After a fork within it, the span is the parent's to export."""
        if not self.start_ns or self._process is not ids.process_mark:
            return
        if not self._has_ended:
            self.end_ns = end_ns
            if error is not None:
                self._mark_failed(error)
            if self._left_out:
                self.set_attribute(names.CHILDREN_DROPPED, self._left_out)
            self._closing(error)
            self._has_ended = True
        self._end_span()
        route = self._route
        if route.worker is not None and route.wants_record(self.detailed, self._sampled):
            route.worker.put(self)

    def _deliver(self, *alike: Any) -> None:
        if not self._is_delivered:
            self._is_delivered = True
            # Having no model marks a span that the tables and the reports pass over.
            self._route.submit(self._as_record(""), self._sampled)

    def _opened(self) -> None:
        """For a subclass: the span has begun."""

    def _closing(self, error: BaseException | None) -> None:
        """For a subclass: the span is about to end."""

    def admit(self, target: int) -> Place:
        """A run is about to begin, of the module or session that has this id."""
        place = self._next_place()
        if self._outer is not None:
            given = self._outer.admit(target)
            place.attributes, place.links = given.attributes, given.links
        return place

    def hear(self, ended: Ended) -> None:
        self._note(ended)
        if self._outer is not None:
            self._outer.hear(ended._replace(context=ended.context or self._span_context))

    def stands_out(self, excess_ns: int) -> bool:
        """By a margin, since on a busy machine many a run is the slowest so far by a little."""
        return excess_ns > 2 * self._largest_excesses[0]

    def _next_place(self) -> Place:
        self._runs += 1
        return Place(is_routine=self._runs > _FIRST_RUNS)

    def _note(self, ended: Ended) -> None:
        self.detailed |= ended.detailed
        self.last_run_end_ns = ended.end_ns
        heapq.heappushpop(self._largest_excesses, ended.verdict.get(names.SLOW_EXCESS_NS, 0))
        self._left_out += ended.context is None
