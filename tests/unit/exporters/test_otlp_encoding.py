"""What we encode, against what the official encoder gives for the same spans."""

from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags, TraceState

import otel_infer as oi
from otel_infer._exporters.otlp import encoder
from otel_infer._exporters.otlp.as_json import as_json
from otel_infer._exporters.otlp.encoder import OtlpEncoder
from otel_infer._model.attributes import CPU_NS
from otel_infer._model.ids import job_span_id
from otel_infer._model.records import ENTRY, Annotations, Record, SpanEvent
from otel_infer._util.threads import Thread
from support.receivers import request_from_json

names = st.text(min_size=1, max_size=12) | st.sampled_from(["x" * 200, "🙂" * 5000])
scalars = st.one_of(
    st.text(max_size=8),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
)
values = scalars | st.lists(st.integers(0, 9), max_size=3).map(tuple)
attributes = st.dictionaries(st.text("abé🙂", min_size=1, max_size=3), values, max_size=3)
contexts = st.builds(
    SpanContext,
    st.integers(1, 2**128 - 1),
    st.integers(1, 2**64 - 1),
    st.booleans(),
    st.sampled_from([TraceFlags(1), TraceFlags(3)]),
    st.sampled_from([TraceState(), TraceState([("vendor", "x"), ("ot", "th:8")])]),
)
times = st.integers(0, 2**61)
annotations = st.builds(
    Annotations,
    attributes=attributes,
    status=st.sampled_from([None, Status(StatusCode.OK)])
    | st.builds(Status, st.just(StatusCode.ERROR), st.text(max_size=8)),
    events=st.lists(st.builds(SpanEvent, names, times, attributes), max_size=2),
    links=st.lists(st.builds(Link, contexts, attributes), max_size=2),
    name=st.none() | names,
)
operations = st.builds(
    oi.Operation, st.text(min_size=1, max_size=12), st.integers(0, 2**60), st.booleans()
)
jobs = st.builds(oi.Job, names, names, st.lists(operations, min_size=1, max_size=3), attributes)
threads = st.builds(Thread, st.integers(1, 2**32 - 1), st.just("thread"))


@st.composite
def records(draw, resource):
    run_jobs = draw(st.lists(jobs, max_size=5))
    entries = [
        ENTRY.pack(draw(times), draw(times), draw(st.integers(-1, i - 1)), draw(st.integers(0, 1)))
        for i in range(len(run_jobs))
    ]
    return Record(
        name=draw(names),
        model=draw(names),
        span_context=draw(contexts),
        parent=draw(st.none() | contexts),
        resource=resource,
        thread=draw(threads),
        start_ns=draw(times),
        end_ns=draw(times),
        wall_offset_ns=draw(times),
        run=draw(annotations),
        jobs=run_jobs,
        entries=b"".join(entries),
        threads=[draw(threads), draw(threads)],
        annotations={i: draw(annotations) for i in range(len(run_jobs)) if draw(st.booleans())},
        owns_run_span=draw(st.booleans()) or not run_jobs,
    )


batches = st.builds(Resource, attributes, st.sampled_from(["", "https://example.com/1.0"])).flatmap(
    lambda resource: st.lists(records(resource), min_size=1, max_size=3)
)


def documented_attributes(job):
    expected = {
        "infer.time.kind": "host",
        "infer.backend": job.backend,
        "infer.operation.type": "+".join(op.type for op in job.operations),
        "infer.operation.size": sum(op.size for op in job.operations),
    }
    if any(op.quantized for op in job.operations):
        expected["infer.operation.quantized"] = True
    if len(job.operations) > 1:
        expected["infer.operation.types"] = [op.type for op in job.operations]
        expected["infer.operation.sizes"] = [op.size for op in job.operations]
    return {**job.attributes, **expected}


def sdk_spans(record):
    run = record.span_context

    def context_of(index):
        span_id = job_span_id(run.span_id, index)
        return SpanContext(run.trace_id, span_id, False, run.trace_flags, run.trace_state)

    def span(name, context, parent, start, end, attributes, own):
        return ReadableSpan(
            name,
            context,
            parent,
            record.resource,
            attributes,
            [Event(event.name, event.attributes, event.time_unix_ns) for event in own.events],
            own.links,
            status=own.status or Status(),
            start_time=start + record.wall_offset_ns,
            end_time=end + record.wall_offset_ns,
            instrumentation_scope=InstrumentationScope("otel_infer", oi.__version__),
        )

    if record.owns_run_span:
        times = record.start_ns, record.end_ns
        yield span(record.name, run, record.parent, *times, record.run.attributes, record.run)
    for index, (start, end, parent, thread) in enumerate(record.unpacked()):
        job, own = record.jobs[index], record.annotations.get(index, Annotations())
        attributes = documented_attributes(job) | own.attributes
        attributes |= {"infer.model.name": record.model, "thread.id": record.threads[thread].id}
        yield span(
            own.name or job.name, context_of(index), context_of(parent), start, end, attributes, own
        )


def spans_in(request):
    (resource_spans,) = request.resource_spans
    (scope_spans,) = resource_spans.scope_spans
    for span in scope_spans.spans:
        span.attributes.sort(key=lambda pair: pair.key)  # They are a map.
    return scope_spans.spans


@given(batch=batches)
def test_our_bytes_decode_to_what_the_official_encoder_gives(batch):
    spans = [span for record in batch for span in sdk_spans(record)]
    official = encode_spans(spans)
    # OTLP specifies the W3C flag bits and a link's trace state, which it leaves out.
    for encoded, span in zip(spans_in(official), spans, strict=True):
        encoded.flags |= span.context.trace_flags
        for encoded_link, link in zip(encoded.links, span.links, strict=True):
            encoded_link.flags |= link.context.trace_flags
            encoded_link.trace_state = link.context.trace_state.to_header()

    (request,) = OtlpEncoder().requests(batch)
    ours = ExportTraceServiceRequest.FromString(request.body)
    assert request.spans == len(spans_in(ours))
    assert ours == official


@settings(max_examples=25)
@given(batch=batches)
def test_json_says_what_protobuf_does(batch):
    (request,) = OtlpEncoder().requests(batch)
    assert request_from_json(as_json(request.body)) == ExportTraceServiceRequest.FromString(
        request.body
    )


@settings(max_examples=50)
@given(batch=batches, limit=st.integers(200, 3000))
def test_splitting_keeps_every_span_and_the_limit(batch, limit):
    (whole,) = OtlpEncoder().requests(batch)
    parts = list(OtlpEncoder(limit).requests(batch))
    assert all(len(part.body) <= limit or part.spans == 1 for part in parts)
    decoded = [
        s for part in parts for s in spans_in(ExportTraceServiceRequest.FromString(part.body))
    ]
    assert decoded == list(spans_in(ExportTraceServiceRequest.FromString(whole.body)))


@given(st.integers(-1, 2**64))
def test_a_cpu_time_is_encoded_as_the_library_would(number):
    ours = encoder._attribute_field(CPU_NS, number)
    assert ours == encoder._encode_attribute(CPU_NS, number)
