"""Serves numbered requests in batches, and checks the spans that result."""

from opentelemetry import trace

from support.inference import infer
from support.spans import links_of, named, tree


def remote(number, sampled=True):
    """Makes a caller's span current, as a server does with `traceparent`."""
    context = trace.SpanContext(number, number, True, trace.TraceFlags(int(sampled)))
    return trace.use_span(trace.NonRecordingSpan(context))


def ticket_of(telemetry, number, sampled=True):
    with remote(number, sampled):
        return telemetry.ticket()


def ids_of(number):
    return f"{number:032x}", f"{number:016x}"


def serve_batch(telemetry, tickets):
    with telemetry.batch(tickets):
        infer(telemetry)


def batched_by_trace(spans):
    return {int(s.trace_id, 16): s for s in spans if s.name.startswith("batched")}


def assert_linked(spans, numbers):
    run, batch = named(spans, "infer m"), named(spans, "batch m")
    own = [span for span in spans if span.trace_id == run.trace_id]
    assert tree(own) == ["batch m", "  infer m", "    a"]
    assert sorted(links_of(run)) == [ids_of(number) for number in numbers]
    assert run.attributes["infer.batch.size"] == len(numbers)
    assert sorted(batched_by_trace(spans)) == numbers
    for number, span in batched_by_trace(spans).items():
        assert span.name == "batched m"
        assert span.parent_id == ids_of(number)[1]
        assert span.end == batch.end
        assert links_of(span) == [(run.trace_id, run.span_id)]
        assert span.attributes["infer.batch.size"] == len(numbers)
        assert span.attributes["infer.queue.duration_ns"] == batch.start - span.start > 0
        assert span.attributes["infer.slow.cause"] == "first_run"
