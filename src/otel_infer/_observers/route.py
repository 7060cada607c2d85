"""What a run asks for, and what the span observer needs from the pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from opentelemetry import trace
from opentelemetry.context import Context

from otel_infer import _attributes as names
from otel_infer._limits import Limits
from otel_infer._records import Annotations, Record

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource


@dataclass(slots=True)
class RunRequest:
    """Never changed: an adapter makes one for all its runs."""

    model: str
    described: Annotations  # as each run begins
    is_load: bool = False
    memory: bool = False
    # True where job times must be asked for beforehand, and slow the run.
    detail_slows: bool = False
    # False where the runtime cannot tell of this run's jobs.
    has_jobs: bool = True
    # True for a run that another's detail slows.
    slowed: bool = False
    # True if the policy has already been asked, and picked it.
    picked: bool = False

    @staticmethod
    def of_adapter(model: str, runtime: str, *, detail_slows: bool) -> "RunRequest":
        attributes = {names.MODEL_NAME: model, names.RUNTIME_NAME: runtime}
        return RunRequest(model, Annotations(attributes, shared=True), detail_slows=detail_slows)


@dataclass(slots=True)
class Grant:
    """How many job spans the caps have promised one run."""

    spans: int = 0


class Route(Protocol):
    """Where a run's span comes from and where its record goes."""

    tracer: trace.Tracer | None  # None where the application has no provider
    # Where there is no tracer: from a name, a context and a parent. Also says if it is sampled.
    new_span_context: Callable[
        [str, Context, trace.SpanContext | None], tuple[trace.SpanContext, bool]
    ]
    limits: Limits
    error_messages: bool
    draws_events: bool

    @property
    def resource(self) -> "Resource": ...

    def wants_jobs(self, request: RunRequest, sampled: bool) -> bool | None:
        """None means record them, and let `run_ended` decide."""

    def run_ended(
        self,
        request: RunRequest,
        duration_ns: int,
        error_type: str | None,
        detailed: bool,
        tentative: bool,
    ) -> bool:
        """Whether a tentative run keeps its jobs."""

    def grant_spans(self, context: trace.SpanContext, grant: Grant, wanted: int) -> None: ...
    def wants_record(self, detailed: bool, sampled: bool) -> bool: ...
    def submit(self, record: Record, sampled: bool) -> None: ...
    def report_misuse(self, kind: str, job: object) -> None: ...
