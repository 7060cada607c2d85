"""Captures spans in memory for a test, and shows them as a tree."""

import concurrent.futures.thread  # noqa: F401  A provider older than this deadlocks in a fork.
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.sdk.resources import Resource

from otel_infer._delivery.detail import EVERY_RUN, Detail
from otel_infer._model import attributes as names
from otel_infer._setup.providers import (
    READ_AT_IMPORT,
    OwnIdGenerator,
    hiding_bad_variables,
    standard_limits,
)
from otel_infer._setup.settings import Settings
from otel_infer._setup.telemetry import Telemetry
from otel_infer._util import otel_compat
from otel_infer._util.text import printable

with hiding_bad_variables(READ_AT_IMPORT):
    from opentelemetry.sdk.trace import ReadableSpan, TracerProvider, sampling
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


class Capture:
    """Spans kept in memory. Give `telemetry` to the code under test; `tracer` makes others."""

    def __init__(self, detail: Detail, error_messages: bool = False) -> None:
        self._exporter = InMemorySpanExporter()
        provider = TracerProvider(
            sampling.DEFAULT_ON,
            Resource({}),
            shutdown_on_exit=False,
            id_generator=OwnIdGenerator(),
            span_limits=standard_limits(),
        )
        otel_compat.enable(provider)  # Test suites often set OTEL_SDK_DISABLED for their own code.
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.tracer: trace.Tracer = provider.get_tracer(__name__)
        self.telemetry = Telemetry(
            Settings(detail=detail, error_messages=error_messages, lossless=True),
            provider,
            NoOpMeterProvider(),
        )

    @property
    def spans(self) -> list[ReadableSpan]:
        """Every span that has ended, in order of their start."""
        self.telemetry.flush(None)
        return sorted(self._exporter.get_finished_spans(), key=lambda span: span.start_time or 0)

    def span(self, name: str) -> ReadableSpan:
        """Return the one span of this name. Raise LookupError if there are none, or several."""
        matches = [span for span in self.spans if span.name == name]
        if len(matches) != 1:
            raise LookupError(f"{len(matches)} spans are named {name!r} in:\n{self.tree()}")
        return matches[0]

    def tree(self, *attributes: str) -> str:
        """Return the spans as `span_tree` shows them."""
        return span_tree(self.spans, *attributes)

    def clear(self) -> None:
        self.telemetry.flush(None)
        self._exporter.clear()


@contextmanager
def capture(detail: Detail = EVERY_RUN, *, error_messages: bool = False) -> Iterator[Capture]:
    """Yield a `Capture`, which sends, writes and drops nothing. Its spans outlive the block."""
    captured = Capture(detail, error_messages)
    with captured.telemetry:
        yield captured


def span_tree(spans: Iterable[ReadableSpan], *attributes: str) -> str:
    """Render a line for each span, with children indented and siblings in order of their start.

    A line shows the named attributes, `!ValueError` if the span failed, and `(orphan)` if its
    parent is of this process but missing.
    """
    ordered = sorted(spans, key=lambda span: span.start_time or 0)
    known = {span.context.span_id for span in ordered if span.context}
    children: dict[int | None, list[ReadableSpan]] = {}
    for span in ordered:
        parent = span.parent.span_id if span.parent else None
        children.setdefault(parent if parent in known else None, []).append(span)

    lines: list[str] = []
    stack = [(span, 0) for span in reversed(children.get(None, []))]
    while stack:
        span, depth = stack.pop()
        values = span.attributes or {}
        words = [span.name, *(f"{key}={values[key]!s}" for key in attributes if key in values)]
        if not span.status.is_ok:
            words.append(f"!{values.get(names.ERROR_TYPE, 'error')}")
        if depth == 0 and span.parent and not span.parent.is_remote:
            words.append("(orphan)")
        lines.append("  " * depth + printable(" ".join(words)))
        below = children.pop(span.context.span_id, []) if span.context else []
        stack += [(child, depth + 1) for child in reversed(below)]
    return "\n".join(lines)
