"""The way that runs take: where a span comes from, who gets job spans, and where records go."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import Context

from otel_infer._delivery.caps import Grant, SpanCaps
from otel_infer._delivery.channel import Channel
from otel_infer._delivery.detail import EVERY_RUN, DetailPolicy
from otel_infer._delivery.misuse import MisuseCounter
from otel_infer._model.jobs import Job
from otel_infer._model.limits import Limits
from otel_infer._model.records import Record
from otel_infer._model.request import RunRequest
from otel_infer._verdict.judge import Judge

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

# From a run's name, context and parent: its span's context, with the sampler's decision.
NewSpanContext = Callable[[str, Context, trace.SpanContext | None], trace.SpanContext]


@dataclass(slots=True)
class Route:
    """By default it leads nowhere. A run keeps the route on which it began."""

    default_resource: "Resource"
    caps: SpanCaps
    error_messages: bool = False
    draws_events: bool = False
    provider: object = None
    # Exactly one of these is set: the application's tracer, or else what stands in for it.
    tracer: trace.Tracer | None = field(default_factory=trace.NoOpTracer)
    new_span_context: NewSpanContext | None = None
    # Not under a tracer like ddtrace's, to which any parent that it did not make is remote.
    jobs_can_be_parents: bool = True
    limits: Limits = field(default_factory=Limits)
    policy: DetailPolicy = field(default_factory=lambda: DetailPolicy(EVERY_RUN))
    spans: Channel | None = None  # takes the runs that the sampler keeps
    local: list[Channel] = field(default_factory=list)  # take detailed runs, sampled or not
    every: list[Channel] = field(default_factory=list)  # take all runs
    misuse: MisuseCounter = field(default_factory=MisuseCounter)
    judge: Judge | None = None
    # From the request, the kind of step, the duration, the type of any error, and any cause.
    measure_run: Callable[[RunRequest, str | None, int, str | None, str | None], None] | None = None
    # From the attributes, the time to the first token, and the time for each later one.
    measure_generation: Callable[[Mapping[str, str], int, float | None], None] | None = None
    rename_jobs: Callable[[Sequence[Job]], Sequence[Job]] | None = None

    @property
    def resource(self) -> "Resource":
        # Not kept: a provider replaces its resource after a fork.
        return getattr(self.provider, "resource", self.default_resource)

    def wants_jobs(self, request: RunRequest, sampled: bool) -> bool | None:
        """None means record them, and let `run_ended` decide."""
        # A run whose jobs nobody would get must not use up the budget.
        if not request.has_jobs or not (self.local or (sampled and self.spans)):
            return False
        if request.is_load or self.policy.picks(request.model):
            return True
        return None if self.policy.looks_back and not request.detail_slows else False

    def run_ended(
        self,
        request: RunRequest,
        step: str | None,
        duration_ns: int,
        error_type: str | None,
        cause: str | None,
        tentative: bool,
        slowed: bool,
        detail_slows: bool,
    ) -> bool:
        """Whether a tentative run keeps its jobs. `slowed` is by a profiler, or by detail."""
        if request.is_load:
            return False
        if self.measure_run is not None:
            self.measure_run(request, step, duration_ns, error_type, cause)
        if not (cause or error_type or self.policy.times_runs):
            return False
        if not self.policy.looks_back or (slowed and not tentative):
            return False
        return self.policy.keeps(
            request.model,
            duration_ns,
            error_type is not None,
            has_verdict=cause is not None,
            recorded=tentative and not detail_slows,
            arms=detail_slows,
            learns=not slowed,
        )

    def grant_spans(self, context: trace.SpanContext, grant: Grant, wanted: int) -> None:
        if self.spans is not None and context.trace_flags.sampled:
            self.caps.grant(context.trace_id, grant, wanted)
        else:
            grant.spans = sys.maxsize

    def take_span(self, parent: trace.SpanContext, share: float) -> bool:
        """Count one span within a stage, if the trace is less full than `share` of its cap."""
        if not parent.trace_flags.sampled:
            return True
        grant = Grant(share=share)
        self.caps.grant(parent.trace_id, grant, 1)
        return bool(grant.spans)

    def wants_record(self, detailed: bool, sampled: bool) -> bool:
        if self.every or (detailed and self.local):
            return True
        return sampled and self.spans is not None and (detailed or self.tracer is None)

    def submit(self, record: Record, sampled: bool, reached: dict[Channel, bool]) -> None:
        """It can be repeated, since each channel notes in `reached` that it has the record."""
        if sampled and self.spans is not None:
            self.spans.put(record, reached)
        if record.detailed:
            for channel in self.local:
                channel.put(record, reached)
        for channel in self.every:
            channel.put(record, reached)

    def after_fork(self) -> None:
        self.misuse.after_fork()
        self.caps.after_fork()
        self.policy.after_fork()
        if self.judge is not None:
            self.judge.surroundings.expire()
