"""A provider in which nothing could look at a span gets bytes. Any other gets span objects."""

import contextlib
from pathlib import Path

import grpc
import pytest
import requests
import wrapt
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, SpanProcessor, Tracer, TracerProvider, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

import otel_infer as oi
from otel_infer._util import otel_compat
from support.network import Tls
from support.providers import exporter_class, exporter_to, stock_provider
from support.receivers import GrpcReceiver, HttpReceiver
from support.spans import tree, unchanging

JOB = oi.Job("a", "npu", [oi.Operation("Conv", 8), oi.Operation("Relu", 4)], {"long": "x" * 99})


def serve(telemetry, provider, runs=30):
    """The later runs are ordinary. Returns whether the last one's span was the SDK's."""
    tracer = provider.get_tracer("app")
    for _ in range(runs):
        with tracer.start_as_current_span("request"), telemetry.run("m") as run:
            with run.job(JOB):
                tracer.start_span("inside").end()
            is_the_sdks = type(run.span).__module__ == "opentelemetry.sdk.trace"
    return is_the_sdks


class Watching(SpanProcessor):
    def __init__(self):
        self.names = []

    def on_end(self, span):
        self.names.append(span.name)


@pytest.mark.parametrize("limits", [SpanLimits(), SpanLimits(max_span_attribute_length=20)])
def test_the_receiver_gets_the_same_spans_as_by_replay(configure, receiver, limits):
    def events(span):
        return [(event.name, len(event.attributes)) for event in span.raw.events]

    kind = exporter_class(receiver)

    def received(*processors, exporter=kind):
        receiver.bodies.clear()
        resource = Resource({"service.name": "shop"})
        settings = {"resource": resource, "span_limits": limits}
        with stock_provider(None, exporter_to(receiver, exporter), **settings) as provider:
            for processor in processors:
                provider.add_span_processor(processor)
            telemetry = configure(tracer_provider=provider, detail=oi.Detail())
            assert serve(telemetry, provider) == (bool(processors) or exporter is not kind)
            with contextlib.suppress(KeyError), telemetry.run("n", attributes={"k": [1]}) as run:
                run.span.add_event("seen", {"at": 1})
                run.begin(JOB)
                raise KeyError
            assert telemetry.flush()
        spans = sorted(receiver.spans, key=lambda span: span.start)
        return tree(spans), [
            (
                unchanging(s.attributes),
                s.resource,
                s.message,
                s.raw.kind,
                s.raw.flags >> 8,
                events(s),
            )
            for s in spans
        ]

    assert received() == received(Watching()) == received(exporter=subclass_of(kind))


class Changing(SpanProcessor):
    def __init__(self, change):
        self.on_end = lambda span: span.name == "infer m" and change(span)


UNSAMPLED = SpanContext(1, 2, False, TraceFlags(0))
CHANGES = {
    "nothing": lambda span: None,
    "redacts": lambda span: setattr(span, "_attributes", {"kept": ("a", "b")}),
    "renames": lambda span: setattr(span, "_name", "other"),
    "drops": lambda span: setattr(span, "_context", UNSAMPLED),
    "fails": lambda span: setattr(span, "_status", Status(StatusCode.ERROR, "why")),
    "kind": lambda span: setattr(span, "_kind", SpanKind.CLIENT),
    "scope": lambda span: setattr(span, "_instrumentation_scope", InstrumentationScope("mine")),
    "no scope": lambda span: setattr(span, "_instrumentation_scope", None),
    "resource": lambda span: setattr(span, "_resource", Resource({"service.name": "other"})),
}


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_what_a_processor_does_to_a_run_arrives_as_from_the_sdk(configure, http, change, is_first):
    def received(exporter):
        http.bodies.clear()
        processors = [BatchSpanProcessor(exporter), Changing(CHANGES[change])]
        with stock_provider(span_limits=SpanLimits(max_span_attributes=3)) as provider:
            for processor in reversed(processors) if is_first else processors:
                provider.add_span_processor(processor)
            telemetry = configure(tracer_provider=provider, detail=oi.Detail(ratio=0))
            with provider.get_tracer("app").start_as_current_span("request"), telemetry.run("m"):
                pass
        spans = [
            (
                *(scope.scope, resource.resource, span.name, span.kind, span.status),
                *(span.dropped_attributes_count, [pair.key for pair in span.attributes]),
            )
            for body in http.bodies
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]
        return sorted(spans, key=lambda span: span[2]), telemetry.stats()["provider"].exported

    by_the_sdk, count = received(exporter_to(http, subclass_of(exporter_class(http))))
    assert count == 0
    is_ours = change not in ("kind", "scope", "no scope", "resource", "drops")
    by_the_sdk = by_the_sdk[-1:] if change == "drops" else by_the_sdk  # even if it comes second
    assert received(exporter_to(http)) == (by_the_sdk, is_ours)


