"""Stages that the worker makes, or that share a record, give the same spans as any other."""

import contextlib
import json
import time
from collections import Counter

import pytest
from opentelemetry import context, trace
from opentelemetry.sdk.trace import SpanLimits, sampling

import otel_infer as oi
from otel_infer._adapters import Stage, record_stage
from otel_infer._model import ids
from otel_infer._setup import providers
from otel_infer._util.otel_compat import SUPPRESS_KEY
from otel_infer._verdict import baseline, calls
from support.native_calls import our_calls_in, warm
from support.providers import stock_provider
from support.spans import tree, unchanging

STATE = trace.TraceState([("vendor", "value")])


@pytest.fixture(autouse=True)
def _nothing_is_slow_by_accident(monkeypatch):
    monkeypatch.setattr(baseline, "MIN_EXCESS_NS", 10**12)
    monkeypatch.setattr(calls, "MIN_EXCESS_NS", 10**12)


def timed(telemetry, name, error=None):
    record_stage(name, telemetry._host.route, time.monotonic_ns(), time.monotonic_ns(), error)


def encode(telemetry, inside=lambda: None):
    with Stage("encode m", telemetry._host.route, None, "m"):
        timed(telemetry, "preprocess m")
        with telemetry.run("m"):
            pass
        inside()
        timed(telemetry, "postprocess m")


def within_a_span(telemetry, tracer):
    with tracer.start_as_current_span("mine"):
        timed(telemetry, "inner")


def suppressed(telemetry, _):
    token = context.attach(context.set_value(SUPPRESS_KEY, True))
    timed(telemetry, "hidden")
    context.detach(token)


INSIDE = {
    "nothing": lambda *_: None,
    "an attribute": lambda *_: trace.get_current_span().set_attribute("mine", 1),
    "an event": lambda *_: trace.get_current_span().add_event("seen"),
    "a failure": lambda telemetry, _: timed(telemetry, "failed", KeyError()),
    "many": lambda telemetry, _: [timed(telemetry, "chunk") for _ in range(40)],
    "a span": within_a_span,
    "suppression": suppressed,
}
PROVIDERS = {
    "default": {},
    "by ratio": {"sampler": sampling.TraceIdRatioBased(0.5)},
    "few attributes": {"span_limits": SpanLimits(max_span_attributes=1)},
    "no grandchildren": {
        "sampler": sampling.ParentBased(
            sampling.ALWAYS_ON, local_parent_sampled=sampling.ALWAYS_OFF
        )
    },
}


@pytest.mark.parametrize(
    ("inside", "provider", "cap"),
    [
        *((name, "default", 8000) for name in INSIDE),
        *(("nothing", name, 8000) for name in list(PROVIDERS)[1:]),
        ("many", "default", 10),
    ],
)
def test_their_spans_are_those_of_stages_that_are_made_one_by_one(
    http, configure, monkeypatch, inside, provider, cap
):
    def serve():
        http.bodies.clear()
        with stock_provider(http, **PROVIDERS[provider]) as made:
            settings = {"detail": oi.Detail(ratio=0), "max_spans_per_trace": cap}
            telemetry, tracer = configure(tracer_provider=made, **settings), made.get_tracer("app")
            with telemetry._destinations.worker.paused():
                for trace_id in (1, 2, 3, 2**64 - 1):
                    remote = trace.SpanContext(trace_id, 7, True, trace.TraceFlags(1), STATE)
                    with trace.use_span(trace.NonRecordingSpan(remote)):
                        encode(telemetry, lambda: INSIDE[inside](telemetry, tracer))
            assert telemetry.flush()
        spans = sorted(http.spans, key=lambda span: span.start)
        names = {span.span_id: span.name for span in spans} | {f"{7:016x}": "remote"}
        assert len(names) == len(spans) + 1 > 1
        return [
            (
                *(span.name, span.trace_id, names[span.parent_id], unchanging(span.attributes)),
                *(span.raw.flags, span.raw.trace_state, span.raw.kind, span.failed),
                *(len(span.raw.events), "infer " in span.name or span.raw.dropped_attributes_count),
            )
            for span in spans
        ]

    together = serve()
    never = property(lambda _: False, lambda *_: None)
    monkeypatch.setattr(providers.OwnSampler, "children_follow", never, raising=False)
    assert together == serve()


