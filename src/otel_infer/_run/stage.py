"""Stages: the spans that otel-infer makes around runs, such as a pipeline's call."""

import heapq
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from contextvars import Token
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final, NamedTuple, Self

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context

from otel_infer._core import core
from otel_infer._core.fallback import NO_RUN, Vitals
from otel_infer._delivery.caps import ROUTINE_SPANS
from otel_infer._delivery.route import FindRoute
from otel_infer._delivery.worker import Worker
from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._model.records import Annotations, GroupedRun
from otel_infer._model.shapes import NamedShapes
from otel_infer._model.symptoms import BLOCKS_EVENT_LOOP
from otel_infer._run.context import ContextAttachment, current_run, current_stage, reset_variable
from otel_infer._run.failures import as_failure
from otel_infer._run.plan import Plan
from otel_infer._run.spans import SpanOwner
from otel_infer._run.timed_stage import NO_FIGURES, OuterStage, TimedStage, can_share_record
from otel_infer._util.log import warn
from otel_infer._util.otel_compat import SUPPRESS_KEY
from otel_infer._verdict.calls import CALL_CAUSES, CallTotals, RunSummary
from otel_infer._verdict.evidence import extended_to

_FIRST_RUNS: Final = 3  # The caps favour so many of a stage's first runs,
_SLOWEST_RUNS: Final = 3  # and any that is far slower than so many of its slowest.
_MAX_NOTED_RUNS: Final = 64
_NO_ANNOTATIONS: Final = Annotations()
_UNTRACED: Final = "%r could not be traced"


@dataclass(slots=True)
class RunRole:
    """What the stages around a run, or a generation, have assigned to it."""

    is_routine: bool  # if so, it is the first to lose its spans to the caps
    attributes: dict[str, Any] = field(default_factory=dict)
    links: Sequence[trace.SpanContext] = ()
    step: str | None = None
    implicit_shapes: NamedShapes = ()  # what its time depends on, beside the shapes of its inputs
    shapes: NamedShapes | None = None  # of its inputs, once it has ended
    can_wait: bool = False  # whether, if it is ordinary, its stage needs it only for the totals


NotedRun = tuple[str, RunRole, int, Any]  # its model, its role, its size and its counters


class Reservation(NamedTuple):
    """A place that a stage has made ready for a routine run.

    stage.c lists the same fields, and PyTorch's outermost.c reads the first.
    """

    target: int  # It is only for a run of this module or session,
    plan: Plan  # by this plan.
    step_plan: Plan
    span: trace.Span | None  # the stage's, as are the next three
    span_context: trace.SpanContext
    start_unix_ns: int
    wall_offset_ns: int
    model: str
    note_run: Callable[[NotedRun], None]
    role: RunRole
    implicit_shapes: NamedShapes


class ChildOutcome(NamedTuple):
    """What a run, or a generation, reports to the stages around it as it ends."""

    model: str
    role: RunRole
    context: trace.SpanContext | None  # None if the caps left it without a span
    start_ns: int
    end_ns: int
    detailed: bool
    failed: bool
    verdict: Mapping[str, Any]  # its `infer.slow.` attributes

    @property
    def slowness(self) -> tuple[bool, int]:
        """A sort key, by which the child whose verdict matters most comes last."""
        duration_ns = self.end_ns - self.start_ns
        return bool(self.verdict), self.verdict.get(names.SLOW_EXCESS_NS, duration_ns)


def enclosing_stage() -> "Stage | None":
    """Return the open stage that the caller is in, unless it is within one of its runs."""
    stage: Stage | None = current_stage.get()
    if stage is None or not stage._is_open or stage._returned_ns:
        return None
    return stage if stage._enclosing_run is current_run.get() else None


def record_stage(
    name: str,
    find_route: FindRoute,
    start_ns: int,
    end_ns: int,
    error: BaseException | None = None,
    prepares: bool = False,
) -> None:
    """Make the span of work that has already been timed, and that has no runs in it.

    `prepares` says that the work made the input for the runs of the call around it.
    """
    try:
        outer = enclosing_stage()
        if outer is not None and not outer.admit_stage(end_ns - start_ns if prepares else 0):
            return
        if outer is not None and error is None and (worker := outer.worker_for_child(find_route)):
            worker.put(TimedStage(name, outer, start_ns, end_ns))
        else:
            Stage(name, find_route).record(start_ns, end_ns, error)
    except Exception:
        warn(_UNTRACED, name, traceback=True)