def test_a_later_processor_redacts_even_a_run_that_finds_the_ring_full(configure, http):
    with stock_provider(http) as provider:
        provider.add_span_processor(Changing(CHANGES["redacts"]))
        telemetry = configure(tracer_provider=provider, detail=oi.Detail(ratio=0))
        with telemetry.run("m", attributes={"secret": 1}):
            telemetry._destinations.worker.room = 0
    assert [list(span.attributes) for span in http.spans] == [["kept"]]


def test_a_run_that_outlasts_our_shutdown_goes_to_the_provider(configure, http):
    with stock_provider(http) as provider:
        provider.add_span_processor(Watching())
        telemetry = configure(tracer_provider=provider, detail=oi.Detail(ratio=0))
        with telemetry.run("m"):
            assert telemetry.shutdown()
    assert [span.name for span in http.spans] == ["infer m"]


def test_its_force_flush_and_its_shutdown_deliver_ours(configure, receiver):
    with stock_provider(receiver) as provider:
        telemetry = configure(tracer_provider=provider, detail=oi.Detail())
        serve(telemetry, provider)
        assert provider.force_flush()
        assert len(receiver.spans) == 120
        serve(telemetry, provider)
    assert len(receiver.spans) == 240
    serve(telemetry, provider, 1)
    telemetry.flush()
    assert len(receiver.spans) == 240
    assert telemetry.stats()["provider"] == oi.Stats(120, 0, 1)


def test_once_we_have_shut_down_it_gets_the_runs_spans(configure, http):
    with stock_provider(http) as provider:
        telemetry = configure(tracer_provider=provider, detail=oi.Detail(ratio=0))
        assert not serve(telemetry, provider)
        assert telemetry.shutdown()
        assert serve(telemetry, provider)
    assert [span.name for span in http.spans].count("infer m") == 60


def test_each_exporters_keys_go_only_where_it_sends(configure, http, grpc_receiver, monkeypatch):
    exporters = [exporter_to(to, headers={"key": to.protocol}) for to in (http, grpc_receiver)]
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "late=secret")
    with stock_provider(None, *exporters) as provider, HttpReceiver() as ours:
        settings = {**ours.settings, "otlp_headers": {"key": "ours"}}
        assert not serve(configure(tracer_provider=provider, detail=oi.Detail()), provider)
        direct = configure(tracer_provider=provider, **settings)
        assert not serve(direct, provider)
        assert direct.flush()
        assert provider.force_flush()
    for to, key in ((http, http.protocol), (grpc_receiver, "grpc"), (ours, "ours")):
        assert {(headers["key"], headers.get("late")) for headers in to.headers} == {(key, None)}
    assert [span.name for span in ours.spans] == ["a"] * 30
    for to in (http, grpc_receiver):
        names = [span.name for span in to.spans]
        assert names.count("infer m") == 60
        assert names.count("a") == 30


def test_its_compression_is_used(configure, http):
    with stock_provider(None, exporter_to(http, compression=Compression.Gzip)) as provider:
        assert not serve(configure(tracer_provider=provider), provider)
    assert {headers["content-encoding"] for headers in http.headers} == {"gzip"}
    assert [span.name for span in http.spans].count("infer m") == 30