def test_they_keep_their_times_and_share_three_records(http, configure, monkeypatch, native):
    telemetry, records = configure(**http.settings, detail=oi.Detail(ratio=0)), []
    put = (channel := telemetry._destinations.otlp).put
    monkeypatch.setattr(channel, "put", lambda record: (records.append(record), put(record)))
    with telemetry._destinations.worker.paused():
        for length_ns in range(1, 6):
            with Stage("encode m", telemetry._host.route, None, "m") as call:
                for name in ("preprocess m", "postprocess m"):
                    start_ns = call.start_ns + 10
                    record_stage(name, telemetry._host.route, start_ns, start_ns + length_ns)
    assert telemetry.flush()
    assert (len(records), telemetry.stats()["otlp"].exported) == (3, 15)
    starts = {span.span_id: span.start for span in http.spans}
    found = [(s.start - starts[s.parent_id], s.end - s.start) for s in http.spans if s.parent_id]
    assert sorted(found) == sorted([(10, length_ns) for length_ns in range(1, 6)] * 2)


def test_the_request_makes_no_span_for_them(http, configure):
    telemetry = configure(**http.settings)
    assert our_calls_in(lambda: encode(telemetry)).count("Stage.__init__") == 1


@pytest.mark.parametrize("is_flushed_within", [False, True])
def test_a_chrome_trace_has_those_of_each_detailed_call_once(
    http, configure, tmp_path, is_flushed_within
):
    def call(fails):
        with Stage("encode m", telemetry._host.route, None, "m"):
            timed(telemetry, "preprocess m")
            assert not is_flushed_within or telemetry.flush()
            with contextlib.suppress(KeyError), telemetry.run("m"):
                if fails:
                    raise KeyError

    settings = {"chrome_trace": tmp_path / "t.json", "detail": oi.Detail(0, keep_if_failed=True)}
    with configure(**http.settings, **settings) as telemetry:
        telemetry._destinations.worker.start()
        for fails in (False, False, True, True, False):
            call(fails)
    events = json.loads((tmp_path / "t.json").read_text())
    events = events["traceEvents"] if isinstance(events, dict) else events
    slices = Counter(event["name"] for event in events if event["ph"] == "X")
    assert slices == {"encode m": 2, "preprocess m": 2, "infer m": 2}
    assert tree(http.spans).count("  preprocess m") == 5


def test_a_flush_within_the_call_delivers_them(http, configure):
    telemetry = configure(**http.settings)
    with Stage("encode m", telemetry._host.route, None, "m"):
        timed(telemetry, "preprocess m")
        assert telemetry.flush()
        assert [span.name for span in http.spans] == ["preprocess m"]


def test_one_of_another_telemetry_goes_where_that_sends(http, grpc_receiver, configure):
    telemetry, other = configure(**http.settings), configure(**grpc_receiver.settings)
    with Stage("encode m", telemetry._host.route, None, "m"):
        timed(other, "preprocess n")
    assert telemetry.flush()
    assert other.flush()
    assert [span.name for span in grpc_receiver.spans] == ["preprocess n"]


def test_a_call_knows_when_its_ordinary_run_ended(http, configure, native):
    def call():
        with Stage("encode m", telemetry._host.route, None, "m") as stage:
            with telemetry.run("m") as run:
                pass
            assert stage.last_run_end_ns == run.end_ns

    telemetry = configure(**http.settings, detail=oi.Detail(ratio=0))
    warm(telemetry, call)
    assert "Stage.note_run" in our_calls_in(call)


def test_a_forked_child_exports_its_own_though_its_parent_has_the_call(
    http, configure, monkeypatch
):
    telemetry = configure(**http.settings)
    with Stage("encode m", telemetry._host.route, None, "m"):
        monkeypatch.setattr(ids, "process_token", object())
        timed(telemetry, "preprocess m")
    assert telemetry.flush()
    assert [span.name for span in http.spans] == ["preprocess m"]


def test_a_call_that_is_in_the_ring_twice_is_exported_once(http, configure):
    telemetry = configure(**http.settings)
    with telemetry._destinations.worker.paused():
        for _ in range(2):
            with Stage("encode m", telemetry._host.route, None, "m") as call:
                timed(telemetry, "preprocess m")
            call.__exit__(None, None, None)
    assert telemetry.flush()
    assert tree(http.spans) == ["encode m", "  preprocess m"] * 2
