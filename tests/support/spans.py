"""Spans in one plain form, whichever way they were exported."""

from dataclasses import dataclass

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans


@dataclass
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    start: int
    end: int
    attributes: dict
    failed: bool
    message: str
    resource: dict
    raw: object


def _value(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    return getattr(value, kind) if kind else None


def attributes_of(message):
    attributes = {pair.key: _value(pair.value) for pair in message.attributes}
    assert len(attributes) == len(message.attributes), "a key occurs twice"
    return attributes


def spans_of(request):
    return [
        Span(
            span.name,
            span.trace_id.hex(),
            span.span_id.hex(),
            span.parent_span_id.hex(),
            span.start_time_unix_nano,
            span.end_time_unix_nano,
            attributes_of(span),
            span.status.code == span.status.STATUS_CODE_ERROR,
            span.status.message,
            attributes_of(resource_spans.resource),
            span,
        )
        for resource_spans in request.resource_spans
        for scope_spans in resource_spans.scope_spans
        for span in scope_spans.spans
    ]


def unchanging(attributes):
    """Without a run's vitals and verdict, which differ from one time to the next."""
    varying = (
        "infer.run.",
        "infer.slow.",
        "infer.job.typical",
        "infer.job.pause",
        "infer.findings",
    )
    return {k: v for k, v in attributes.items() if not k.startswith(varying)}


def from_sdk(sdk_spans):
    return spans_of(encode_spans(sdk_spans))


def named(spans, name):
    (span,) = [span for span in spans if span.name == name]
    return span


def links_of(span):
    return [(link.trace_id.hex(), link.span_id.hex()) for link in span.raw.links]


def tree(spans):
    """Indented names, a failed span's with its error. Checks what every trace must hold to."""
    by_id = {span.span_id: span for span in spans}
    assert len(by_id) == len(spans), "a span id occurs twice"
    children = {}
    for span in sorted(spans, key=lambda span: span.start):
        children.setdefault(span.parent_id, []).append(span)
        if span.parent_id:
            assert span.parent_id in by_id, f"{span.name} is an orphan"
            parent = by_id[span.parent_id]
            assert span.trace_id == parent.trace_id
            if "infer.model.name" in span.attributes and "infer.model.name" in parent.attributes:
                assert parent.start <= span.start <= span.end <= parent.end, span.name

    def lines(parent_id, depth):
        for span in children.get(parent_id, ()):
            error = f" !{span.attributes.get('error.type', '')}" if span.failed else ""
            yield "  " * depth + span.name + error
            yield from lines(span.span_id, depth + 1)

    return list(lines("", 0))
