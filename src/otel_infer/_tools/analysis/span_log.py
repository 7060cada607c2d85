"""Keeps the spans that are neither runs nor jobs: requests, calls, loads and the application's."""

from typing import NamedTuple

from otel_infer._model import attributes as names
from otel_infer._model.records import Record
from otel_infer._tools.analysis.results import RunInfo
from otel_infer._tools.analysis.run_log import text_in, whole_number, with_verdict
from otel_infer._tools.importers.stages import kind_by_attributes

SpanKey = tuple[int, int]  # a trace id and a span id


class LoggedSpan(NamedTuple):
    """One span. A figure that it does not give is None."""

    name: str
    kind: str  # `load`, or a stage that its attributes tell; `StageNames` knows the others
    key: SpanKey
    parent_id: int
    start_ns: int  # Unix time
    end_ns: int
    error: str = ""
    verdict: RunInfo | None = None
    link: SpanKey | None = None
    queue_ns: int | None = None
    first_token_ns: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    several_sequences: bool = False
    children_dropped: int = 0

    @property
    def model(self) -> str:
        """The model that a stage is named after."""
        return self.name.partition(" ")[2] or self.name

    @property
    def later_tokens(self) -> int:
        """How many tokens each sequence got after its first, or 0 if that is unknown."""
        tokens = self.steps if self.several_sequences else self.output_tokens or self.steps
        return max(0, (tokens or 0) - 1)

    def info(self) -> RunInfo:
        """Describe it as a run is described, with its name in place of a model."""
        ids = f"{self.key[0]:032x}", f"{self.key[1]:016x}"
        duration_ns = self.end_ns - self.start_ns
        return self.verdict or RunInfo(
            self.name, *ids, self.start_ns, duration_ns, error=self.error
        )


def parent_key(record: Record) -> SpanKey:
    return record.span_context.trace_id, record.parent.span_id if record.parent else 0


def logged_span(record: Record) -> LoggedSpan:
    attributes, offset = record.run.attributes, record.wall_offset_ns
    link = next((link.context for link in record.run.links), None)
    span = LoggedSpan(
        name=record.name,
        kind="load" if record.is_load else kind_by_attributes(record.name, attributes),
        key=(record.span_context.trace_id, record.span_context.span_id),
        parent_id=parent_key(record)[1],
        start_ns=record.start_ns + offset,
        end_ns=record.end_ns + offset,
        error=(text_in(attributes, names.ERROR_TYPE) or "error") if record.run.failed else "",
        link=link and (link.trace_id, link.span_id),
        queue_ns=whole_number(attributes.get(names.QUEUE_NS)),
        first_token_ns=whole_number(attributes.get(names.FIRST_TOKEN_NS)),
        input_tokens=whole_number(attributes.get(names.INPUT_TOKENS)),
        output_tokens=whole_number(attributes.get(names.OUTPUT_TOKENS)),
        steps=whole_number(attributes.get(names.STEPS)),
        batch_size=whole_number(attributes.get(names.BATCH_SIZE)),
        several_sequences=attributes.get(names.COUNTS_PADDING) in (True, "true"),
        children_dropped=whole_number(attributes.get(names.CHILDREN_DROPPED)) or 0,
    )
    if names.SLOW_CAUSE in attributes:
        return span._replace(verdict=with_verdict(span.info(), attributes))
    return span