@pytest.mark.parametrize("kind", [HttpReceiver, GrpcReceiver])
def test_its_mutual_tls_is_used(configure, tmp_path, monkeypatch, kind):
    for variable in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(variable, raising=False)  # The SDK's exporter would trust only that.
    tls = Tls(tmp_path, mutual=True)
    files = [tmp_path / name for name in ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")]
    keywords = "certificate_file", "client_key_file", "client_certificate_file"
    arguments = dict(zip(keywords, map(str, files), strict=True))
    if kind is GrpcReceiver:
        arguments = {"credentials": grpc.ssl_channel_credentials(*map(Path.read_bytes, files))}
    with kind(tls=tls) as to, stock_provider(None, exporter_to(to, **arguments)) as provider:
        assert not serve(configure(tracer_provider=provider), provider)
        assert provider.force_flush()
        assert [span.name for span in to.spans].count("infer m") == 30


def subclass_of(kind):
    return type("Mine", (kind,), {})


def with_auth():
    session = requests.Session()
    session.auth = ("user", "password")
    return session


class MySampler(sampling.StaticSampler):
    def should_sample(self, *args, **kwargs):
        return super().should_sample(*args, **kwargs)


KEPT_SESSION = requests.Session()
NOT_STOCK = {
    "a provider's subclass": lambda to: stock_provider(to, kind=subclass_of(TracerProvider)),
    "an exporter's subclass": lambda to: stock_provider(
        None, exporter_to(to, subclass_of(exporter_class(to)))
    ),
    "a changed session": lambda to: stock_provider(None, exporter_to(to, session=with_auth())),
    "a session that may change": lambda to: stock_provider(
        None, exporter_to(to, session=KEPT_SESSION)
    ),
    "an id generator": lambda to: stock_provider(to, id_generator=subclass_of(RandomIdGenerator)()),
    "a sampler": lambda to: stock_provider(
        to, sampler=MySampler(sampling.Decision.RECORD_AND_SAMPLE)
    ),
}


@pytest.mark.parametrize("what", NOT_STOCK)
def test_anything_custom_leads_to_the_provider(configure, http, what):
    with NOT_STOCK[what](http) as provider:
        telemetry = configure(tracer_provider=provider, detail=oi.Detail())
        assert serve(telemetry, provider)
        assert telemetry.flush()
    assert len(http.spans) == 120


def passing_on(owner, name):
    method = getattr(owner, name)
    return owner, name, lambda *args, **kwargs: method(*args, **kwargs)


PATCHES = {
    "the exporter": lambda processor: passing_on(processor.span_exporter, "export"),
    "the exporter's class": lambda processor: passing_on(type(processor.span_exporter), "export"),
    "the processor": lambda processor: passing_on(processor, "on_start"),
    "the processor's class": lambda _: passing_on(BatchSpanProcessor, "on_end"),
    "the tracer's class, by wrapt": lambda _: (
        Tracer,
        "start_span",
        wrapt.FunctionWrapper(Tracer.start_span, lambda f, _, args, kwargs: f(*args, **kwargs)),
    ),
}


@pytest.mark.parametrize("what", PATCHES)
def test_a_patch_leads_back_from_the_very_next_run(configure, receiver, what, monkeypatch):
    with stock_provider() as provider:
        provider.add_span_processor(processor := BatchSpanProcessor(exporter_to(receiver)))
        telemetry = configure(tracer_provider=provider, detail=oi.Detail())
        assert not serve(telemetry, provider)
        monkeypatch.setattr(*PATCHES[what](processor))
        assert serve(telemetry, provider, 1)
        assert telemetry.flush()
    assert len(receiver.spans) == 124


def test_processors_that_are_added_later_are_followed(configure, receiver):
    with stock_provider() as provider:
        telemetry = configure(tracer_provider=provider, detail=oi.Detail(ratio=0))
        assert serve(telemetry, provider)
        provider.add_span_processor(BatchSpanProcessor(exporter_to(receiver)))
        assert not serve(telemetry, provider)
        provider.add_span_processor(watching := Watching())
        assert serve(telemetry, provider, 1)
    assert watching.names == ["inside", "infer m", "request"]
    assert [span.name for span in receiver.spans].count("infer m") == 31


@pytest.mark.parametrize("name", ["_timeout", "_batch_processor"])
def test_an_sdk_that_is_laid_out_in_a_new_way_leads_to_the_provider(configure, grpc_receiver, name):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(processor := BatchSpanProcessor(exporter_to(grpc_receiver)))
    owner = processor if name in vars(processor) else processor.span_exporter
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(owner, name)
        telemetry = configure(tracer_provider=provider)
    assert serve(telemetry, provider, 1)
    telemetry.shutdown()
    provider.shutdown()


def test_the_installed_sdk_has_the_private_names_that_only_make_us_quicker():
    from opentelemetry import context

    assert otel_compat.context_layout() is not None
    assert otel_compat.SUPPRESS_KEY == context._SUPPRESS_INSTRUMENTATION_KEY
    for signal in ("trace", "metrics"):
        assert otel_compat.guard_global_provider(signal) is not otel_compat.NEVER_HOLDS


@pytest.mark.parametrize("method", ["force_flush", "shutdown"])
def test_flushing_a_processor_delivers_ours_too(configure, http, method):
    provider = TracerProvider(shutdown_on_exit=False)
    processor = BatchSpanProcessor(exporter_to(http))
    provider.add_span_processor(processor)
    assert not serve(configure(tracer_provider=provider), provider, runs=1)
    getattr(processor, method)()
    assert tree(http.spans) == ["request", "  infer m", "    a", "      inside"]
    provider.shutdown()
