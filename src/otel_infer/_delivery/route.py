"""`Route`: where a run's span comes from, who gets its job spans, and where its record goes."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final, Protocol

from opentelemetry import trace
from opentelemetry.context import Context

from otel_infer._delivery.caps import SpanCaps, SpanQuota
from otel_infer._delivery.channel import Channel
from otel_infer._delivery.detail import EVERY_RUN, DetailPolicy
from otel_infer._delivery.worker import Worker
from otel_infer._model import attributes as names
from otel_infer._model.jobs import Job
from otel_infer._model.limits import Limits
from otel_infer._model.records import Record, RunSpec
from otel_infer._util import forks
from otel_infer._util.interrupts import new_lock
from otel_infer._util.log import warn
from otel_infer._util.otel_compat import Guard
from otel_infer._verdict.judge import Judge

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

_MISUSE_MESSAGES: Final = {
    "unmatched": "end() was called for job %s, which no begin() has left open",
    "late": "job %s was ignored: its run has ended",
    "type": "a %s was given where a Job belongs, and ignored",
    "times": "job %s was ignored: it needs integer times, the end not before the start",
    "parent": "job %s was ignored: its parent is not a handle from this run",
}


class MisuseCounter:
    """Counts and logs the calls that the recorder ignores, such as an `end` with no `begin`."""

    def __init__(self) -> None:
        self._after_fork()
        forks.call_in_child(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = new_lock()
        self.count = 0

    def report(self, kind: str, job: object) -> None:
        with self._lock:
            self.count += 1
        warn(_MISUSE_MESSAGES[kind], repr(job.name) if isinstance(job, Job) else type(job).__name__)


class SpanSampler(Protocol):
    """Makes the ids and the sampling decision of a span that no provider makes."""

    bounds: tuple[int | None, ...] | None  # for the C core, as `sampling_bounds` gives them
    children_follow: bool  # whether a child surely gets its local parent's flags and trace state

    def new_span_context(
        self, name: str, context: Context, parent: trace.SpanContext | None
    ) -> trace.SpanContext: ...


class MetricsRecorder(Protocol):
    """Records the metrics of runs and generations."""

    def measure_runs(
        self,
        spec: RunSpec,
        step: str | None,
        durations_ns: Sequence[int],
        error_type: str | None,
        cause: str | None,
        exemplar: trace.SpanContext,
        time_kind: str | None,
    ) -> None: ...

    def count_slow(self, model: str, cause: str, exemplar: trace.SpanContext) -> None: ...

    def measure_generation(
        self, attributes: Mapping[str, str], first_token_ns: int, token_ns: float | None
    ) -> None: ...


@dataclass(slots=True)
class Route:
    """All that a run needs from the configuration. The default one exports nothing.

    A new configuration replaces the route and does not change it, so a run keeps its own.
    """

    default_resource: "Resource"
    caps: SpanCaps
    error_messages: bool = False
    draws_events: bool = False  # whether a Chrome trace wants each timing of an event
    provider: object = None
    # Exactly one of these is set: the application's tracer, or the sampler for spans of our own.
    tracer: trace.Tracer | None = field(default_factory=trace.NoOpTracer)
    sampler: SpanSampler | None = None
    divert: Callable[[trace.Span], None] | None = None  # to be given each of the tracer's spans
    guards: tuple[Guard, ...] = ()  # Once one fails, the route must be chosen again.
    is_current: bool = True
    # Not under a tracer like ddtrace's, to which any parent that it did not make is remote.
    jobs_can_be_parents: bool = True
    limits: Limits = field(default_factory=Limits)
    policy: DetailPolicy = field(default_factory=lambda: DetailPolicy(EVERY_RUN))
    max_kept_jobs: int = sys.maxsize  # the job spans of a run that is kept, and not picked
    sends_few_jobs: bool = False  # as by default, and no more than a throttled buffer holds
    # These take sampled runs: the first their spans, if we make them, and the second their jobs.
    run_channels: Sequence[Channel] = ()
    job_channels: Sequence[Channel] = ()
    local_channels: list[Channel] = field(default_factory=list)  # detailed runs, sampled or not
    every_run_channels: list[Channel] = field(default_factory=list)
    worker: Worker | None = None
    misuse: MisuseCounter = field(default_factory=MisuseCounter)
    judge: Judge | None = None
    meters: MetricsRecorder | None = None
    rename_jobs: Callable[[Sequence[Job]], Sequence[Job]] | None = None
    observers: tuple[object, ...] = ()
    backends: Mapping[str, Any] = field(default_factory=dict)

    @property
    def resource(self) -> "Resource":
        # Not kept: a provider replaces its resource after a fork.
        return getattr(self.provider, "resource", self.default_resource)

    @property
    def needs_every_run(self) -> bool:
        return bool(self.every_run_channels or self.meters or self.policy.learns_durations)

    @property
    def keeps_unsampled(self) -> bool:
        return self.policy.keeps_unsampled and bool(self.job_channels)

    @property
    def throttles_jobs(self) -> bool:
        """Whether a long loop's tiny jobs may go unrecorded. Files and metrics count them all."""
        return self.sends_few_jobs and not (self.local_channels or self.every_run_channels)

    def wants_jobs(self, spec: RunSpec, sampled: bool) -> bool | None:
        """Decide whether a run is detailed. None means record its jobs, and decide at its end."""
        # A run whose jobs nobody would get must not use up the budget.
        has_reader = bool(self.local_channels or (sampled and self.job_channels))
        if has_reader and (spec.is_load or self.policy.pick(spec.model, sampled)):
            return True
        may_be_kept = (has_reader and self.policy.has_tail_rules) or (
            self.keeps_unsampled and not (sampled or spec.is_load)
        )
        return None if may_be_kept and not spec.detail_slows else False

    def grant_spans(self, context: trace.SpanContext, quota: SpanQuota, wanted: int) -> None:
        """Raise a run's quota toward `wanted`. The caps apply only to jobs sent to a back end."""
        if self.job_channels and context.trace_flags.sampled:
            self.caps.grant(context.trace_id, quota, wanted)
        else:
            quota.granted = sys.maxsize

    def take_spans(self, parent: trace.SpanContext, share: float, wanted: int = 1) -> int:
        """Count as many spans within a stage as fit in `share` of the trace's cap, and say so."""
        is_sampled = parent.trace_flags & trace.TraceFlags.SAMPLED
        return self.caps.take(parent.trace_id, share, wanted) if is_sampled else wanted

    def give_back_spans(self, parent: trace.SpanContext, unused: int) -> None:
        if parent.trace_flags & trace.TraceFlags.SAMPLED:
            self.caps.give_back(parent.trace_id, unused)

    def wants_record(self, detailed: bool, sampled: bool) -> bool:
        """Say whether `submit` would give a run's record to any channel."""
        if self.every_run_channels or (detailed and self.local_channels):
            return True
        return sampled and bool(self.run_channels or (detailed and self.job_channels))

    def submit(self, record: Record, sampled: bool) -> None:
        """Give a record to each channel that takes it, less what that channel should not export."""
        is_rescued = names.UNSAMPLED in record.run.attributes  # No provider has its span.
        if sampled and (self.run_channels is self.job_channels or is_rescued):
            for channel in self.job_channels:
                channel.put(record)
        elif sampled:
            for channel in self.run_channels:
                channel.put(record._replace(jobs=(), dropped_jobs=0, capped_jobs=0))
            for channel in self.job_channels if record.detailed else ():
                channel.put(record._replace(owns_run_span=False))
        for channel in self.local_channels if record.detailed else ():
            channel.put(record)
        for channel in self.every_run_channels:
            channel.put(record)


# Returns the route for work in a context, or given None in the current one.
FindRoute = Callable[[Context | None], Route]
