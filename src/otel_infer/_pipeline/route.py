"""One way through the pipeline, decided by who owns the tracer provider."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from opentelemetry import trace

from otel_infer import _attributes as names
from otel_infer._limits import Limits
from otel_infer._observers.route import Grant, RunRequest
from otel_infer._pipeline.caps import SpanCaps
from otel_infer._pipeline.channel import Channel
from otel_infer._pipeline.detail import DetailPolicy
from otel_infer._pipeline.misuse import MisuseCounter
from otel_infer._records import Record
from otel_infer._version import __version__

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

    from otel_infer._providers import PrivateProvider


@dataclass(slots=True)
class Shared:
    """What stays the same when the route changes."""

    resource: "Resource"
    caps: SpanCaps
    error_messages: bool
    draws_events: bool
    local: list[Channel] = field(default_factory=list)  # take detailed runs, sampled or not
    every: list[Channel] = field(default_factory=list)  # take all runs
    misuse: MisuseCounter = field(default_factory=MisuseCounter)
    measure_run: Callable[[RunRequest, int, str | None], None] | None = None


class Route:
    """`spans` takes the runs that the sampler keeps."""

    def __init__(
        self,
        provider: "trace.TracerProvider | PrivateProvider",
        shared: Shared,
        *,
        limits: Limits,
        spans: Channel | None,
        policy: DetailPolicy,
    ) -> None:
        get_tracer = getattr(provider, "get_tracer", None)
        self.tracer: trace.Tracer | None = get_tracer and get_tracer(names.SCOPE_NAME, __version__)
        self.new_span_context: Any = getattr(provider, "new_span_context", None)
        self.limits = limits
        self.error_messages = shared.error_messages
        self.draws_events = shared.draws_events
        self.policy = policy
        self._provider = provider
        self._shared = shared
        self._spans = spans
        keeps_roots = self.tracer is None and getattr(provider, "keeps_roots", False)
        self._plain = spans if keeps_roots and policy.leaves_some_plain else None

    def plain_channel(self) -> Channel | None:
        """If a root run that is not picked needs only its span put there."""
        shared = self._shared
        return None if shared.measure_run or shared.every else self._plain

    @property
    def resource(self) -> "Resource":
        # Not kept: a provider replaces its resource after a fork.
        return getattr(self._provider, "resource", self._shared.resource)

    def wants_jobs(self, request: RunRequest, sampled: bool) -> bool | None:
        # A run whose jobs nobody would get must not use up the budget.
        if not request.has_jobs or not (self._shared.local or (sampled and self._spans)):
            return False
        if request.is_load or request.picked or self.policy.picks(request.model):
            return True
        return None if self.policy.looks_back and not request.detail_slows else False

    def run_ended(
        self,
        request: RunRequest,
        duration_ns: int,
        error_type: str | None,
        detailed: bool,
        tentative: bool,
    ) -> bool:
        if request.is_load:
            return False
        if self._shared.measure_run is not None:
            self._shared.measure_run(request, duration_ns, error_type)
        slowed = request.slowed or (detailed and request.detail_slows)
        if slowed or not self.policy.looks_back:
            return False
        return self.policy.keeps(
            request.model,
            duration_ns,
            error_type is not None,
            recorded=tentative,
            arms=request.detail_slows,
        )

    def grant_spans(self, context: trace.SpanContext, grant: Grant, wanted: int) -> None:
        if self._spans is not None and context.trace_flags.sampled:
            self._shared.caps.grant(context.trace_id, grant, wanted)
        else:
            grant.spans = sys.maxsize

    def wants_record(self, detailed: bool, sampled: bool) -> bool:
        if self._shared.every or (detailed and self._shared.local):
            return True
        return sampled and self._spans is not None and (detailed or self.tracer is None)

    def submit(self, record: Record, sampled: bool) -> None:
        if sampled and self._spans is not None:
            self._spans.put(record)
        if record.detailed:
            for channel in self._shared.local:
                channel.put(record)
        for channel in self._shared.every:
            channel.put(record)

    def report_misuse(self, kind: str, job: object) -> None:
        self._shared.misuse.report(kind, job)
