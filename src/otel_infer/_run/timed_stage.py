"""A stage that was only timed, such as tokenising, and the grouping of stages into one record."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Final

from opentelemetry.trace import SpanContext, TraceFlags

from otel_infer._core import native
from otel_infer._delivery.route import Route
from otel_infer._delivery.worker import Deliverable
from otel_infer._model import attributes as names
from otel_infer._model import ids
from otel_infer._model.records import Annotations, GroupedRun, Record
from otel_infer._run.spans import SpanOwner
from otel_infer._util.threads import current_thread

NO_FIGURES: Final = (None,) * (len(names.RUN_FIGURES) + 1)  # and no index of a step
_MAX_EARLY_STAGES: Final = 64


def can_share_record(route: Route, flags: int) -> bool:
    """Say whether plain stages with these flags go only to OTLP exporters, which take groups."""
    is_ours = route.sampler is not None and route.sampler.children_follow
    return bool(native and is_ours and flags & TraceFlags.SAMPLED and not route.every_run_channels)


class OuterStage(SpanOwner):
    """The part of `Stage` that the timed stages within it use."""

    # These give the records of the latest stages within it that the files lack.
    _early_stages: deque[Callable[[], Record]] | None = None

    def keep_for_files(self, as_record: Callable[[], Record]) -> None:
        """Keep a stage within it, which the files get if it is detailed in the end."""
        if self._route.local_channels:
            self._early_stages = self._early_stages or deque(maxlen=_MAX_EARLY_STAGES)
            self._early_stages.append(as_record)


class TimedStage(Deliverable):
    """A name and two times, directly within another stage. The worker makes its span."""

    def __init__(self, name: str, outer: OuterStage, start_ns: int, end_ns: int) -> None:
        self._name, self._outer, self._thread = name, outer, current_thread()
        self._parent = outer._span_context  # A slow call may yet move to a trace of its own.
        self._times = start_ns, end_ns, outer.wall_offset_ns

    def _group_key(self) -> Hashable:
        outer = self._outer
        is_plain = not (outer._is_open or outer.detailed)
        if is_plain and can_share_record(outer._route, self._parent.trace_flags):
            return TimedStage, id(outer._route), self._name
        return None

    def _as_grouped(self) -> GroupedRun:
        parent = self._parent
        span = parent.trace_id, ids.new_span_id(), parent.trace_flags, parent
        return *span, *self._times, NO_FIGURES, None, None

    def _deliver(self, *others: "TimedStage") -> None:
        outer, parent, route = self._outer, self._parent, self._outer._route
        flags, state = parent.trace_flags, parent.trace_state
        record = Record(
            self._name,
            "",
            SpanContext(parent.trace_id, ids.new_span_id(), False, flags, state),
            parent,
            route.resource,
            self._thread,
            *self._times,
            Annotations(),
            detailed=outer.detailed and not others,
            grouped=[other._as_grouped() for other in others],
        )
        if not (record.detailed or others):
            outer.keep_for_files(lambda: record)
        route.submit(record, bool(flags & TraceFlags.SAMPLED))