class Stage(OuterStage):
    """A context manager for a span around runs. No tracing fault is raised from its methods.

    A run within it takes a reservation or calls `assign_role` as it begins. As it ends, it calls
    `note_run`, or else `on_child_end` and `add_run`.
    A stage that is given a `model` is a whole call of that, and gets a verdict of its own. If a run
    within it is still waiting for its device as the block ends, the worker ends both.
    """

    start_ns = end_ns = last_run_end_ns = _run_count = _dropped_children = 0
    detailed = _is_open = _has_ended = False
    _returned_ns = 0  # when its block ended, if it then had to wait
    _device_end_ns = 0  # of the last run that it waited for
    _span: trace.Span | None = None
    _counters: core.RunCounters | None = None
    _attachment: ContextAttachment | None = None
    _token: Token[Any] | None = None
    _inner_causes: frozenset[str] = frozenset()
    reservations: list[Reservation] | None = None  # The next run takes the last.

    def __init__(
        self,
        name: str,
        find_route: FindRoute,
        context: Context | None = None,
        model: str | None = None,
    ) -> None:
        self._model, self._totals = model, CallTotals() if model else None
        self._verdict: dict[str, Any] = {}
        self._noted_runs = deque[NotedRun]()
        self._name, self._find_route, self._parent_context = name, find_route, context
        self._initial_annotations = self._modified = Annotations()
        self.awaited: set[SpanOwner] = set()  # what has returned within it, and has yet to end
        self._largest_excesses = [0] * _SLOWEST_RUNS  # a heap
        self._enclosing_run: SpanOwner | None = current_run.get()
        self._outer = enclosing_stage()

    def __enter__(self) -> Self:
        try:
            try:
                outer_context = context_api.get_current()
                self._open(outer_context, None)
                self._attachment = ContextAttachment(self.span, outer_context, self._outer_context)
                self._attachment.enter()
                self._token = current_stage.set(self)
                self._counters = core.RunCounters(NO_RUN)
            except Exception:
                warn(_UNTRACED, self._name, traceback=True)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    @core.retry_if_interrupted
    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        token, self._token = self._token, None
        reset_variable(token)
        if self._attachment is not None:
            self._attachment.leave()
        self._attachment = None
        if self._returned_ns:
            return
        # A failure does not wait, since its exception would keep the device's memory in use.
        if self.awaited and as_failure(error) is None and self._process is ids.process_token:
            self._defer()
        else:
            self._end(time.monotonic_ns(), as_failure(error))

    def _end(self, end_ns: int, error: BaseException | None) -> None:
        try:
            self._close(end_ns, error)
        except Exception:
            warn(_UNTRACED, self._name, traceback=True)
        self._is_open, self._parent_context = False, None

    def _defer(self) -> None:
        if self._counters is not None:
            self._counters.stop()
        if self._outer is not None:
            self._outer.awaited.add(self)
            self._outer.detailed |= self.detailed
        self._returned_ns = time.monotonic_ns()
        if worker := self._route.worker:
            worker.defer(self)

    def _try_to_end(self, must_end: bool) -> bool:
        if self.awaited and not must_end:
            return False
        end_ns = max(self._returned_ns, self._device_end_ns)
        if (counters := self._counters) is not None:
            # Runs that were queued together overlap on the host, but follow one another there.
            runs_ns = self._totals.runs_ns if self._totals else 0
            self._counters = extended_to(counters, max(end_ns, counters.start_ns + runs_ns))
        self._end(end_ns, None)
        if (outer := self._outer) is not None:
            outer._device_end_ns = max(outer._device_end_ns, end_ns)
            outer.awaited.discard(self)
        return True

    @property
    def is_in_a_call(self) -> bool:
        """Whether it, or a stage around it, is judged whole."""
        return self._totals is not None or (self._outer is not None and self._outer.is_in_a_call)

    def admit_stage(self, preprocessing_ns: int) -> bool:
        """Count a stage that was timed within it, and say whether the caps leave that a span."""
        if self._totals is not None:
            self._totals.preprocessing_ns += preprocessing_ns
        has_span = self._route.take_spans(self._span_context, ROUTINE_SPANS) > 0
        self._dropped_children += not has_span
        return has_span

    def worker_for_child(self, find_route: FindRoute) -> Worker | None:
        """Return the worker if a span begun now would be its child, and sampled just as it is."""
        sampler, attachment = self._route.sampler, self._attachment
        if sampler is None or attachment is None or not sampler.children_follow:
            return None
        is_direct = context_api.get_current() is attachment._inner_context
        is_alike = find_route == self._find_route and self._process is ids.process_token
        return self._route.worker if is_direct and is_alike else None

    def record(self, start_ns: int, end_ns: int, error: BaseException | None = None) -> None:
        """Make the span of work that has already been timed, in place of a `with` block."""
        try:
            if (outer := self._outer) is not None:
                self.detailed = outer.detailed
            self._open(context_api.get_current(), start_ns)
            self._close(end_ns, as_failure(error))
            if outer is not None and not self.detailed:
                outer.keep_for_files(partial(self._as_record, ""))
                self._outer = None  # Or the two would wait for the garbage collector.
        except Exception:
            warn(_UNTRACED, self._name, traceback=True)

    def _open(self, outer_context: Context, start_ns: int | None) -> None:
        context = outer_context if self._parent_context is None else self._parent_context
        # Suppressing either the caller's context or the one that it was given leaves it untraced.
        route = self._find_route(context if context.get(SUPPRESS_KEY) else outer_context)
        now_ns = self._place_in_trace(route, context, self._outer or self._enclosing_run)
        self._start_span(now_ns if start_ns is None else start_ns)
        self.detailed |= route.policy.picks_every_run
        self._is_open = True
        self._on_open()

    def _close(self, end_ns: int, error: BaseException | None) -> None:
        """End the span, and queue its record. It can be repeated."""
        if not self.start_ns or self._process is not ids.process_token:
            return  # After a fork within it, the span is the parent's to export.
        if not self._has_ended:
            self.end_ns = end_ns
            if error is not None:
                self._mark_failed(error)
            if self._dropped_children:
                self.set_attribute(names.CHILDREN_DROPPED, self._dropped_children)
            self._judge(failed=error is not None)
            self._on_close(error)
            self._has_ended = True
            if self._model and not (self._outer and self._outer.is_in_a_call):
                cause = self._verdict.get(names.SLOW_CAUSE)
                self._outlive_sampler(self._model, cause, failed=error is not None)
        self._end_span()
        route = self._route
        if route.worker is not None and (self._is_wanted or self._logs_verdict):
            route.worker.put(self)

    def _judge(self, failed: bool) -> None:
        counters, totals, judge = self._counters, self._totals, self._route.judge
        if counters is not None:
            counters.stop()
        self._add_noted_runs()
        if counters and totals and totals.runs and judge:
            self._set_verdict(judge.call_baseline(self._name).verdict(counters, totals, failed))
            # Each of its steps may be too short to matter.
            if Vitals(*counters.counts()).blocks_loop:
                blocked_ns = counters.end_ns - counters.start_ns
                judge.monitor(totals.model).symptoms.note(BLOCKS_EVENT_LOOP, blocked_ns)

    def _set_verdict(self, verdict: dict[str, Any], is_counted: bool | None = None) -> None:
        """`is_counted` says whether the metrics have its cause already, from something within."""
        self._verdict = verdict
        self._set_attributes(verdict)
        cause, meters = verdict.get(names.SLOW_CAUSE), self._route.meters
        if is_counted is None:
            is_counted = cause not in CALL_CAUSES or cause in self._inner_causes
        if self._model and meters and cause and not is_counted:
            meters.count_slow(self._model, cause, self._span_context)
        if self._outer is not None and cause is not None:
            self._outer._inner_causes |= {cause}

    def _group_key(self) -> Hashable:
        """Group the sampled stages of one name that have nothing else to tell."""
        is_plain = not self.detailed and self._modified == _NO_ANNOTATIONS
        has_plain_parent = self._parent is None or type(self._parent) is trace.SpanContext
        if is_plain and has_plain_parent and can_share_record(self._route, self._trace_flags):
            return Stage, id(self._route), self._name
        return None

    def _as_grouped(self) -> GroupedRun:
        context, times = self._span_context, (self.start_ns, self.end_ns, self.wall_offset_ns)
        span = context.trace_id, context.span_id, context.trace_flags, self._parent
        return *span, *times, NO_FIGURES, None, None

    def _deliver(self, *others: "Stage") -> None:
        """Submit its record, with the `others` of its group in it."""
        # A signal's exception can put one in the ring twice.
        group = [stage for stage in dict.fromkeys((self, *others)) if not stage._is_delivered]
        if not group:
            return
        for stage in group:
            stage._is_delivered = True
        first, *rest = group
        if first._logs_verdict:
            first._log_verdict()
        # Having no model marks a span that the tables and the reports pass over.
        record = first._as_record("")
        if rest:
            record = record._replace(grouped=[one._as_grouped() for one in rest], detailed=False)
        for as_record in [*(first._early_stages or ())] if record.detailed else ():
            early = as_record()._replace(detailed=True)
            for channel in self._route.local_channels:
                channel.put(early)
        self._route.submit(record, first._sampled)

    def _on_open(self) -> None:
        """Called once the span has begun, for a subclass."""

    def _on_close(self, error: BaseException | None) -> None:
        """Called just before the span ends, for a subclass."""

    def assign_role(self, target: int) -> RunRole:
        """Label a run that is about to begin. `target` is the id of its module or session."""
        role = self._next_role()
        if self._outer is None:
            role.can_wait = True
        else:
            outer_role = self._outer.assign_role(target)
            role.attributes, role.links = outer_role.attributes, outer_role.links
        return role

    def reserve_after(self, role: RunRole, model: str, target: int, plan: Plan) -> None:
        """Make `reservations` for the runs after this one, if those can be foreseen."""

    def on_child_end(self, child: ChildOutcome) -> None:
        """Take note of a run or a generation that has ended, and pass that outward."""
        self._count_child(child)
        if self._outer is not None:
            self._outer.on_child_end(child._replace(context=child.context or self._span_context))

    def on_child_judged(self, child: ChildOutcome, has_gained_span: bool) -> None:
        """Take the time and the verdict of a run that had neither at `on_child_end`."""
        self._recount_child(child, has_gained_span)
        if self._outer is not None:
            child = child._replace(context=child.context or self._span_context)
            self._outer.on_child_judged(child, False)

    def note_run(self, run: NotedRun) -> None:
        """Take an ordinary run, to be added up with others.

        A model leaves the caches cold, so adding up many costs little more than one does.
        """
        self._noted_runs.append(run)
        self.last_run_end_ns = run[3].end_ns
        self._make_room_for_notes(0)

    def _make_room_for_notes(self, coming: int) -> None:
        if len(self._noted_runs) + coming >= _MAX_NOTED_RUNS:
            self._add_noted_runs()

    def _add_noted_runs(self) -> None:
        judge = self._route.judge
        with suppress(IndexError):  # Another thread may take the last one.
            while judge and self._noted_runs:
                model, role, size, counters = self._noted_runs.popleft()
                fit = judge.baseline(model).of_step(role.step).plain.fit
                index = role.attributes.get(names.STEP_INDEX)
                self._add_to_totals(RunSummary((model, role.step), index, size, counters, fit, {}))

    def add_run(self, run: RunSummary) -> None:
        """Add a run to the totals of each call that it is in."""
        if self._noted_runs:
            self._add_noted_runs()
        self._add_to_totals(run)

    def _add_to_totals(self, run: RunSummary) -> None:
        if self._totals is not None:
            self._totals.add(run)
        if self._outer is not None:
            self._outer.add_run(run)

    def is_outlier(self, excess_ns: int) -> bool:
        """Say whether a run's excess is far above those of the slowest so far.

        It takes a margin, since on a busy machine many a run is the slowest so far by a little.
        """
        return excess_ns > 2 * self._largest_excesses[0]

    def _next_role(self) -> RunRole:
        self._run_count += 1
        return RunRole(is_routine=self._run_count > _FIRST_RUNS)

    def _recount_child(self, child: ChildOutcome, has_gained_span: bool) -> None:
        self.detailed |= child.detailed
        self._device_end_ns = max(self._device_end_ns, child.end_ns)
        heapq.heappushpop(self._largest_excesses, child.verdict.get(names.SLOW_EXCESS_NS, 0))
        self._dropped_children -= has_gained_span

    def _count_child(self, child: ChildOutcome) -> None:
        self.detailed |= child.detailed
        self.last_run_end_ns = child.end_ns
        heapq.heappushpop(self._largest_excesses, child.verdict.get(names.SLOW_EXCESS_NS, 0))
        if child.context is None:
            self._dropped_children += 1
